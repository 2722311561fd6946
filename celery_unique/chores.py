"""Work that must go on while the process is busy with something else."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from weakref import WeakSet

from celery_unique.errors import StoreError
from celery_unique.log import logger

#: Returns true once it need not be called again.
Chore = Callable[[], bool]


class Chores:
    """Calls each chore at every tick, in a thread that lives while there are any.

    Celery's timer will not do: it stops during a solo task and during a warm shutdown.
    """

    def __init__(self, tick: float) -> None:
        self._tick = tick
        self._running = False
        self._reset()
        _instances.add(self)

    def add(self, chore: Chore) -> None:
        with self._lock:
            self._chores[chore] = False
            if not self._running:
                threading.Thread(target=self._run, name="celery_unique", daemon=True).start()
                self._running = True

    def discard(self, chore: Chore) -> None:
        self._chores.pop(chore, None)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._chores: dict[Chore, bool] = {}
        self._running = False

    def _run(self) -> None:
        while True:
            time.sleep(self._tick)
            with self._lock:
                if not self._chores:
                    self._running = False
                    return
            for chore in self._chores.copy():
                # Taken out first, so that one which is added again meanwhile stays.
                done = self._chores.pop(chore, True)
                try:
                    done = done or chore()
                except StoreError:
                    pass  # The outage has been reported, and the next tick tries again.
                except Exception:
                    logger.exception("Could not update a lock; trying again")
                if not done:
                    self._chores[chore] = False


def _forget_parents_chores() -> None:
    for chores in _instances:
        chores._reset()


_instances: WeakSet[Chores] = WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parents_chores)
