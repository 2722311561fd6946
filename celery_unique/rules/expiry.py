"""What time alone removes from a record, and what it must remember until then."""

from __future__ import annotations

from celery_unique.record import COPIES, EMPTY, TURN, Call, Ended, Record, Run
from celery_unique.rules.terms import Mode, Policy

MAX_ENDED = 16


def current(record: Record, now: int) -> Record:
    """Drop the holds that have run out. Every other rule is given a current record."""
    if record is EMPTY:
        return record
    waiting, owed = _unless_over(record.waiting, now), _unless_over(record.owed, now)
    running = record.running and tuple(run for run in record.running if _keeps_slot(run, now))
    cooling = record.cooling if record.cooling and now < record.cooling.until else None
    ended = record.ended if now < record.remember else ()
    if (waiting, running, owed, cooling, ended) == record[:5]:
        return record
    return Record(waiting, running, owed, cooling, ended, *record[5:])


def lifetime(record: Record, now: int, policy: Policy) -> int:
    """How long the store must keep the record; 0 if it can go."""
    end = max(record.remember, record.next_turn, record.cooling.until if record.cooling else 0)
    for call in (record.waiting, record.owed):
        if call:
            end = max(end, max(call.due, call.wake, now) + policy.retention)
    for run in record.running:
        # A dead run outlasts its lease, so that whoever comes next can settle its result.
        end = max(end, run.lease if run.closing else max(run.lease, now) + policy.retention)
    return max(end - now, 0)


def bury(record: Record, now: int, policy: Policy, call: Call) -> Record:
    """Remember an attempt that is over, if copies of it may still arrive."""
    if not call.flags & COPIES:
        return record
    ranked = policy.mode is Mode.DEBOUNCE and not call.flags & TURN
    if ranked:
        record = raise_floor(record, now, policy, call)
    newest = record.floor[1] if record.floor else None
    kept = [
        ended
        for ended in record.ended
        if ended.token == call.token or not ended.ranked or ended.token == newest
    ]
    if not any(ended.token == call.token and ended.attempt >= call.attempt for ended in kept):
        kept = [ended for ended in kept if ended.token != call.token]
        kept.append(Ended(call.token, call.attempt, ranked))
    return outlast(record._replace(ended=tuple(kept[-MAX_ENDED:])), now, policy, call)


def raise_floor(record: Record, now: int, policy: Policy, call: Call) -> Record:
    """From now on, no debounced call older than this one may enter the record."""
    if not record.floor or record.floor < call.rank:
        record = record._replace(floor=call.rank)
    return outlast(record, now, policy, call)


def outlast(record: Record, now: int, policy: Policy, call: Call) -> Record:
    """Keep `ended` and `floor` until this call's message must have come, however far off it is."""
    remember = max(now, call.wake) + policy.retention
    return record._replace(remember=remember) if remember > record.remember else record


def is_stale(record: Record, call: Call) -> bool:
    """Whether this attempt has ended, or a later one has taken over."""
    if any(ended.token == call.token and ended.attempt >= call.attempt for ended in record.ended):
        return True
    return any(held.token == call.token and held.attempt > call.attempt for held in record.calls)


def _unless_over(call: Call | None, now: int) -> Call | None:
    return None if call and (0 < call.until <= now or 0 < call.expires <= now) else call


def _keeps_slot(run: Run, now: int) -> bool:
    return not (0 < run.call.until <= now or (run.closing and run.lease <= now))
