"""A live run keeps its hold, however long it takes and whatever its worker is doing."""

import signal

import pytest

from tests.faults.timing import LEASE, let_leases_pass
from tests.support.processes import TIMEOUT


@pytest.fixture(scope="module")
def shared_deployment(deploy_for_module):
    """Its worker runs the rivals. Each test starts the worker that runs the holder."""
    deployment = deploy_for_module("tests.faults.tasks")
    deployment.start_worker(queues="side", concurrency=1)
    return deployment


@pytest.fixture
def start_worker(deployment):
    def start_worker(*arguments, **options):
        return deployment.start_worker(*arguments, queues="celery", **options)

    yield start_worker
    for worker in deployment.workers[1:]:
        worker.kill()


def send_rival(tasks, journal, item):
    rival = tasks.finished.apply_async((item, "rival"), duplicates="wait", queue="side")
    journal.wait_for("put off", task_id=rival.id)
    return rival


def assert_took_turns(journal, holder, rival):
    assert [holder.get(TIMEOUT), rival.get(TIMEOUT)] == ["holder", "rival"]
    assert journal.most_at_once(task="finished") == 1
    assert not journal.entries("lock_lost") + journal.entries("lock_recovered")


@pytest.mark.parametrize("pool", ["prefork", "threads", "solo", "gevent"])
def test_a_long_run_keeps_its_hold_even_through_a_warm_shutdown(
    deployment, tasks, journal, start_worker, pool
):
    worker, gate = start_worker(pool=pool), deployment.gate()
    holder = tasks.finished.delay(gate, "holder")
    journal.wait_for("start")
    rival = send_rival(tasks, journal, gate)
    let_leases_pass(1.2)
    assert tasks.finished.delay(gate).id == holder.id

    worker.send_signal(signal.SIGTERM)
    let_leases_pass(1.8)
    assert tasks.finished.delay(gate).id == holder.id
    deployment.open(gate)
    assert_took_turns(journal, holder, rival)
    assert worker.wait() == 0


@pytest.mark.parametrize("shutting_down", [False, True])
def test_a_body_that_keeps_the_gil_keeps_its_hold_under_prefork(
    tasks, journal, item, start_worker, shutting_down
):
    worker = start_worker()
    holder = tasks.finished.delay(item, "holder", keep_gil=2 * LEASE + 1)
    journal.wait_for("start")
    rival = tasks.finished.apply_async((item, "rival"), duplicates="wait", queue="side")
    if shutting_down:
        worker.send_signal(signal.SIGTERM)
    assert_took_turns(journal, holder, rival)
    assert journal.entries("put off", task_id=rival.id)


def test_a_body_that_keeps_the_gil_elsewhere_is_told_that_it_lost_its_hold(
    deployment, tasks, journal, item, start_worker
):
    start_worker(pool="threads")
    gate = deployment.gate()
    holder = tasks.finished.delay(item, "holder", keep_gil=3 * LEASE, gate=gate)
    journal.wait_for("start")
    rival = tasks.finished.apply_async((item, "rival"), duplicates="wait", queue="side")
    assert rival.get(TIMEOUT) == "rival"
    assert [lost.task_id for lost in journal.wait_for("lock_lost")] == [holder.id]


def test_children_that_are_replaced_after_each_task_keep_and_free_their_holds(
    deployment, tasks, journal, item, start_worker
):
    start_worker("--max-tasks-per-child", 1, concurrency=1)
    assert tasks.finished.delay(item, "first").get(TIMEOUT) == "first"
    gate = deployment.gate()
    holder = tasks.finished.delay(item, "holder", gate=gate)
    journal.wait_for("start", task_id=holder.id)
    rival = send_rival(tasks, journal, item)
    let_leases_pass(1.8)
    deployment.open(gate)
    assert_took_turns(journal, holder, rival)
    assert len({run.pid for run in journal.entries("start")}) == 3


def test_a_child_keeps_its_hold_while_its_main_process_is_stuck(
    deployment, tasks, journal, item, start_worker
):
    worker, gate = start_worker(), deployment.gate()
    tasks.finished.delay(item, "holder", gate=gate)
    [run] = journal.wait_for("start")
    rival = send_rival(tasks, journal, item)
    worker.freeze(children=False)
    let_leases_pass(1.8)
    deployment.open(gate)
    assert rival.get(TIMEOUT) == "rival"
    assert journal.entries("end", pid=run.pid)
    assert journal.most_at_once() == 1


def test_a_frozen_worker_loses_its_hold_is_told_so_and_spares_the_next_holder(
    deployment, tasks, journal, item, start_worker
):
    worker, old_gate, new_gate = start_worker(), deployment.gate(), deployment.gate()
    old = tasks.finished.delay(item, gate=old_gate)
    journal.wait_for("start")
    worker.freeze()
    let_leases_pass(1)
    new = tasks.finished.apply_async((item, "new"), {"gate": new_gate}, queue="side")
    journal.wait_for("start", task_id=new.id)
    worker.thaw()
    journal.wait_for("lock_lost")
    deployment.open(old_gate)
    journal.wait_for("postrun", task_id=old.id)
    assert [lost.task_id for lost in journal.entries("lock_lost")] == [old.id]
    assert tasks.finished.delay(item).id == new.id
    deployment.open(new_gate)
    assert new.get(TIMEOUT) == "new"
