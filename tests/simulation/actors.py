"""Callers, workers and an operator, applying the real rules in the order that the package does."""

import itertools
from contextlib import suppress

from celery_unique import rules
from celery_unique.locks import RENEWALS_PER_LEASE, TICKS_PER_LEASE
from celery_unique.record import (
    COPIES,
    FOREIGN,
    SECOND,
    TURN,
    UNSEEN,
    Call,
    Run,
    decode_ticket,
    encode_ticket,
)
from celery_unique.rules import Action, Ending
from tests.simulation.scenario import LEASE, MILLISECOND, RETENTION
from tests.simulation.world import Crash, Message, NoReply

MAX_SEQUELS = 3  # Retries, requeues and follow-ups in one history.
RUN_TIMES = (5 * MILLISECOND, 100 * MILLISECOND, 100 * MILLISECOND, SECOND, 2 * LEASE)
PUT_OFF_FOR_STORE = LEASE // 6
RENEWAL = LEASE // RENEWALS_PER_LEASE
TICK = LEASE // TICKS_PER_LEASE
KILL_TIME = SECOND
ANY_ATTEMPT = 2**31
MAX_DOUBLES = 3  # In one history, or a call that is often put off would multiply without end.


class Actors:
    def __init__(self, world, scenario, referee):
        self.world, self.scenario, self.referee = world, scenario, referee
        self.policy, self.habits = scenario.policy, scenario.habits
        self._names = map(str, itertools.count(1))
        self._arguments = ""
        self._sequels = self._doubles = 0
        world.on_delivery = self.worker

    def caller(self, follows=None):
        yield
        world, habits, policy = self.world, self.habits, self.policy
        skew = follows.skew if follows else world.skew()
        name, now = next(self._names), world.now + skew
        if not (self._arguments and world.strikes(habits.repeat)):
            self._arguments = name
        flags = TURN if world.strikes(habits.wait) else 0
        countdown = 0 if flags else policy.debounce_for
        if follows or world.strikes(habits.countdown):
            countdown = self._countdown()
        expires = now + world.up_to(2 * LEASE) if world.strikes(habits.expire) else 0
        due = now + countdown
        call = Call(f"id{name}", name, now, due, due, flags | (COPIES if countdown else 0))
        if expires:
            call = call._replace(expires=expires)
        elif policy.debounce_for:
            call = call._replace(fingerprint=self._arguments)
        job = self.referee.calls(call, follows)
        try:
            if not follows and world.strikes(habits.ticketless):
                job.ticketless = True
                self._publish(Message(job, job, None, due if countdown else 0))
            elif flags & TURN:
                self._send(call, job)
            else:
                yield from self._dispatch(call, job, skew, follows.id if follows else "")
        except Crash:
            world.log("caller dies", job)
            job.unlucky = True
            return
        self.referee.returns(job)
        if world.strikes(habits.revoke):
            world.spawn(self.revoker(job.holder), world.up_to(LEASE), mortal=False)

    def _dispatch(self, call, job, skew, follows):
        world = self.world
        try:
            verdict = yield from world.update(skew, rules.call, call, follows)
        except NoReply:
            yield world.latency()
            wake = call.stamp if self.policy.debounce_for else call.wake
            self._send(call.flagged(UNSEEN | COPIES)._replace(wake=wake), job)
            return
        yield world.latency()
        if verdict.action is not Action.SKIP:
            if world.strikes(world.faults.refuse):
                job.unlucky = True
                if world.chance() < 0.3:
                    self._send(verdict.call, job)
                if verdict.action is Action.SEND:
                    yield from self._insist(skew, rules.withdraw, verdict.call, False)
                return
            self._send(verdict.call, job)
        if verdict.action is Action.SEND_FIRST:
            with suppress(NoReply):
                yield from world.update(skew, rules.replace, verdict.call)
        if verdict.overdue:
            stands = yield from self._heal(verdict.overdue, call, job, skew)
            if not stands and verdict.action is Action.SKIP:
                job.holder = job
                yield from self._dispatch(call, job, skew, follows)

    def _heal(self, overdue, call, job, skew):
        """Return false if the overdue call turns out to have been revoked."""
        world = self.world
        with suppress(NoReply):
            if self.referee.jobs[overdue.id].known_as_revoked:
                yield from world.update(skew, rules.withdraw, overdue, True)
                return False
            empty = world.drained_at <= world.now
            verdict = yield from world.update(skew, rules.resend, overdue, empty, call)
            if verdict.action is Action.SEND:
                yield world.latency()
                self._send(verdict.call, job)
        return True

    def revoker(self, job):
        yield
        if not job.ticketless and not job.result:
            gone = job.call._replace(attempt=ANY_ATTEMPT)
            yield from self._insist(self.world.skew(), rules.withdraw, gone, True)
            if self.world.chance() < 0.5:  # Celery's broadcast reaches the workers.
                job.known_as_revoked = job.unlucky = True

    def operator(self):
        yield
        record = self.world.record
        shown = {call.token for call in (record.waiting, record.owed, record.cooling) if call}
        shown.update(run.id for run in record.running)
        yield self.world.up_to(SECOND)
        yield from self._insist(0, rules.release, shown)

    def amnesia(self):
        yield
        self.world.log("the store forgets")
        self.referee.forgets()
        self.world.wipe()

    def worker(self, message):
        """One delivery, from the moment that its message is due."""
        world, job = self.world, message.job
        delivery = self.referee.delivery(f"run{next(self._names)}", message, world.skew())
        try:
            yield
            now = world.now + delivery.skew
            if message.ticket:
                call = decode_ticket(message.ticket).call
            else:
                call = self._issue_ticket(message, delivery.id, now)
                self.referee.receives(job)
            if 0 < call.expires <= now or job.known_as_revoked:
                self.referee.discards(job)
                self._in_background(delivery.skew, rules.withdraw, call, False)
                return
            delivery.acknowledged = not self.scenario.acks_late
            yield from self._execute(delivery, message, call)
            yield world.latency()
        except Crash:
            world.log("worker dies", delivery.id)
            self.referee.crashes(delivery)
            if not delivery.acknowledged:
                world.deliver(message, world.up_to(3 * LEASE))

    def _issue_ticket(self, message, token, now):
        made = message.job.call
        debounced = self.policy.debounce_for and not made.flags & TURN
        due = now + self.policy.debounce_for if debounced and not message.eta else now
        flags = FOREIGN | made.flags & TURN | (COPIES if message.eta or debounced else 0)
        call = Call(made.id, token, now, due, due, flags, expires=made.expires)
        return call._replace(fingerprint=token) if debounced else call

    def _execute(self, delivery, message, call):
        world, skew = self.world, delivery.skew
        run = Run(delivery.id, call, "worker", self.scenario.acks_late)
        try:
            verdict = yield from world.update(skew, rules.start, run)
        except NoReply:
            call = call._replace(
                flags=call.flags | COPIES, wake=world.now + skew + PUT_OFF_FOR_STORE
            )
            yield world.latency()
            self._send(call, message.arguments_of)
            self._in_background(skew, rules.end, run.call, run.id, Ending(final=False, sequel=call))
            return
        if verdict.action is Action.RUN:
            yield from self._run(delivery, message, call, verdict.call)
        elif verdict.action in (Action.PUT_OFF, Action.TWIN):
            yield world.latency()
            self._send(verdict.call, message.arguments_of)

    def _run(self, delivery, message, sent, call):
        """`sent` is the call as the message has it, and `call` as the verdict does."""
        world, habits, skew = self.world, self.habits, delivery.skew
        self.referee.begins(delivery, call)
        if self._has_sequel(habits.follow_up):
            world.spawn(self.caller(follows=delivery), mortal=False)
        duration = world.up_to(world.pick(RUN_TIMES))
        if world.now < world.down_until and world.chance() < 0.3:
            duration += world.down_until - world.now + SECOND  # It outlasts the store's outage.
        yield from self._hold(delivery, duration)
        if world.strikes(habits.kill):
            yield from self._kill(delivery, message, sent, call)
            return

        ending = Ending(succeeded=world.chance() < 0.8)
        if self._has_sequel(habits.retry):
            now = world.now + skew
            due = now + self._countdown()
            flags = call.flags | (COPIES if due > now else 0)
            retry = call._replace(attempt=call.attempt + 1, due=due, wake=due, flags=flags)
            self._send(retry, message.arguments_of)
            ending = Ending(sequel=retry)
            yield world.latency()
        elif self.scenario.acks_late and self._has_sequel(habits.requeue):
            ending = self._requeued(call, skew)
        self.referee.stops(delivery)
        self.referee.ends(delivery, ending)

        if ending.sequel or not self.scenario.stores_results:
            if not ending.sequel:
                delivery.job.result = "ignored"
            yield from self._end(delivery, call, ending)
            self._conclude(delivery, message, ending)
            return
        freed = yield from self._end(delivery, call, ending._replace(unsaved=True))
        yield world.latency()
        self.referee.saves(delivery)
        if not freed:
            yield from self._end(delivery, call, ending)

    def _kill(self, delivery, message, sent, call):
        """The parent ends the run, knowing only what the message says."""
        world, referee, skew = self.world, self.referee, delivery.skew
        timed_out = world.chance() < 0.6
        ending = Ending(final=timed_out)
        if self.scenario.acks_late and self._has_sequel(0.5):
            ending = self._requeued(sent, skew)
        referee.ends(delivery, ending)
        if not timed_out:
            referee.stops(delivery)
            yield from self._end(delivery, sent, ending)
            self._conclude(delivery, message, ending)
            return
        yield from self._end(delivery, sent, ending._replace(linger=KILL_TIME))
        self._conclude(delivery, message, ending)
        yield world.up_to(KILL_TIME // 2)
        referee.stops(delivery)
        if world.chance() < 0.5 and not delivery.job.slow_to_end:  # The signal unwinds the child.
            yield from self._end(delivery, call, self._requeued(call, skew))

    def _conclude(self, delivery, message, ending):
        delivery.acknowledged = True
        if not ending.sequel:
            self.referee.saves(delivery)
        elif ending.sequel.attempt == delivery.call.attempt:
            self.world.deliver(message)

    def _requeued(self, call, skew):
        return Ending(final=False, sequel=call._replace(wake=self.world.now + skew))

    def _hold(self, delivery, duration):
        world = self.world
        delivery.cut_off = duration > RENEWAL and world.strikes(world.faults.cut_off)
        stop, beat = world.now + duration, world.now + RENEWAL + world.up_to(TICK)
        while beat < stop and not delivery.cut_off:
            yield max(beat - world.now, 0)
            try:
                yield from world.update(delivery.skew, rules.renew, delivery.id, lands=True)
                beat = world.now + RENEWAL + world.up_to(TICK)
            except NoReply:
                beat = world.now + TICK
        yield max(stop - world.now, 0)

    def _end(self, delivery, call, ending):
        """Return whether this took the run out of the record."""
        world, delivery.ending = self.world, ending
        try:
            verdict = yield from world.update(delivery.skew, rules.end, call, delivery.id, ending)
        except NoReply:
            delivery.job.slow_to_end = True
            world.spawn(self._end_later(delivery, call), world.up_to(TICK))
            return False
        closing = any(run.id == delivery.id for run in world.record.running)
        return verdict.action is Action.DONE and not closing

    def _end_later(self, delivery, call):
        yield
        while True:
            with suppress(NoReply):
                ending = (call, delivery.id, delivery.ending)
                return (yield from self.world.update(delivery.skew, rules.end, *ending))
            yield TICK

    def _in_background(self, skew, rule, *arguments):
        def process():
            yield
            yield from self._insist(skew, rule, *arguments)

        self.world.spawn(process(), self.world.latency())

    def _insist(self, skew, rule, *arguments):
        while True:
            try:
                return (yield from self.world.update(skew, rule, *arguments))
            except NoReply:
                yield TICK

    def _has_sequel(self, share):
        granted = self._sequels < MAX_SEQUELS and self.world.strikes(share)
        self._sequels += bool(granted)
        return granted

    def _countdown(self):
        # The record outlasts only the messages that it hears of, and only for a retention.
        faults = self.scenario.faults
        unheard = faults.crash or faults.lose or faults.no_reply or faults.outage or faults.cut_off
        far = 3 * LEASE if unheard or self.policy.max_countdown < LEASE else 2 * RETENTION
        return self.world.pick((0, SECOND // 5, SECOND // 5, SECOND, 2 * LEASE, far))

    def _send(self, call, arguments_of):
        job = self.referee.jobs[call.id]
        message = Message(job, arguments_of, encode_ticket("key", call), call.wake)
        self._publish(message, expected=call.flags & COPIES)

    def _publish(self, message, expected=False):
        world, job = self.world, message.job
        if world.strikes(world.faults.lose):
            world.log("message lost", job)
            job.unlucky = True
            return
        world.deliver(message)
        if self._doubles < MAX_DOUBLES and world.strikes(world.faults.double):
            self._doubles += 1
            job.may_repeat |= not expected
            world.deliver(message, world.up_to(world.pick((MILLISECOND, LEASE, 4 * LEASE))))
