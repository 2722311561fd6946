"""Time, a store and a broker that misbehave. A process is a generator that yields its delays."""

import heapq
import itertools
from typing import NamedTuple

from celery_unique import rules
from celery_unique.record import EMPTY, SECOND, decode, encode
from tests.simulation.scenario import LEASE, MAX_SKEW, MILLISECOND, Faults

EPOCH = 1_800_000_000 * SECOND
STORE_TIMEOUT = LEASE // 6
MAX_STEPS = 20_000


class Violation(AssertionError):
    """A history broke a guarantee."""


class Crash(Exception):
    """Thrown into a process to kill it."""


class NoReply(Exception):
    """The store gave no answer."""


class Message(NamedTuple):
    job: object  # The call whose task id it has.
    arguments_of: object  # The call whose arguments it has.
    ticket: str | None
    eta: int


def _show(value):
    """Leave out empty fields, and give times in seconds."""
    if hasattr(value, "_fields"):
        fields = (f"{name}={_show(field)}" for name, field in value._asdict().items() if field)
        return f"{type(value).__name__}({' '.join(fields)})"
    if isinstance(value, tuple):
        return f"({' '.join(map(_show, value))})"
    if isinstance(value, int) and value > EPOCH // 2:
        return f"{(value - EPOCH) / SECOND:.3f}"
    return str(value)


class World:
    def __init__(self, random, scenario, trace=None):
        self.chance, self.pick = random.random, random.choice
        self.policy, self.faults = scenario.policy, scenario.faults
        self.trace = trace
        self.now = EPOCH
        self.span = scenario.calls * scenario.pace + LEASE
        self.on_swap = self.on_delivery = None
        self.drained_at = 0
        self.expires_at = 0
        self._raw, self._record = None, EMPTY
        self._agenda, self._order = [], itertools.count()
        self._down_from = self.down_until = 0
        if self.faults.outage:
            self._down_from = EPOCH + self.up_to(self.span)
            self.down_until = self._down_from + self.up_to(3 * LEASE)
            self._frozen = self.chance() < 0.5

    def up_to(self, limit):
        return int(self.chance() * limit)

    def strikes(self, rate):
        return rate and self.chance() < rate

    def latency(self):
        """Mostly short, and now and then long enough for a whole run to fit in."""
        return int(self.chance() ** 4 * 60 * MILLISECOND) + 100

    def skew(self):
        return self.pick((-MAX_SKEW // 2, 0, MAX_SKEW // 2)) if self.faults.skew else 0

    def log(self, *words):
        if self.trace:
            self.trace(*map(_show, (self.now, *words)))

    def spawn(self, process, delay=0, mortal=True):
        next(process)  # To its first `yield`, from where it can catch a `Crash`.
        heapq.heappush(self._agenda, (self.now + delay, next(self._order), process, mortal))

    def run(self):
        """Go on until nothing is left to happen."""
        agenda, order, chance, crash = self._agenda, self._order, self.chance, self.faults.crash
        for _ in range(MAX_STEPS):
            if not agenda:
                return
            self.now, _, process, mortal = heapq.heappop(agenda)
            try:
                dies = crash and mortal and chance() < crash
                delay = process.throw(Crash) if dies else next(process)
            except (StopIteration, Crash):
                continue
            heapq.heappush(agenda, (self.now + delay, next(order), process, mortal))
        raise Violation("the key never comes to rest")

    def calm_down(self):
        self.faults = Faults(skew=self.faults.skew)
        self.now = max(self.now, self.down_until)

    @property
    def record(self):
        return self._record if self.now < self.expires_at else EMPTY

    def wipe(self):
        self._raw, self._record, self.expires_at = None, EMPTY, 0

    def update(self, skew, rule, *arguments, lands=False):
        """Read, decide and swap. A swap loop acts as if it had all happened at one instant."""
        began, now = self.now, self.now + skew
        yield self.latency()
        if self._down_from <= self.now < self.down_until:
            left = self.down_until - self.now
            if not self._frozen:
                raise NoReply
            if left > STORE_TIMEOUT:
                # A start cannot guess other runs, so it writes over them only after reading them.
                blind = rule is rules.start and self.record.running and began >= self._down_from
                if self.chance() < 0.3 and not blind:
                    late = self._swap_if_unchanged(self._raw, now, rule, arguments)
                    self.spawn(late, left + self.latency(), mortal=False)
                yield STORE_TIMEOUT
                raise NoReply
            yield left + self.latency()
            now = self.now + skew
        if self.strikes(self.faults.no_reply):
            if lands or self.chance() < 0.7:
                self.swap(now, rule, arguments, heard=False)
            if self.chance() < 0.6:
                raise NoReply
            yield self.latency()  # The driver tries again.
        return self.swap(now, rule, arguments)

    def swap(self, now, rule, arguments, heard=True):
        stored = self.record
        before = rules.current(stored, now)
        after, verdict = rule(before, now, self.policy, *arguments)
        changed = after != stored
        if changed:
            ttl = rules.lifetime(after, now, self.policy)
            self._raw = encode(after) if ttl else None
            self._record = decode(self._raw) if ttl else EMPTY
            self.expires_at = self.now + ttl
        if self.trace:
            self.log(rule.__name__, arguments, "->" if heard else "-> (unheard)", verdict)
            if changed:
                self.log("   ", self._record)
        self.on_swap(rule, arguments, before, verdict, heard)
        return verdict

    def _swap_if_unchanged(self, expected, now, rule, arguments):
        # A frozen server still carries out what it was sent before its client gave up.
        yield
        if self._raw == expected:
            self.swap(now, rule, arguments, heard=False)

    def deliver(self, message, delay=0):
        delay += self.latency()
        if self.strikes(self.faults.delay):
            delay += self.up_to(self.pick((SECOND, 3 * LEASE, 3 * LEASE, 14 * LEASE)))
        self.drained_at = max(self.drained_at, self.now + delay)
        self.spawn(self.on_delivery(message), max(delay, message.eta - self.now + self.latency()))
