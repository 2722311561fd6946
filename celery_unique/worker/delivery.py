"""One delivery of a message, in the process that runs the body: from its verdict to its end."""

from __future__ import annotations

import time
from contextvars import ContextVar
from typing import Any

from celery.exceptions import Ignore

from celery_unique import clock, outcomes, rules, signals
from celery_unique.errors import ConfigurationError, NotWrittenError, StoreError
from celery_unique.guard import Guard
from celery_unique.locks import RENEWALS_PER_LEASE
from celery_unique.log import logger, printable
from celery_unique.record import COPIES, EMPTY, FOREIGN, SECOND, TURN, UNSEEN, Call, Record, Run
from celery_unique.rules import Action, Ending, Verdict
from celery_unique.worker.arrival import Arrival
from celery_unique.worker.putting_off import put_off

current_delivery: ContextVar[Delivery | None] = ContextVar("current_delivery", default=None)


class Dropped(Ignore):
    """The call will not run. The main process reports it as revoked."""


class PutOff(Ignore):
    """The call went back to its queue. The main process reports it as retried."""


def next_attempt(call: Call, now: int, due: int) -> Call:
    flags = call.flags & ~(FOREIGN | UNSEEN) | (COPIES if due > now else 0)
    return call._replace(attempt=call.attempt + 1, due=due, wake=due, flags=flags)


def requeued(call: Call, now: int) -> Ending:
    """The ending of a delivery that the broker will make again."""
    return Ending(final=False, sequel=call._replace(wake=now))


class Delivery:
    def __init__(self, guard: Guard, request: Any, arrival: Arrival) -> None:
        self.guard = guard
        self.request = request
        self.run_id, self.key, self.call = arrival.run_id, arrival.key, arrival.call
        self.sequel: Call | None = None  # The retry that the body has published.
        self.admitted = self.enforced = self.entered = False
        self._arrival = arrival
        self._answer: Verdict | Exception = StoreError("the store was not asked")
        # The best guess at the record: what the caller wrote, and then what we did.
        self._record = EMPTY if self.call.flags & (TURN | FOREIGN) else Record(self.call)
        self._holding = self._freed = False
        self._renewed = 0
        self._ending: Ending | None = None

    def start(self) -> None:
        """Ask for a verdict. `enforce` acts on it, since a signal handler cannot stop a task."""
        guard = self.guard
        run = Run(self.run_id, self.call, self.request.hostname, bool(guard.task.acks_late))
        try:
            self._answer, self._record = guard.locks.apply(
                self.key, guard.policy, rules.start, run, guess=self._record
            )
        except Exception as error:
            self._answer = error
            return
        verdict = self._answer
        if verdict.action is Action.RUN and verdict.call:
            self.call, self.admitted = verdict.call, True
            self._holding = self._is_recorded()
            self._renewed = clock.now()
            guard.locks.chores.add(self._heartbeat)
        for dead in verdict.dead:
            outcomes.evicted(guard, self.key, dead, self.call)
        for old in verdict.replaced:
            outcomes.replaced(guard, self.key, old, self.call)

    def enforce(self) -> None:
        """Return if the body may run. Otherwise see to the message, and raise `Ignore`."""
        guard, warned = self.guard, False
        while not self.admitted:
            answer = self._answer
            if isinstance(answer, Verdict):
                self._drop_if_needless(answer)
                call, reason = answer.call or self.call, _REASONS[answer.action]
            elif not isinstance(answer, (StoreError, ConfigurationError)):
                raise answer
            elif isinstance(answer, StoreError) and guard.settings.on_store_error == "run":
                self._run_unguarded()
                break
            else:
                if isinstance(answer, ConfigurationError):
                    # Failing the call would let one misconfigured worker consume the whole queue.
                    logger.error("%s cannot start on this worker: %s", guard.task.name, answer)
                wake = clock.now() + min(guard.policy.lease // 6, guard.policy.max_countdown)
                call, reason = self.call.flagged(COPIES)._replace(wake=wake), str(answer)
            try:
                put_off(guard, self.request, self._arrival, call)
            except Exception as error:
                # The broker is often the store that failed. Keep the message, and retry both.
                if not warned:
                    what = printable(f"{guard.task.name}[{call.id}] ({type(error).__name__})")
                    logger.warning("Could not put off %s; keeping it and trying again", what)
                warned = True
                time.sleep(min(guard.policy.lease / SECOND / 12, 1))
                self.start()
            else:
                self._leave(call, reason)
        waited = max(clock.now() - self.call.due, 0) / SECOND
        signals.run_started.send(guard.task, key=self.key, task_id=self.call.id, waited=waited)

    def end(self, ending: Ending) -> None:
        """Release the hold. Only an ending that was `unsaved` can be followed by another."""
        earlier = self._ending
        if not self.admitted or (earlier and not earlier.unsaved):
            return
        if self.sequel:
            ending = ending._replace(sequel=self.sequel, final=True)
        self._ending = ending
        if earlier and earlier.succeeded == ending.succeeded and self._freed:
            return
        locks = self.guard.locks
        try:
            if self._apply_ending().action is Action.MISSING and not earlier:
                self._lose()
        except StoreError:
            locks.later(lambda: self._apply_ending(insist=True))
        finally:
            if not ending.unsaved or self._freed:
                locks.chores.discard(self._heartbeat)

    def _drop_if_needless(self, verdict: Verdict) -> None:
        guard, call, holder = self.guard, self.call, verdict.holder
        if verdict.action is Action.STALE:
            outcomes.dropped(guard, self.key, call, "its call has already ended")
            raise Ignore
        if verdict.action is Action.SKIP and holder:
            request = self.request
            outcomes.skipped(
                guard, self.key, call, holder, self._record, request.args, request.kwargs
            )
            raise Dropped(f"skipped: {holder.id} holds the key")
        if verdict.action is Action.SUPERSEDED:
            settled = outcomes.superseded(guard, self.key, call, self._record)
            raise (Dropped if settled else Ignore)("debounced: replaced by a newer call")

    def _leave(self, call: Call, reason: str) -> None:
        guard, answer = self.guard, self._answer
        now = clock.now()
        if isinstance(answer, StoreError) and not isinstance(answer, NotWrittenError):
            # If the start landed and only its reply was lost, undo it.
            undo = (self.call, self.run_id, requeued(call, call.wake))
            guard.locks.apply_soon(self.key, guard.policy, rules.end, *undo)
        countdown = max(call.wake - now, 0) / SECOND
        signals.task_put_off.send(
            guard.task, key=self.key, task_id=call.id, countdown=countdown, reason=reason
        )
        # A copy must not change the state that monitors show for the run that is under way.
        twin = isinstance(answer, Verdict) and answer.action is Action.TWIN
        raise (Ignore if twin else PutOff)(reason)

    def _run_unguarded(self) -> None:
        self.admitted = True
        # Its entry must not go on skipping calls once the store is back.
        self.guard.withdraw(self.key, self.call)

    def _heartbeat(self) -> bool:
        """Renew the lease. The main process does too, but only we can tell that it was lost."""
        locks, policy = self.guard.locks, self.guard.policy
        now = clock.now()
        if self._holding and now - self._renewed >= policy.lease // RENEWALS_PER_LEASE:
            verdict, record = locks.apply(
                self.key, policy, rules.renew, self.run_id, guess=self._record, insist=True
            )
            self._renewed = now
            if self._ending is None:
                self._record = record
                if verdict.action is Action.MISSING:
                    self._lose()
        return not self._holding or bool(self._ending and not self._ending.unsaved)

    def _apply_ending(self, insist: bool = False) -> Verdict:
        guard, ending = self.guard, (self.call, self.run_id, self._ending)
        verdict, self._record = guard.locks.apply(
            self.key, guard.policy, rules.end, *ending, guess=self._record, insist=insist
        )
        self._freed = verdict.action is Action.DONE and not self._is_recorded()
        return verdict

    def _is_recorded(self) -> bool:
        return any(run.id == self.run_id for run in self._record.running)

    def _lose(self) -> None:
        if self._holding:
            self._holding = False
            signals.lock_lost.send(self.guard.task, key=self.key, task_id=self.call.id)


_REASONS = {
    Action.PUT_OFF: "its turn has not come",
    Action.TWIN: "another copy of it is running",
}
