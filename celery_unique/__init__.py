"""Unique and debounced Celery tasks."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from celery_unique.errors import (
    ConfigurationError,
    DuplicateTaskError,
    HolderLostError,
    PartialDispatchError,
    ResultUnavailableError,
    ScanUnsupportedError,
    StoreError,
    UniqueError,
    UnstableKeyError,
)

if TYPE_CHECKING:
    from celery_unique.results import UniqueResult
    from celery_unique.signals import lock_lost, lock_recovered, task_debounced, task_skipped
    from celery_unique.stores import Store
    from celery_unique.task import UniqueTask
    from celery_unique.views import Lock
else:
    # Every `celery` command and every pytest run imports this package, so the rest loads on use.
    _HOMES = {
        "Lock": "views",
        "Store": "stores",
        "UniqueResult": "results",
        "UniqueTask": "task",
        "lock_lost": "signals",
        "lock_recovered": "signals",
        "task_debounced": "signals",
        "task_skipped": "signals",
    }

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


__all__ = [
    "ConfigurationError",
    "DuplicateTaskError",
    "HolderLostError",
    "Lock",
    "PartialDispatchError",
    "ResultUnavailableError",
    "ScanUnsupportedError",
    "Store",
    "StoreError",
    "UniqueError",
    "UniqueResult",
    "UniqueTask",
    "UnstableKeyError",
    "lock_lost",
    "lock_recovered",
    "task_debounced",
    "task_skipped",
]
