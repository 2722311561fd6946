"""Read the values of options and settings as people write them."""

from __future__ import annotations

from contextlib import suppress
from datetime import timedelta
from typing import Any

from celery_unique.errors import ConfigurationError
from celery_unique.record import SECOND

MAX_SECONDS = 10 * 365 * 86_400


def duration(where: str, value: Any, shortest: float = 0.001) -> int:
    """Seconds, as a number or as text, or a `timedelta`; in microseconds."""
    with suppress(TypeError, ValueError, OverflowError):
        seconds = value.total_seconds() if isinstance(value, timedelta) else float(value)
        if shortest <= seconds <= MAX_SECONDS and not isinstance(value, bool):
            return round(seconds * SECOND)
    raise ConfigurationError(
        f"{where} is {value!r}; give seconds or a timedelta, from {shortest:g} s to ten years."
    )


def choice(where: str, value: Any, *choices: str) -> str:
    cleaned = value.strip().lower() if isinstance(value, str) else None
    if cleaned is None or cleaned not in choices:
        raise ConfigurationError(f"{where} is {value!r}; use {' or '.join(map(repr, choices))}.")
    return cleaned


def count(where: str, value: Any, most: int) -> int:
    with suppress(ValueError):
        if type(value) in (int, str) and 1 <= int(value) <= most:
            return int(value)
    raise ConfigurationError(f"{where} is {value!r}; give a whole number from 1 to {most}.")


def name(where: str, value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ConfigurationError(f"{where} is {value!r}; give a name, as text.")
    return value.strip()
