"""A read timeout for a driver that has none."""

from __future__ import annotations

import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_TICK = 0.25


class Watchdog:
    """Shuts down sockets that stay in use too long, from a thread that ends when none is in use."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._deadlines: dict[socket.socket, float] = {}
        self._watching = False

    @contextmanager
    def limit(self, descriptor: int, seconds: float) -> Iterator[None]:
        # A copy, since the driver may close its own and the number pass to some other socket.
        with socket.socket(fileno=socket.dup(descriptor)) as copy:
            try:
                with self._lock:
                    self._deadlines[copy] = time.monotonic() + seconds
                    if not self._watching:
                        threading.Thread(target=self._watch, daemon=True).start()
                        self._watching = True
                yield
            finally:
                with self._lock:
                    self._deadlines.pop(copy, None)

    def _watch(self) -> None:
        while True:
            time.sleep(_TICK)
            with self._lock:
                if not self._deadlines:
                    self._watching = False
                    return
                for copy, deadline in self._deadlines.items():
                    if time.monotonic() > deadline:
                        with suppress(OSError):
                            copy.shutdown(socket.SHUT_RDWR)
