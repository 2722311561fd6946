"""What callers and operators do to a key."""

from __future__ import annotations

from collections.abc import Container

from celery_unique.record import COPIES, ROUTED, Call, Record
from celery_unique.rules import debouncing, pending
from celery_unique.rules.expiry import bury, is_stale
from celery_unique.rules.terms import Action, Decision, Mode, Policy, Verdict

PATIENCE = 10  # Leases to wait behind a queue that is not empty.
MAX_DOUBLINGS = 5


def call(record: Record, now: int, policy: Policy, new: Call, follows: str = "") -> Decision:
    """A call arrives. `follows` is the id of the run that is scheduling its own follow-up."""
    if record.waiting and record.waiting.token == new.token:
        return record, Verdict(Action.SEND, record.waiting)  # Our own write; its reply was lost.
    if policy.mode is Mode.DEBOUNCE:
        record, verdict = debouncing.propose(record, now, policy, new)
    else:
        record, verdict = admit(record, now, policy, new, follows)
    # Only a call that relies on a pending message, or whose burst waits for one, looks for it.
    for entry in (record.waiting, record.owed):
        relied_on = entry is record.owed or entry is verdict.holder
        if entry and relied_on and now >= next_look(entry, policy):
            looked = entry._replace(looked=now)
            return pending.rewrite(record, entry, looked), verdict._replace(overdue=looked)
    return record, verdict


def admit(record: Record, now: int, policy: Policy, new: Call, follows: str = "") -> Decision:
    """Skip a unique call in favour of a holder, or make it the holder."""
    if policy.mode is Mode.FINISHED:
        for run in record.running:
            if now < run.lease and not run.closing and run.id != follows:
                return record, Verdict(Action.SKIP, holder=run.call)
    waiting = record.waiting
    if waiting and (new.expires or not waiting.expires):
        return record, Verdict(Action.SKIP, holder=waiting)
    if record.cooling and not follows:
        return record, Verdict(Action.SKIP, holder=record.cooling)
    if policy.unique_for:
        new = new._replace(until=new.due + policy.unique_for)
    return Record(new, *record[1:]), Verdict(Action.SEND, new)


def resend(
    record: Record, now: int, policy: Policy, overdue: Call, queue_empty: bool, later: Call
) -> Decision:
    """Decide whether an overdue call needs another message, which the `later` call would send."""
    entry = pending.find(record, overdue)
    if not entry or entry.looked != overdue.looked or entry.wake != overdue.wake:
        return record, Verdict(Action.MISSING)
    if not queue_empty and now < entry.wake + PATIENCE * _wait(entry, policy):
        return record, Verdict(Action.DONE)
    copy = entry._replace(flags=entry.flags | COPIES, wake=now, resent=entry.resent + 1)
    if not queue_empty:  # Perhaps nobody reads that queue, so the copy goes the later call's way.
        copy = copy._replace(queue=later.queue, flags=copy.flags & ~ROUTED | later.flags & ROUTED)
    # The first message does not say that it has a copy, and the entry may be gone when it comes.
    record = bury(record, now, policy, copy._replace(attempt=copy.attempt - 1))
    return pending.rewrite(record, entry, copy), Verdict(Action.SEND, copy)


def withdraw(record: Record, now: int, policy: Policy, gone: Call, forbid: bool) -> Decision:
    """A call will not start. With `forbid`, a message that still carries it is dropped too."""
    entry = pending.find(record, gone)
    if entry:
        record = pending.rewrite(record, entry, None)
        if forbid:
            record = bury(record, now, policy, entry.flagged(COPIES))
        return record, Verdict(Action.DONE, entry)
    attempts = [run.call.attempt for run in record.running if run.call.token == gone.token]
    if is_stale(record, gone) or (attempts and (forbid or gone.attempt in attempts)):
        return record, Verdict(Action.STALE)
    if attempts:  # A retry, which the run that sent it must not record when it ends.
        return bury(record, now, policy, gone.flagged(COPIES)), Verdict(Action.DONE, gone)
    return record, Verdict(Action.MISSING)


def release(record: Record, now: int, policy: Policy, shown: Container[str]) -> Decision:
    """An operator ends the holds that were shown: runs by their id, the others by their token."""
    waiting, owed, cooling = (
        None if entry and entry.token in shown else entry
        for entry in (record.waiting, record.owed, record.cooling)
    )
    running = tuple(run for run in record.running if run.id not in shown)
    released = Record(waiting, running, owed, cooling, *record[4:])
    if released == record:
        return record, Verdict(Action.MISSING)
    dead = tuple(run for run in record.running if run.id in shown and run.lease <= now)
    return released, Verdict(Action.DONE, dead=dead)


def _wait(entry: Call, policy: Policy) -> int:
    # It doubles because a prefetched message leaves its queue empty too.
    return policy.lease << min(entry.resent, MAX_DOUBLINGS)


def next_look(entry: Call, policy: Policy) -> int:
    """When a pending call's message is next worth looking for."""
    return max(entry.wake + _wait(entry, policy), entry.looked + policy.lease)
