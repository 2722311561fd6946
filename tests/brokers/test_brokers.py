"""The guarantees hold on RabbitMQ's queue types, and on a broker with the fewest features."""

import time

import pytest

from tests.support.processes import TIMEOUT, wait_until
from tests.support.rabbitmq_server import rabbitmq_server
from tests.support.redis_server import RedisServer

LEASE = 1.5
QUORUM = {
    "task_default_queue_type": "quorum",
    "broker_transport_options": {"confirm_publish": True},
}
RABBITMQ_SETTINGS = {
    "classic": {},
    "quorum": QUORUM,
    # With a topic exchange, Celery has the broker hold countdown messages.
    "delayed": QUORUM | {"task_default_exchange_type": "topic"},
}


@pytest.fixture(scope="module")
def rabbitmq_url(tmp_path_factory):
    with rabbitmq_server(tmp_path_factory.mktemp("rabbitmq")) as url:
        yield url


@pytest.fixture(scope="module")
def redis_url(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server.url


@pytest.fixture(scope="module", params=[*RABBITMQ_SETTINGS, "bare"])
def shared_deployment(request, redis_url, deploy_for_module):
    if request.param == "bare":
        settings = {
            "broker_url": "",
            "broker_transport": "tests.brokers.bare_transport:Transport",
            "broker_transport_options": {"lists": redis_url},
            "worker_prefetch_multiplier": 0,  # Without an event loop, acknowledgements lag.
        }
    else:
        settings = {"broker_url": request.getfixturevalue("rabbitmq_url")}
        settings |= RABBITMQ_SETTINGS[request.param]
    deployment = deploy_for_module(
        "tests.brokers.tasks",
        result_backend=redis_url,  # And so the store.
        task_default_queue=request.param,
        unique_lease=LEASE,
        **settings,
    )
    deployment.start_worker(queues=deployment.tasks.MAIN)
    yield deployment
    deployment.workers[0].kill()


@pytest.fixture
def start_side_worker(deployment):
    yield lambda queue=deployment.tasks.SIDE: deployment.start_worker(queues=queue, concurrency=1)
    for worker in deployment.workers[1:]:
        worker.kill()


def notes_run(journal, task):
    return [run.note for run in journal.entries("start", task=task)]


def test_a_duplicate_is_skipped_through_a_retry_and_the_key_is_then_free(
    deployment, tasks, journal
):
    gate = deployment.gate()
    holder = tasks.finished.delay(gate, "first", ending="retry")
    journal.wait_for("start", task_id=holder.id)

    duplicate = tasks.finished.delay(gate, "duplicate")
    deployment.open(gate)

    assert duplicate.get(TIMEOUT) == "first"
    assert tasks.finished.delay(gate, "next").get(TIMEOUT) == "next"
    assert notes_run(journal, "finished") == ["first", "first", "next"]


def test_calls_during_a_processing_run_make_one_more_run(deployment, tasks, journal):
    gate = deployment.gate()
    journal.wait_for("start", task_id=tasks.processing.delay(gate, "first").id)

    later = [tasks.processing.delay(gate, "later") for _ in range(3)]
    deployment.open(gate)

    assert [result.get(TIMEOUT) for result in later] == ["later"] * 3
    assert notes_run(journal, "processing") == ["first", "later"]
    assert journal.most_at_once(task="processing") == 1


def test_only_the_last_debounced_call_runs_and_not_early(tasks, journal, item):
    replaced = [tasks.debounce.apply_async((item, note), countdown=2) for note in "ab"]
    called = time.time()
    last = tasks.debounce.apply_async((item, "c"), countdown=2.5)

    assert last.get(TIMEOUT) == "c"
    assert [result.state for result in replaced] == ["REVOKED"] * 2
    assert notes_run(journal, "debounce") == ["c"]
    assert journal.entries("start", task="debounce")[0].time >= called + 2.49
    # The broker holds a message by a routing key that spells out the delay in bits.
    held_by_broker = journal.entries("published", task_id=last.id)[0].routing_key.startswith("0.0.")
    assert held_by_broker == (tasks.MAIN == "delayed")


def test_a_quiet_time_under_a_second_works(tasks, item):
    tasks.debounce.delay(item, "same")

    assert tasks.debounce.delay(item, "same").get(TIMEOUT) == "same"


def test_waiting_calls_take_turns_without_using_retries(deployment, tasks, journal):
    gate = deployment.gate()
    results = [tasks.wait.delay(gate, number) for number in range(4)]
    journal.wait_for("published", count=4 + 1, task="wait")  # One was put off.

    deployment.open(gate)

    assert [result.get(TIMEOUT) for result in results] == list(range(4))
    assert [run.retries for run in journal.entries("start", task="wait")] == [0] * 4
    assert journal.most_at_once(task="wait") == 1


@pytest.mark.parametrize("shared_deployment", ["delayed"], indirect=True)
def test_a_call_that_the_broker_delays_stays_in_a_queue_that_is_bound_by_a_pattern(
    deployment, tasks, journal, item, start_side_worker
):
    with deployment.app.connection_for_write() as broker:
        for queue in deployment.app.conf.task_queues:  # Or Celery 5.5 sets up no delay at all.
            queue(broker.default_channel).declare()
    route = {"queue": tasks.FEED, "routing_key": f"{tasks.FEED}.import"}
    result = tasks.debounce.apply_async((item, "ran"), countdown=0, **route)
    assert tasks.debounce.apply_async((item, "ran"), countdown=6, **route).duplicate

    worker = start_side_worker(tasks.FEED)

    assert result.get(TIMEOUT) == "ran"
    assert {entry.worker for entry in journal.entries("received")} == {worker.hostname}


def test_a_batch_is_deduplicated(deployment, tasks, journal):
    gate = deployment.gate()
    calls = [{"item": [gate, number % 3], "note": number, "gate": gate} for number in range(6)]

    results = tasks.finished.apply_async_many(calls)
    deployment.open(gate)

    assert [result.get(TIMEOUT) for result in results] == [0, 1, 2] * 2
    assert sorted(notes_run(journal, "finished")) == [0, 1, 2]


def test_a_lost_message_is_sent_again_and_put_off_on_its_own_queue(
    deployment, tasks, journal, start_side_worker, item
):
    gate = deployment.gate()
    journal.wait_for("start", task_id=tasks.processing.delay(item, "first", gate=gate).id)
    lost = tasks.processing.apply_async((item, "healed"), queue=tasks.SIDE)
    with deployment.app.connection_for_write() as connection:
        wait_until(lambda: connection.default_channel.queue_purge(tasks.SIDE))

    def call_and_see_a_copy():
        assert tasks.processing.delay(item, "healed").id == lost.id
        return len(journal.entries("published", task_id=lost.id)) > 1

    wait_until(call_and_see_a_copy, interval=0.1)
    side_worker = start_side_worker()
    journal.wait_for("published", count=3, task_id=lost.id)  # Put off, as the first still runs.
    deployment.open(gate)

    assert lost.get(TIMEOUT) == "healed"
    assert [run.worker for run in journal.entries("start", task_id=lost.id)] == [
        side_worker.hostname
    ]


def test_calls_behind_a_backlog_make_one_run(deployment, tasks, journal, start_side_worker, item):
    began = time.time()
    waiting = tasks.finished.apply_async((item, "once"), queue=tasks.SIDE)

    while time.time() < began + 1.5 * LEASE:
        assert tasks.finished.delay(item, "once").id == waiting.id
        time.sleep(0.1)

    if tasks.MAIN in RABBITMQ_SETTINGS:  # It can count its queues.
        assert len(journal.entries("published", task="finished")) == 1
    behind = tasks.plain.apply_async((item,), queue=tasks.SIDE)
    start_side_worker()
    behind.get(TIMEOUT)
    assert waiting.get(TIMEOUT) == "once"
    assert notes_run(journal, "finished") == ["once"]
