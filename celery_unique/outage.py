"""Notice that a store is down, say so once, and spare callers its timeout."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any, TypeVar

from celery_unique import signals
from celery_unique.errors import NotWrittenError, StoreError
from celery_unique.stores import Store

T = TypeVar("T")

MIN_PAUSE = 0.1


class Breaker:
    def __init__(self, store: Store, max_pause: float) -> None:
        self._store = store
        self._max_pause = max_pause
        self._problem: str | None = None
        self._pause = self._paused_until = 0.0

    def attempt(self, operation: Callable[..., T], args: tuple[Any, ...], insist: bool) -> T:
        """Run a store operation. Shortly after a failure, fail at once unless told to `insist`."""
        began = time.monotonic()
        if self._paused_until and not insist:
            if began < self._paused_until:
                refusal = NotWrittenError(self._problem)
                signals.store_failed.send(self._store, error=refusal, first=False)
                raise refusal
            self._paused_until = began + self._pause  # One thread probes; the others do not wait.
        try:
            answer = operation(*args)
        except StoreError as error:
            ended = time.monotonic()
            # A refusal is cheap to ask for again; a timeout is not.
            self._pause = min(max(3 * (ended - began), MIN_PAUSE), self._max_pause)
            self._paused_until = ended + self._pause
            first, self._problem = self._problem is None, str(error)
            signals.store_failed.send(self._store, error=error, first=first)
            raise
        self._paused_until = 0.0
        return answer

    def wrote(self) -> None:
        """Only a write ends an outage: a full or read-only store still answers reads."""
        if self._problem is not None:
            self._problem = None
            signals.store_recovered.send(self._store)
