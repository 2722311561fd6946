"""Every mode works with each of Celery's serializers, and a message keeps its own."""

from fractions import Fraction

import pytest

from tests.support.processes import TIMEOUT

# For each serializer, a value that the default one would refuse or change.
NOTES = {"json": {"text": "é"}, "msgpack": {b"\xff": 1}, "pickle": Fraction(1, 3)}


@pytest.fixture(scope="module")
def shared_deployment(deploy_for_module):
    deployment = deploy_for_module(
        "tests.support.modes", accept_content=list(NOTES), result_serializer="pickle"
    )
    deployment.start_worker()
    return deployment


@pytest.mark.parametrize("serializer", NOTES)
def test_a_duplicate_shares_the_result_and_the_key_is_freed(deployment, tasks, item, serializer):
    gate, note = deployment.gate(), NOTES[serializer]
    key = {"tuple": (item, 1), "bytes": b"\x00"}
    holder = tasks.finished.apply_async((key, note), {"gate": gate}, serializer=serializer)

    duplicate = tasks.finished.apply_async((key,), serializer=serializer)
    deployment.open(gate)

    assert (duplicate.id, duplicate.get(TIMEOUT)) == (holder.id, note)
    assert tasks.finished.get_lock(key) is None


@pytest.mark.parametrize("mode", ["processing", "wait", "debounce"])
@pytest.mark.parametrize("serializer", NOTES)
def test_a_message_that_is_put_off_keeps_its_serializer(deployment, journal, serializer, mode):
    task, gate, note = getattr(deployment.tasks, mode), deployment.gate(), NOTES[serializer]
    journal.wait_for("start", task_id=task.apply_async((gate,), countdown=0).id)

    second = task.apply_async((gate, note), serializer=serializer, countdown=0)
    journal.wait_for("published", count=2, task_id=second.id)
    deployment.open(gate)

    assert second.get(TIMEOUT) == note


def test_an_argument_with_no_stable_form_is_fine_outside_the_debounce_id(tasks, item):
    first = tasks.debounce.apply_async((item, range(1)), serializer="pickle", countdown=300)

    last = tasks.debounce.apply_async((item, range(2)), serializer="pickle")

    assert (last.get(TIMEOUT), first.state) == (range(2), "REVOKED")
