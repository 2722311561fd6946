"""Reuse idle connections, with no limit on their number and no lock."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from celery_unique.stores.per_process import PerProcess

T = TypeVar("T")


class Connections:
    """As many connections as there are callers at once, reused last in, first out.

    The drivers' own pools cost about as much as a round trip, or cap the callers, or both.
    `stale` are the errors of a connection whose server has restarted or been demoted.
    """

    def __init__(
        self,
        connect: Callable[[], Any],
        disconnect: Callable[[Any], object],
        stale: tuple[type[Exception], ...],
    ) -> None:
        self._connect = connect
        self._disconnect = disconnect
        self._stale = stale
        self._idle: PerProcess[list[Any]] = PerProcess(list)

    def use(self, action: Callable[..., T], *args: Any) -> T:
        """Call `action(connection, *args)`, and again on a new connection if that one was stale."""
        idle = self._idle.get()
        try:
            connection = idle.pop()
        except IndexError:
            connection = None
        while True:
            reused = connection is not None
            connection = connection if reused else self._connect()
            try:
                result = action(connection, *args)
            except BaseException as error:
                # A reply may be on its way, and the next caller would take it for its own.
                self._disconnect(connection)
                self.close()  # Whatever broke this one has probably broken the idle ones.
                if not (reused and isinstance(error, self._stale)):
                    raise
                connection = None
            else:
                idle.append(connection)
                return result

    def close(self) -> None:
        idle = self._idle.get()
        while True:
            try:
                connection = idle.pop()
            except IndexError:
                return
            self._disconnect(connection)
