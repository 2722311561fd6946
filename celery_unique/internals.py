"""Everything that we use of Celery, kombu and Django that they do not document. Tests pin it."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any

_state: Any = import_module("celery.worker.state")
_VERSION = import_module("celery").VERSION[:3]


def check_arguments(task: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Raise Celery's own `TypeError` for wrong arguments. Return whether it would accept them."""
    if task.typing and not hasattr(task, "__header__"):
        return False
    if task.typing:
        task.__header__(*args, **kwargs)
    return True


def first_waiter(result: Any) -> Any:
    """Before 5.7, Celery wakes only the first object that waited for an id, even if it gave up."""
    if _VERSION < (5, 7) and result.backend.is_async and not result._cache:
        for waiting in result.backend._pending_results:
            if (first := waiting.get(result.id)) is not None:
                return first
    return result


def revoke(app: Any, producer: Any, task_id: str) -> None:
    """`app.control.revoke` takes two pooled connections at once, and so can wait for ever."""
    mailbox = app.control.mailbox(producer.connection)
    mailbox.producer_pool = None
    mailbox.abcast("revoke", {"task_id": task_id})


def reply(backend: Any, producer: Any, request: Any, state: str, result: Any) -> None:
    """Store a result on `rpc://`, whose own method would wait for another pooled connection."""
    producer.publish(
        backend._to_result(request.id, state, result, None, request),
        exchange=backend.exchange,
        routing_key=request.reply_to,
        correlation_id=request.id,
        serializer=backend.serializer,
        delivery_mode=backend.delivery_mode,
    )


def ignores_result(request: Any) -> bool:
    """Before 5.6.3, a worker follows the task's `ignore_result` whatever the message says."""
    return bool(request.ignore_result or (_VERSION < (5, 6, 3) and request.task.ignore_result))


def is_revoked(task_id: str) -> bool:
    """Whether this worker has been told to revoke the id."""
    return task_id in _state.revoked


def is_active(request: Any) -> bool:
    """Whether this worker's pool is executing the request."""
    return request in _state.active_requests


def forget(request: Any) -> None:
    """Take a request that will never run out of this worker's books."""
    _state.task_ready(request)


def redis_queue_length(channel: Any, queue: str) -> int:
    """A passive declaration overlooks `global_keyprefix`, and so finds no queue at all."""
    length: int = channel._size(queue)
    return length


def redis_unacknowledged(channel: Any) -> set[str]:
    """The task ids of the messages that workers have taken from Redis and not acknowledged."""
    entries = channel.client.hscan_iter(channel.global_keyprefix + channel.unacked_key)
    return {json.loads(raw)[0]["properties"].get("correlation_id") for _, raw in entries}


def in_django_transaction(connection: Any) -> bool:
    """Whether an `atomic` block is open, other than those that `TestCase` wraps a test in."""
    return not all(getattr(block, "_from_testcase", False) for block in connection.atomic_blocks)
