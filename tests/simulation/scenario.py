"""What a seed stands for: a task's options, its workers, and the faults that may strike."""

from typing import NamedTuple

from celery_unique.record import SECOND
from celery_unique.rules import Mode, Policy

MILLISECOND = SECOND // 1000
LEASE = 3 * SECOND
RETENTION = 600 * SECOND
MAX_SKEW = LEASE // 20  # Between any two clocks.


class Faults(NamedTuple):
    """The chance of each fault, every time that it could strike."""

    crash: float = 0  # Between any two steps of a caller or a worker.
    lose: float = 0  # A message vanishes.
    double: float = 0  # A message is delivered twice.
    delay: float = 0  # A message sits in a backlog.
    refuse: float = 0  # A caller's publish raises, whether or not it went out.
    no_reply: float = 0  # The store's reply is lost, whether or not the swap landed.
    cut_off: float = 0  # A live run cannot renew.
    outage: float = 0  # The store stops or freezes, once, for everyone.
    wipe: float = 0  # The store forgets the record.
    release: float = 0  # An operator ends every hold.
    skew: float = 0


class Habits(NamedTuple):
    """The share of calls, or of runs, that do each thing."""

    wait: float = 0
    ticketless: float = 0
    countdown: float = 0
    expire: float = 0
    revoke: float = 0
    repeat: float = 0  # The same arguments as the call before.
    retry: float = 0
    requeue: float = 0
    kill: float = 0  # A hard time limit, or a child that dies while its parent lives.
    follow_up: float = 0


class Scenario(NamedTuple):
    policy: Policy
    faults: Faults
    habits: Habits
    acks_late: bool
    stores_results: bool
    calls: int
    pace: int  # The usual gap between calls.


_FAULTS = Faults(0.04, 0.15, 0.25, 0.3, 0.2, 0.15, 0.5, 1, 0.5, 0.5, 1)
_HABITS = Habits(0.35, 0.35, 0.35, 0.35, 0.25, 0.6, 0.4, 0.25, 0.25, 0.4)


def draw(random):
    """Each fault and habit is off in most histories, so that rare pairs are not drowned out."""
    chance, pick = random.random, random.choice
    trouble = pick((0, 0.15, 0.15, 0.3, 0.5))
    faults = Faults._make(rate if chance() < trouble else 0 for rate in _FAULTS)
    habits = Habits._make(share if chance() < 0.3 else 0 for share in _HABITS)
    policy = Policy(
        pick((Mode.FINISHED, Mode.PROCESSING, Mode.DEBOUNCE, Mode.DEBOUNCE)),
        lease=LEASE,
        retention=RETENTION,
        max_countdown=pick((RETENTION // 3, RETENTION // 3, 2 * SECOND)),
    )
    if policy.mode is Mode.DEBOUNCE:
        quiet = pick((SECOND // 2, 3 * SECOND))
        policy = policy._replace(debounce_for=quiet, max_wait=quiet * pick((0, 0, 1, 2)))
    else:
        policy = policy._replace(unique_for=pick((0, 0, 0, SECOND, 2 * LEASE)))
        if chance() < 0.2:
            habits = habits._replace(wait=1, ticketless=0)
    if policy.mode is Mode.FINISHED and habits.wait < 1:
        policy = policy._replace(cooldown=pick((0, 0, LEASE)))
    else:
        policy = policy._replace(max_running=pick((1, 1, 2, 0)))
    pace = pick((20 * MILLISECOND, 400 * MILLISECOND, SECOND, LEASE))
    return Scenario(
        policy, faults, habits, chance() < 0.5, chance() < 0.6, pick((2, 3, 4, 6)), pace
    )
