"""The task class."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, ClassVar, ParamSpec, TypeVar

from celery import Task
from kombu.utils.imports import symbol_by_name

from celery_unique import binding, dispatch, views
from celery_unique.dispatch.order import read_call
from celery_unique.guard import Guard
from celery_unique.options import Options, Via, read_options
from celery_unique.results import UniqueResult
from celery_unique.rules import Mode
from celery_unique.runtime import Runtime
from celery_unique.spelling import OPTIONS
from celery_unique.worker import handlers
from celery_unique.worker.schedule import Schedule

P = ParamSpec("P")
R_co = TypeVar("R_co", covariant=True)
Duration = float | timedelta | None
Id = str | Sequence[str] | Callable[..., Any] | None

if TYPE_CHECKING:
    _Task = Task
else:

    class _Task(Task):
        def __class_getitem__(cls, _):
            return cls  # Celery's `base=` takes no generic alias.


class UniqueTask(_Task[P, R_co]):
    """A task whose calls do not pile up. Options are decorator arguments or class attributes."""

    #: "finished": the key is held while the call is queued, running or awaiting a retry, so a
    #: change made during the run is missed. "processing": it is held until the body starts.
    unique_until: str = "finished"

    #: What makes two calls the same: a parameter's name, a list of names, or a function of the
    #: task's arguments. By default, all the arguments. `()` makes one key for the task.
    unique_id: Id = None

    #: A hard bound on a hold, from when the call is due. It ends even a live run's hold, and
    #: recovery from a crash does not need it.
    unique_for: Duration = None

    #: Another store than the app's: a URL, a `Store`, or a function that returns one.
    unique_via: Via = None

    #: Tasks with one scope share keys. By default, the task's name.
    unique_scope: str | None = None

    #: Keep skipping for this long after a successful run; duplicates get its result.
    unique_cooldown: Duration = None

    #: "skip" returns the holder's result, "raise" raises `DuplicateTaskError`, and with "wait"
    #: every call runs, one at a time, in no promised order.
    duplicates: str = "skip"

    #: Run only the newest call, after this much quiet. A call's `countdown` or `eta` replaces it.
    debounce_for: Duration = None

    #: A burst is due at most this long after its first call.
    max_wait: Duration = None

    #: As `unique_id` and `unique_via`, for a debounced task.
    debounce_id: Id = None
    debounce_via: Via = None

    #: Runs of one key at once, for "processing", "wait" and debounce. `None` is no limit.
    max_running: int | None = 1

    _announces_start: ClassVar[bool] = False  # Takes over from `track_started`.
    _unique_options: ClassVar[Options]

    @classmethod
    def bind(cls, app: Any) -> Any:
        # Not `on_bound`, which subclasses override without calling `super`.
        super().bind(app)
        name = str(cls.name or cls.__name__)
        if cls.__module__.startswith("celery."):
            binding.leave_plain(cls, UniqueTask)
        elif cls.run is not Task.run:
            cls._unique_options = read_options(cls, UniqueTask, name, {})
            Runtime.of(app).join_scope(name, cls._unique_options)
            binding.fit(cls, UniqueTask, app)
        return app

    @cached_property
    def unique_guard(self) -> Guard:
        _ = self.app  # Binds the class, if nothing has yet.

        def publish(*args: Any, **options: Any) -> Any:
            # Looked up each time, since Sentry and test doubles replace it.
            return super(UniqueTask, self).apply_async(*args, **options)

        options = self._unique_options
        if own := {name: value for name, value in vars(self).items() if name in OPTIONS}:
            options = read_options(type(self), UniqueTask, self.name, own)
            Runtime.of(self.app).join_scope(self.name, options)
        return Guard(self, options, publish)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        self._reread(name)

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        self._reread(name)

    def _reread(self, changed: str) -> None:
        if changed in OPTIONS:
            vars(self).pop("unique_guard", None)
            with suppress(AttributeError):  # The pytest fixture keeps its own.
                del self.unique_guard

    def apply_async(
        self,
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        task_id: str | None = None,
        producer: Any = None,
        link: Any = None,
        link_error: Any = None,
        shadow: str | None = None,
        **options: Any,
    ) -> UniqueResult[R_co]:
        """Send the call unless another holds its key. Takes `duplicates` and `unique_scope` too."""
        if task_id or producer or link or link_error or shadow:
            named = {"task_id": task_id, "producer": producer, "shadow": shadow}
            named.update(link=link, link_error=link_error)
            options.update((name, value) for name, value in named.items() if value)
        guard = self.unique_guard
        if guard.app.conf["task_always_eager"]:
            _, scope = read_call(guard, args or (), kwargs or {}, options)
            guard.identify(args or (), kwargs or {}, scope, guard.context())
            return guard.publish(args, kwargs, **options)
        return dispatch.send(guard, args, kwargs, options)

    def apply_async_many(
        self, calls: Iterable[Sequence[Any] | Mapping[str, Any]], **options: Any
    ) -> list[UniqueResult[R_co]]:
        """Send many calls, each a tuple of arguments or a dict of keywords; one result for each."""
        # An override of `apply_async` must see each call, so they cannot share round trips.
        overridden = type(self).apply_async is not UniqueTask.apply_async
        one_by_one = overridden or self.app.conf.task_always_eager
        return dispatch.send_many(self.unique_guard, calls, options, one_by_one)

    def delay_on_commit(self, /, *args: P.args, **kwargs: P.kwargs) -> None:
        """Call `delay` once Django's current transaction commits."""
        _on_commit(partial(self.delay, *args, **kwargs))

    def apply_async_on_commit(self, *args: Any, **kwargs: Any) -> None:
        """Call `apply_async` once Django's current transaction commits."""
        _on_commit(partial(self.apply_async, *args, **kwargs))

    def lock_key(self, /, *args: P.args, **kwargs: P.kwargs) -> str:
        """The key of a call with these arguments."""
        return self.unique_guard.identify(args, kwargs, None, self.unique_guard.context())[0]

    def get_lock(self, /, *args: P.args, **kwargs: P.kwargs) -> views.Lock | None:
        """Who holds the key of a call with these arguments, if anyone does."""
        guard, key = self.unique_guard, self.lock_key(*args, **kwargs)
        return views.get(guard.locks, guard.settings.prefix, key, guard.policy.lease)

    def release_lock(self, /, *args: P.args, **kwargs: P.kwargs) -> bool:
        """Free that key, and return whether it was held. The holder's message still runs."""
        guard, lock = self.unique_guard, self.get_lock(*args, **kwargs)
        return lock is not None and views.release(guard.locks, guard.policy, lock, guard)

    def apply(self, *args: Any, **kwargs: Any) -> Any:
        result: Any = super().apply(*args, **kwargs)
        result.duplicate = False
        return result

    def replace(self, sig: Any) -> Any:
        handlers.end_before_replacement(self)
        return super().replace(sig)

    def AsyncResult(self, task_id: str, **kwargs: Any) -> UniqueResult[R_co]:
        return self._result_class(task_id, backend=self.backend, app=self.app, **kwargs)

    @cached_property
    def _result_class(self) -> type[UniqueResult[R_co]]:
        """Ours, with the methods of a mixin's, such as `AbortableTask`'s."""
        if super().AsyncResult.__func__ is Task.AsyncResult:  # type: ignore[attr-defined]
            return UniqueResult
        return type("UniqueResult", (UniqueResult, type(super().AsyncResult("sample"))), {})

    def start_strategy(self, app: Any, consumer: Any, **kwargs: Any) -> Any:
        from celery_unique.worker.request import UniqueRequest

        theirs = symbol_by_name(self.Request)
        if not issubclass(theirs, UniqueRequest):
            bases = (
                (UniqueRequest,) if issubclass(UniqueRequest, theirs) else (UniqueRequest, theirs)
            )
            self.Request = type("Request", bases, {})  # type: ignore[assignment]
        if self.unique_guard.policy.mode is Mode.DEBOUNCE:
            consumer = Schedule(self.unique_guard, consumer)
        return super().start_strategy(app, consumer, **kwargs)

    if TYPE_CHECKING:

        def delay(self, *args: P.args, **kwargs: P.kwargs) -> UniqueResult[R_co]: ...


def _on_commit(call: Callable[[], object]) -> None:
    from django.db import transaction

    transaction.on_commit(call)
