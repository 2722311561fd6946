"""What follows when a verdict ends a call: its result, Celery's revoke, and our signal."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from celery_unique import internals, signals
from celery_unique.errors import HolderLostError
from celery_unique.guard import Guard
from celery_unique.record import FOREIGN, NAMED, SECOND, UNSEEN, Call, Record, Run
from celery_unique.results import best_effort, settle
from celery_unique.rules import Mode


def skipped(
    guard: Guard,
    key: str,
    call: Call,
    holder: Call,
    record: Record,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    from_holder: bool = False,
    producer: Any = None,
) -> None:
    """A call gave way to a holder."""
    own_id = call.id if _has_own_id(call, holder, record) else None
    if own_id:
        why = f"skipped: {holder.id} holds {key}"
        settle(guard, call, why, announce=not call.flags & FOREIGN, producer=producer)
    if guard.policy.mode is Mode.DEBOUNCE:
        signals.task_debounced.send(guard.task, key=key, task_id=own_id, successor_id=holder.id)
        return
    signals.task_skipped.send(
        guard.task,
        key=key,
        task_id=own_id,
        holder_id=holder.id,
        holder_age=0.0 if holder is record.cooling else max(call.stamp - holder.due, 0) / SECOND,
        from_holder=from_holder,
        args=args,
        kwargs=kwargs,
    )


def replaced(guard: Guard, key: str, old: Call, new: Call, producer: Any = None) -> None:
    """A newer debounced call took a pending one's place.

    The record is the guarantee, and the worker that drops the message stores REVOKED. What is done
    here only makes that known sooner, so a fast burst does not pay for it at every call.
    """
    if old.id != new.id:
        if old.wake <= new.stamp or guard.settlements.can_consume(1):  # A late message may be lost.
            settle(guard, old, f"debounced: replaced by {new.id}", producer=producer)
        # Workers remember a revoked id for hours, so one that may be used again is spared.
        if not old.flags & NAMED and guard.broadcasts.can_consume(1) and _can_broadcast(guard.app):
            with best_effort(f"revoke {old.id}"), guard.app.producer_or_acquire(producer) as sender:
                internals.revoke(guard.app, sender, old.id)
    signals.task_debounced.send(guard.task, key=key, task_id=old.id, successor_id=new.id)


def superseded(guard: Guard, key: str, call: Call, record: Record) -> bool:
    """A worker drops an outdated message. Return false if its task id now names a newer call."""
    held = record.calls
    dropped(guard, key, call, "a newer call replaced it")
    if call.flags & (UNSEEN | FOREIGN):  # No caller saw this happen.
        successor = held[0].id if held else None
        signals.task_debounced.send(guard.task, key=key, task_id=call.id, successor_id=successor)
    if any(newer.id == call.id for newer in held):
        return False
    settle(guard, call, "debounced: replaced by a newer call")
    return True


def dropped(guard: Guard, key: str, call: Call, reason: str) -> None:
    signals.message_dropped.send(guard.task, key=key, task_id=call.id, reason=reason)


def evicted(guard: Guard, key: str, run: Run, survivor: Call | None = None) -> None:
    """A run's lease was not renewed. `survivor` is the call that found it so."""
    reason = f"its worker, {run.worker}, stopped renewing the lease"
    if not run.redelivers and not (survivor and survivor.id == run.call.id):
        settle(guard, run.call, HolderLostError(f"The run was lost: {reason}."), announce=True)
    signals.lock_recovered.send(guard.task, key=key, task_id=run.call.id, reason=reason)


def _has_own_id(call: Call, holder: Call, record: Record) -> bool:
    """Whether the caller chose an id, and it names no call that is going to run."""
    return bool(call.flags & NAMED) and all(call.id != c.id for c in (holder, *record.calls))


def _can_broadcast(app: Any) -> bool:
    transport = app.pool.connection.transport
    return app.conf.worker_enable_remote_control and "fanout" in transport.implements.exchange_type
