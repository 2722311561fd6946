"""Warn of a skip inside an open Django transaction. Binding a task imports this under Django."""

from __future__ import annotations

from typing import Any
from warnings import warn
from weakref import WeakSet

from django.conf import settings
from django.db import connections

from celery_unique import internals, signals

_warned: WeakSet[Any] = WeakSet()


def _on_skipped(sender: Any, **_: Any) -> None:
    if sender not in _warned and _in_transaction():
        _warned.add(sender)
        warn(
            f"{sender.name} was skipped inside an open transaction, so the call that holds its key "
            "may run before the commit and miss these changes; use delay_on_commit.",
            stacklevel=1,
        )


def _in_transaction() -> bool:
    return settings.configured and any(
        map(internals.in_django_transaction, connections.all(initialized_only=True))
    )


signals.task_skipped.connect(_on_skipped, weak=False)
