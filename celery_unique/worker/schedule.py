"""Keep debounced messages until they are due, and drop those that are replaced meanwhile.

In Celery's timer each replaced message would stay in memory, and then delay the one that counts.
Here a key has one timer entry, however many messages come and go.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from celery_unique import clock, rules
from celery_unique.errors import UniqueError
from celery_unique.guard import Guard
from celery_unique.record import FOREIGN, TURN
from celery_unique.rules import Action

SWEEP_DELAY = 0.05
# At which sweeps a key is looked at, from its last message. One look may be too early, since a
# successor is published before it is recorded, and may go to another worker.
LOOKS = (1, 4, 16, 64)


class _Held(NamedTuple):
    eta: float
    release: Callable[..., Any]
    args: tuple[Any, ...]  # The request comes first.


@dataclass
class _Slot:
    held: list[_Held] = field(default_factory=list)
    eta: float = float("inf")
    entry: Any = None
    shown: list[Any] = field(default_factory=list)  # What `celery inspect scheduled` lists.


class Schedule:
    """Stands in for the consumer, and for its timer, in the task's strategy."""

    def __init__(self, guard: Guard, consumer: Any) -> None:
        self._guard = guard
        self._consumer = consumer
        self._slots: dict[str, _Slot] = {}
        self._bursting: dict[str, int] = {}  # The next sweep's number, for each key.
        self._qos: Any = None  # The connection's, on which the messages came.
        self._lock = threading.Lock()  # On some transports the timer has its own thread.
        self.timer = _Timer(consumer.timer, self._call_at)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._consumer, name)

    def _call_at(self, eta: float, release: Callable[..., Any], args: Any = (), **kw: Any) -> Any:
        arrival = getattr(args[0], "arrival", None) if args else None
        if arrival is None or arrival.call.flags & (TURN | FOREIGN):
            return self._consumer.timer.call_at(eta, release, args, **kw)
        with self._lock:
            self._qos = self._consumer.qos
            in_burst = arrival.key in self._slots
            slot = self._slots.setdefault(arrival.key, _Slot())
            slot.held.append(_Held(eta, release, args))
            self._arm(arrival.key, slot, eta)
            if in_burst:
                if not self._bursting:
                    self._consumer.timer.call_after(SWEEP_DELAY, self._sweep)
                self._bursting[arrival.key] = 1
            return slot.entry

    def _arm(self, key: str, slot: _Slot, eta: float) -> None:
        slot.shown[:] = [slot.held[-1].args[0]]
        if eta < slot.eta:

            def wake(*_: Any) -> None:
                self._wake(key, slot, eta)

            slot.eta = eta
            slot.entry = self._consumer.timer.call_at(eta, wake, slot.shown, priority=6)

    def _wake(self, key: str, slot: _Slot, eta: float) -> None:
        if self._is_cut_off():
            return
        if len(slot.held) > 1:
            self._drop_replaced(key)
        with self._lock:
            if eta != slot.eta:
                return  # An earlier entry has taken over.
            now, slot.eta = max(eta, time.monotonic()), float("inf")
            due = [held for held in slot.held if held.eta <= now]
            slot.held = [held for held in slot.held if held.eta > now]
            if slot.held:
                self._arm(key, slot, min(held.eta for held in slot.held))
            else:
                slot.shown.clear()
                del self._slots[key]
        for held in due:
            held.release(*held.args)

    def _is_cut_off(self) -> bool:
        """After a reconnect the broker delivers these messages again, to another schedule."""
        return self._consumer.qos is not self._qos

    def _sweep(self) -> None:
        if self._is_cut_off():
            return
        with self._lock:
            keys = [key for key, n in self._bursting.items() if n in LOOKS and key in self._slots]
            self._bursting = {key: n + 1 for key, n in self._bursting.items() if n < LOOKS[-1]}
            if self._bursting:
                self._consumer.timer.call_after(SWEEP_DELAY, self._sweep)
        for key in keys:
            self._drop_replaced(key)

    def _drop_replaced(self, key: str) -> None:
        locks, policy = self._guard.locks, self._guard.policy
        try:
            record = locks.read(key)
        except UniqueError:
            return  # Each message gets its verdict in the pool instead.
        now, replaced, kept = clock.now(), list[_Held](), list[_Held]()
        with self._lock:
            slot = self._slots.get(key, _Slot())
            for held in slot.held:
                _, verdict = rules.replace(record, now, policy, held.args[0].arrival.call)
                (replaced if verdict.action is Action.SUPERSEDED else kept).append(held)
            slot.held = kept
            slot.shown[:] = [held.args[0] for held in kept[-1:]]
        for held in replaced:
            held.args[0].drop(record)
            self._consumer.qos.decrement_eventually()  # The strategy raised it for the wait.


class _Timer:
    def __init__(self, timer: Any, call_at: Callable[..., Any]) -> None:
        self._timer = timer
        self.call_at = call_at

    def __getattr__(self, name: str) -> Any:
        return getattr(self._timer, name)
