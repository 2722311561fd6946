"""A message that is delivered again runs when it should, and never beside itself."""

import pytest

from tests.faults import broker
from tests.faults.timing import let_leases_pass
from tests.support.processes import TIMEOUT, wait_until

LATE = ("late_finished", "late_processing", "late_wait", "late_debounce")


@pytest.fixture(scope="module")
def shared_deployment(deploy_for_module):
    deployment = deploy_for_module("tests.faults.tasks")
    deployment.start_worker(queues="celery", concurrency=6)
    return deployment


def wait_for_quiet(deployment, killed=0):
    """Until every message has been dealt with."""

    def quiet():
        journal = deployment.journal
        ended, received = len(journal.entries("postrun")), len(journal.entries("received"))
        with deployment.redis.client.pipeline() as together:
            busy = any(together.llen("celery").hlen("unacked").execute())
        return not busy and ended + killed >= received == len(journal.entries("received"))

    wait_until(quiet)


def stored_state(deployment, result):
    """A result object remembers a final state, so it would hide one that was overwritten."""
    return deployment.app.backend.get_task_meta(result.id, cache=False)["status"]


def test_a_call_whose_child_was_killed_is_requeued_and_runs_again(deployment, tasks, journal):
    gate = deployment.gate()
    results = [getattr(tasks, name).delay(gate, "survived") for name in LATE]
    for run in journal.wait_for("start", count=4):
        deployment.workers[0].kill_child(run.pid)
    assert tasks.late_finished.delay(gate).id == results[0].id
    journal.wait_for("start", count=8)
    assert tasks.late_finished.delay(gate).id == results[0].id
    deployment.open(gate)
    assert [result.get(TIMEOUT) for result in results] == ["survived"] * 4
    wait_for_quiet(deployment, killed=4)
    assert len(journal.entries("start")) == 8


def test_a_call_whose_worker_was_killed_runs_when_the_broker_redelivers_it(
    deployment, tasks, journal
):
    worker, gate = deployment.start_worker(queues="side", concurrency=4), deployment.gate()
    results = [getattr(tasks, name).apply_async((gate, "again"), queue="side") for name in LATE]
    journal.wait_for("start", count=4)
    worker.kill()
    deployment.open(gate)
    broker.pass_visibility_timeout(deployment)
    deployment.consume("side")
    # A FAILURE written for the dead run would be raised here.
    assert [result.get(TIMEOUT) for result in results] == ["again"] * 4
    wait_for_quiet(deployment, killed=4)
    assert len(journal.entries("start")) == 8
    assert len(journal.entries("lock_recovered")) == 4
    deployment.app.control.cancel_consumer("side", reply=True, limit=1, timeout=TIMEOUT)


def test_a_run_that_outlasts_the_visibility_timeout_runs_once(deployment, tasks, journal):
    gate = deployment.gate()
    results = [getattr(tasks, name).delay(gate, "once") for name in LATE]
    journal.wait_for("start", count=4)
    broker.pass_visibility_timeout(deployment)
    for result in results:
        journal.wait_for("put off", task_id=result.id)
    deployment.open(gate)
    assert [result.get(TIMEOUT) for result in results] == ["once"] * 4
    wait_for_quiet(deployment)
    assert len(journal.entries("start")) == 4
    assert {stored_state(deployment, result) for result in results} == {"SUCCESS"}


def test_a_rejected_message_comes_back_and_runs(deployment, tasks, journal, item, mode):
    task = getattr(tasks, f"late_{mode}")
    assert task.delay(item, "second time", ending="requeue").get(TIMEOUT) == "second time"
    assert len(journal.entries("start")) == 2
    assert journal.most_at_once() == 1
    assert task.get_lock(item) is None


def test_a_countdown_past_the_visibility_timeout_runs_once(deployment, tasks, journal, item):
    names = ("finished", "processing", "wait", "debounce", *LATE)
    results = [getattr(tasks, name).apply_async((item, "once"), countdown=3) for name in names]
    for deliveries in (1, 2):
        journal.wait_for("received", count=deliveries * len(names))
        broker.pass_visibility_timeout(deployment)
    assert [result.get(TIMEOUT) for result in results] == ["once"] * len(names)
    wait_for_quiet(deployment)
    assert sorted(run.task for run in journal.entries("start")) == sorted(names)
    assert {stored_state(deployment, result) for result in results} == {"SUCCESS"}


@pytest.mark.parametrize("name", ["finished", "processing", "wait", "debounce", "tracked"])
def test_a_copy_that_comes_after_the_finish_neither_runs_nor_changes_the_result(
    deployment, tasks, journal, item, name
):
    task = getattr(tasks, name)
    result = task.apply_async((item, "kept"), countdown=0.1, queue="unread")
    message = broker.take(deployment, "unread")
    broker.deliver(deployment, message)
    assert result.get(TIMEOUT) == "kept"
    # Nor does a call in between make the key forget.
    assert task.delay(item, "between").get(TIMEOUT) == "between"
    wait_for_quiet(deployment)
    journal.clear()
    broker.deliver(deployment, message)
    journal.wait_for("postrun", task_id=result.id)
    assert not journal.entries("start")
    assert stored_state(deployment, result) == "SUCCESS"


def test_track_started_reports_a_run_and_not_a_wait(deployment, tasks, journal):
    gate = deployment.gate()
    holder = tasks.tracked.delay(gate)
    [run] = journal.wait_for("start")
    waiter = tasks.tracked.apply_async((gate,), duplicates="wait")
    journal.wait_for("put off", task_id=waiter.id)
    assert (holder.state, holder.info["pid"], waiter.state) == ("STARTED", run.pid, "PENDING")
    deployment.open(gate)
    waiter.get(TIMEOUT)


def test_a_redelivered_debounced_call_never_runs_after_a_newer_one(
    deployment, tasks, journal, item
):
    worker = deployment.start_worker(queues="doomed", concurrency=1)
    old = tasks.late_debounce.apply_async((item, "old"), {"seconds": 600}, queue="doomed")
    journal.wait_for("start")
    worker.kill()
    assert tasks.late_debounce.delay(item, "new").get(TIMEOUT) == "new"
    broker.pass_visibility_timeout(deployment)
    broker.deliver(deployment, broker.take(deployment, "doomed"))
    wait_until(lambda: old.state == "REVOKED")
    assert [run.note for run in journal.entries("start")] == ["old", "new"]


def test_a_warm_shutdown_hands_back_scheduled_calls_which_keep_their_keys(
    deployment, tasks, journal, item
):
    worker = deployment.start_worker(queues="leaving", concurrency=1)
    result = tasks.finished.apply_async((item,), countdown=600, queue="leaving")
    journal.wait_for("received")
    worker.stop()
    let_leases_pass(1)
    assert len(broker.queued(deployment, "leaving")) == 1
    assert tasks.finished.delay(item).id == result.id
