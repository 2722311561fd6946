"""Look for an overdue message, and send it again if it seems lost."""

from __future__ import annotations

from contextlib import suppress
from datetime import datetime, timezone
from typing import Any

from celery import states
from kombu.exceptions import ChannelError

from celery_unique import internals, results, rules, signals
from celery_unique.dispatch.order import Order
from celery_unique.errors import StoreError
from celery_unique.guard import Guard
from celery_unique.publishing import with_ticket
from celery_unique.record import IGNORED, NAMED, ROUTED, SECOND, Call
from celery_unique.rules import Action

# The copy is the holder's call with this call's arguments, so these stay behind.
_OWN_OPTIONS = ("countdown", "eta", "reply_to")


def heal(order: Order, overdue: Call) -> bool:
    """Return false if the overdue call has lost its hold instead, so the key is now free."""
    guard, key = order.guard, order.key
    with suppress(StoreError):
        if state := _final_state(guard, overdue):
            verdict, _ = guard.locks.apply(key, guard.policy, rules.withdraw, overdue, True)
            if verdict.action is Action.DONE:
                reason = f"it had ended {state} without freeing its key"
                signals.lock_recovered.send(guard.task, key=key, task_id=overdue.id, reason=reason)
            return False
        queue = queue_of(guard, overdue, order.args, order.kwargs)
        empty = queue_length(guard.app, queue) == 0
        verdict, _ = guard.locks.apply(key, guard.policy, rules.resend, overdue, empty, order.call)
        if verdict.action is Action.SEND and verdict.call:
            if overdue.task != order.call.task:
                # Another task in the scope cannot stand in. The message, if there is one, runs.
                guard.locks.apply(key, guard.policy, rules.withdraw, overdue, False)
                return False
            _send_copy(order, verdict.call, queue if empty else None)
            reason = "its message was overdue, so it was sent again"
            signals.lock_recovered.send(guard.task, key=key, task_id=overdue.id, reason=reason)
    return True


def queue_of(guard: Guard, call: Call, args: Any = (), kwargs: Any = None) -> Any:
    """The `kombu.Queue` that a call's message went to, or `None` if that is not known."""
    task = guard.app.tasks.get(call.task, guard.task)
    named = {"queue": call.queue or getattr(task, "queue", None)}
    by_exchange = getattr(task, "exchange", None) or getattr(task, "routing_key", None)
    if not named["queue"] and (by_exchange or call.flags & ROUTED):
        return None
    return guard.app.amqp.router.route(named, task.name, args, kwargs, task).get("queue")


def queue_length(app: Any, queue: Any) -> int | None:
    """How many messages wait in a queue, or `None` if the broker does not say."""
    if queue is None:  # The route names only an exchange.
        return None
    with results.best_effort(f"count the queue {queue.name}"), app.connection_for_write() as broker:
        broker.ensure_connection(max_retries=1, interval_start=0)
        if broker.transport.driver_type == "redis":
            return internals.redis_queue_length(broker.default_channel, queue.name)
        try:
            length: int = broker.default_channel.queue_declare(queue.name, passive=True)[1]
        except ChannelError:
            return 0  # The queue does not exist.
        return length
    return None


def _final_state(guard: Guard, call: Call) -> str | None:
    """How a call ended behind our back: revoked by its id, or taken by a worker of another kind."""
    # An id that the caller chose may show the state of an earlier call.
    with results.best_effort(f"read the result of {call.id}"):
        state = None if call.flags & NAMED else results.state_of(guard, call)
        return state if state in states.READY_STATES else None
    return None


def _send_copy(order: Order, copy: Call, queue: Any) -> None:
    options = {name: value for name, value in order.options.items() if name not in _OWN_OPTIONS}
    options.update(
        retries=copy.attempt,
        ignore_result=bool(copy.flags & IGNORED),
        expires=datetime.fromtimestamp(copy.expires / SECOND, timezone.utc)
        if copy.expires
        else None,
        reply_to=copy.reply_to or None,
        add_to_parent=False,
    )
    if queue is not None:
        options["queue"] = queue
    order.guard.publish(order.args, order.kwargs, **with_ticket(options, order.key, copy))
