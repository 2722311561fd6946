"""When a call that finds its key busy should come back.

Waiters that back off blindly leave the key idle most of the time, so each is given the next turn.
"""

from __future__ import annotations

from celery_unique.record import SECOND, Record, Run
from celery_unique.rules.terms import Policy

MIN_WAIT = SECOND // 100
HANDOVER = SECOND // 250  # Allowed between one run's end and the next one's start.
MAX_SPACING = SECOND  # So that a run which ends early idles the key only briefly.


def take_turn(record: Record, now: int, policy: Policy) -> tuple[Record, int]:
    """Book the next free turn, and return its time."""
    elapsed = now - min(run.started for run in record.running)
    # A run that outlasts the mean is polled ever less often.
    wait = max(record.mean_run - elapsed, (elapsed - record.mean_run) // 4, MIN_WAIT)
    turn = max(record.next_turn, now + min(wait, policy.heartbeat))
    # Until a run has ended, the one that is under way may be the only slow one.
    if not record.mean_run:
        turn = min(turn, now + max(elapsed, MIN_WAIT))
    turn = min(turn, now + policy.max_countdown)
    spacing = min((record.mean_run or elapsed) * 6 // 5 + HANDOVER, MAX_SPACING, policy.heartbeat)
    return record._replace(next_turn=turn + spacing // (policy.max_running or 1)), turn


def learn(record: Record, now: int, run: Run) -> Record:
    """Keep the mean run time, for as long as anyone is waiting."""
    if record.next_turn <= now:
        return record._replace(next_turn=0, mean_run=0) if record.next_turn else record
    took = max(now - run.started, 1)
    # A quick run is believed at once: too short a mean costs messages, but too long a one time.
    return record._replace(mean_run=min((3 * (record.mean_run or took) + took) // 4, 4 * took))
