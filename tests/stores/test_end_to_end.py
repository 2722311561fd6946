"""The main scenarios, on each store that processes share, with a real prefork worker."""

import pytest

from tests.support.processes import TIMEOUT, wait_until
from tests.support.store_servers import KINDS


@pytest.fixture(scope="module", params=[kind for kind in KINDS if kind != "memory"])
def shared_deployment(request, servers, deploy_for_module):
    server = servers(request.param)
    deployment = deploy_for_module(
        "tests.stores.apps.modes",
        unique_backend=server.url,
        unique_backend_options=server.options,
        unique_lease=3,
    )
    worker = deployment.start_worker(concurrency=3)
    yield deployment
    worker.kill()


def test_a_key_is_held_until_its_run_finishes(deployment):
    task, gate = deployment.tasks.until_finished, deployment.gate()
    first = task.delay(gate, "done")
    deployment.journal.wait_for("start", task_id=first.id)
    second = task.delay(gate, "done")
    assert (first.duplicate, second.duplicate, second.id) == (False, True, first.id)
    assert task.get_lock(gate, "done").task_id == first.id
    deployment.open(gate)
    assert second.get(TIMEOUT) == "done"
    third = task.delay(gate, "done")
    assert not third.duplicate
    third.get(TIMEOUT)
    assert len(deployment.journal.entries("start", task=task.name)) == 2


def test_calls_during_a_run_get_one_more_run(deployment):
    task, gate = deployment.tasks.until_processing, deployment.gate()
    deployment.journal.wait_for("start", task_id=task.delay(gate).id)
    results = [task.delay(gate) for _ in range(3)]
    assert [result.duplicate for result in results] == [False, True, True]
    deployment.open(gate)
    results[0].get(TIMEOUT)
    assert len(deployment.journal.entries("start", task=task.name)) == 2
    assert deployment.journal.most_at_once(task=task.name) == 1


def test_a_retry_keeps_the_key_and_a_failure_frees_it(deployment):
    task, gate = deployment.tasks.retried, deployment.gate()
    result = task.delay(gate)
    deployment.journal.wait_for("start", task_id=result.id, retries=1)
    assert task.delay(gate).duplicate
    deployment.open(gate)
    assert isinstance(result.get(TIMEOUT, propagate=False), LookupError)
    again = task.delay(gate)
    assert not again.duplicate
    again.get(TIMEOUT, propagate=False)


def test_a_cooldown_shares_the_last_result(deployment):
    task, gate = deployment.tasks.cooled, deployment.gate()
    deployment.open(gate)
    assert task.delay(gate, "cached").get(TIMEOUT) == "cached"
    later = task.delay(gate, "cached")
    assert later.duplicate
    assert later.get(TIMEOUT) == "cached"


@pytest.mark.parametrize(("name", "limit"), [("in_turn", 1), ("in_pairs", 2)])
def test_every_waiting_call_runs_within_the_limit(deployment, name, limit):
    task, gate = getattr(deployment.tasks, name), deployment.gate()
    results = [task.delay(gate, n) for n in range(3)]
    deployment.journal.wait_for("start", count=limit, task=name)
    # A fourth message means that the worker has put a call off.
    deployment.journal.wait_for("published", count=4, task=name)
    deployment.open(gate)
    assert [result.get(TIMEOUT) for result in results] == [0, 1, 2]
    assert deployment.journal.most_at_once(task=name) == limit


def test_only_the_last_call_of_a_burst_runs(deployment):
    task, gate = deployment.tasks.debounced, deployment.gate()
    deployment.open(gate)
    replaced = [task.delay(gate, text) for text in "abc"]
    assert task.apply_async((gate, "last"), countdown=0).get(TIMEOUT) == "last"
    wait_until(lambda: all(result.state == "REVOKED" for result in replaced))
    runs = deployment.journal.entries("start", task=task.name)
    assert [run.args for run in runs] == [[gate, "last"]]


def test_a_batch_sends_each_key_once(deployment):
    gate = deployment.gate()
    results = deployment.tasks.until_finished.apply_async_many([(gate, n % 2) for n in range(4)])
    assert [result.duplicate for result in results] == [False, False, True, True]
    deployment.open(gate)
    assert [result.get(TIMEOUT) for result in results] == [0, 1, 0, 1]


def test_a_killed_workers_key_comes_free(deployment):
    task, gate, [worker] = deployment.tasks.until_finished, deployment.gate(), deployment.workers
    lost = task.delay(gate, "done")
    deployment.journal.wait_for("start", task_id=lost.id)
    worker.kill()
    worker.start()
    deployment.open(gate)
    accepted = wait_until(lambda: not (r := task.delay(gate, "done")).duplicate and r, interval=0.2)
    assert accepted.get(2 * TIMEOUT) == "done"
    assert lost.state == "FAILURE"
