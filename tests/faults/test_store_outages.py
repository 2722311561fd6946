"""The store fails while the broker works, under each value of `unique_on_store_error`."""

import logging
import os
import time

import pytest
import redis

from celery_unique import ConfigurationError, StoreError
from tests.faults import broker, outages
from tests.faults.timing import LEASE, let_leases_pass
from tests.support.processes import TIMEOUT, wait_until
from tests.support.redis_server import RedisServer

MODES = ("finished", "processing", "wait", "debounce")

every_outage = pytest.mark.parametrize("outage", outages.ALL)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("store")) as server:
        yield server


@pytest.fixture(scope="module")
def deployments(deploy_for_module, store):
    made = {}
    for policy in ("wait", "run", "raise"):
        made[policy] = deploy_for_module(
            "tests.faults.tasks",
            unique_backend=store.url,
            unique_backend_options={"socket_timeout": 0.5},
            unique_on_store_error=policy,
        )
        made[policy].start_worker(concurrency=3, wait=False)
    for deployment in made.values():
        deployment.workers[0].wait_until_ready()
    return made


@pytest.fixture(params=["wait", "run", "raise"])
def policy(request):
    return request.param


@pytest.fixture
def shared_deployment(deployments, policy):
    deployment = deployments[policy]
    deployment.activate()
    wait_for_recovery(deployment.tasks)
    return deployment


def only(*policies):
    return pytest.mark.parametrize("policy", policies)


def wait_for_recovery(tasks):
    """Until this process uses the store again."""

    def recovered():
        try:
            result = tasks.finished.apply_async(("probe",), queue="unread")
            return tasks.finished.release_lock("probe") and result
        except StoreError:
            return None

    wait_until(recovered)


@only("wait")
@every_outage
def test_by_default_calls_go_out_and_run_once_the_store_is_back(
    tasks, journal, store, item, outage
):
    with outage(store):
        results = [getattr(tasks, mode).delay(item, "kept") for mode in MODES]
        for result in results:
            journal.wait_for("put off", task_id=result.id)
        assert not journal.entries("start")
    assert [result.get(TIMEOUT) for result in results] == ["kept"] * 4
    assert [run.retries for run in journal.entries("start")] == [0] * 4
    wait_for_recovery(tasks)
    wait_until(lambda: not any(getattr(tasks, mode).get_lock(item) for mode in MODES))


@only("wait")
def test_calls_made_in_an_outage_keep_their_order_and_never_overlap(tasks, journal, store, item):
    with outages.stopped(store):
        equal = [tasks.finished.delay(item, seconds=0.1) for _ in range(3)]
        burst = [tasks.debounce.delay(item, number) for number in range(3)]
        for result in equal + burst:
            journal.wait_for("put off", task_id=result.id)
    wait_until(lambda: all(result.ready() for result in equal + burst))
    assert "SUCCESS" in {result.state for result in equal}
    assert journal.most_at_once(task="finished") == 1
    notes = [run.note for run in journal.entries("start", task="debounce")]
    assert notes == sorted(notes)
    assert notes[-1] == 2


@only("run")
@every_outage
def test_calls_can_run_unguarded_and_leave_no_hold_behind(tasks, journal, store, item, outage):
    with outage(store):
        results = [getattr(tasks, mode).delay(item, "unguarded") for mode in MODES]
        assert [result.get(TIMEOUT) for result in results] == ["unguarded"] * 4
    wait_for_recovery(tasks)
    # A frozen server carries out, on waking, the writes that had timed out.
    wait_until(lambda: not any(getattr(tasks, mode).get_lock(item) for mode in MODES), 20)
    assert tasks.finished.delay(item, "guarded").get(TIMEOUT) == "guarded"
    assert len(journal.entries("start")) == 5


@only("raise")
@every_outage
def test_callers_can_be_told_and_then_nothing_is_sent_or_held(tasks, journal, store, item, outage):
    with outage(store):
        for task in (tasks.finished, tasks.processing, tasks.debounce):
            with pytest.raises(StoreError):
                task.delay(item)
    assert not journal.entries("published")
    wait_for_recovery(tasks)
    wait_until(lambda: tasks.finished.get_lock(item) is None, 20)
    assert tasks.finished.delay(item, "after").get(TIMEOUT) == "after"


def test_a_retry_and_a_continuation_survive_an_outage(deployment, tasks, journal, store, item):
    gate = deployment.gate()
    retried = tasks.finished.delay(item, "retried", gate=gate, ending="retry")
    chained = (tasks.plain.s(gate, "chained") | tasks.finished_step.s(item)).delay()
    journal.wait_for("start", count=2)
    with outages.stopped(store):
        deployment.open(gate)
        journal.wait_for("published", task_id=retried.id, retries=1)
        journal.wait_for("published", task_id=chained.id)
    assert [retried.get(TIMEOUT), chained.get(TIMEOUT)] == ["retried", "chained"]
    wait_for_recovery(tasks)
    wait_until(lambda: tasks.finished.get_lock(item) is None, 20)
    assert len(journal.entries("start", task_id=retried.id)) == 2


@only("wait")
@pytest.mark.parametrize("outage", [outages.stopped, outages.frozen, outages.read_only])
def test_a_run_that_ends_in_an_outage_keeps_its_result_and_frees_its_key_afterwards(
    deployment, tasks, journal, store, outage
):
    gate = deployment.gate()
    result = tasks.finished.delay(gate, "done")
    journal.wait_for("start")
    with outage(store):
        deployment.open(gate)
        assert result.get(TIMEOUT) == "done"
        journal.wait_for("postrun")
    wait_for_recovery(tasks)
    wait_until(lambda: tasks.finished.get_lock(gate) is None)
    assert not journal.entries("lock_recovered") + journal.entries("lock_lost")


@only("wait")
@pytest.mark.parametrize("outage", [outages.frozen, outages.stopped, outages.out_of_memory])
def test_an_outage_longer_than_a_lease_evicts_no_live_run(
    deployment, tasks, journal, store, outage
):
    gate = deployment.gate()
    holder = tasks.wait.delay(gate, "holder")
    journal.wait_for("start")
    rival = tasks.wait.delay(gate, "rival")
    journal.wait_for("put off")
    with outage(store):
        let_leases_pass(1.6)
    busy = {"task_id": rival.id, "reason": "its turn has not come"}
    journal.wait_for("put off", count=len(journal.entries("put off", **busy)) + 3, **busy)
    deployment.open(gate)
    assert [holder.get(TIMEOUT), rival.get(TIMEOUT)] == ["holder", "rival"]
    assert journal.most_at_once() == 1
    assert not journal.entries("lock_recovered") + journal.entries("lock_lost")


@only("wait")
def test_a_store_that_forgets_loses_no_call_and_tells_the_running_one(
    deployment, tasks, journal, store, item
):
    gate = deployment.gate()
    running = tasks.finished.delay(gate, "running")
    queued = [getattr(tasks, m).apply_async((item, "queued"), queue="held back") for m in MODES]
    journal.wait_for("start")
    store.restart(keep_data=False)
    assert [lost.task_id for lost in journal.wait_for("lock_lost")] == [running.id]
    for _ in MODES:
        broker.deliver(deployment, broker.take(deployment, "held back"))
    deployment.open(gate)
    assert [result.get(TIMEOUT) for result in (running, *queued)] == ["running"] + ["queued"] * 4


@only("wait")
def test_one_caller_pays_the_timeout_and_the_log_says_so_once(tasks, store, item, caplog):
    caplog.clear()
    before = store.client.info("stats")["total_connections_received"]
    with caplog.at_level(logging.WARNING, "celery_unique"):
        with outages.frozen(store):
            for number in range(40):
                tasks.finished.apply_async((f"{item} {number}",), queue="unread")
        # Each try at the store costs a connection, and the server counts them on waking.
        tries = store.client.info("stats")["total_connections_received"] - before
        wait_for_recovery(tasks)
    assert tries < 10
    down, back = [line.getMessage() for line in caplog.records if line.name == "celery_unique"]
    assert f"{store.port}/0 is unavailable" in down
    assert back.endswith("is back")


@only("wait")
def test_releases_that_are_owed_cost_one_try_a_tick_and_are_all_made_afterwards(
    tasks, journal, store, item
):
    items = [f"{item} {number}" for number in range(100)]
    results = [tasks.finished.apply_async((each,), queue="unread") for each in items]
    with outages.stopped(store):
        for result in results:
            result.revoke()
        journal.clear()
        began = time.monotonic()
        let_leases_pass(0.5)
        tries = len(journal.wait_for("store failed", pid=os.getpid()))
        ticks = (time.monotonic() - began) / (LEASE / 12)
    assert tries <= 3 * (ticks + 1)  # Each of this module's three apps may owe something.
    wait_for_recovery(tasks)
    wait_until(lambda: not any(map(tasks.finished.get_lock, items)))


def test_a_worker_with_the_wrong_password_keeps_the_call_until_that_is_mended(
    deployment, tasks, journal, store, item
):
    result = tasks.finished.apply_async((item, "kept"), queue="held back")
    with redis.Redis(port=store.port, host="127.0.0.1", single_connection_client=True) as admin:
        admin.config_set("requirepass", "changed")
        try:
            admin.client_kill_filter(_type="normal", skipme=True)
            with pytest.raises(ConfigurationError, match="password"):
                tasks.finished.delay(f"other {item}")
            broker.deliver(deployment, broker.take(deployment, "held back"))
            journal.wait_for("put off", count=2, task_id=result.id)
            assert not journal.entries("start")
        finally:
            admin.config_set("requirepass", "")
    assert result.get(TIMEOUT) == "kept"
    assert "finished cannot start on this worker" in deployment.workers[0].logs()
