"""Store round trips and messages, counted by the Redis server."""

import pytest

from tests.support.processes import TIMEOUT
from tests.support.redis_server import RedisServer

unique_modes = pytest.mark.parametrize("mode", ["finished", "processing", "unheard"])


@pytest.fixture(scope="module")
def shared_deployment(deploy_for_module, tmp_path_factory):
    # A server of the store's own, so that nothing else is counted.
    with RedisServer(tmp_path_factory.mktemp("store")) as store:
        deployment = deploy_for_module("tests.behaviour.tasks", unique_backend=store.url)
        deployment.store = store
        deployment.start_worker(concurrency=1)
        yield deployment


@pytest.fixture
def since_last_asked(deployment):
    """Return a function for the round trips, and the writes, since it was last called."""

    def take():
        counts = deployment.store.command_counts()
        deployment.store.client.config_resetstat()
        # A read is one GET, and a swap's script makes one.
        return counts.get("get", 0), counts.get("set", 0) + counts.get("del", 0)

    take()
    return take


@unique_modes
def test_a_call_a_duplicate_a_start_and_an_end_cost_one_round_trip_each(
    deployment, journal, since_last_asked, item, mode
):
    task, gate = getattr(deployment.tasks, mode), deployment.gate()

    result = task.apply_async((gate,), queue=item)
    assert since_last_asked() == (1, 1)

    task.delay(gate)
    assert since_last_asked() == (1, 0)

    deployment.consume(item)
    journal.wait_for("start", task_id=result.id)
    assert since_last_asked() == (1, 1)

    deployment.open(gate)
    journal.wait_for("postrun", task_id=result.id)
    assert since_last_asked() == (1, 1)

    assert len(journal.entries("published")) == 1
    assert not deployment.store.client.exists(task.lock_key(gate))


def test_a_failing_call_writes_no_more_than_one_that_succeeds(tasks, since_last_asked, item):
    tasks.finished.delay(item, ending="fail").get(TIMEOUT, propagate=False)
    tasks.plain.delay("behind the failure").get(TIMEOUT)

    assert since_last_asked()[1] == 3


def test_a_burst_of_identical_debounced_calls_mostly_reads(tasks, journal, since_last_asked, item):
    for _ in range(200):
        tasks.debounce_long.delay(item)

    trips, writes = since_last_asked()
    assert trips <= 220
    assert writes <= 20
    assert len(journal.entries("published")) == 1


def test_a_changing_debounced_call_costs_one_message_and_two_round_trips(
    tasks, journal, since_last_asked, item
):
    for number in range(20):
        tasks.debounce_long.apply_async((item, number), queue=item)

    assert since_last_asked()[0] <= 40
    assert len(journal.entries("published")) == 20


def test_a_batch_is_pipelined(deployment, tasks, since_last_asked, item):
    def packets_read():
        return deployment.store.client.info("stats")["total_reads_processed"]

    before = packets_read()
    tasks.finished.apply_async_many([([item, number],) for number in range(200)], queue=item)

    assert packets_read() - before < 50
    assert since_last_asked() == (200, 200)


@pytest.mark.parametrize(("mode", "limit"), [("finished", 300), ("debounce", 500)])
def test_a_record_is_small_whatever_the_arguments(deployment, item, mode, limit):
    task = getattr(deployment.tasks, mode)

    for number in range(3):
        task.apply_async((item, [number, "x" * 100_000]), queue=item)

    key = task.lock_key(item)
    assert len(key) + deployment.store.client.strlen(key) <= limit
    assert deployment.store.client.exists(key)
