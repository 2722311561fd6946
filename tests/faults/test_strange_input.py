"""Records and headers that this release did not write."""

import json
import logging

import pytest

from tests.faults import broker
from tests.support.processes import TIMEOUT, wait_until

HEADER = "unique_ticket"
NEWER = b'{"v":99,"anything":"at all"}'


@pytest.fixture(scope="module")
def shared_deployment(deploy_for_module):
    deployment = deploy_for_module("tests.faults.tasks")
    deployment.start_worker()
    return deployment


@pytest.fixture
def redis(deployment):
    return deployment.redis.client


@pytest.mark.parametrize(
    "value",
    [b"", b"\xff\x00", b"[]", b'{"v":1,"w":[1]}', b'{"v":1,"r":7}', b"\x80\x04K\x01.", None],
)
def test_an_unreadable_record_is_reported_and_replaced(tasks, redis, item, caplog, value):
    key = tasks.finished.lock_key(item)
    redis.rpush(key, "a list") if value is None else redis.set(key, value)
    with caplog.at_level(logging.ERROR, "celery_unique"):
        result = tasks.finished.delay(item, "ran")
    assert f"{key} is unreadable" in caplog.text
    assert result.get(TIMEOUT) == "ran"
    wait_until(lambda: not redis.exists(key))


def test_a_record_that_is_spoilt_while_its_call_waits_does_not_stop_it(
    deployment, tasks, redis, item, mode
):
    task = getattr(tasks, mode)
    result = task.apply_async((item, "ran"), queue="unread")
    redis.set(task.lock_key(item), "spoilt")
    broker.deliver(deployment, broker.take(deployment, "unread"))
    assert result.get(TIMEOUT) == "ran"
    deployment.workers[0].wait_for_log(f"{task.lock_key(item)} is unreadable")
    assert task.get_lock(item) is None


def test_a_newer_releases_record_is_left_alone_and_the_call_waits_for_it_to_go(
    deployment, tasks, journal, redis, item, merging_mode
):
    task = getattr(tasks, merging_mode)
    key = task.lock_key(item)
    redis.set(key, NEWER)
    result = task.delay(item, "ran")
    [put_off, *_] = journal.wait_for("put off", count=2, task_id=result.id)
    assert "upgrade" in put_off.reason
    assert task.delay(f"other {item}", "unaffected").get(TIMEOUT) == "unaffected"
    assert redis.get(key) == NEWER
    assert not journal.entries("start", task_id=result.id)
    redis.delete(key)
    assert result.get(TIMEOUT) == "ran"


def ticket_of(deployment, task, item):
    """A real ticket, parsed, whose message is thrown away."""
    task.apply_async((item,), queue="unread", task_id=item)
    task.release_lock(item)
    return json.loads(json.loads(broker.take(deployment, "unread"))["headers"][HEADER])


def with_field(ticket, index, value):
    call = list(ticket[2])
    call[index] = value
    return json.dumps([*ticket[:2], call])


MALFORMED = {
    "empty": lambda ticket: "",
    "text": lambda ticket: "not a ticket\n\x1b[2J",
    "number": lambda ticket: 7,
    "mapping": lambda ticket: {"key": ticket[1]},
    "not text": lambda ticket: ticket,
    "cut short": lambda ticket: json.dumps(ticket)[:-9],
    "deep": lambda ticket: "[" * 5000,
    "huge": lambda ticket: with_field(ticket, 1, "x" * 100_000),
    "newer": lambda ticket: json.dumps([99, *ticket[1:]]),
    "wrong type": lambda ticket: with_field(ticket, 2, "yesterday"),
    "negative": lambda ticket: with_field(ticket, 2, -1),
    "astronomical": lambda ticket: with_field(ticket, 3, 10**30),
    "another's": lambda ticket: with_field(ticket, 0, "another id"),
    "outside": lambda ticket: json.dumps([1, "precious", ticket[2]]),
    "look-alike": lambda ticket: json.dumps([1, f"{ticket[1]}:precious", ticket[2]]),
}


@pytest.mark.parametrize("spoil", MALFORMED.values(), ids=MALFORMED)
def test_a_message_with_a_malformed_header_runs_under_its_real_key_and_touches_no_other(
    deployment, tasks, journal, redis, spoil
):
    gate, task = deployment.gate(), tasks.finished
    header = spoil(ticket_of(deployment, task, gate))
    bystanders = dict.fromkeys(["precious", f"{task.lock_key(gate)}:precious"], b"data")
    redis.mset(bystanders)
    result = deployment.app.send_task(
        "finished", (gate, "ran"), task_id=gate, headers={HEADER: header}
    )
    journal.wait_for("start", task_id=result.id)
    assert task.get_lock(gate).task_id == result.id
    deployment.open(gate)
    assert result.get(TIMEOUT) == "ran"
    assert task.get_lock(gate) is None
    assert {name: redis.get(name) for name in bystanders} == bystanders
    assert "\x1b" not in deployment.workers[0].logs()


def test_a_message_with_wrong_arguments_fails_as_in_plain_celery(deployment, tasks, item):
    with pytest.raises(TypeError, match="item"):
        deployment.app.send_task("finished").get(TIMEOUT)
    assert tasks.finished.delay(item, "alive").get(TIMEOUT) == "alive"


def test_a_task_that_passes_its_headers_on_does_not_lend_its_key(deployment, tasks, journal, item):
    gate = deployment.gate()
    holder = tasks.finished.apply_async((gate,), queue="unread")
    message = broker.take(deployment, "unread")
    broker.deliver(deployment, message)
    journal.wait_for("start")
    headers = {HEADER: json.loads(message)["headers"][HEADER]}
    assert tasks.finished.apply_async((item, "own"), headers=headers).get(TIMEOUT) == "own"
    assert deployment.app.send_task("finished", (item, "own"), headers=headers).get(TIMEOUT)
    assert tasks.finished.get_lock(gate).task_id == holder.id
