"""Keep a forked child off its parent's connections and locks."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class PerProcess(Generic[T]):
    """A value made on first use in each process.

    It compares process ids because servers that fork in C, such as uWSGI, skip Python's fork hooks.
    """

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._by_pid: dict[int, T] = {}
        # Never dropped: a finaliser could say goodbye on a socket that the parent still uses.
        self._inherited: list[T | None] = []

    def get(self) -> T:
        pid = os.getpid()
        value = self._by_pid.get(pid)
        if value is None:
            value = self._by_pid.setdefault(pid, self._make())
            self._inherited += [self._by_pid.pop(p, None) for p in list(self._by_pid) if p != pid]
        return value

    def pop(self) -> T | None:
        """Forget this process's value, and return it if there was one."""
        return self._by_pid.pop(os.getpid(), None)
