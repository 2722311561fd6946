"""However a call ends, its key is freed and the next call runs."""

import pytest
from celery.exceptions import TaskRevokedError, TimeLimitExceeded, WorkerLostError

from tests.support.processes import TIMEOUT, wait_until

every_mode = pytest.mark.parametrize("mode", ["finished", "processing", "wait", "debounce"])


@pytest.fixture(scope="module")
def shared_deployment(deploy_for_module):
    deployment = deploy_for_module("tests.behaviour.tasks")
    deployment.start_worker(concurrency=4)
    return deployment


def assert_freed(task, item):
    wait_until(lambda: task.get_lock(item) is None, message=lambda: f"{task.get_lock(item)}")
    result = task.apply_async((item, "next"), countdown=0)
    assert (result.duplicate, result.get(TIMEOUT)) == (False, "next")


@every_mode
@pytest.mark.parametrize(
    ("ending", "state"),
    [
        ("return", "SUCCESS"),
        ("fail", "FAILURE"),
        ("retry", "SUCCESS"),
        ("retry for ever", "FAILURE"),
        ("ignore", "IGNORED"),
        ("reject", "REJECTED"),
        ("replace", "IGNORED"),
    ],
)
def test_every_way_out_of_the_body_frees_the_key(tasks, journal, item, mode, ending, state):
    task = getattr(tasks, mode)

    result = task.apply_async((item,), {"ending": ending}, countdown=0)

    journal.wait_for("postrun", task_id=result.id, state=state)
    assert_freed(task, item)


@pytest.mark.parametrize("ending", ["return", "fail"])
def test_a_task_without_a_result_frees_the_key(tasks, journal, item, ending):
    result = tasks.unheard.delay(item, ending=ending)

    journal.wait_for("postrun", task_id=result.id)

    assert not tasks.unheard.delay(item).duplicate


def test_a_replacement_delivers_the_result(tasks, item):
    assert tasks.finished.delay(item, "value", ending="replace").get(TIMEOUT) == "value"
    assert not tasks.finished.delay(item).duplicate


def start_in_every_mode(deployment, item, **options):
    """Celery takes seconds to notice some endings, so the modes wait side by side."""
    tasks, gate = deployment.tasks, deployment.gate()
    return {
        task: task.apply_async((item,), {"gate": gate}, countdown=0, **options)
        for task in (tasks.finished, tasks.processing, tasks.wait, tasks.debounce)
    }


def test_a_hard_time_limit_frees_the_key(deployment, item):
    for task, result in start_in_every_mode(deployment, item, time_limit=1).items():
        with pytest.raises(TimeLimitExceeded):
            result.get(TIMEOUT)
        assert_freed(task, item)


def test_a_killed_child_frees_the_key(deployment, journal, item):
    results = start_in_every_mode(deployment, item)
    runs = [journal.wait_for("start", task_id=result.id)[0] for result in results.values()]

    for run in runs:
        deployment.workers[0].kill_child(run.pid)

    for task, result in results.items():
        with pytest.raises(WorkerLostError):
            result.get(TIMEOUT)
        assert not task.delay(item).duplicate
        assert_freed(task, item)


def test_a_terminated_run_frees_the_key(deployment, journal, item):
    results = start_in_every_mode(deployment, item)
    for result in results.values():
        journal.wait_for("start", task_id=result.id)

    deployment.app.control.revoke([result.id for result in results.values()], terminate=True)

    for task in results:
        assert_freed(task, item)


def test_revoking_a_running_call_without_terminating_it_keeps_the_key(deployment, tasks, journal):
    gate = deployment.gate()
    holder = tasks.finished.delay(gate)
    journal.wait_for("start", task_id=holder.id)

    holder.revoke()

    assert tasks.finished.delay(gate).id == holder.id


@pytest.mark.parametrize("mode", ["finished", "debounce"])
def test_a_message_that_the_worker_discards_frees_the_key(deployment, journal, item, mode):
    task = getattr(deployment.tasks, mode)
    result = task.apply_async((item,), queue=item)

    deployment.app.control.revoke(result.id)  # By id alone, so only the worker can free the key.
    deployment.consume(item)

    journal.wait_for("revoked", task_id=result.id)
    assert_freed(task, item)
    assert journal.entries("start", task_id=result.id) == []


def test_a_countdown_revoked_by_id_frees_the_key_long_before_it_is_due(deploy, item):
    deployment = deploy("tests.behaviour.tasks", unique_lease=1)
    deployment.start_worker(concurrency=1)
    task = deployment.tasks.finished
    result = task.apply_async((item,), countdown=3000)
    deployment.journal.wait_for("received", task_id=result.id)

    deployment.app.control.revoke(result.id)

    wait_until(lambda: not task.delay(item).duplicate, interval=0.1)


def test_an_expired_message_never_runs_and_spares_the_next_holder(deployment, tasks, journal, item):
    expired = tasks.finished.apply_async((item,), queue=item, expires=0.1)
    wait_until(lambda: tasks.finished.get_lock(item) is None)
    holder = tasks.finished.apply_async((item,), countdown=300)

    deployment.consume(item)

    journal.wait_for("revoked", task_id=expired.id, expired=True)
    with pytest.raises(TaskRevokedError):
        expired.get(TIMEOUT)
    assert tasks.finished.delay(item).id == holder.id


def test_a_requeued_message_keeps_the_key(deployment, tasks, journal, item):
    gate = deployment.gate()
    deployment.consume(item)
    holder = tasks.late_ack.apply_async((gate, "done"), {"ending": "requeue"}, queue=item)
    journal.wait_for("start", task_id=holder.id)
    # The requeued message waits in its queue.
    deployment.app.control.cancel_consumer(item, reply=True, limit=1, timeout=TIMEOUT)

    deployment.open(gate)
    wait_until(lambda: deployment.redis.client.llen(item))

    assert tasks.late_ack.delay(gate).id == holder.id
    deployment.consume(item)
    assert holder.get(TIMEOUT) == "done"
    assert len(journal.entries("start", task_id=holder.id)) == 2
    assert_freed(tasks.late_ack, gate)


def test_a_copy_that_never_started_does_not_free_the_running_hold(deployment, tasks, journal, item):
    gate, client = deployment.gate(), deployment.redis.client
    holder = tasks.finished.apply_async((gate, "once"), queue=item)
    message = client.lindex(item, 0)
    deployment.consume(item)
    journal.wait_for("start", task_id=holder.id)

    client.lpush(item, message)
    journal.wait_for("postrun", task_id=holder.id)

    assert tasks.finished.delay(gate).id == holder.id
    deployment.open(gate)
    assert holder.get(TIMEOUT) == "once"
    assert len(journal.entries("start", task_id=holder.id)) == 1
