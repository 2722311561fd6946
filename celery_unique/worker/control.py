"""What a worker tells the CLI. Every `celery` command imports this, so it imports little."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from celery import signals

from celery_unique import internals
from celery_unique.errors import UniqueError
from celery_unique.record import HEADER

if TYPE_CHECKING:
    from collections.abc import Callable

    def inspect_command(**options: Any) -> Callable[[Any], Any]: ...  # The stubs leave it out.

else:
    from celery.worker.control import inspect_command

# Celery's own lists leave out rate-limited messages, and most debounced ones.
_received: WeakSet[Any] = WeakSet()


@inspect_command()
def unique_locks(state: Any) -> list[dict[str, Any]]:
    """List the unique keys that the running tasks hold."""
    return [
        {
            "key": request.arrival.key,
            "task": request.name,
            "task_id": request.id,
            "id": request.arrival.call.label or None,
            "time_start": request.time_start,
        }
        for request in list(_received)
        if internals.is_active(request) and getattr(request, "arrival", None)
    ]


@inspect_command(visible=False)
def unique_messages(state: Any) -> dict[str, list[str]]:
    """The queues that this worker reads, and the ids of the unique calls that it has."""
    consumer = state.consumer.task_consumer
    return {
        "queues": [queue.name for queue in consumer.queues] if consumer else [],
        "ids": [r.id for r in list(_received) if internals.is_active(r) or not r.acknowledged],
    }


@inspect_command(visible=False)
def unique_probe(state: Any, token: str) -> dict[str, Any]:
    """This worker's clock, and what each task finds where the doctor has left its mark."""
    now, tasks = time.time(), {}
    seen: dict[Any, dict[str, str]] = {}  # A dead store is waited for only once.
    for name, guard in guards_of(state.app).items():
        store = None
        try:
            store, prefix = guard.locks.store, guard.settings.prefix
            if store not in seen:
                mark = store.get(probe_key(prefix, token)) or b""
                seen[store] = {"store": str(store), "prefix": prefix, "mark": mark.hex()}
        except UniqueError as error:
            seen[store] = {"problem": str(error)}
        tasks[name] = seen[store]
    return {"time": now, "tasks": tasks}


def guards_of(app: Any) -> dict[str, Any]:
    """The guard of each unique task, by name."""
    tasks = sorted(app.tasks.items())
    return {name: task.unique_guard for name, task in tasks if hasattr(type(task), "unique_guard")}


def probe_key(prefix: str, token: str) -> str:
    return f"{prefix}:doctor-{token}"


def _on_received(request: Any, **_: Any) -> None:
    # Also where the task is a plain one on this worker, or its call would pass for an orphan.
    if HEADER in request.request_dict or getattr(request, "arrival", None):
        _received.add(request)


signals.task_received.connect(_on_received, weak=False)
