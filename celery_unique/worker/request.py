"""The worker's main process: renew leases, and cover the endings that a child cannot report."""

from __future__ import annotations

import weakref
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from billiard.einfo import ExceptionWithTraceback  # type: ignore[attr-defined]
from celery import signals as celery_signals
from celery.exceptions import Terminated, TimeLimitExceeded, WorkerLostError

from celery_unique import clock, internals, outcomes, rules, signals
from celery_unique.errors import HolderLostError
from celery_unique.guard import Guard
from celery_unique.locks import RENEWALS_PER_LEASE
from celery_unique.record import FOREIGN, HEADER, SECOND, Record, encode_ticket
from celery_unique.results import REVOKED_EVENT, best_effort, settle
from celery_unique.rules import Action, Ending
from celery_unique.worker.arrival import PROPERTY, Arrival, read_arrival
from celery_unique.worker.delivery import Dropped, PutOff, next_attempt, requeued

if TYPE_CHECKING:
    Request = Any  # The published stubs leave out most of it.
else:
    from celery.worker.request import Request

KILL_TIME = 2 * SECOND  # A hard time limit is reported before the child is killed.


class UniqueRequest(Request):  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.guard: Guard = self.task.unique_guard
        self.arrival: Arrival | None = read_arrival(self.guard, self)
        self._ending: Ending | None = None
        self._withdrawn = False
        self._renewed = 0.0
        fields = self.request_dict
        fields["properties"] = {**fields["properties"], PROPERTY: self.arrival}
        if self.arrival:
            if self.arrival.call.flags & FOREIGN:
                fields[HEADER] = encode_ticket(self.arrival.key, self.arrival.call)
            alive = weakref.ref(self)
            with suppress(Exception):  # A store that cannot be opened is reported from the pool.
                self.guard.locks.chores.add(
                    lambda: (request := alive()) is None or request._watch()
                )

    def revoked(self) -> bool:
        expired = self.expires and self.maybe_expire()
        # The key is freed first, so that whoever sees REVOKED can call again.
        if (expired or internals.is_revoked(self.id)) and self.withdraw() and expired:
            self._discard()  # A late copy must not overwrite its call's result.
            return True
        return bool(super().revoked())

    def terminate(self, *args: Any, **kwargs: Any) -> None:
        if self.time_start:
            self._end(Ending(), linger=self.guard.policy.lease)
        super().terminate(*args, **kwargs)

    def cancel(self, *args: Any, **kwargs: Any) -> None:
        if self.time_start:
            self._end(self._requeued(not self.acknowledged), linger=self.guard.policy.lease)
        lost = self.time_start and self.acknowledged
        super().cancel(*args, **kwargs)
        if lost and self.arrival:  # Celery stores RETRY, though nothing will be delivered again.
            error = HolderLostError("The run was cancelled as its worker shut down.")
            settle(self.guard, self.arrival.call, error, announce=True)

    def on_timeout(self, soft: bool, timeout: float) -> None:
        if not soft:
            self._end(self._timed_out(), linger=KILL_TIME)
        super().on_timeout(soft, timeout)

    def on_failure(self, exc_info: Any, *args: Any, **kwargs: Any) -> Any:
        error = exc_info.exception
        error = error.exc if isinstance(error, ExceptionWithTraceback) else error
        if isinstance(error, Dropped):
            self.send_event(REVOKED_EVENT[0], **REVOKED_EVENT[1])
        elif isinstance(error, PutOff):
            # No other state lets a monitor go back from "started".
            self.send_event("task-retried", exception=repr(error), traceback=None)
        elif kwargs.get("return_ok"):
            pass  # The child saw this ending, and has released the hold.
        elif isinstance(error, TimeLimitExceeded):
            self._end(self._timed_out(), linger=KILL_TIME)
        elif isinstance(error, (WorkerLostError, SystemExit, KeyboardInterrupt)):
            self._child_died()
        else:
            self._end(Ending(final=isinstance(error, Terminated)))
        return super().on_failure(exc_info, *args, **kwargs)

    def withdraw(self) -> bool:
        """Free the key of a call that will not start. Return whether this was a spare copy."""
        if self.arrival is None or self._withdrawn:
            return False
        self._withdrawn = True
        verdict = self._apply(rules.withdraw, self.arrival.call, False)
        return verdict is not None and verdict.action is Action.STALE

    def drop(self, record: Record) -> None:
        """Drop a debounced message that has been replaced, before it reaches the pool."""
        assert self.arrival
        if outcomes.superseded(self.guard, self.arrival.key, self.arrival.call, record):
            self.send_event(REVOKED_EVENT[0], **REVOKED_EVENT[1])
        self._discard()

    def _discard(self) -> None:
        self.acknowledge()
        internals.forget(self)

    def _watch(self) -> bool:
        assert self.arrival
        if internals.is_active(self):
            locks, policy = self.guard.locks, self.guard.policy
            now = clock.now()
            renewed = self._renewed or self.time_start * SECOND
            if self._ending is None and now - renewed >= policy.lease // RENEWALS_PER_LEASE:
                locks.apply(self.arrival.key, policy, rules.renew, self.arrival.run_id, insist=True)
                self._renewed = now
            return False
        if not self.time_start and internals.is_revoked(self.id):
            self.withdraw()  # Celery itself would notice only when the message is due.
        return bool(self._withdrawn or self.acknowledged)

    def _child_died(self) -> None:
        task, arrival = self.task, self.arrival
        if arrival is None:
            return
        ending = self._requeued(task.acks_late and task.reject_on_worker_lost)
        if getattr(task, "retry_on_worker_lost", False):
            retries, now = self.request_dict.get("retries") or 0, clock.now()
            if task.max_retries is None or retries < task.max_retries:
                due = now + round(task.default_retry_delay * SECOND)
                ending = Ending(sequel=next_attempt(arrival.call, now, due))
            else:
                ending = Ending(final=False)
        unforeseen = self._ending is None
        if self._end(ending) and unforeseen:
            reason = "the process that ran it died"
            signals.lock_recovered.send(task, key=arrival.key, task_id=self.id, reason=reason)

    def _timed_out(self) -> Ending:
        task = self.task
        acknowledged = getattr(task, "acks_on_timeout", task.acks_on_failure_or_timeout)
        return self._requeued(True) if task.acks_late and not acknowledged else Ending()

    def _requeued(self, comes_back: bool) -> Ending:
        if comes_back and self.arrival:
            return requeued(self.arrival.call, clock.now())
        return Ending(final=False)

    def _end(self, ending: Ending, linger: int = 0) -> bool:
        """Celery reports one death in several ways; the first decides. Return whether it held."""
        if self.arrival is None:
            return False
        self._ending = self._ending or ending
        call, run_id = self.arrival.call, self.arrival.run_id
        verdict = self._apply(rules.end, call, run_id, self._ending._replace(linger=linger))
        return verdict is not None and verdict.action is Action.DONE

    def _apply(self, rule: Any, *args: Any) -> rules.Verdict | None:
        assert self.arrival
        with best_effort(f"update {self.arrival.key}"):  # An exception here would stop the worker.
            return self.guard.locks.apply_soon(self.arrival.key, self.guard.policy, rule, *args)
        return None


def _on_revoked(sender: Any, request: Any, terminated: bool, **_: Any) -> None:
    """Covers a revoke by stamped header, which `UniqueRequest.revoked` cannot foresee."""
    arrival = (request.properties or {}).get(PROPERTY)
    guard = getattr(sender, "unique_guard", None)
    if arrival and guard and not terminated and not internals.is_revoked(request.id):
        guard.withdraw(arrival.key, arrival.call)


celery_signals.task_revoked.connect(_on_revoked, weak=False)
