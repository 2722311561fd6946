"""Runs of one key take turns, and a message that is put off loses nothing."""

from datetime import datetime, timedelta, timezone

import pytest
from celery.exceptions import TaskRevokedError, TimeLimitExceeded

from tests.faults import broker
from tests.support.processes import TIMEOUT, wait_until


@pytest.fixture
def hold(deployment, journal):
    """`hold(task, item)` starts a run that keeps the key, and returns the gate that ends it."""

    def hold(task, item, **kwargs):
        gate = deployment.gate()
        journal.wait_for("start", task_id=task.delay(item, gate=gate, **kwargs).id)
        return gate

    return hold


def test_a_waiting_task_holds_its_key_only_while_it_runs(deployment, tasks, journal):
    gate = deployment.gate()
    result = tasks.wait.delay(gate, "done")
    journal.wait_for("start", task_id=result.id)
    lock = tasks.wait.get_lock(gate)
    assert (lock.task_id, lock.state) == (result.id, "running")
    deployment.open(gate)
    assert result.get(TIMEOUT) == "done"
    assert tasks.wait.get_lock(gate) is None


def test_slow_calls_all_succeed_in_turn_and_use_no_retries(tasks, journal, item):
    results = [tasks.wait.delay(item, number, seconds=0.2) for number in range(5)]
    assert [result.get(TIMEOUT) for result in results] == list(range(5))
    assert [run.retries for run in journal.entries("start")] == [0] * 5
    assert journal.entries("put off")
    assert journal.most_at_once() == 1


def test_calls_that_ask_to_wait_all_run_and_never_overlap(tasks, journal, item, mode):
    task = getattr(tasks, mode)
    results = [task.delay(item, "first", seconds=0.1)]
    journal.wait_for("start")
    results += [
        task.apply_async((item, number), {"seconds": 0.05}, duplicates="wait")
        for number in range(5)
    ]
    assert [result.get(TIMEOUT) for result in results] == ["first", *range(5)]
    assert len(journal.entries("start")) == 6
    assert journal.most_at_once() == 1


def test_waiters_take_no_worker_slot(deployment, tasks, journal, item, hold):
    gate = hold(tasks.wait, item)
    waiters = [tasks.wait.delay(item, number) for number in range(6)]
    for waiter in waiters:
        journal.wait_for("put off", task_id=waiter.id)
    # Both other slots can be filled at once.
    others = deployment.gate()
    tasks.plain.delay(others), tasks.plain.delay(others)
    journal.wait_for("start", count=2, task="plain")
    assert len(journal.entries("start", task="wait")) == 1
    assert {waiter.state for waiter in waiters} == {"PENDING"}
    deployment.open(gate, others)
    assert [waiter.get(TIMEOUT) for waiter in waiters] == list(range(6))


def test_a_holder_that_raises_lets_the_next_call_in(deployment, tasks, journal, item, hold):
    gate = hold(tasks.wait, item, ending="fail")
    waiter = tasks.wait.delay(item, "next")
    journal.wait_for("put off", task_id=waiter.id)
    deployment.open(gate)
    assert waiter.get(TIMEOUT) == "next"
    assert not journal.entries("lock_recovered")


def test_the_key_is_free_between_a_waiting_tasks_retries(deployment, tasks, item):
    first = tasks.retrying_wait.delay(item, "first", ending="retry unread")
    retry = broker.take(deployment, "unread")
    assert tasks.retrying_wait.delay(item, "between").get(TIMEOUT) == "between"
    broker.deliver(deployment, retry)
    assert first.get(TIMEOUT) == "first"


def test_tasks_in_one_scope_wait_for_each_other(deployment, tasks, journal, item, hold):
    gate = hold(tasks.deposit, item)
    waiter = tasks.withdraw.delay(item, "same account")
    assert tasks.withdraw.delay(f"other {item}", "other account").get(TIMEOUT) == "other account"
    journal.wait_for("put off", task_id=waiter.id)
    assert not journal.entries("start", task_id=waiter.id)
    deployment.open(gate)
    assert waiter.get(TIMEOUT) == "same account"


def test_unique_for_lets_a_waiter_start_and_tells_the_holder(tasks, journal, item, hold):
    called = datetime.now().timestamp()
    hold(tasks.bounded_wait, item)
    assert tasks.bounded_wait.delay(item, "waiter").get(TIMEOUT) == "waiter"
    holder, waiter = journal.entries("start")
    assert waiter.time >= called + 1
    [lost] = journal.wait_for("lock_lost")
    assert lost.task_id == holder.task_id
    assert not journal.entries("end", task_id=holder.task_id)


OPTIONS = {
    "nothing": {},
    "queue": {"queue": "side", "priority": 6},
    "topic": {"queue": "routed", "routing_key": "orders.new"},
    "headers": {"headers": {"tenant": "acme", "trace": {"span": [1, 2]}}},
    "limits": {"time_limit": 90, "soft_time_limit": 80},
    "expiry": {"expires": datetime.now(timezone.utc) + timedelta(days=1)},
    "reprs": {"argsrepr": "(<hidden>,)", "kwargsrepr": "{<hidden>}", "shadow": "alias"},
    "serializer": {"kwargs": {"extra": {(1, 2)}}, "serializer": "pickle", "compression": "zlib"},
    "lineage": {"root_id": "the root", "parent_id": "the parent", "origin": "elsewhere"},
    "retries": {"retries": 2},
    "stamps": {"stamped_headers": ["batch"], "batch": "nightly"},
}


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_a_message_that_was_put_off_arrives_as_it_was_sent(deployment, tasks, journal, options):
    gate = deployment.gate()
    options = {"root_id": "a root", **options}
    direct = tasks.describe.apply_async((gate,), **options)
    journal.wait_for("start", task_id=direct.id)
    put_off = tasks.describe.apply_async((gate,), **options)
    journal.wait_for("put off", count=2, task_id=put_off.id)
    deployment.open(gate)
    assert put_off.get(TIMEOUT) == direct.get(TIMEOUT)


@pytest.mark.parametrize("route", ["queue", "topic", "direct"])
def test_a_message_that_was_put_off_is_not_routed_again(deploy, route):
    elsewhere = {"queue": "elsewhere", "exchange": "elsewhere", "routing_key": "elsewhere"}
    deployment = deploy("tests.faults.tasks", task_routes={"describe": elsewhere})
    deployment.start_worker()
    options = {
        "queue": {"queue": "side", "exchange": "", "routing_key": "side"},
        "topic": {"queue": "routed", "exchange": "events", "routing_key": "orders.new"},
        "direct": {"queue": "side", "exchange": "side", "routing_key": "side"},
    }[route]
    task, journal, gate = deployment.tasks.describe, deployment.journal, deployment.gate()
    direct = task.apply_async((gate,), **options)
    journal.wait_for("start")
    put_off = task.apply_async((gate,), **options)
    journal.wait_for("put off", count=2)
    deployment.open(gate)
    assert put_off.get(TIMEOUT)["route"] == direct.get(TIMEOUT)["route"]


def test_a_message_whose_exchange_binds_nothing_goes_back_to_its_queue(
    deployment, tasks, journal, item, hold
):
    gate = hold(tasks.wait, item)
    waiter = tasks.wait.apply_async((item, "kept"), queue="unread")
    # As a client in another language pushes it.
    broker.deliver(deployment, broker.take(deployment, "unread"), "side", exchange="made up")
    journal.wait_for("put off", task_id=waiter.id)
    deployment.open(gate)
    assert waiter.get(TIMEOUT) == "kept"


def test_a_message_that_was_put_off_keeps_the_tenant_that_handlers_carry(deploy):
    deployment = deploy("tests.faults.tenant_tasks")
    deployment.start_worker()
    tasks, journal, gate = deployment.tasks, deployment.journal, deployment.gate()
    tasks.tenant.set("acme")
    direct = tasks.as_tenant.delay(gate)
    journal.wait_for("start")
    put_off = tasks.as_tenant.delay(gate)
    journal.wait_for("received", count=3, task_id=put_off.id)
    deployment.open(gate)
    assert [direct.get(TIMEOUT), put_off.get(TIMEOUT)] == [["acme"] * 3] * 2


def test_a_message_that_was_put_off_keeps_its_continuations(deployment, tasks, journal, item, hold):
    gate = hold(tasks.wait, item)
    linked = tasks.wait.apply_async((item, "linked"), link=tasks.echo.s("link"))
    failing = tasks.wait.apply_async((item,), {"ending": "fail"}, link_error=tasks.on_error.s())
    chained = (tasks.wait.s(item, "chained") | tasks.echo.s("chain")).delay()
    for result in (linked, failing, chained.parent):
        journal.wait_for("put off", task_id=result.id)
    assert not journal.entries("echo") + journal.entries("errback")
    deployment.open(gate)
    assert chained.get(TIMEOUT) == "chained"
    echoes = journal.wait_for("echo", count=2)
    assert sorted((e.label, e.value) for e in echoes) == [("chain", "chained"), ("link", "linked")]
    assert [errback.task_id for errback in journal.wait_for("errback")] == [failing.id]


def test_a_time_limit_still_ends_a_call_that_was_put_off(deployment, tasks, journal, item, hold):
    gate = hold(tasks.wait, item)
    waiter = tasks.wait.apply_async((item,), {"gate": deployment.gate()}, time_limit=1)
    journal.wait_for("put off", task_id=waiter.id)
    deployment.open(gate)
    with pytest.raises(TimeLimitExceeded):
        waiter.get(TIMEOUT)


@pytest.mark.parametrize("how", ["expires", "revoked"])
def test_a_waiter_can_expire_or_be_revoked(deployment, tasks, journal, item, hold, how):
    hold(tasks.wait, item)
    waiter = tasks.wait.apply_async((item,), expires=1.5 if how == "expires" else None)
    if how == "revoked":
        journal.wait_for("put off", task_id=waiter.id)
        waiter.revoke()
    with pytest.raises(TaskRevokedError):
        waiter.get(TIMEOUT)
    journal.wait_for("revoked", task_id=waiter.id)
    assert not journal.entries("start", task_id=waiter.id)


def test_a_call_that_ignores_its_result_still_does_after_waiting(
    deployment, tasks, journal, item, hold
):
    gate = hold(tasks.wait, item)
    waiter = tasks.wait.apply_async((item,), ignore_result=True)
    journal.wait_for("put off", task_id=waiter.id)
    deployment.open(gate)
    journal.wait_for("postrun", task_id=waiter.id, state="SUCCESS")
    assert tasks.wait.AsyncResult(waiter.id).state == "PENDING"


def test_turns_and_skips_work_with_the_first_message_protocol(deploy):
    deployment = deploy("tests.faults.tasks", task_protocol=1)
    deployment.start_worker()
    tasks, journal, gate = deployment.tasks, deployment.journal, deployment.gate()
    holder = tasks.finished.delay(gate, "holder")
    journal.wait_for("start")
    assert tasks.finished.delay(gate).id == holder.id
    waiter = tasks.finished.apply_async((gate, "waiter"), duplicates="wait", link=tasks.echo.s())
    journal.wait_for("put off", count=2, task_id=waiter.id)
    deployment.open(gate)
    assert [holder.get(TIMEOUT), waiter.get(TIMEOUT)] == ["holder", "waiter"]
    journal.wait_for("echo", value="waiter")
    wait_until(lambda: tasks.finished.get_lock(gate) is None)
    assert journal.most_at_once() == 1
