"""Orders of events too rare for a brief simulation to meet, and the rules' own timetable."""

import itertools

from celery_unique import rules
from celery_unique.record import COPIES, EMPTY, FOREIGN, SECOND, TURN, UNSEEN, Call, Run
from celery_unique.rules import Action, Ending, Mode, Policy

LEASE = Policy().lease
DAY = Policy().retention
DEBOUNCE = {"mode": Mode.DEBOUNCE, "debounce_for": SECOND}


class Key:
    def __init__(self, **options):
        self.policy = Policy(**options)
        self.now = 1_800_000_000 * SECOND
        self.record, self.expires = EMPTY, 0
        self.names = map(str, itertools.count())

    def apply(self, rule, *arguments):
        record = rules.current(self.record if self.now < self.expires else EMPTY, self.now)
        self.record, verdict = rule(record, self.now, self.policy, *arguments)
        if self.record != record:
            self.expires = self.now + rules.lifetime(self.record, self.now, self.policy)
        return verdict

    def new(self, countdown=0, **fields):
        self.now += 1
        name, due = next(self.names), self.now + (countdown or self.policy.debounce_for)
        return Call(name, name, self.now, due, due, **fields)

    def ask(self, **fields):
        return self.apply(rules.call, self.new(**fields))

    def send(self, **fields):
        verdict = self.ask(**fields)
        if verdict.action is Action.SEND_FIRST:
            self.apply(rules.replace, verdict.call)
        return verdict.call

    def start(self, call, run_id="run"):
        self.now = max(self.now, call.due)
        return self.apply(rules.start, Run(run_id, call, "worker", redelivers=True)).action

    def end(self, call, run_id="run", **ending):
        return self.apply(rules.end, call, run_id, Ending(**ending))

    def look(self, queue_empty=True):
        """Make a duplicate call, and return the copy that it sends, if any."""
        overdue = self.ask().overdue
        return overdue and self.apply(rules.resend, overdue, queue_empty, overdue).call


def leases_at_which_copies_go_out(key, queue_empty, leases):
    sent = []
    for lease in range(1, leases + 1):
        key.now += LEASE
        if key.look(queue_empty):
            sent.append(lease)
    return sent


def test_the_wait_for_a_lost_message_doubles_up_to_a_limit():
    key = Key()
    key.send()
    assert leases_at_which_copies_go_out(key, True, 100) == [1, 3, 7, 15, 31, 63, 95]


def test_a_backlog_is_given_ten_times_as_long():
    key = Key()
    key.send()
    assert leases_at_which_copies_go_out(key, False, 40) == [10, 30]


def test_one_caller_a_lease_looks_at_the_queue():
    key = Key()
    key.send()
    key.now += LEASE
    assert [bool(key.ask().overdue) for _ in range(3)] == [True, False, False]


def test_a_call_sent_again_runs_once_though_another_took_its_place():
    key = Key()
    first = key.send(expires=key.now + DAY)
    key.now += LEASE
    copy = key.apply(rules.resend, key.ask(expires=key.now + DAY).overdue, True, first).call
    assert key.ask().action is Action.SEND
    assert key.start(first) is Action.RUN
    key.end(key.record.running[0].call)
    assert key.start(copy) is Action.STALE


def test_a_lost_call_is_looked_for_before_the_older_one_that_is_owed():
    key = Key(**DEBOUNCE, max_wait=SECOND)
    key.send(fingerprint="old")
    key.now += 2 * SECOND
    newest = key.send(fingerprint="new")
    key.now += 2 * LEASE
    assert key.record.owed
    assert key.ask(fingerprint="new").overdue.id == newest.id


def test_revoking_a_second_debounced_call_does_not_forget_the_first():
    key = Key(**DEBOUNCE)
    revoked = []
    for _ in range(2):
        revoked.append(key.send())
        key.apply(rules.withdraw, revoked[-1], True)
    assert [key.start(call) for call in revoked] == [Action.SUPERSEDED, Action.STALE]


def test_a_replaced_retry_is_dropped_however_long_its_countdown():
    key = Key(**DEBOUNCE)
    old = key.send()
    key.start(old)
    retry = old._replace(attempt=1, due=key.now + 3 * DAY, wake=key.now + 3 * DAY)
    key.end(old, sequel=retry)
    new = key.send()
    key.start(new)
    key.end(new)
    assert key.start(retry) is Action.SUPERSEDED


def test_the_copy_of_a_dropped_call_is_dropped_though_the_newer_call_failed():
    key = Key(**DEBOUNCE)
    old, new = key.new(flags=UNSEEN | COPIES), key.send()
    assert key.start(old) is Action.SUPERSEDED
    key.apply(rules.withdraw, new, False)
    assert key.start(old) is Action.SUPERSEDED


def test_a_call_with_no_ticket_is_not_skipped_for_itself_when_its_start_is_undone():
    key = Key()
    call = key.new(flags=FOREIGN)
    key.start(call)
    key.end(call, final=False, sequel=call)
    assert key.start(call, "again") is Action.RUN


def test_undoing_a_copys_start_leaves_the_cooldown():
    key = Key(cooldown=LEASE)
    call = key.send(flags=COPIES)
    key.start(call)
    key.end(call, succeeded=True)
    key.end(call, "copy", final=False, sequel=call)
    assert key.ask().holder.id == call.id


def test_unique_for_bounds_a_call_that_the_store_never_saw():
    key = Key(unique_for=SECOND)
    key.start(key.new(flags=UNSEEN | COPIES))
    assert key.ask().action is Action.SKIP
    key.now += SECOND
    assert key.ask().action is Action.SEND


def test_a_run_with_no_hold_is_redelivered_until_its_result_is_saved():
    key = Key(unique_for=SECOND)
    call = key.send(flags=COPIES)
    key.now += 2 * SECOND
    key.start(call)
    key.end(call, unsaved=True)
    assert key.start(call, "again") is Action.RUN
    key.end(call, "again")
    assert key.start(call, "third") is Action.STALE


def test_a_child_that_is_being_killed_cannot_requeue_its_call():
    key = Key()
    call = key.send()
    key.start(call)
    key.end(call, linger=SECOND)
    key.end(call, final=False, sequel=call)
    assert key.ask().action is Action.SEND


def test_a_retry_revoked_before_its_run_has_ended_holds_nothing():
    key = Key()
    call = key.send()
    key.start(call)
    retry = call._replace(attempt=1)
    assert key.apply(rules.withdraw, retry, False).action is Action.DONE
    key.end(call, sequel=retry)
    assert key.ask().action is Action.SEND


def test_waiters_behind_a_first_run_come_back_within_its_own_length():
    key = Key()
    key.start(key.new(flags=TURN))
    key.now += 2 * SECOND
    for number in range(100):
        verdict = key.apply(rules.start, Run(str(number), key.new(flags=TURN), "worker", False))
        assert verdict.call.wake - key.now < 3 * SECOND


def test_one_quick_run_outweighs_a_slow_one_in_spacing_the_turns():
    key = Key()
    for length in (3 * SECOND, SECOND // 1000):
        call = key.new(flags=TURN)
        key.start(call)
        key.now += length
        assert key.start(key.new(flags=TURN), "waiter") is Action.PUT_OFF
        key.end(call)
    assert 0 < key.record.mean_run < SECOND // 100
