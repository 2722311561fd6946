"""The last call wins."""

from __future__ import annotations

from celery_unique.record import COPIES, SECOND, TURN, Call, Record
from celery_unique.rules import pending
from celery_unique.rules.expiry import is_stale, outlast, raise_floor
from celery_unique.rules.terms import Action, Decision, Mode, Policy, Verdict

MAX_ROUNDING = SECOND // 4


def propose(record: Record, now: int, policy: Policy, call: Call) -> Decision:
    """A debounced call arrives at the caller."""
    waiting = record.waiting
    ranks = [record.floor, *(c.rank for c in (waiting, record.owed) if c)]
    stamp = max([call.stamp, *(rank[0] + 1 for rank in ranks if rank)])
    if waiting and (joined := _join(waiting, call, stamp)):
        changed = record if joined is waiting else record._replace(waiting=joined)
        return changed, Verdict(Action.SKIP, holder=joined)
    call = _in_burst(call._replace(stamp=stamp), waiting, policy)
    wake = min(call.due, now + policy.max_countdown)
    call = call._replace(wake=wake, flags=call.flags | COPIES)
    if waiting:
        # Recording first would lose the pending call if this publish then failed.
        return record, Verdict(Action.SEND_FIRST, call)
    return record._replace(waiting=call), Verdict(Action.SEND, call)


def replace(record: Record, now: int, policy: Policy, call: Call) -> Decision:
    """A debounced call whose message exists takes the place of the pending one."""
    known = pending.find(record, call) or is_stale(record, call)
    if known or any(run.call.token == call.token for run in record.running):
        return record, Verdict(Action.DONE, call)  # A worker recorded it first.
    if is_superseded(record, now, policy, call):
        return record, Verdict(Action.SUPERSEDED, call, holder=record.waiting)
    waiting, owed = record.waiting, record.owed
    call = _in_burst(call, waiting, policy)
    if waiting and not owed and 0 < waiting.deadline <= call.stamp:
        waiting, owed = None, waiting
    record = raise_floor(record._replace(waiting=call, owed=owed), now, policy, call)
    if not waiting:
        return record, Verdict(Action.DONE, call)
    return outlast(record, now, policy, waiting), Verdict(Action.DONE, call, replaced=(waiting,))


def is_superseded(record: Record, now: int, policy: Policy, call: Call) -> bool:
    """Whether a newer call has taken this one's place."""
    if policy.mode is not Mode.DEBOUNCE or call.flags & TURN or pending.find(record, call):
        return False
    floor = record.floor
    # An identical call may have lifted this call's rank since its message was sent.
    rank = floor if floor and floor[1] == call.token else call.rank
    return bool(floor and rank < floor) or any(
        entry and entry.token != call.token and rank < entry.rank
        for entry in (record.waiting, record.owed)
    )


def shut_out(record: Record, now: int, policy: Policy, call: Call) -> Record:
    """A dropped call's copies must be dropped too, even if the newer call comes to nothing."""
    if record.floor and call.rank < record.floor:
        return record
    newer = next(c for c in (record.waiting, record.owed) if c and call.rank < c.rank)
    return raise_floor(record, now, policy, newer)


def overtake(
    record: Record, now: int, policy: Policy, call: Call
) -> tuple[Record, tuple[Call, ...]]:
    """A call starts, so no older one may. Return the pending calls that this ends."""
    older = tuple(c for c in (record.owed, record.waiting) if c and c.rank < call.rank)
    for entry in older:
        record = outlast(pending.rewrite(record, entry, None), now, policy, entry)
    return raise_floor(record, now, policy, call), older


def _in_burst(call: Call, waiting: Call | None, policy: Policy) -> Call:
    """Give the call the deadline of the burst that it continues or begins."""
    if not policy.max_wait or call.attempt:
        return call
    if waiting and call.stamp < waiting.deadline:
        deadline = waiting.deadline
    else:
        deadline = call.deadline or call.stamp + policy.max_wait
    return call._replace(deadline=deadline, due=min(call.due, deadline))


def _join(waiting: Call, call: Call, stamp: int) -> Call | None:
    """The pending call, moved to serve this one too; `None` if it cannot."""
    if not call.fingerprint or call.fingerprint != waiting.fingerprint:
        return None
    # Rounding up lets the next calls on a hot key get by with a read.
    rounding = min((call.due - call.stamp) // 50, MAX_ROUNDING)
    if call.due + 2 * rounding < waiting.due:
        return None
    due = min(call.due, waiting.deadline or call.due)
    if due <= waiting.due and call.stamp - waiting.stamp <= rounding:
        return waiting
    due = min(call.due + rounding, waiting.deadline or call.due + rounding)
    return waiting._replace(stamp=stamp, due=max(due, waiting.due))
