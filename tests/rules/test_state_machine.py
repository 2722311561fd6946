"""Any rule may follow any other, at any time. What must hold whatever the order."""

import itertools

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from celery_unique import rules
from celery_unique.record import COPIES, EMPTY, SECOND, TURN, Call, Run, decode, encode
from celery_unique.rules import Action, Ending, Mode, Policy

LEASE = 30 * SECOND
POLICIES = [
    Policy(Mode.FINISHED),
    Policy(Mode.FINISHED, cooldown=LEASE),
    Policy(Mode.FINISHED, unique_for=LEASE),
    Policy(Mode.PROCESSING),
    Policy(Mode.PROCESSING, max_running=2),
    Policy(Mode.DEBOUNCE, debounce_for=SECOND),
    Policy(Mode.DEBOUNCE, debounce_for=SECOND, max_wait=2 * SECOND),
    Policy(Mode.DEBOUNCE, debounce_for=SECOND, max_running=0),
]

recent = st.integers(0, 3)


def pick(items, age):
    return items[-1 - age % len(items)]


class Key(RuleBasedStateMachine):
    @initialize(policy=st.sampled_from(POLICIES))
    def define(self, policy):
        self.policy, self.debounced = policy, policy.mode is Mode.DEBOUNCE
        self.now = 1_800_000_000 * SECOND
        self.record = EMPTY
        self.names = map(str, itertools.count())
        self.messages = []  # None is ever used up, so each may come again.
        self.runs = []
        self.finished = set()
        self.made = {}  # When each token was last called for, by count.
        self.newest_started = -1

    def apply(self, decide, *arguments):
        before = rules.current(self.record, self.now)
        after, verdict = decide(before, self.now, self.policy, *arguments)
        kept = rules.lifetime(after, self.now, self.policy)
        self.record = decode(encode(after)) if kept else EMPTY
        return before, verdict

    def holds(self, record):
        held = (record.waiting, record.owed, *(run.call for run in record.running))
        return {call.token for call in held if call}

    @rule(seconds=st.sampled_from([0.001, 1, 1, 11, 31]))
    def time_passes(self, seconds):
        self.now += int(seconds * SECOND)

    @rule(arguments=st.sampled_from("ab"), takes_turn=st.sampled_from([False, False, True]))
    def call(self, arguments, takes_turn):
        name, due = next(self.names), self.now + self.policy.debounce_for
        fingerprint = arguments if self.debounced else ""
        new = Call(name, name, self.now, due, due, COPIES, fingerprint=fingerprint)
        if takes_turn:
            self.messages.append(new.flagged(TURN))
            return
        before, verdict = self.apply(rules.call, new)
        waiting = before.waiting
        if waiting and waiting.fingerprint == fingerprint:
            assert verdict.action is Action.SKIP
        if verdict.action is Action.SKIP:
            assert verdict.holder.token in self.holds(before) or verdict.holder == before.cooling
            if not (self.debounced or verdict.overdue):
                assert self.record == before  # A duplicate writes nothing.
        else:
            self.messages.append(verdict.call)
            if verdict.action is Action.SEND_FIRST:
                assert self.record.waiting == waiting  # In case the publish fails.
                self.apply(rules.replace, verdict.call)
            assert self.record.waiting.token == name
        self.made[(verdict.holder or new).token] = int(name)
        if verdict.overdue:
            _, look = self.apply(rules.resend, verdict.overdue, True, new)
            assert look.call.id == verdict.overdue.id
            self.messages.append(look.call)

    @precondition(lambda self: self.messages)
    @rule(age=recent, wait=st.booleans())
    def start(self, age, wait):
        call = pick(self.messages, age)
        self.now = max(self.now, call.due + SECOND) if wait else self.now
        run = Run(next(self.names), call, "worker", True)
        before, verdict = self.apply(rules.start, run)
        assert all(dead.lease + self.policy.heartbeat <= self.now for dead in verdict.dead)
        if (call.token, call.attempt) in self.finished:
            assert verdict.action in (Action.STALE, Action.SUPERSEDED)
        elif before == EMPTY and self.now >= call.due:
            assert verdict.action is Action.RUN
        if verdict.action in (Action.PUT_OFF, Action.TWIN):
            assert self.now < verdict.call.wake <= self.now + self.policy.max_countdown
            self.messages.append(verdict.call)
        elif verdict.action is Action.RUN:
            self.runs.append(run._replace(call=verdict.call))
            if self.debounced and not call.flags & TURN:
                assert self.made[call.token] >= self.newest_started
                self.newest_started = self.made[call.token]
            after = self.record  # Asking again, as after a lost reply, changes nothing.
            assert self.apply(rules.start, run)[1].action is Action.RUN
            assert self.record == after

    @precondition(lambda self: self.runs)
    @rule(age=recent)
    def renew(self, age):
        run_id = pick(self.runs, age).id
        before, verdict = self.apply(rules.renew, run_id)
        assert self.holds(self.record) == self.holds(before)
        leases = [run.lease for run in self.record.running if run.id == run_id]
        assert leases == ([self.now + LEASE] if verdict.action is Action.DONE else [])

    @precondition(lambda self: self.runs)
    @rule(age=recent, how=st.sampled_from(["success", "failure", "retry", "requeue"]))
    def end(self, age, how):
        run = pick(self.runs, age)
        self.runs.remove(run)
        call = run.call
        sequel = {"retry": call._replace(attempt=call.attempt + 1), "requeue": call}.get(how)
        ending = Ending(succeeded=how == "success", final=how != "requeue", sequel=sequel)
        before, verdict = self.apply(rules.end, call, run.id, ending)
        assert self.record.running == tuple(each for each in before.running if each.id != run.id)
        assert self.holds(self.record) - {call.token} == self.holds(before) - {call.token}
        if sequel:
            self.messages.append(sequel)
        if sequel and verdict.action is Action.DONE and self.policy.mode is Mode.FINISHED:
            over = {(call.token, call.attempt), (call.token, sequel.attempt)} & self.finished
            assert self.record.waiting or call.flags & TURN or over
        if ending.final:
            self.finished.add((call.token, call.attempt))
        after = self.record
        self.apply(rules.end, call, run.id, ending)
        assert self.record == after

    @precondition(lambda self: self.messages)
    @rule(age=recent)
    def revoke(self, age):
        call = pick(self.messages, age)
        before, verdict = self.apply(rules.withdraw, call, True)
        assert self.record.running == before.running
        assert self.holds(self.record) - {call.token} == self.holds(before) - {call.token}
        if verdict.action is Action.DONE:
            self.finished.add((call.token, verdict.call.attempt))

    @invariant()
    def runs_stay_within_their_limit(self):
        tokens = [run.call.token for run in self.record.running]
        assert len(tokens) == len(set(tokens)) <= (self.policy.max_running or len(tokens))

    @invariant()
    def the_record_expires(self):
        longest = self.policy.retention + self.policy.max_countdown
        assert rules.lifetime(self.record, self.now, self.policy) <= longest


TestKey = Key.TestCase
TestKey.settings = settings(
    max_examples=150,
    stateful_step_count=30,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
