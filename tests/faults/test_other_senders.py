"""Beat, `send_task`, and messages queued before a task became unique."""

import pytest
from celery import Celery, chord
from celery.exceptions import TaskRevokedError

from tests.faults import broker
from tests.support.deployment import close_app
from tests.support.processes import TIMEOUT, wait_until


@pytest.fixture
def stranger(deployment):
    """An app that shares the broker, and knows nothing of this package."""
    app = Celery(broker=deployment.redis.url, backend=deployment.redis.url, set_as_current=False)
    yield app
    close_app(app)


def test_beat_publishes_nothing_while_the_key_is_held(deploy):
    gate = "gate-beat"
    entry = {"task": "finished", "schedule": 0.1, "args": [gate], "options": {"headers": {"a": 1}}}
    deployment = deploy("tests.faults.tasks", beat_schedule={"often": entry})
    (deployment.directory / gate).touch()
    journal = deployment.journal
    deployment.start_beat()
    journal.wait_for("task_skipped", count=3)
    assert len(broker.queued(deployment)) == 1

    deployment.start_worker()
    journal.wait_for("start")
    journal.clear()
    journal.wait_for("task_skipped", count=5)
    assert not journal.entries("published")

    deployment.open(gate)
    runs = journal.wait_for("start", count=3)
    assert len({run.task_id for run in runs}) == len(runs)


def test_a_duplicate_sent_by_name_does_not_run_and_its_result_ends(
    deployment, tasks, journal, stranger
):
    gate = deployment.gate()
    holder = tasks.finished.delay(gate, "holder")
    journal.wait_for("start")
    duplicate = stranger.send_task("finished", kwargs={"item": gate})
    with pytest.raises(TaskRevokedError):
        duplicate.get(TIMEOUT)
    [skip] = journal.wait_for("task_skipped")
    assert (skip.task_id, skip.holder_id) == (duplicate.id, holder.id)
    assert tasks.finished.get_lock(gate).task_id == holder.id
    deployment.open(gate)
    assert holder.get(TIMEOUT) == "holder"
    assert len(journal.entries("start")) == 1


def test_a_run_sent_by_name_holds_its_key_through_a_retry(deployment, tasks, journal, stranger):
    gate = deployment.gate()
    holder = stranger.send_task("finished", (gate, "holder"), {"ending": "retry unread"})
    journal.wait_for("start")
    duplicate = tasks.finished.delay(gate)
    deployment.open(gate)
    retry = broker.take(deployment, "unread")
    assert duplicate.id == tasks.finished.delay(gate).id == holder.id
    broker.deliver(deployment, retry)
    assert duplicate.get(TIMEOUT) == "holder"
    assert tasks.finished.get_lock(gate) is None


def test_duplicates_sent_by_name_that_never_meet_a_holder_all_run(stranger, item):
    for number in range(3):
        assert stranger.send_task("finished", (item, number)).get(TIMEOUT) == number


def test_calls_sent_by_name_during_a_processing_run_make_one_more(deployment, journal, stranger):
    gate = deployment.gate()
    stranger.send_task("processing", (gate,))
    journal.wait_for("start")
    later = [stranger.send_task("processing", (gate,)) for _ in range(4)]
    journal.wait_for("task_skipped", count=3)
    deployment.open(gate)
    wait_until(lambda: all(result.ready() for result in later))
    assert sorted(result.state for result in later) == ["REVOKED"] * 3 + ["SUCCESS"]
    assert journal.most_at_once() == 1


def test_waiting_calls_sent_by_name_take_turns(journal, stranger, item):
    results = [stranger.send_task("wait", (item, n), {"seconds": 0.1}) for n in range(4)]
    assert [result.get(TIMEOUT) for result in results] == [0, 1, 2, 3]
    assert journal.most_at_once() == 1


def test_a_burst_sent_by_name_is_debounced(deployment, journal, stranger, item):
    deployment.workers[0].freeze()  # So that the calls reach it together.
    results = [stranger.send_task("debounce", (item, n)) for n in range(5)]
    deployment.workers[0].thaw()
    assert results[-1].get(TIMEOUT) == 4
    wait_until(lambda: all(result.ready() for result in results))
    notes = [run.note for run in journal.entries("start")]
    assert notes == sorted(notes)
    assert [result.state for result in results].count("REVOKED") == 5 - len(notes) > 0


def test_workflows_queued_before_the_task_became_unique_finish(
    deployment, tasks, journal, stranger
):
    gate = deployment.gate()
    tasks.finished.delay(gate)
    journal.wait_for("start")

    def old(name, *args):
        return stranger.signature(name, args)

    chained = (old("finished", gate, "chained") | old("echo")).delay()
    gathered = chord([old("finished", gate, n) for n in (1, 2)], old("echo"), app=stranger)()
    wait_until(lambda: len({entry.task_id for entry in journal.entries("put off")}) == 3)
    deployment.open(gate)
    assert [chained.get(TIMEOUT), gathered.get(TIMEOUT)] == ["chained", [1, 2]]
    assert journal.most_at_once() == 1


def test_a_retry_queued_before_the_task_became_unique_is_not_dropped(
    deployment, tasks, journal, stranger
):
    gate = deployment.gate()
    tasks.finished.delay(gate)
    journal.wait_for("start")
    retry = stranger.send_task("finished", (gate, "retry"), retries=2)
    journal.wait_for("put off", task_id=retry.id)
    deployment.open(gate)
    assert retry.get(TIMEOUT) == "retry"
    assert [run.retries for run in journal.entries("start")] == [0, 2]


def test_a_countdown_sent_by_name_and_delivered_twice_runs_once(
    deployment, journal, stranger, item
):
    result = stranger.send_task("finished", (item, "once"), countdown=0.1, queue="unread")
    message = broker.take(deployment, "unread")
    for delivery in (1, 2):
        broker.deliver(deployment, message)
        journal.wait_for("postrun", count=delivery, task_id=result.id)
    assert result.get(TIMEOUT) == "once"
    assert len(journal.entries("start")) == 1
