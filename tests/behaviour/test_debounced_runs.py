"""Debounced tasks on real workers: the last call wins, and only once."""

import itertools
import time

import pytest
from celery.exceptions import TaskRevokedError
from kombu.utils.limits import TokenBucket

from tests.support.processes import TIMEOUT, wait_until


@pytest.fixture(scope="module")
def shared_deployment(deploy_for_module):
    deployment = deploy_for_module("tests.behaviour.tasks")
    deployment.start_worker()
    return deployment


def notes_run(journal, item):
    return [run.note for run in journal.entries("start") if run.args[0] == item]


def test_one_call_runs_once_after_the_quiet_time(tasks, journal, item):
    called = time.time()

    result = tasks.debounce.delay(item, "only")

    assert result.get(TIMEOUT) == "only"
    [run] = journal.entries("start", task_id=result.id)
    assert run.time >= called + 0.29


@pytest.mark.parametrize("notes", ["abcd", "aaaa"], ids=["changing", "identical"])
def test_calls_keep_postponing_the_run_until_they_stop(tasks, journal, item, notes):
    results = []
    for note in notes:
        time.sleep(0.7 if results else 0)  # The burst outlasts the two quiet seconds.
        last_called = time.time()
        results.append(tasks.debounce_slowly.delay(item, note))

    assert results[-1].get(TIMEOUT) == notes[-1]
    assert notes_run(journal, item) == [notes[-1]]
    assert journal.entries("start", task_id=results[-1].id)[0].time >= last_called + 1.99
    assert len(journal.entries("task_debounced")) == 3


def test_only_the_last_arguments_run_and_the_rest_end_revoked(tasks, journal, item):
    replaced = [tasks.debounce_long.delay(item, [number]) for number in (1, 2)]

    last = tasks.debounce_long.apply_async((item, [3]), countdown=0)

    assert last.get(TIMEOUT) == [3]
    for result in replaced:
        with pytest.raises(TaskRevokedError):
            result.get(TIMEOUT)
    assert notes_run(journal, item) == [[3]]


def test_an_identical_call_with_no_countdown_flushes(tasks, item):
    tasks.debounce_long.delay(item, "a")

    assert tasks.debounce_long.apply_async((item, "a"), countdown=0).get(TIMEOUT) == "a"


@pytest.mark.parametrize("changing", [True, False])
def test_max_wait_runs_an_endless_burst_once_a_period(tasks, journal, item, changing):
    numbers, began = itertools.count(), time.time()

    def call_and_see_three_runs():
        tasks.deadline.delay(item, next(numbers) if changing else 0)
        return len(notes_run(journal, item)) >= 3

    wait_until(call_and_see_three_runs, interval=0.1)

    # The second may be a call that was on its way at the first deadline.
    first, second, third, *_ = (run for run in journal.entries("start") if run.args[0] == item)
    assert first.time >= began + 0.99
    assert third.time >= began + 1.99
    assert first.note <= second.note <= third.note


def test_the_last_call_fails_like_any_task(tasks, item):
    with pytest.raises(ValueError, match="broken"):
        tasks.debounce.delay(item, "broken", ending="fail").get(TIMEOUT)


def test_a_call_whose_record_is_lost_still_runs(deployment, tasks, item):
    result = tasks.debounce.apply_async((item, "kept"), queue=item)
    assert deployment.redis.client.delete(tasks.debounce.lock_key(item))

    deployment.consume(item)

    assert result.get(TIMEOUT) == "kept"


def test_a_retry_proceeds_when_no_newer_call_exists(tasks, journal, item):
    assert tasks.debounce.delay(item, "a", ending="retry").get(TIMEOUT) == "a"
    assert notes_run(journal, item) == ["a", "a"]


def wait_until_dropped(deployment, result):
    def settled():
        events = deployment.journal.entries(task_id=result.id)
        return any(entry.event in ("revoked", "postrun") for entry in events)

    wait_until(settled, message=deployment.report)
    wait_until(lambda: result.state == "REVOKED")


@pytest.mark.parametrize("newer_call", ["before the retry", "after the retry"])
def test_a_retry_is_dropped_for_a_newer_call(deployment, tasks, journal, item, newer_call):
    gate = deployment.gate()
    old = tasks.debounce.delay(item, "old", gate=gate, ending="retry", retry_queue=item)
    journal.wait_for("start", task_id=old.id)
    if newer_call == "after the retry":
        deployment.open(gate)
        journal.wait_for("postrun", task_id=old.id)

    new = tasks.debounce.delay(item, "new")
    deployment.open(gate)
    assert new.get(TIMEOUT) == "new"
    deployment.consume(item)

    wait_until(lambda: not deployment.redis.client.llen(item))
    wait_until(lambda: deployment.app.AsyncResult(old.id).state == "REVOKED")
    tasks.plain.apply_async(("behind the retry",), queue=item).get(TIMEOUT)
    assert notes_run(journal, item) == ["old", "new"]


def test_a_call_during_a_run_runs_after_it(deployment, tasks, journal, item):
    gate = deployment.gate()
    first = tasks.debounce.delay(item, "same", gate=gate)
    journal.wait_for("start", task_id=first.id)

    second = tasks.debounce.delay(item, "same", gate=gate)
    journal.wait_for("published", count=2, task_id=second.id)  # It was put off.
    deployment.open(gate)

    assert first.get(TIMEOUT) == second.get(TIMEOUT) == "same"
    assert len(notes_run(journal, item)) == 2
    assert journal.most_at_once(task="debounce") == 1


def test_older_messages_never_run_on_a_worker_that_missed_their_revocation(deploy, item):
    deployment = deploy("tests.behaviour.tasks")
    save = deployment.tasks.debounce
    late = save.apply_async((item, "late"), queue="late")
    early, last = save.delay(item, "early"), save.delay(item, "last")

    deployment.start_worker()
    assert last.get(TIMEOUT) == "last"
    deployment.consume("late")

    for result in (late, early):
        wait_until_dropped(deployment, result)
    assert notes_run(deployment.journal, item) == ["last"]


def test_only_the_last_call_runs_after_every_worker_restarts(deploy, item):
    deployment = deploy("tests.behaviour.tasks")
    worker, journal = deployment.start_worker(), deployment.journal
    *replaced, last = (
        deployment.tasks.debounce.apply_async((item, note), countdown=countdown)
        for note, countdown in [("a", 5), ("b", 5), ("c", 4)]
    )
    journal.wait_for("received", task_id=last.id)

    worker.restart()

    assert last.get(TIMEOUT) == "c"
    wait_until(lambda: not deployment.redis.client.exists("celery", "unacked"))
    assert [result.state for result in replaced] == ["REVOKED"] * 2
    assert notes_run(journal, item) == ["c"]


RACER = """
import sys
from tests.support.app import record, wait_at
start, note = sys.argv[1:]
record("waiting")
wait_at(start)
record("called", ids=[tasks.debounce_long.delay(start, note or [n]).id for n in range(30)])
"""


@pytest.mark.parametrize("note", ["identical", ""], ids=["identical", "changing"])
def test_racing_processes_leave_one_pending_call(deployment, tasks, journal, note):
    start = deployment.gate()
    for _ in range(3):
        deployment.start_python(RACER, start, note)
    journal.wait_for("waiting", count=3)

    deployment.open(start)
    ids = {task_id for racer in journal.wait_for("called", count=3) for task_id in racer.ids}

    def pending():
        return [each for each in ids if deployment.app.AsyncResult(each).state != "REVOKED"]

    # A call that lost a race ends when the worker sees its message.
    wait_until(lambda: len(pending()) <= 1, message=pending)
    assert pending() == [tasks.debounce_long.get_lock(start).task_id]
    assert len(journal.entries("task_debounced")) == 89
    if note:
        assert len(journal.entries("published", task="debounce_long")) == 1


def scheduled_ids(deployment):
    """Return the ids of the countdown messages in each worker's memory."""
    names = [worker.hostname for worker in deployment.workers]
    replies = deployment.app.control.inspect(names, timeout=TIMEOUT).scheduled()
    return [[entry["request"]["id"] for entry in replies[name]] for name in names]


@pytest.mark.parametrize("worker_count", [1, 2])
def test_replaced_messages_leave_the_workers_long_before_they_are_due(deploy, item, worker_count):
    deployment = deploy("tests.behaviour.tasks")
    # As in a fast burst, the caller leaves storing REVOKED to the workers.
    deployment.tasks.debounce_long.unique_guard.settlements = TokenBucket(0, capacity=0)
    journal, client = deployment.journal, deployment.redis.client
    # Sent before any worker is up, so no revocation is heard.
    results = [deployment.tasks.debounce_long.delay(item, number) for number in range(100)]
    deployment.start_workers(worker_count, concurrency=1)
    results += [deployment.tasks.debounce_long.delay(item, number) for number in range(100, 200)]

    wait_until(lambda: not client.llen("celery"))
    # Each worker may keep the newest message that it has seen.
    wait_until(lambda: client.hlen("unacked") <= worker_count, message=deployment.report)

    assert results[-1].id in itertools.chain(*scheduled_ids(deployment))
    assert journal.entries("postrun") == []  # No child was troubled.
    wait_until(lambda: {result.state for result in results[:-1]} == {"REVOKED"})
