"""Read, decide, swap: apply a rule to a key's record, atomically."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from celery_unique import clock, rules
from celery_unique import record as records
from celery_unique.chores import Chores
from celery_unique.errors import NewerFormatError, StoreError
from celery_unique.log import logger, printable
from celery_unique.outage import Breaker
from celery_unique.record import EMPTY, SECOND, Record
from celery_unique.rules import Policy, Verdict
from celery_unique.stores import Store, Swap

MAX_CONFLICTS = 1000
HOT_STREAK = 8  # A key found in use this often in a row is guessed to be as it was last seen.
MAX_SEEN = 2048
MAX_OVERDUE = 10_000  # Beyond these, the oldest are left to the lease.
UPDATES_PER_TICK = 200
# A lease is renewed at the first tick after a quarter of it: within the third that the rules allow.
RENEWALS_PER_LEASE = 4
TICKS_PER_LEASE = 12

_NEVER_SEEN = (0, None, EMPTY)

Rule = Callable[..., tuple[Record, Verdict]]


class Outcome(NamedTuple):
    verdict: Verdict
    record: Record


class Locks:
    """The records in one store."""

    def __init__(self, store: Store, lease: int) -> None:
        self.store = store
        self.chores = Chores(lease / SECOND / TICKS_PER_LEASE)
        self._overdue: deque[Callable[[], object]] = deque(maxlen=MAX_OVERDUE)
        self._last_seen: dict[str, tuple[int, bytes | None, Record]] = {}
        self._breaker = Breaker(store, lease / SECOND)

    def read(self, key: str) -> Record:
        raw = self._breaker.attempt(self.store.get, (key,), False)
        return rules.current(self.open(key, raw), clock.now())

    def open(self, key: str, raw: bytes | None) -> Record:
        """Decode a stored value. An unreadable one counts as absent, so it cannot mute its key."""
        try:
            return EMPTY if raw is None else records.decode(raw)
        except ValueError:
            logger.error("The record of %s is unreadable and will be replaced", printable(key))
            return EMPTY

    def apply(
        self,
        key: str,
        policy: Policy,
        rule: Rule,
        *args: Any,
        guess: Record = EMPTY,
        insist: bool = False,
    ) -> Outcome:
        """A right `guess` at the record makes this one round trip, and so does a refusal."""
        steps = self._steps(key, policy, rule, args, guess)
        swap = next(steps)
        while isinstance(swap, Swap):
            if swap.expected is swap.new:
                found = self._breaker.attempt(self.store.get, (key,), insist)
            else:
                found = self._breaker.attempt(self.store.swap, swap, insist)
            swap = steps.send(found)
        return swap

    def apply_soon(self, key: str, policy: Policy, rule: Rule, *args: Any) -> Verdict | None:
        """Apply a rule that frees something: now, or else as soon as the store is back."""
        try:
            return self.apply(key, policy, rule, *args).verdict
        except StoreError:
            self.later(lambda: self.apply(key, policy, rule, *args, insist=True))
            return None

    def later(self, update: Callable[[], object]) -> None:
        """Make an update once the store is back."""
        self._overdue.append(update)
        self.chores.add(self._catch_up)

    def _catch_up(self) -> bool:
        # The first failure ends the tick, so an outage costs one attempt however much is owed.
        for _ in range(min(len(self._overdue), UPDATES_PER_TICK)):
            update = self._overdue.popleft()
            try:
                with suppress(NewerFormatError):
                    update()
            except StoreError:
                self._overdue.appendleft(update)
                raise
        return not self._overdue

    def apply_many(
        self, policy: Policy, rule: Rule, events: Sequence[tuple[str, tuple[Any, ...]]]
    ) -> list[Outcome | StoreError]:
        """Apply one rule to many keys, sharing round trips."""
        steps = [self._steps(key, policy, rule, args, EMPTY) for key, args in events]
        states: list[Swap | Outcome | StoreError] = [next(step) for step in steps]
        while swaps := {i: state for i, state in enumerate(states) if isinstance(state, Swap)}:
            try:
                answers = self._breaker.attempt(self.store.swap_many, ([*swaps.values()],), False)
            except StoreError as error:
                states = [error if i in swaps else state for i, state in enumerate(states)]
                break
            for i, found in zip(swaps, answers, strict=True):
                try:
                    states[i] = steps[i].send(found)
                except StoreError as error:
                    states[i] = error
        return [state for state in states if not isinstance(state, Swap)]

    def _steps(
        self, key: str, policy: Policy, rule: Rule, args: tuple[Any, ...], record: Record
    ) -> Generator[Swap | Outcome, bytes | None, None]:
        """Yield each swap to make, be sent what it found, and yield the outcome last."""
        streak, raw, last = self._last_seen.pop(key, _NEVER_SEEN)
        if record is last or (record is EMPTY and streak >= HOT_STREAK):
            record = last
        else:
            raw = None if record is EMPTY else records.encode(record)
        for conflicts in range(MAX_CONFLICTS):
            now = clock.now()
            new, verdict = rule(rules.current(record, now), now, policy, *args)
            if new is record or new == record:
                # Nothing to write, but a guess has yet to be checked.
                written = raw
                found = raw if conflicts else (yield Swap(key, None, None, 0))
            else:
                ttl = rules.lifetime(new, now, policy)
                new, written = (new, records.encode(new)) if ttl else (EMPTY, None)
                found = yield Swap(key, raw, written, ttl / SECOND)
            # Finding our own write means that the driver sent it twice.
            if found == raw or (written and found == written):
                if written is not raw:
                    self._breaker.wrote()
                if found and written:
                    if len(self._last_seen) >= MAX_SEEN:
                        self._last_seen.clear()
                    self._last_seen[key] = streak + 1, written, new
                yield Outcome(verdict, new)
            raw, record = found, self.open(key, found)
        raise StoreError(f"{self.store} refused {MAX_CONFLICTS} swaps in a row on {key}")
