"""Unique tasks on a real worker: both variants, retries, results and bounds."""

import time
import uuid
from datetime import datetime, timezone
from decimal import Decimal

import pytest
from celery.exceptions import TaskRevokedError

from celery_unique import DuplicateTaskError
from tests.support.processes import TIMEOUT, wait_until


@pytest.fixture(scope="module")
def shared_deployment(deploy_for_module):
    deployment = deploy_for_module("tests.behaviour.tasks")
    deployment.start_worker(concurrency=3)
    return deployment


def test_a_worker_runs_two_equal_calls_once(celery_setup, deployment):
    assert celery_setup.ready(control=True)
    gate = deployment.gate()
    echo = celery_setup.app.signature("echo", args=("value", gate))

    first, second = echo.delay(), echo.delay()
    deployment.open(gate)

    assert first.get(TIMEOUT) == second.get(TIMEOUT) == "value"
    celery_setup.worker.assert_log_exists(f"echo[{first.id}] succeeded")
    assert len(deployment.journal.entries("start", task="echo")) == 1


@pytest.mark.parametrize(
    "name", ["finished", "shared_unbound", "shared_bound", "by_class_attribute", "registered_class"]
)
def test_a_key_is_held_while_running_however_the_task_is_defined(deployment, journal, name):
    task, gate = getattr(deployment.tasks, name), deployment.gate()
    holder = task.delay(gate)
    journal.wait_for("start", task_id=holder.id)

    assert task.get_lock(gate).state == "running"
    assert task.delay(item=gate).id == holder.id

    deployment.open(gate)
    holder.get(TIMEOUT)
    assert task.get_lock(gate) is None
    assert len(journal.entries("start", task=name)) == 1


@pytest.mark.parametrize("ending", ["return", "fail"])
def test_whoever_has_seen_the_result_is_accepted_at_once(tasks, item, ending):
    for _ in range(30):
        result = tasks.finished.delay(item, ending=ending)
        assert not result.duplicate
        result.get(TIMEOUT, propagate=False)


def test_a_duplicate_shares_the_holders_failure(deployment, tasks):
    gate = deployment.gate()
    tasks.finished.delay(gate, "broken", ending="fail")

    duplicate = tasks.finished.delay(gate)
    deployment.open(gate)

    with pytest.raises(ValueError, match="broken"):
        duplicate.get(TIMEOUT)


@pytest.mark.parametrize(
    "value",
    [uuid.uuid4(), datetime.now(timezone.utc), Decimal("1.10"), b"\xff", (1, 2), {2: "a", 1: "b"}],
    ids=type,
)
def test_a_value_that_serialisation_changes_still_frees_its_key(deployment, tasks, value):
    gate = deployment.gate()
    first, second = tasks.echo.delay(value, gate), tasks.echo.delay(value, gate)

    deployment.open(gate)
    first.get(TIMEOUT)

    assert second.id == first.id
    assert tasks.echo.get_lock(value, gate) is None


def test_a_worker_computes_the_callers_key_for_a_message_sent_by_name(deployment, tasks, journal):
    gate, number = deployment.gate(), uuid.uuid4()
    sent = deployment.app.send_task("echo", [{"b": (1, 2), "a": number}], {"other": gate})
    journal.wait_for("start", task_id=sent.id)

    assert tasks.echo.delay({"a": number, "b": [1, 2]}, gate, False).id == sent.id


RACER = """
import sys
from tests.support.app import record, wait_at
start, finish = sys.argv[1:]
record("waiting")
wait_at(start)
results = [tasks.finished.delay([finish, number], number, gate=finish) for number in range(40)]
record("called", ids=[r.id for r in results], accepted=sum(not r.duplicate for r in results))
record("got", values=[result.get(60) for result in results])
"""


def test_racing_processes_share_one_message_run_and_result_a_key(deployment, journal):
    start, finish = deployment.gate(), deployment.gate()
    for _ in range(4):
        deployment.start_python(RACER, start, finish)
    journal.wait_for("waiting", count=4)

    deployment.open(start)
    racers = journal.wait_for("called", count=4)
    deployment.open(finish)

    assert [got.values for got in journal.wait_for("got", count=4)] == [list(range(40))] * 4
    assert [racer.ids for racer in racers] == [racers[0].ids] * 4
    assert sum(racer.accepted for racer in racers) == 40
    for event in ("published", "start"):
        ids = [entry.task_id for entry in journal.entries(event, task="finished")]
        assert sorted(ids) == sorted(racers[0].ids)


def test_the_key_stays_held_between_a_failed_attempt_and_its_retry(
    deployment, tasks, journal, item
):
    holder = tasks.finished.delay(item, "done", ending="retry", retry_queue=item)
    journal.wait_for("postrun", task_id=holder.id, state="RETRY")

    assert tasks.finished.delay(item).id == holder.id

    deployment.consume(item)
    assert holder.get(TIMEOUT) == "done"
    assert [run.retries for run in journal.entries("start", task_id=holder.id)] == [0, 1]
    assert tasks.finished.get_lock(item) is None


def test_automatic_retries_hold_the_key_until_they_run_out(deployment, tasks, journal):
    gates = [deployment.gate() for _ in range(3)]
    holder = tasks.flaky.delay(gates)

    for attempt, gate in enumerate(gates):
        journal.wait_for("start", task_id=holder.id, retries=attempt)
        with pytest.raises(DuplicateTaskError):
            tasks.flaky.delay(gates)
        deployment.open(gate)

    with pytest.raises(OSError, match="still down"):
        holder.get(TIMEOUT)
    assert len(journal.entries("start", task_id=holder.id)) == 3
    assert tasks.flaky.get_lock(gates) is None


def test_a_duplicate_error_raised_in_a_worker_reaches_its_caller_whole(deployment, tasks):
    gates = [deployment.gate()] * 3
    holder = tasks.flaky.delay(gates)

    with pytest.raises(DuplicateTaskError) as caught:
        tasks.call_flaky.delay(gates).get(TIMEOUT)

    assert caught.value.task_id == holder.id


def test_unique_for_ends_a_live_hold_and_the_old_run_spares_the_new_one(
    deployment, tasks, journal, item
):
    old_gate, began = deployment.gate(), time.time()
    old = tasks.bounded.delay(item, gate=old_gate)
    journal.wait_for("start", task_id=old.id)

    def accepted_call():
        result = tasks.bounded.apply_async((item,), countdown=300)
        return not result.duplicate and result

    new = wait_until(accepted_call)
    assert time.time() - began >= 0.99

    deployment.open(old_gate)
    journal.wait_for("postrun", task_id=old.id)
    assert tasks.bounded.get_lock(item).task_id == new.id


def test_unique_for_is_no_cooldown(tasks, item):
    tasks.bounded_by_a_day.delay(item).get(TIMEOUT)

    assert not tasks.bounded_by_a_day.delay(item).duplicate


@pytest.mark.parametrize("ending", ["return", "fail", "ignore"])
def test_a_released_run_never_frees_the_next_holder(deployment, tasks, journal, item, ending):
    old_gate, new_gate = deployment.gate(), deployment.gate()
    old = tasks.finished.delay(item, gate=old_gate, ending=ending)
    journal.wait_for("start", task_id=old.id)
    tasks.finished.release_lock(item)
    new = tasks.finished.delay(item, gate=new_gate)
    journal.wait_for("start", task_id=new.id)

    deployment.open(old_gate)
    journal.wait_for("postrun", task_id=old.id)

    assert tasks.finished.delay(item).id == new.id


def test_calls_during_a_processing_run_make_one_more_run_after_it(deployment, tasks, journal, item):
    gate = deployment.gate()
    first = tasks.processing.delay(item, "first", gate=gate)
    journal.wait_for("start", task_id=first.id)

    later = [tasks.processing.delay(item, "later") for _ in range(3)]
    assert [result.duplicate for result in later] == [False, True, True]

    journal.wait_for("published", count=2, task_id=later[0].id)  # It was put off.
    assert tasks.processing.delay(item).id == later[0].id

    deployment.open(gate)
    assert later[0].get(TIMEOUT) == "later"
    assert [run.note for run in journal.entries("start", task="processing")] == ["first", "later"]
    assert journal.most_at_once(task="processing") == 1


def test_a_call_that_was_put_off_frees_its_key_when_it_starts(deployment, tasks, journal, item):
    first_gate, second_gate = deployment.gate(), deployment.gate()
    first = tasks.processing.delay(item, gate=first_gate)
    journal.wait_for("start", task_id=first.id)
    second = tasks.processing.delay(item, gate=second_gate)
    journal.wait_for("published", count=2, task_id=second.id)

    deployment.open(first_gate)
    journal.wait_for("start", task_id=second.id)

    third = tasks.processing.delay(item)
    assert not third.duplicate
    deployment.open(second_gate)
    third.get(TIMEOUT)


def test_a_processing_retry_does_not_take_the_key_again(deployment, tasks, journal, item):
    first = tasks.processing.delay(item, "retried", ending="retry", retry_queue=item)
    journal.wait_for("postrun", task_id=first.id, state="RETRY")

    second = tasks.processing.delay(item, "new")

    assert (second.duplicate, second.get(TIMEOUT)) == (False, "new")
    deployment.consume(item)
    assert first.get(TIMEOUT) == "retried"


@pytest.mark.parametrize("ending", ["return", "fail", "retry", "retry for ever"])
def test_a_processing_run_never_frees_its_successors_key(deployment, tasks, journal, item, ending):
    gate = deployment.gate()
    first = tasks.processing.delay(item, gate=gate, ending=ending)
    journal.wait_for("start", task_id=first.id)
    second = tasks.processing.apply_async((item,), queue=item)

    deployment.open(gate)
    first.get(TIMEOUT, propagate=False)
    journal.wait_for("postrun", task_id=first.id, state=first.state)

    assert tasks.processing.delay(item).id == second.id


@pytest.mark.parametrize("mode", ["finished", "processing", "wait", "debounce"])
def test_a_run_can_schedule_its_own_follow_up(tasks, journal, item, mode):
    task = getattr(tasks, mode)

    task.delay(item, 1, ending="poll")

    journal.wait_for("end", task=mode, note=3)
    assert [run.note for run in journal.entries("start", task=mode)] == [1, 2, 3]
    wait_until(lambda: task.get_lock(item) is None)


def test_a_run_that_calls_itself_without_a_delay_is_skipped_and_logged(deployment, tasks, item):
    assert tasks.finished.delay(item, ending="call again").get(TIMEOUT) is True

    assert len(deployment.journal.entries("start", task="finished")) == 1
    deployment.workers[0].wait_for_log(tasks.finished.lock_key(item))


def test_a_call_can_be_forced_past_a_holder_that_is_due_tomorrow(tasks, item):
    tomorrow = tasks.finished.apply_async((item,), countdown=24 * 3600)

    forced = tasks.finished.apply_async((item, "today"), duplicates="wait")

    assert (forced.duplicate, forced.get(TIMEOUT)) == (False, "today")
    assert tasks.finished.delay(item).id == tomorrow.id


def test_a_forced_call_waits_for_the_running_holder(deployment, tasks, journal, item):
    gate = deployment.gate()
    holder = tasks.finished.delay(item, gate=gate)
    journal.wait_for("start", task_id=holder.id)

    forced = tasks.finished.apply_async((item, "forced"), duplicates="wait")
    journal.wait_for("published", count=2, task_id=forced.id)
    deployment.open(gate)

    assert forced.get(TIMEOUT) == "forced"
    assert journal.most_at_once(task="finished") == 1


def test_a_calls_own_scope_is_released_by_the_worker(tasks, item):
    tasks.finished.apply_async((item,), countdown=300)

    for _ in range(2):
        urgent = tasks.finished.apply_async((item, "urgent"), unique_scope="urgent")
        assert (urgent.duplicate, urgent.get(TIMEOUT)) == (False, "urgent")

    assert tasks.finished.delay(item).duplicate


def test_waiting_for_a_skipped_calls_own_id_does_not_hang(deployment, tasks):
    gate = deployment.gate()
    tasks.finished.delay(gate)
    signature = tasks.finished.s(gate)
    promised = signature.freeze()

    signature.delay()

    with pytest.raises(TaskRevokedError):
        promised.get(TIMEOUT)


def test_calls_in_a_cooldown_get_the_finished_runs_result(tasks, journal, item):
    first = tasks.cooling.delay(item, "sent")
    first.get(TIMEOUT)
    assert tasks.cooling.delay(item).duplicate
    journal.wait_for("postrun", task_id=first.id)

    again = tasks.cooling.delay(item, "again")

    assert (again.duplicate, again.get(TIMEOUT)) == (True, "sent")
    tasks.cooling.release_lock(item)
    assert tasks.cooling.delay(item, "released").get(TIMEOUT) == "released"


def test_a_cooldown_counts_from_the_end_of_the_run(tasks, journal, item):
    first = tasks.cooling_briefly.apply_async((item,), countdown=0.5)

    wait_until(lambda: not tasks.cooling_briefly.delay(item).duplicate)

    [end] = journal.entries("end", task_id=first.id)
    assert time.time() - end.time >= 0.99


@pytest.mark.parametrize("ending", ["fail", "ignore"])
def test_only_a_success_starts_a_cooldown(tasks, journal, item, ending):
    first = tasks.cooling.delay(item, ending=ending)
    journal.wait_for("postrun", task_id=first.id)

    assert not tasks.cooling.delay(item).duplicate


def test_max_running_lets_that_many_calls_overlap_and_no_more(deployment, tasks, journal):
    gate = deployment.gate()
    results = [tasks.two_at_once.delay(gate, number) for number in range(5)]
    journal.wait_for("start", count=2, task="two_at_once")
    journal.wait_for("published", count=5 + 3, task="two_at_once")  # The rest were put off.

    deployment.open(gate)

    assert [result.get(TIMEOUT) for result in results] == list(range(5))
    assert journal.most_at_once(task="two_at_once") == 2


@pytest.mark.parametrize(("name", "count"), [("overlapping", 3), ("debounce_twice_at_once", 2)])
def test_with_a_higher_limit_a_new_call_overlaps_the_last(deployment, journal, name, count):
    task, gate = getattr(deployment.tasks, name), deployment.gate()

    for number in range(count):
        journal.wait_for("start", task_id=task.delay(gate, number).id)

    assert journal.most_at_once(task=name) == count


def test_finished_keys_leave_nothing_in_the_store(deployment, tasks, journal, item):
    pattern = tasks.unheard.lock_key(item).rpartition(":")[0] + ":*"

    tasks.unheard.apply_async_many([([item, number],) for number in range(300)], queue=item)
    assert len(deployment.redis.client.keys(pattern)) == 300
    before = set(deployment.redis.client.keys("unique*"))
    deployment.consume(item)
    journal.wait_for("postrun", count=300, task="unheard")

    wait_until(lambda: not deployment.redis.client.keys(pattern))
    assert set(deployment.redis.client.keys("unique*")) <= before


def test_skipping_a_repeat_of_a_running_calls_id_does_not_revoke_that_run(
    deployment, tasks, journal, item
):
    gate = deployment.gate()
    running = tasks.processing.apply_async((gate, "ran"), task_id=item)
    journal.wait_for("start")
    waiting = tasks.processing.apply_async((gate,), queue="unread")

    assert tasks.processing.apply_async((gate,), task_id=item).id == waiting.id

    assert tasks.processing.AsyncResult(item).state == "PENDING"
    deployment.open(gate)
    assert running.get(TIMEOUT) == "ran"
