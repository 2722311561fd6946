"""The store is the broker, so both fail at once."""

import pytest
from kombu.exceptions import OperationalError
from redis import RedisError

from celery_unique import StoreError
from tests.faults import broker, outages
from tests.support.processes import TIMEOUT, wait_until


@pytest.fixture
def start(deploy, redis_server):
    """Results go to another server, so that they show what the outage did to the calls."""

    def start(policy):
        return deploy(
            "tests.faults.tasks",
            result_backend=redis_server.url,
            unique_on_store_error=policy,
            unique_backend_options={"socket_timeout": 0.5},
            broker_transport_options={"max_retries": 0},
            broker_channel_error_retry=True,
        )

    return start


def call_once_accepted(task, *args):
    def accepted():
        try:
            result = task.delay(*args)
        except (StoreError, OperationalError):
            return None
        return None if result.duplicate else result

    return wait_until(accepted, interval=0.1)


@pytest.mark.parametrize("policy", ["wait", "run", "raise"])
def test_a_call_that_cannot_go_out_raises_and_holds_no_key(start, item, policy):
    deployment = start(policy)
    task = deployment.tasks.finished
    for outage in (outages.stopped, outages.read_only, outages.out_of_memory):
        key = f"{item} {outage.__name__}"
        expected = StoreError if policy == "raise" else (OperationalError, RedisError)
        with outage(deployment.redis), pytest.raises(expected):
            task.delay(key)
        assert not deployment.journal.entries("published", task="finished")
        assert not call_once_accepted(task, key).duplicate
        deployment.journal.clear()


@pytest.mark.parametrize(
    ("outage", "policy"),
    [
        (outages.stopped, "wait"),
        (outages.restarted_empty, "wait"),
        (outages.frozen, "wait"),
        (outages.read_only, "raise"),
        (outages.out_of_memory, "raise"),
        (outages.stopped, "run"),
    ],
)
def test_a_message_that_can_neither_start_nor_be_put_off_is_kept(start, outage, policy):
    deployment = start(policy)
    tasks, journal, gate = deployment.tasks, deployment.journal, deployment.gate()
    deployment.start_worker(pool="threads", concurrency=1)
    kept = tasks.hesitant.delay(gate, "kept")
    journal.wait_for("accepted")
    wait_until(lambda: not deployment.redis.client.exists("unacked"))
    with outage(deployment.redis):
        deployment.open(gate)
        if policy == "run":
            journal.wait_for("end")
        else:
            journal.wait_for("store failed", count=1 if outage is outages.frozen else 3)
            assert not journal.entries("start")
    assert kept.get(TIMEOUT) == "kept"
    assert call_once_accepted(tasks.hesitant, gate, "after").get(TIMEOUT) == "after"
    assert [run.note for run in journal.entries("start")] == ["kept", "after"]


def test_waiters_all_run_in_turn_after_the_broker_restarts(start):
    deployment = start("wait")
    tasks, journal, gate = deployment.tasks, deployment.journal, deployment.gate()
    worker = deployment.start_worker(concurrency=3)
    results = [tasks.wait.delay(gate, number) for number in range(4)]
    journal.wait_for("put off", count=6)
    broker.freeze_between_messages(deployment, worker)
    with outages.stopped(deployment.redis):
        worker.thaw()
        worker.wait_for_log("Connection to broker lost")
        journal.wait_for("store failed")
    deployment.open(gate)

    def all_done():
        if not worker.running:  # Celery 5.7.0 exits if it loses Redis while it holds a message.
            worker.restart()
        # Celery drops the countdowns that it held, and leaves them to the broker's redelivery.
        broker.pass_visibility_timeout(deployment)
        return all(result.ready() for result in results)

    wait_until(all_done, interval=1)
    assert [result.get(TIMEOUT) for result in results] == list(range(4))
    assert journal.most_at_once() == 1
    assert len(journal.entries("start")) == 4


def test_a_reconnect_leaves_no_debounced_message_of_the_old_connection_behind(start, item):
    deployment = start("wait")
    tasks, journal = deployment.tasks, deployment.journal
    worker = deployment.start_worker()
    tasks.debounce.apply_async((item, "replaced"), countdown=1)
    last = tasks.debounce.apply_async((item, "last"), countdown=5)
    tasks.echo.apply_async(("the replaced call's time has passed",), countdown=1.1).get(TIMEOUT)

    deployment.redis.client.client_kill_filter(_type="normal", skipme=True)

    worker.wait_for_log("Connection to broker lost")
    journal.wait_for("received", count=2, task_id=last.id)
    assert last.get(TIMEOUT) == "last"
    tasks.echo.apply_async(("a stale message would be through",), countdown=1).get(TIMEOUT)
    assert len(journal.entries("postrun", task_id=last.id)) == 1
