"""Calls keep coming while the store's servers change, and none is lost."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

from tests.support import store_servers
from tests.support.processes import wait_until


def start(deploy, server):
    deployment = deploy(
        "tests.stores.apps.modes",
        unique_backend=server.url,
        unique_backend_options=server.options,
        unique_lease=3,
        task_ignore_result=True,
    )
    deployment.start_worker(concurrency=3)
    return deployment


@contextlib.contextmanager
def calling(call):
    """Make call after call from a thread, and gather their results."""
    results, stop = [], threading.Event()

    def keep_calling():
        while not stop.wait(0.02):
            results.append(call(len(results)))

    with ThreadPoolExecutor(1) as thread:
        calls = thread.submit(keep_calling)
        try:
            yield results
        finally:
            stop.set()
            calls.result()


def wait_for_more(results, count):
    goal = len(results) + count
    wait_until(lambda: len(results) >= goal)


def wait_until_each_ran(deployment, results):
    def missing():
        return {r.id for r in results} - {e.task_id for e in deployment.journal.entries("end")}

    wait_until(lambda: not missing(), message=lambda: f"these never ran: {missing()}")


def test_a_sentinel_failover_loses_no_call(deploy, tmp_path):
    with store_servers.start("sentinel", tmp_path) as sentinel:
        deployment = start(deploy, sentinel)
        task = deployment.tasks.until_finished
        with calling(task.delay) as results:
            deployment.journal.wait_for("end", count=10)
            sentinel.kill_master()
            wait_for_more(results, 20)
        wait_until_each_ran(deployment, results)
        assert not any(result.duplicate for result in results)

        # Calls are guarded again, by the new master.
        gate = deployment.gate()
        deployment.journal.wait_for("start", task_id=task.delay(gate).id)
        wait_until(lambda: task.delay(gate).duplicate, interval=0.2)


def test_a_cluster_reshard_loses_no_call_and_lets_no_duplicate_through(deploy, servers):
    cluster = servers("cluster")
    deployment = start(deploy, cluster)
    tasks, gate = deployment.tasks, deployment.gate()
    busy = f"busy {gate}"
    holder = tasks.until_finished.delay(gate)
    deployment.journal.wait_for("start", task_id=holder.id)
    keys = [tasks.until_finished.lock_key(gate), tasks.in_turn.lock_key(busy)]
    stored = {key.decode() for node in cluster.nodes for key in node.client.scan_iter()}
    assert keys[0] in stored

    with (
        calling(lambda _: tasks.until_finished.delay(gate)) as duplicates,
        calling(lambda n: tasks.in_turn.delay(busy, n)) as results,
    ):
        for key in keys * 3:
            cluster.move_key(key, between_steps=lambda: wait_for_more(results, 2))
    wait_until_each_ran(deployment, results)
    assert {duplicate.id for duplicate in duplicates} == {holder.id}
    assert len(deployment.journal.entries("start", task="in_turn")) == len(results)
    assert deployment.journal.most_at_once(task="in_turn") == 1
