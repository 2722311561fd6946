"""A record's size does not depend on how many calls its key has seen."""

import pytest

from celery_unique import rules
from celery_unique.record import COPIES, EMPTY, SECOND, TURN, Call, Run, encode
from celery_unique.rules import Action, Ending, Mode, Policy

NOW = 1_800_000_000 * SECOND


def sizes(policy, flags, ends):
    """The record's size after each of many calls has started."""
    record = EMPTY
    for number in range(1000, 1200):
        now, name = NOW + number, f"{number:036}"
        call = Call(name, name[-16:], now, now, now, flags)
        if not flags & TURN:
            record, (_, call, *_) = rules.call(record, now, policy, call)
        record, verdict = rules.start(record, now, policy, Run(name[-16:], call, "worker", True))
        assert verdict.action is Action.RUN
        if ends:
            record, _ = rules.end(record, now, policy, call, name[-16:], Ending(succeeded=True))
        yield len(encode(record)) if rules.lifetime(record, now, policy) else 0


@pytest.mark.parametrize("mode", [Mode.FINISHED, Mode.PROCESSING])
def test_a_unique_call_without_copies_leaves_nothing(mode):
    assert set(sizes(Policy(mode), 0, ends=True)) == {0}


@pytest.mark.parametrize("flags", [COPIES, COPIES | TURN], ids=["ordinary", "taking turns"])
@pytest.mark.parametrize("mode", Mode)
def test_calls_that_have_ended_take_bounded_room(mode, flags):
    assert max(sizes(Policy(mode), flags, ends=True)) < 600


def test_debounced_calls_leave_only_the_last_behind():
    assert max(sizes(Policy(Mode.DEBOUNCE), COPIES, ends=True)) < 150


@pytest.mark.parametrize("mode", [Mode.PROCESSING, Mode.DEBOUNCE])
def test_unlimited_runs_take_bounded_room(mode):
    assert max(sizes(Policy(mode, max_running=0), COPIES, ends=False)) < 6000
