"""One log line for each outcome."""

from __future__ import annotations

import logging
import time
from typing import Any

from celery_unique import signals
from celery_unique.record import SECOND

logger = logging.getLogger("celery_unique")

OLD_LEASES = 10  # A holder this many leases old is worth a warning, at most once in that time.
_warned_at: dict[str, float] = {}


def printable(text: object) -> str:
    """Keep users' text on one line and out of the terminal's control."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def _say(level: int, template: str, *values: object) -> None:
    if logger.isEnabledFor(level):
        logger.log(level, template, *map(printable, values))


def _on_skipped(
    sender: Any, key: str, holder_id: str, holder_age: float, from_holder: bool, **_: Any
) -> None:
    level, advice = logging.INFO, ""
    old = OLD_LEASES * sender.unique_guard.policy.lease / SECOND
    if from_holder:
        level = logging.WARNING
        advice = "; that run made this call itself, and a follow-up needs a countdown or an eta"
    elif holder_age > old and time.monotonic() > _warned_at.get(sender.name, -old) + old:
        _warned_at[sender.name] = time.monotonic()
        level = logging.WARNING
        advice = f" and is {holder_age:.0f} s old; `celery unique show {key}` says why"
    _say(level, "%s skipped: %s holds %s%s", sender.name, holder_id, key, advice)


def _on_debounced(sender: Any, key: str, task_id: str | None, successor_id: str, **_: Any) -> None:
    name = f"{sender.name}[{task_id}]" if task_id else sender.name
    _say(logging.INFO, "%s debounced: %s runs in its place on %s", name, successor_id, key)


def _on_put_off(
    sender: Any, key: str, task_id: str, countdown: float, reason: str, **_: Any
) -> None:
    template = "%s[%s] put off for %s s on %s: %s"
    _say(logging.INFO, template, sender.name, task_id, round(countdown, 3), key, reason)


def _on_dropped(sender: Any, key: str, task_id: str, reason: str, **_: Any) -> None:
    _say(logging.INFO, "%s[%s] dropped on %s: %s", sender.name, task_id, key, reason)


def _on_recovered(sender: Any, key: str, task_id: str, reason: str, **_: Any) -> None:
    _say(logging.WARNING, "%s[%s] recovered on %s: %s", sender.name, task_id, key, reason)


def _on_lost(sender: Any, key: str, task_id: str, **_: Any) -> None:
    template = "%s[%s] lost its hold on %s while running; another run may overlap it"
    _say(logging.WARNING, template, sender.name, task_id, key)


def _on_store_failed(sender: Any, error: Exception, first: bool, **_: Any) -> None:
    if first:
        _say(logging.ERROR, "The lock store failed: %s", error)


def _on_store_recovered(sender: Any, **_: Any) -> None:
    _say(logging.WARNING, "The lock store %s is back", sender)


signals.task_skipped.connect(_on_skipped, weak=False)
signals.task_debounced.connect(_on_debounced, weak=False)
signals.task_put_off.connect(_on_put_off, weak=False)
signals.message_dropped.connect(_on_dropped, weak=False)
signals.lock_recovered.connect(_on_recovered, weak=False)
signals.lock_lost.connect(_on_lost, weak=False)
signals.store_failed.connect(_on_store_failed, weak=False)
signals.store_recovered.connect(_on_store_recovered, weak=False)
