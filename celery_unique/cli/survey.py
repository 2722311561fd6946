"""What the broker and the workers know of some calls' messages."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from celery.app.routes import MapRoute

from celery_unique import internals
from celery_unique.cli.catalog import Found
from celery_unique.dispatch.healing import queue_length, queue_of

PATIENCE = 10  # Seconds, for a worker that is waiting for its store to time out.


class Survey:
    def __init__(self, app: Any, timeout: float) -> None:
        self.app = app
        self.timeout = timeout
        self.driver: str = app.connection_for_write().transport.driver_type
        self.unchecked: dict[str, None] = {}  # What could not be checked, each once.
        self.asked = False
        self.lengths: dict[str, int | None] = {}
        self.workers: dict[str, Any] = {}
        self.holders: dict[str, str] = {}  # Which worker has each task id.
        self.arrived: dict[str, float] = {}  # When each worker's last reply came.
        self._some_failed = False

    def look_for(self, targets: Iterable[Found]) -> None:
        """Count the queues before and after asking, so that a message on the move is seen."""
        queues = {queue.name: queue for queue in map(self.queue, targets) if queue}
        before = {name: queue_length(self.app, queue) for name, queue in queues.items()}
        self.workers = self.ask("unique_messages")
        self.holders = {id_: name for name, has in self.workers.items() for id_ in has["ids"]}
        for name, length in before.items():
            self.lengths[name] = queue_length(self.app, queues[name]) if length == 0 else length

    def ask(self, command: str, known: Sequence[str] = (), **arguments: Any) -> dict[str, Any]:
        """Each worker's reply. Workers that are `known` to be up are given longer."""
        replies, timeout = {}, self.timeout + (PATIENCE if known else 0)

        def collect(message: dict[str, Any]) -> None:
            for worker, reply in message.items():
                if "error" in reply:
                    self.unchecked[f"{worker} (it failed; see its log)"] = None
                    self._some_failed = True
                else:
                    replies[worker], self.arrived[worker] = reply, time.time()

        with self.checking("the workers"), self.app.connection_for_write() as broker:
            fanout = "fanout" in broker.transport.implements.exchange_type
            if not fanout or not self.app.conf.worker_enable_remote_control:
                self.unchecked["the workers (this app has no remote control)"] = None
                return {}
            broker.ensure_connection(max_retries=1, interval_start=0)
            how = {"connection": broker, "timeout": timeout, "callback": collect}
            self.app.control.broadcast(command, arguments, [*known] or None, reply=True, **how)
            self.asked = True
            if not replies:
                self.unchecked[f"the workers (none answered in {timeout:g}s)"] = None
        return replies

    def queue(self, found: Found) -> Any:
        """The queue of a holder that has yet to start, where it can be known."""
        lock, guard = found.lock, found.guard
        if not lock or not guard or lock.run or lock.state == "cooling down":
            return None
        by_name = all(isinstance(route, MapRoute) for route in self.app.amqp.routes)
        # Where the key ignores some arguments, the holder's may not be those that were given.
        by_arguments = found.arguments and not guard.options.identity.chosen
        if by_arguments or by_name or lock.call.queue:
            with self.checking("the task's route"):
                return queue_of(guard, lock.call, *found.arguments or ())
        return None

    def readers(self, queue: str) -> list[str]:
        return sorted(name for name, reply in self.workers.items() if queue in reply["queues"])

    def has_silent_reader(self, queue: str) -> bool:
        """Whether the broker counts a consumer that did not answer. Redis counts none."""
        if self.driver == "redis":
            return False
        with self.checking("the broker"), self.app.connection_for_write() as broker:
            consumers: int = broker.default_channel.queue_declare(queue, passive=True)[2]
            return consumers > len(self.readers(queue))
        return True

    def may_be_taken(self, task_id: str, queue: str) -> bool:
        """Whether a worker that did not answer may have the message."""
        with self.checking("the broker"):
            unacknowledged = self.driver == "redis" and task_id in self._unacknowledged
            return unacknowledged or self._some_failed or self.has_silent_reader(queue)
        return True

    @contextmanager
    def checking(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Its text may hold a password.
            self.unchecked[f"{what} ({type(error).__name__})"] = None

    @cached_property
    def _unacknowledged(self) -> set[str]:
        with self.app.connection_for_write() as broker:
            return internals.redis_unacknowledged(broker.default_channel)
