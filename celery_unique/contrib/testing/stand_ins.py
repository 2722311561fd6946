"""A broker, a result backend and locks that live in one test, and putting them into every app.

This is the one place that patches Celery: apps keep their connections, and offer no way to swap
them for a while.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from datetime import datetime, tzinfo
from functools import partial
from importlib import import_module
from queue import Empty
from typing import Any
from unittest.mock import patch

from celery import Celery, Task
from celery.app.amqp import AMQP
from celery.app.utils import Settings
from kombu import Connection
from kombu.pools import ProducerPool

from celery_unique import clock
from celery_unique.errors import ResultUnavailableError
from celery_unique.locks import Locks
from celery_unique.record import SECOND
from celery_unique.rules import Policy
from celery_unique.runtime import Runtime
from celery_unique.stores.memory import MemoryStore
from celery_unique.task import UniqueTask

# The published stubs leave out most of these.
backends: Any = import_module("celery.backends.base")
trace: Any = import_module("celery.app.trace")
virtual: Any = import_module("kombu.transport.virtual")

Post = Callable[[Any, Any], None]  # Takes an app, and a message that it published.


class StillLocks(Locks):
    """Locks in memory, on a clock that stands still until `time` is set."""

    def __init__(self, time: int) -> None:
        self.time = time
        super().__init__(MemoryStore(lambda: self.time / SECOND), Policy().lease)
        self.chores = self.by_hand = _ChoresByHand()  # type: ignore[assignment]

    def moment(self, zone: tzinfo) -> datetime:
        return datetime.fromtimestamp(self.time / SECOND, zone)


class _ChoresByHand(set[Callable[[], bool]]):
    def tick(self) -> None:
        self.difference_update([chore for chore in self.copy() if chore()])


class _Channel(virtual.Channel):  # type: ignore[misc]
    def basic_publish(self, message: Any, exchange: str, routing_key: str, **_: Any) -> None:
        self._inplace_augment_message(message, exchange, routing_key)
        self.connection.client.transport_options["post"](self.Message(message, channel=self))

    def _get(self, queue: str, timeout: float | None = None) -> Any:
        raise Empty  # No worker answers remote control.

    def _purge(self, queue: str) -> int:
        return 0

    def _size(self, queue: str) -> int:
        return 1  # No message is ever lost here, and an empty queue would suggest that one was.


class _Transport(virtual.Transport):  # type: ignore[misc]
    Channel = _Channel
    driver_type = driver_name = "memory"


class _Results(backends.KeyValueStoreBackend):  # type: ignore[misc]
    implements_incr = True

    def __init__(self, app: Any) -> None:
        super().__init__(app=app)
        self._values: dict[bytes, Any] = {}

    def get(self, key: bytes) -> Any:
        return self._values.get(key)

    def set(self, key: bytes, value: Any) -> None:
        self._values[key] = value

    def delete(self, key: bytes) -> None:
        self._values.pop(key, None)

    def incr(self, key: bytes) -> Any:
        self._values[key] = self._values.get(key, 0) + 1
        return self._values[key]

    def wait_for(self, task_id: str, *args: Any, **kwargs: Any) -> Any:
        if self.get_state(task_id) not in self.READY_STATES:
            raise ResultUnavailableError(
                f"{task_id} has no result yet, and nothing runs while the test waits; "
                "call run_due() or advance(seconds) first."
            )
        return super().wait_for(task_id, *args, **kwargs)


class _Fresh:
    """An attribute made anew for each object, which hides the value that the object has cached."""

    def __init__(self, make: Callable[[Any], Any]) -> None:
        self._make = make
        self._values: dict[Any, Any] = {}

    def __get__(self, owner: Any, cls: type | None = None) -> Any:
        if owner is not None and owner not in self._values:
            self._values[owner] = self._make(owner)
        return self if owner is None else self._values[owner]

    def __set__(self, owner: Any, value: Any) -> None:
        self._values[owner] = value

    def __delete__(self, owner: Any) -> None:
        self._values.pop(owner, None)


def install(undo: ExitStack, locks: StillLocks, post: Post) -> None:
    def replace(cls: object, name: str, value: Any) -> None:
        undo.enter_context(patch.object(cls, name, value, create=True))

    def connect(app: Any, *_: Any, **__: Any) -> Any:
        transport: Any = _Transport
        return Connection(transport=transport, transport_options={"post": partial(post, app)})

    def never_eager(conf: Any, name: str, read: Any = Settings.__getitem__) -> Any:
        return name != "task_always_eager" and read(conf, name)

    replace(Runtime, "stand_in", locks)
    replace(clock, "now", lambda: locks.time)
    replace(Celery, "connection_for_read", connect)
    replace(Celery, "connection_for_write", connect)
    replace(Celery, "now", lambda app: locks.moment(app.timezone))
    replace(Celery, "pool", _Fresh(lambda app: connect(app).Pool(None)))
    replace(AMQP, "producer_pool", _Fresh(lambda amqp: ProducerPool(amqp.app.pool, limit=None)))
    replace(Celery, "backend", _Fresh(_Results))
    replace(Settings, "__getitem__", never_eager)
    # These remember the connections above.
    for cls, name in ((Celery, "control"), (Runtime, "settings"), (UniqueTask, "unique_guard")):
        replace(cls, name, _Fresh(vars(cls)[name].func))
    # As in a worker, a task's own `__call__` keeps its request when it calls `super`.
    replace(Task, "__call__", Task.__call__)
    replace(Task, "_stackprotected", getattr(Task, "_stackprotected", False))
    undo.enter_context(patch.dict(trace._patched))
    trace._install_stack_protection()
