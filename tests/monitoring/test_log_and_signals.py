import logging

import pytest

from celery_unique import signals
from tests.support.processes import wait_until

NAMES = [name for name, value in vars(signals).items() if isinstance(value, signals.Signal)]


@pytest.fixture
def connect():
    connected = []

    def connect(name, receiver):
        getattr(signals, name).connect(receiver, weak=False)
        connected.append((name, receiver))

    yield connect
    for name, receiver in connected:
        getattr(signals, name).disconnect(receiver)


@pytest.fixture
def heard(connect, caller):
    heard = []

    def receiver(signal, sender, **_):
        if sender in (caller.unique, caller.debounced, caller.store):
            heard.append(signal.name)

    for name in NAMES:
        connect(name, receiver)
    return heard


@pytest.fixture
def lines(caplog):
    caplog.set_level(logging.INFO, "celery_unique")
    return lambda word: [(r.levelname, r.message) for r in caplog.records if word in r.message]


def test_a_skip_is_sent_once_and_logs_the_task_the_key_and_the_holder(caller, heard, lines):
    task = caller.unique
    holder = task.delay("private")
    task.delay("private")
    assert heard == ["task_sent", "task_skipped"]
    line = f"{task.name} skipped: {holder.id} holds {task.lock_key('private')}"
    assert lines(task.name) == [("INFO", line)]


def test_a_replaced_call_is_sent_once_and_logs_its_successor(caller, heard, lines):
    task = caller.debounced
    first, second = task.delay(1, "a"), task.delay(1, "b")
    assert heard == ["task_sent", "task_sent", "task_debounced"]
    line = f"{task.name}[{first.id}] debounced: {second.id} runs in its place on {task.lock_key(1)}"
    assert lines(task.name) == [("INFO", line)]


def test_an_old_holder_is_warned_of_once_in_a_burst(caller, heard, lines):
    task = caller.unique
    caller.call_long_ago(task, 1)
    for _ in range(20):
        task.delay(1)
    skips = lines(f"{task.name} skipped")
    assert [level for level, _ in skips] == ["WARNING"] + ["INFO"] * 19
    assert f"`celery unique show {task.lock_key(1)}`" in skips[0][1]
    assert heard.count("task_skipped") == 20
    assert heard.count("lock_recovered") == len(lines("sent again")) == 1


def test_an_outage_is_logged_once_at_each_end(caller, heard, lines):
    caller.store.down = True
    for number in range(5):
        caller.unique.delay(number)
    assert heard.count("store_failed") == 5
    caller.store.down = False
    wait_until(lambda: caller.unique.delay("after") and "store_recovered" in heard)
    assert [level for level, _ in lines("flaky")] == ["ERROR", "WARNING"]


def test_a_task_id_cannot_forge_a_log_line(caller, lines):
    caller.unique.apply_async((1,), task_id="x\nERROR forged")
    caller.unique.delay(1)
    [(_, line)] = lines("forged")
    assert r"x\nERROR forged" in line


def test_a_failing_receiver_breaks_no_call_and_no_other_receiver(caller, connect, request):
    def fail(**_):
        raise RuntimeError("a receiver's bug")

    for name in NAMES:
        connect(name, fail)
    heard = request.getfixturevalue("heard")
    holder = caller.unique.delay(1)
    assert caller.unique.delay(1).id == holder.id
    caller.debounced.delay(1, "a")
    last = caller.debounced.delay(1, "b")
    assert caller.debounced.get_lock(1).task_id == last.id
    assert {"task_sent", "task_skipped", "task_debounced"} == set(heard)
