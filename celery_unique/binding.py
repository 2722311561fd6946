"""Fit a task's class when it is bound, so that no override or mixin can lose the guarantees."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import wraps
from importlib import import_module
from typing import Any
from warnings import warn

from celery import Task
from kombu.utils.imports import symbol_by_name

from celery_unique.runtime import Runtime
from celery_unique.worker import control, handlers  # noqa: F401 - `control` registers commands.

_ENDING_HOOKS = ("on_success", "on_failure", "after_return")


def fit(cls: Any, ours: type, app: Any) -> None:
    """`ours` is `UniqueTask`. Celery may bind a class several times."""
    if "_has_own_call" not in vars(cls):
        cls._has_own_call = _overrides(cls, "__call__")
        cls._has_ending_hooks = any(_overrides(cls, hook) for hook in _ENDING_HOOKS)
        _surround(cls, "before_start", handlers.before_start)
        _surround(cls, "__call__", handlers.call)
        _warn_of_dropped_base(cls, ours, app)
    if cls.track_started:
        cls._announces_start, cls.track_started = True, False
    if "django.db" in sys.modules:
        import_module("celery_unique.contrib.django")


def leave_plain(cls: Any, ours: Any) -> None:
    """For Celery's own tasks, which get our class when it is the app's `task_cls`."""
    for name in ("apply_async", "start_strategy"):
        setattr(cls, name, getattr(super(ours, cls), name))


def _overrides(cls: type, name: str) -> bool:
    return any(name in vars(base) for base in cls.__mro__ if base not in Task.__mro__)


def _surround(cls: Any, name: str, outer: Callable[..., Any]) -> None:
    """Put `outer` around the method, outside every override of it."""
    own = vars(cls).get(name)

    @wraps(getattr(cls, name))
    def method(task: Any, /, *args: Any, **kwargs: Any) -> Any:
        if own is None:
            inner = getattr(super(cls, task), name)
        else:
            inner = own.__get__(task, cls) if hasattr(own, "__get__") else own
        return outer(task, inner, *args, **kwargs)

    setattr(cls, name, method)


def _warn_of_dropped_base(cls: type, ours: type, app: Any) -> None:
    # Celery derives `app.Task` from `task_cls`, unless the user assigned a class to it.
    configured = symbol_by_name(app.task_cls)
    derived = app.Task.__bases__ == (configured,) and app.Task.__name__ == "Task"
    dropped = [
        base
        for base in app.Task.__mro__[derived:]
        if not base.__module__.startswith("celery.") and not issubclass(cls, base)
    ]
    runtime = Runtime.of(app)
    if dropped and not runtime.warned_of_base:
        runtime.warned_of_base = True
        name = dropped[0].__name__
        warn(
            f"base={ours.__name__} leaves out this app's own task class, {name}. To keep it, "
            f"write `class Unique{name}({ours.__name__}, {name}): pass` and use that as the base.",
            stacklevel=2,
        )
