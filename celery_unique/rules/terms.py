"""What the rules are told, and what they answer."""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple

from celery_unique.record import SECOND, Call, Record, Run


class Mode(Enum):
    FINISHED = "finished"
    PROCESSING = "processing"
    DEBOUNCE = "debounce"


class Policy(NamedTuple):
    """A task's options as the rules see them, in microseconds. 0 turns one off."""

    mode: Mode = Mode.FINISHED
    max_running: int = 1
    unique_for: int = 0
    cooldown: int = 0
    debounce_for: int = 0
    max_wait: int = 0
    lease: int = 30 * SECOND
    retention: int = 86_400 * SECOND
    max_countdown: int = 600 * SECOND  # Keeps our countdowns under the broker's timeouts.

    @property
    def heartbeat(self) -> int:
        """The longest that a live run goes unrenewed."""
        return self.lease // 3


class Action(Enum):
    SEND = auto()  # Publish `call`.
    SEND_FIRST = auto()  # Publish `call`, then apply `replace`.
    SKIP = auto()  # `holder` serves this call.
    RUN = auto()
    PUT_OFF = auto()  # Publish `call` again, to wake at its `wake`.
    TWIN = auto()  # The same, for a copy whose call is running elsewhere.
    STALE = auto()  # A copy of an attempt that has ended: drop it and touch no result.
    SUPERSEDED = auto()  # A newer debounced call runs in its place.
    DONE = auto()
    MISSING = auto()  # The record no longer has the hold in question.


class Verdict(NamedTuple):
    action: Action
    call: Call | None = None
    holder: Call | None = None
    overdue: Call | None = None  # Look for this call's message, then apply `resend`.
    replaced: tuple[Call, ...] = ()  # These will never run.
    dead: tuple[Run, ...] = ()  # These were evicted.


Decision = tuple[Record, Verdict]
