"""A run whose process dies frees its key, and its result does not hang."""

import signal

import pytest
from celery.exceptions import WorkerLostError

from celery_unique import HolderLostError
from tests.faults.timing import let_leases_pass
from tests.support.processes import TIMEOUT, wait_until


@pytest.fixture(scope="module")
def shared_deployment(deploy_for_module):
    """Its worker survives. A test that kills a worker starts its own, on the default queue."""
    deployment = deploy_for_module("tests.faults.tasks")
    deployment.start_worker(queues="side")
    return deployment


def on_survivor(task, *args, **kwargs):
    return task.apply_async(args, kwargs, queue="side")


@pytest.mark.parametrize("pool", ["prefork", "threads", "solo", "gevent"])
def test_a_killed_worker_frees_its_key_within_a_lease(deployment, tasks, journal, item, pool):
    worker = deployment.start_worker(queues="celery", pool=pool)
    dead = tasks.finished.delay(item, gate=deployment.gate())
    journal.wait_for("start")
    worker.kill()
    let_leases_pass(1)
    after = on_survivor(tasks.finished, item, "after")
    assert not after.duplicate
    assert after.get(TIMEOUT) == "after"
    with pytest.raises(HolderLostError, match=worker.hostname):
        dead.get(TIMEOUT)
    [recovered] = journal.entries("lock_recovered")
    assert (recovered.task_id, recovered.key) == (dead.id, tasks.finished.lock_key(item))
    assert tasks.finished.get_lock(item) is None


def test_calls_waiting_behind_a_killed_worker_run_in_every_mode(deployment, tasks, journal, item):
    worker, gate = deployment.start_worker(queues="celery", concurrency=3), deployment.gate()
    modes = (tasks.processing, tasks.wait, tasks.debounce)
    dead = [task.delay(item, gate=gate) for task in modes]
    journal.wait_for("start", count=3)
    waiters = [on_survivor(task, item, "waiter") for task in modes]
    for waiter in waiters:
        journal.wait_for("put off", task_id=waiter.id)
    worker.kill()
    assert [waiter.get(TIMEOUT) for waiter in waiters] == ["waiter"] * 3
    assert [result.state for result in dead] == ["FAILURE"] * 3
    recovered = journal.entries("lock_recovered")
    assert sorted(entry.task_id for entry in recovered) == sorted(result.id for result in dead)


def test_a_killed_child_frees_its_key_in_every_mode(deployment, tasks, journal, item):
    modes = (tasks.finished, tasks.processing, tasks.wait, tasks.debounce)
    worker, gate = deployment.start_worker(queues="celery", concurrency=4), deployment.gate()
    dead = [task.delay(item, gate=gate) for task in modes]
    for run in journal.wait_for("start", count=4):
        worker.kill_child(run.pid)
    for task, result in zip(modes, dead, strict=True):
        with pytest.raises(WorkerLostError):
            result.get(TIMEOUT)
        assert task.get_lock(item) is None
        assert task.delay(item, "after").get(TIMEOUT) == "after"
    recovered = journal.entries("lock_recovered")
    assert sorted(entry.task_id for entry in recovered) == sorted(result.id for result in dead)
    worker.kill()


def test_a_cold_shutdown_frees_the_key(deployment, tasks, journal, item):
    worker = deployment.start_worker(queues="celery")
    stopped = tasks.finished.delay(item, gate=deployment.gate())
    journal.wait_for("start")
    worker.send_signal(signal.SIGQUIT)
    worker.wait()
    let_leases_pass(1)
    after = on_survivor(tasks.finished, item, "after")
    assert not after.duplicate
    assert after.get(TIMEOUT) == "after"
    # Duplicates share this result, so it must end.
    wait_until(stopped.ready, timeout=20, message=lambda: f"it is {stopped.state}")


def test_a_tasks_own_request_class_works_beside_ours(deployment, tasks, journal, item):
    task, worker = tasks.with_own_request, deployment.workers[0]
    dead = on_survivor(task, item, gate=deployment.gate())
    [run] = journal.wait_for("start")
    assert on_survivor(task, item).id == dead.id
    worker.kill_child(run.pid)
    with pytest.raises(WorkerLostError):
        dead.get(TIMEOUT)
    assert task.get_lock(item) is None
    assert journal.entries("own request accepted", task_id=dead.id)
    assert journal.entries("own request failed", task_id=dead.id)
    assert on_survivor(task, item, "after").get(TIMEOUT) == "after"


def test_a_base_exception_on_the_threads_pool_frees_the_key(deployment, tasks, journal, item):
    worker = deployment.start_worker(queues="celery", pool="threads")
    tasks.finished.delay(item, ending="interrupt")
    journal.wait_for("end")
    wait_until(lambda: tasks.finished.get_lock(item) is None, timeout=20)
    assert on_survivor(tasks.finished, item, "after").get(TIMEOUT) == "after"
    worker.kill()
