"""Play the worker: take each message as it falls due, through Celery's tracer and our handlers."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime, timedelta, timezone
from heapq import heappop, heappush
from importlib import import_module
from itertools import count
from typing import Any, NamedTuple
from unittest.mock import patch

from celery import signals as celery_signals
from celery.app.task import Context
from celery.canvas import Signature

from celery_unique import keys, signals, values
from celery_unique.contrib.testing.stand_ins import StillLocks, install, trace
from celery_unique.dispatch.order import prepare
from celery_unique.errors import UniqueError
from celery_unique.locks import RENEWALS_PER_LEASE
from celery_unique.record import SECOND
from celery_unique.rules import Ending
from celery_unique.task import UniqueTask
from celery_unique.views import Lock
from celery_unique.worker.arrival import Arrival
from celery_unique.worker.delivery import Delivery
from celery_unique.worker.request import Request, UniqueRequest

state: Any = import_module("celery.worker.state")
strategy: Any = import_module("celery.worker.strategy")

HOSTNAME = "unique_tasks@test"
MAX_AT_ONE_MOMENT = 10_000


class _Queued(NamedTuple):
    due: int
    number: int  # Keeps messages that are due together in the order sent.
    app: Any
    message: Any
    body: Any
    headers: dict[str, Any]

    @property
    def call(self) -> Signature[Any]:
        return _call(self.headers["task"], self.body[0], self.body[1])


class UniqueTasks:
    """Calls are listed as signatures, so they compare equal to `task.s(*args, **kwargs)`."""

    def __init__(self) -> None:
        #: The calls that were published. A retry, or a message that was put off, is not a new one.
        self.sent: list[Signature[Any]] = []
        #: The calls that gave way to a holder.
        self.skipped: list[Signature[Any]] = []
        #: Each start of a body, retries included.
        self.ran: list[Signature[Any]] = []
        self._locks = StillLocks(int(time.time()) * SECOND)
        self._queue: list[_Queued] = []  # A heap.
        self._numbers = count()
        self._leases: list[int] = []  # Those of the open `hold`s.
        self._current: _Queued | None = None
        self._failure: BaseException | None = None

    def __enter__(self) -> UniqueTasks:
        with ExitStack() as undo:
            install(undo, self._locks, self._post)
            for signal, receiver in (
                (signals.task_skipped, self._on_skipped),
                (signals.run_started, self._on_started),
                (celery_signals.task_failure, self._on_failure),
            ):
                signal.connect(receiver, weak=False, dispatch_uid=f"{id(self)}")
                undo.callback(signal.disconnect, dispatch_uid=f"{id(self)}")
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    @property
    def now(self) -> datetime:
        """The time on the clock, which moves only in `advance`."""
        return self._locks.moment(timezone.utc)

    def run_due(self, *, throw: bool = True) -> None:
        """Run what is due now. With `throw`, a task's final failure is raised here."""
        for _ in range(MAX_AT_ONE_MOMENT + len(self._queue)):
            if not self._queue or self._queue[0].due > self._locks.time:
                return
            self._current, self._failure = heappop(self._queue), None
            try:
                self._deliver(self._current)
            finally:
                self._current = None
            if throw and self._failure:
                raise self._failure
        raise UniqueError(f"{self.ran[-1].task} keeps being called with no countdown; add one.")

    def advance(self, by: float | timedelta, *, throw: bool = True) -> None:
        """Move the clock on by these seconds, running each call at the moment it falls due."""
        locks = self._locks
        end = locks.time + values.duration("advance", by, 0)
        self.run_due(throw=throw)
        while locks.time < end:
            renewals = (locks.time + lease // RENEWALS_PER_LEASE for lease in self._leases)
            locks.time = min([end, *renewals, *(queued.due for queued in self._queue[:1])])
            locks.by_hand.tick()
            self.run_due(throw=throw)

    @contextmanager
    def hold(self, task: Any, /, *args: Any, **kwargs: Any) -> Iterator[Lock]:
        """Within the block, another worker is running this call. It ends with no result."""
        if not isinstance(task, UniqueTask):
            raise TypeError(f"hold takes a task with base=UniqueTask, not {task!r}.")
        guard = task.unique_guard
        order = prepare(guard, args, kwargs, {"duplicates": "wait"})
        arrival = Arrival(keys.new_token(), order.key, order.call, None, ())
        request: Any = Context()
        request.hostname = HOSTNAME
        delivery = Delivery(guard, request, arrival)
        delivery.start()
        lock = task.get_lock(*args, **kwargs)
        if not delivery.admitted or lock is None:
            raise UniqueError(f"{task.name} cannot start on {order.key}; end its other hold first.")
        self._leases.append(guard.policy.lease)
        try:
            yield lock
        finally:
            self._leases.remove(guard.policy.lease)
            delivery.end(Ending())

    def _post(self, app: Any, message: Any) -> None:
        message.accept = {message.content_type}  # It was serialised a moment ago, by this process.
        body, headers = message.decode(), message.headers
        if "task" not in headers:
            if isinstance(body, dict) and body.get("method") == "revoke":
                self._revoke(body["arguments"]["task_id"])
            if not (isinstance(body, dict) and "task" in body):
                return  # An event, or remote control.
            body, headers, *_ = strategy.proto1_to_proto2(message, body)
        eta = headers.get("eta")
        due = round(datetime.fromisoformat(eta).timestamp() * SECOND) if eta else 0
        queued = _Queued(
            max(due, self._locks.time), next(self._numbers), app, message, body, headers
        )
        heappush(self._queue, queued)
        current = self._current
        if not current or any(current.headers[n] != headers[n] for n in ("id", "task")):
            self.sent.append(queued.call)

    def _revoke(self, ids: str | list[str]) -> None:
        for task_id in [ids] if isinstance(ids, str) else ids:
            state.revoked.add(task_id)
            self._undo.callback(state.revoked.discard, task_id)

    def _deliver(self, queued: _Queued) -> None:
        app, headers = queued.app, queued.headers
        task = app.tasks.get(headers["task"])
        if task is None:
            return  # Another service's task.

        def on_reject(logger: Any, errors: Any, requeue: bool) -> None:
            if requeue:
                heappush(self._queue, queued._replace(number=next(self._numbers)))

        unique = hasattr(task, "_unique_options")  # Celery's own tasks are left plain.
        request = (UniqueRequest if unique else Request)(
            queued.message,
            on_reject=on_reject,
            app=app,
            hostname=HOSTNAME,
            task=task,
            body=queued.body,
            headers=headers,
            decoded=True,
        )
        if request.expires and request.expires < self.now:
            self._revoke(request.id)
        request.expires = None  # Celery would compare it with the real clock.
        if request.revoked():
            return
        if not unique:
            self.ran.append(queued.call)
        request.on_accepted(0, time.monotonic())
        fields = request.request_dict
        # A cached tracer would go on calling a body that the test has since mocked.
        with patch.object(task, "__trace__", None):
            outcome = trace.trace_task_ret(
                task.name, request.id, fields, queued.body, None, None, app=app
            )
        request.on_success(outcome)
        self._locks.by_hand.tick()

    def _on_skipped(self, sender: Any, args: Any, kwargs: Any, **_: Any) -> None:
        self.skipped.append(_call(sender.name, args, kwargs))

    def _on_started(self, sender: Any, **_: Any) -> None:
        self.ran.append(_call(sender.name, sender.request.args, sender.request.kwargs))

    def _on_failure(self, task_id: str, exception: BaseException, **_: Any) -> None:
        if self._current and self._current.headers["id"] == task_id:
            self._failure = exception


def _call(name: str, args: Any, kwargs: Any) -> Signature[Any]:
    return Signature(name, tuple(args), dict(kwargs))
