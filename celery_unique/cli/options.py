"""The options that several commands share, read as people type them."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import suppress
from functools import reduce
from typing import Any, TypeVar
from uuid import UUID

import click
from kombu.utils.json import loads

from celery_unique.cli import Failure
from celery_unique.cli.output import UNITS
from celery_unique.record import SECOND
from celery_unique.views import STATES

F = TypeVar("F", bound=Callable[..., Any])


def _option(*names: str, read: Callable[[str], Any], **settings: Any) -> Callable[[F], F]:
    def callback(ctx: click.Context, option: click.Parameter, text: str | None) -> Any:
        try:
            return None if text is None else read(text.strip())
        except ValueError as error:
            raise Failure(f"{names[0]} {error}.") from None

    return click.option(*names, callback=callback, **settings)


def _json(kind: type, example: str) -> Callable[[str], Any]:
    def read(text: str) -> Any:
        with suppress(ValueError, TypeError, AttributeError, ArithmeticError, RecursionError):
            if isinstance(value := loads(text), kind):
                return value
        raise ValueError(f"must be JSON such as '{example}', with text in double quotes")

    return read


def _readings(text: str) -> list[Any]:
    """Each value that would be shown as this text."""
    readings = []
    for read in (_json(object, ""), str, UUID):
        with suppress(ValueError):
            readings.append(read(text))
    return readings


def _states(text: str) -> set[str]:
    states = {re.sub("[-_]", " ", state.strip().lower()) for state in text.split(",")}
    if not states.issubset(STATES):
        raise ValueError(f"is {text!r}; use one or more of {', '.join(STATES)}")
    return states


def _duration(text: str) -> int:
    match = re.fullmatch(r"(\d{0,12}\.?\d{1,12}) *([dhms]?)", text.lower())
    if not match:
        raise ValueError(f"is {text!r}; give a time such as 90, 30s, 10m, 2h or 1d")
    return round(float(match[1]) * UNITS[match[2] or "s"] * SECOND)


def _seconds(text: str) -> float:
    if not (time := _duration(text)):
        raise ValueError("must be above zero")
    return time / SECOND


def _together(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    return lambda command: reduce(lambda inner, option: option(inner), reversed(options), command)


as_json = click.option("--json", "-j", "as_json", is_flag=True, help="Print JSON.")
timeout = _option(
    "--timeout",
    "-t",
    read=_seconds,
    default="1",
    metavar="TIME",
    help="Wait this long for workers.",
)
call = _together(
    _option("--args", "-a", read=_json(list, "[42]"), help="Positional arguments, as JSON."),
    _option("--kwargs", "-k", read=_json(dict, '{"id": 42}'), help="Keyword arguments, as JSON."),
    _option("--context", read=_readings, help="The value of unique_context at the call."),
    _option("--scope", read=str, help="The unique_scope that the call gave."),
)
filters = _together(
    _option("--task", read=str, metavar="PATTERN", help="A name, or a pattern such as 'mail.*'."),
    _option("--state", read=_states, help=f"With commas, any of: {', '.join(STATES)}."),
    _option("--older-than", read=_duration, metavar="TIME", help="Such as 30s, 10m, 2h or 1d."),
)
