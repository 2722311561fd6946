"""Records in this process's memory, for tests and in-process workers."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from celery_unique.stores.base import Store
from celery_unique.stores.per_process import PerProcess
from celery_unique.stores.urls import refuse_unknown

_SWEEP_INTERVAL = 60.0


class MemoryStore(Store):
    """A store that threads share, and processes do not. Records expire by `clock`."""

    def __init__(self, clock: Callable[[], float] = time.time, *, name: str | None = None) -> None:
        self._now = clock
        self._name = f"{id(self):x}" if name is None else name
        self._records: dict[str, tuple[bytes, float]] = {}
        # Re-entrant, since a signal handler or a finaliser may send a task in the middle of a swap.
        self._lock = PerProcess(threading.RLock)
        self._next_sweep = 0.0

    def swap(self, key: str, expected: bytes | None, new: bytes | None, ttl: float) -> bytes | None:
        with self._lock.get():
            held = self.get(key)
            if held == expected:
                if new is None:
                    self._records.pop(key, None)
                else:
                    self._records[key] = (new, self._now() + ttl)
                self._sweep()
            return held

    def get(self, key: str) -> bytes | None:
        record = self._records.get(key)
        return record[0] if record and record[1] > self._now() else None

    def scan(self, prefix: str) -> Iterator[tuple[str, bytes]]:
        for key in self._records.copy():
            if key.startswith(prefix) and (value := self.get(key)) is not None:
                yield key, value

    def _sweep(self) -> None:
        now = self._now()
        if now >= self._next_sweep:
            self._next_sweep = now + _SWEEP_INTERVAL
            self._records = {key: r for key, r in self._records.items() if r[1] > now}

    def __str__(self) -> str:
        return f"memory://{self._name} (process {os.getpid()})"


_shared: dict[str, MemoryStore] = {}


def from_url(url: str, options: dict[str, Any]) -> Store:
    refuse_unknown("memory", options, ())
    name = url.partition("://")[2].strip("/")
    return _shared.setdefault(name, MemoryStore(name=name))
