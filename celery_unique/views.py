"""Records as an operator sees them. The task's methods and the CLI share this code."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime, timezone

from celery_unique import clock, keys, outcomes, rules
from celery_unique.errors import NewerFormatError
from celery_unique.guard import Guard
from celery_unique.locks import Locks
from celery_unique.log import logger, printable
from celery_unique.record import SECOND, Call, Record, Run
from celery_unique.rules import Action, Policy

STATES = (
    "waiting",
    "scheduled",
    "retrying",
    "running",
    "debouncing",
    "cooling down",
    "overdue",
    "lease lapsed",
)


@dataclass(frozen=True, slots=True)
class Lock:
    """A held key, described by its foremost holder: a run, else the call that is next."""

    key: str
    task: str
    task_id: str
    state: str
    call: Call = field(repr=False)
    run: Run | None = field(repr=False)
    record: Record = field(repr=False)

    @property
    def id(self) -> str | None:
        """The readable id, where the task chose one."""
        return self.call.label or None

    @property
    def worker(self) -> str | None:
        return self.run.worker if self.run else None

    @property
    def retries(self) -> int:
        return self.call.attempt

    @property
    def others(self) -> list[str]:
        """The ids of the key's other holders: runs beside this one, and calls behind it."""
        record = self.record
        calls = (
            *(run.call for run in record.running if not run.closing),
            record.owed,
            record.waiting,
        )
        return [call.id for call in calls if call and call is not self.call]

    @property
    def began(self) -> int:
        """`since`, in the record's microseconds."""
        return self.run.started if self.run else self.call.stamp

    @property
    def since(self) -> datetime:
        """When the run started, or else when the call was made."""
        return _moment(self.began)

    @property
    def due(self) -> datetime:
        """When the call is due; in a cooldown, when that ends."""
        return _moment(self.call.until if self.state == "cooling down" else self.call.due)


def get(locks: Locks, prefix: str, key: str, lease: int) -> Lock | None:
    record = locks.open(key, locks.store.get(key))
    return _view(key, keys.scope_of(prefix, key) or "", record, clock.now(), lease)


def scan(locks: Locks, prefix: str, lease: int) -> Iterator[Lock]:
    """Stream every held key under the prefix."""
    for key, raw in locks.store.scan(f"{prefix}:"):
        scope = keys.scope_of(prefix, key)
        if scope is None:
            continue
        try:
            record = locks.open(key, raw)
        except NewerFormatError as error:
            logger.warning("Left out %s: %s", printable(key), error)
            continue
        if lock := _view(key, scope, record, clock.now(), lease):
            yield lock


def release(
    locks: Locks, policy: Policy, lock: Lock, guard: Guard | None, keep_others: bool = False
) -> bool:
    """End the holds that `lock` shows, and no newer one. A queued message still runs."""
    record = lock.record
    shown = {lock.run.id if lock.run else lock.call.token}
    if not keep_others:
        shown.update(call.token for call in (record.waiting, record.owed, record.cooling) if call)
        shown.update(run.id for run in record.running)
    verdict = locks.apply(lock.key, policy, rules.release, shown, guess=record).verdict
    if guard:
        for run in verdict.dead:
            outcomes.evicted(guard, lock.key, run)
    return verdict.action is Action.DONE


def _view(key: str, scope: str, record: Record, now: int, lease: int) -> Lock | None:
    """Describe a record, or return `None` if nothing holds its key."""
    record, run = rules.current(record, now), None
    if record.running:
        runs = (run for run in record.running if not run.closing)
        run = max(runs, key=lambda run: run.lease > now, default=None)
    if run:
        call, state = run.call, "running" if now < run.lease else "lease lapsed"
    elif next_call := record.owed or record.waiting:
        call, state = next_call, _pending_state(next_call, now, lease)
    elif record.cooling:
        call, state = record.cooling, "cooling down"
    else:
        return None
    return Lock(key, call.task or scope, call.id, state, call, run, record)


def _pending_state(call: Call, now: int, lease: int) -> str:
    if now >= call.wake + lease:
        return "overdue"
    if call.attempt:
        return "retrying"
    if now >= call.due:
        return "waiting"
    return "debouncing" if call.fingerprint else "scheduled"


def _moment(time: int) -> datetime:
    return datetime.fromtimestamp(time / SECOND, timezone.utc)
