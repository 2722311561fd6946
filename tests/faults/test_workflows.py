"""Members of a workflow are never skipped or replaced. They take their turn, and it finishes."""

import pytest
from celery import chord, group

from tests.support.processes import TIMEOUT


@pytest.fixture(params=["finished_step", "debounce_step"])
def held_step(request, deployment, tasks, journal):
    """A task that takes its predecessor's value, and the gate at which a run holds its key."""
    step, gate = getattr(tasks, request.param), deployment.gate()
    journal.wait_for("start", task_id=step.delay("holder", gate).id)
    return step, gate


def release_after_a_wait(deployment, gate):
    deployment.journal.wait_for("put off")
    deployment.open(gate)


def test_every_member_of_a_group_runs_in_turn(tasks, journal, item, mode):
    members = group(getattr(tasks, mode).s(item, number, seconds=0.05) for number in range(4))
    assert members.delay().get(TIMEOUT) == [0, 1, 2, 3]
    assert journal.most_at_once() == 1


def test_every_member_of_a_chord_runs_in_turn(tasks, journal, item, mode):
    header = [getattr(tasks, mode).s(item, number, seconds=0.05) for number in range(4)]
    assert chord(header)(tasks.echo.s()).get(TIMEOUT) == [0, 1, 2, 3]
    assert journal.most_at_once() == 1
    assert len(journal.entries("echo")) == 1


def test_two_chains_that_begin_alike_both_finish(deployment, tasks, journal, mode):
    task, gate = getattr(tasks, mode), deployment.gate()
    chains = [(task.si(gate, "fetched") | tasks.echo.s(label)).delay() for label in "ab"]
    release_after_a_wait(deployment, gate)
    assert [chain.get(TIMEOUT) for chain in chains] == ["fetched"] * 2
    assert sorted(echo.label for echo in journal.entries("echo")) == ["a", "b"]
    assert len(journal.entries("start")) == 2
    assert journal.most_at_once() == 1


WORKFLOWS = {
    "middle of a chain": lambda echo, step: (echo.s([1]) | step | echo.s()).delay(),
    "end of a chain": lambda echo, step: (echo.s([1]) | step).delay(),
    "body of a chord": lambda echo, step: chord([echo.s(1)])(step),
}


@pytest.mark.parametrize("send", WORKFLOWS.values(), ids=WORKFLOWS)
def test_a_step_whose_key_is_held_takes_its_turn(deployment, tasks, journal, held_step, send):
    step, gate = held_step
    result = send(tasks.echo, step.s(gate))
    release_after_a_wait(deployment, gate)
    assert result.get(TIMEOUT) == [1]
    assert journal.most_at_once() == 1


def test_a_callback_whose_key_is_held_takes_its_turn(deployment, tasks, journal, held_step):
    step, gate = held_step
    tasks.echo.apply_async(("passed on",), link=step.s(gate))
    release_after_a_wait(deployment, gate)
    journal.wait_for("end", note="passed on")
    assert journal.most_at_once() == 1


def test_a_call_with_a_link_is_not_skipped(deployment, tasks, journal, held_step):
    step, gate = held_step
    assert not step.apply_async(("linked", gate), link=tasks.echo.s()).duplicate
    release_after_a_wait(deployment, gate)
    journal.wait_for("echo", value="linked")


def test_a_task_can_replace_itself_with_its_own_key(tasks, journal, item, mode):
    task = getattr(tasks, mode)
    assert task.delay(item, "once", ending="replace").get(TIMEOUT) == "once again"
    chain = task.s(item, "twice", ending="replace") | tasks.echo.s()
    assert chain.delay().get(TIMEOUT) == "twice again"
    assert journal.most_at_once() == 1
    assert task.get_lock(item) is None


def test_a_chord_with_a_failing_member_fails(tasks, item):
    header = [tasks.finished.s(item, 1), tasks.finished.s(item, "broken", ending="fail")]
    with pytest.raises(Exception, match="broken"):
        chord(header)(tasks.echo.s()).get(TIMEOUT)


def test_a_key_is_freed_before_the_successor_is_sent(tasks, item):
    for _ in range(10):
        assert (tasks.finished.si(item) | tasks.is_held.si(item)).delay().get(TIMEOUT) is False


def test_an_inline_call_runs_beside_the_holder_and_leaves_its_hold(
    deployment, tasks, journal, item, mode
):
    task = getattr(tasks, mode)
    holder = task.delay(item, gate=deployment.gate())
    journal.wait_for("start")
    assert task(item, "direct") == "direct"
    assert task.apply((item, "applied")).get() == "applied"
    assert task.get_lock(item).task_id == holder.id
