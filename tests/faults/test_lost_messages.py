"""A later call sends a lost message again. A message that is only late still runs once."""

import signal
from datetime import datetime, timedelta, timezone

import pytest

from tests.faults import broker
from tests.faults.timing import LEASE, let_leases_pass
from tests.support.processes import TIMEOUT, wait_until

MERGING = ("finished", "processing", "debounce")


@pytest.fixture
def idle(deploy):
    """A deployment with no worker yet."""
    return deploy("tests.faults.tasks")


def merging(deployment):
    return [getattr(deployment.tasks, name) for name in MERGING]


def assert_each_ran_once(deployment, results, note):
    """Wait until every message that was published has been dealt with, and count the runs."""
    journal = deployment.journal
    assert [result.get(TIMEOUT) for result in results] == [note] * len(results)
    wait_until(
        lambda: not broker.queued(deployment) and not deployment.redis.client.exists("unacked")
    )
    deployment.workers[-1].stop()
    assert sorted(run.task_id for run in journal.entries("start")) == sorted(r.id for r in results)
    assert {deployment.app.AsyncResult(result.id).state for result in results} == {"SUCCESS"}


def heal_each(deployment, item):
    """A lease later, make one call of each task while its queue is empty. Return their ids."""
    deployment.start_worker(wait=False)
    let_leases_pass(1.1)
    ids = []
    for task in merging(deployment):
        later = task.delay(item, "kept")
        assert later.get(TIMEOUT) == "kept"
        ids.append(later.id)
    return ids


def test_a_later_call_heals_a_purged_key_under_the_first_id(idle, item):
    first = [task.delay(item, "kept") for task in merging(idle)]
    assert "Purged 3 messages" in idle.celery("purge", "--force").stdout
    assert heal_each(idle, item) == [result.id for result in first]
    assert len(idle.journal.entries("lock_recovered")) == 3
    assert_each_ran_once(idle, first, "kept")
    assert [task.get_lock(item) for task in merging(idle)] == [None] * 3


def test_an_operator_frees_a_purged_key_at_once(deploy, item):
    deployment = deploy("tests.faults.tasks", unique_lease=600)
    task = deployment.tasks.finished
    task.delay(item)
    deployment.app.control.purge()
    assert task.delay(item).duplicate
    deployment.celery("unique", "release", task.lock_key(item))
    assert not task.delay(item).duplicate
    assert len(broker.queued(deployment)) == 1


def test_a_later_call_heals_a_key_whose_caller_died_before_publishing(idle, item):
    code = "tasks.die_before_publishing(); tasks.{}.delay({!r}, 'kept')"
    callers = [idle.start_python(code.format(name, item)) for name in MERGING]
    assert [caller.wait() for caller in callers] == [-signal.SIGKILL] * 3
    holders = [task.get_lock(item).task_id for task in merging(idle)]
    assert not broker.queued(idle)
    assert heal_each(idle, item) == holders
    assert_each_ran_once(idle, [idle.app.AsyncResult(holder) for holder in holders], "kept")


def test_a_lost_retry_is_sent_again_as_that_attempt(idle, item):
    idle.start_worker()
    task = idle.tasks.finished
    first = task.delay(item, "kept", ending="retry unread")
    broker.take(idle, "unread")
    idle.journal.wait_for("postrun", state="RETRY")
    let_leases_pass(1.1)
    assert task.delay(item, "kept", ending="retry unread").id == first.id
    broker.deliver(idle, broker.take(idle, "unread"))
    assert first.get(TIMEOUT) == "kept"
    assert [run.retries for run in idle.journal.entries("start")] == [0, 1]


def test_a_countdown_that_died_with_its_worker_is_sent_again_and_runs_once(idle, item):
    worker, task = idle.start_worker(), idle.tasks.finished
    first = task.apply_async((item, "kept"), countdown=LEASE)
    idle.journal.wait_for("received")
    worker.kill()
    idle.start_worker(wait=False)
    let_leases_pass(2)
    assert task.delay(item, "kept").id == first.id
    assert first.get(TIMEOUT) == "kept"
    broker.pass_visibility_timeout(idle)
    idle.journal.wait_for("postrun", count=2, task_id=first.id)
    assert_each_ran_once(idle, [first], "kept")


def test_stopped_workers_cause_no_copy_and_no_second_run(idle, item):
    first = [task.delay(item, "once") for task in merging(idle)]
    for _ in range(3):
        let_leases_pass(1)
        assert [task.delay(item, "once").id for task in merging(idle)] == [r.id for r in first]
    assert len(broker.queued(idle)) == 3
    idle.start_worker()
    assert_each_ran_once(idle, first, "once")


def test_a_backlog_that_a_worker_has_prefetched_may_cause_a_copy_but_no_second_run(idle, item):
    idle.start_worker("--prefetch-multiplier", 20, concurrency=1)
    gate, journal = idle.gate(), idle.journal
    idle.tasks.plain.delay(gate)
    journal.wait_for("start")
    first = [task.delay(item, "once") for task in merging(idle)]

    def every_call_has_a_copy():
        assert [task.delay(item, "once").id for task in merging(idle)] == [r.id for r in first]
        return all(len(journal.entries("received", task_id=r.id)) > 1 for r in first)

    wait_until(every_call_has_a_copy, interval=0.2)
    journal.clear()
    idle.open(gate)
    assert_each_ran_once(idle, first, "once")


def test_a_message_lost_behind_a_queue_that_never_empties_is_sent_again(deploy, item):
    deployment = deploy("tests.faults.tasks", unique_lease=0.2)
    task = deployment.tasks.finished
    first = task.delay(item)
    deployment.app.control.purge()
    deployment.tasks.echo.delay("a backlog")

    def sent_again():
        assert task.delay(item).id == first.id
        return deployment.journal.entries("published", task_id=first.id)[1:]

    [copy] = wait_until(sent_again, interval=0.1)
    original = deployment.journal.entries("published", task_id=first.id)[0]
    assert copy.time - original.time > 5 * 0.2


def test_a_long_countdown_is_not_taken_for_a_lost_message(idle, item):
    task = idle.tasks.finished
    first = task.apply_async((item,), eta=datetime.now(timezone.utc) + timedelta(hours=1))
    broker.take(idle, "celery")  # As a worker does, leaving the queue empty.
    let_leases_pass(1.2)
    assert task.delay(item).id == first.id
    assert not broker.queued(idle)
    assert task.get_lock(item).due > datetime.now(timezone.utc) + timedelta(seconds=10 * LEASE)


def test_a_holder_in_a_queue_that_nobody_reads_is_sent_again_the_later_calls_way(deploy, item):
    deployment = deploy("tests.faults.tasks", unique_lease=0.3)
    task = deployment.tasks.finished
    first = task.apply_async((item, "kept"), queue="retired")

    wait_until(lambda: task.delay(item, "kept").duplicate and broker.queued(deployment))

    deployment.start_worker()
    assert first.get(TIMEOUT) == "kept"
    deployment.consume("retired")
    deployment.journal.wait_for("postrun", count=2, task_id=first.id)
    assert len(deployment.journal.entries("start")) == 1


@pytest.mark.parametrize("state", ["SUCCESS", "FAILURE", "REVOKED"])
def test_a_holder_that_ended_behind_our_back_gives_way_and_keeps_its_result(idle, item, state):
    first = [task.delay(item) for task in merging(idle)]
    for result in first:  # As a worker does that lacks the task, or has it as a plain one.
        broker.take(idle, "celery")
        idle.app.backend.store_result(result.id, None if state == "SUCCESS" else KeyError(), state)
    let_leases_pass(1.2)

    later = [task.delay(item) for task in merging(idle)]

    assert [result.duplicate for result in later] == [False] * 3
    assert [task.get_lock(item).task_id for task in merging(idle)] == [r.id for r in later]
    assert [result.state for result in first] == [state] * 3
    assert [e.task_id for e in idle.journal.entries("lock_recovered")] == [r.id for r in first]
