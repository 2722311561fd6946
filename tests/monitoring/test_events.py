"""What Flower and `celery events` show: Celery's own `State`, fed by a real worker."""

import threading
import uuid

import pytest
from celery.events.state import State

from tests.cli.running import BRIEFLY, unique
from tests.support.processes import wait_until


@pytest.fixture(scope="module")
def shared_deployment(deploy_for_module):
    deployment = deploy_for_module("tests.monitoring.apps.watched", task_send_sent_event=True)
    deployment.start_worker("--task-events")
    return deployment


class Monitor:
    def __init__(self):
        self.state = State()
        self.history = []

    def on_event(self, event):
        self.state.event(event)
        if task := self.state.tasks.get(event.get("uuid")):
            self.history.append((task.uuid, task.state))

    def states(self, task_id):
        return [state for each, state in self.history if each == task_id]

    def wait_for(self, task_id, state):
        wait_until(lambda: self.states(task_id)[-1:] == [state], 30, lambda: self.states(task_id))
        return self.state.tasks[task_id]


@pytest.fixture(scope="module")
def monitor(shared_deployment):
    app, monitor = shared_deployment.app, Monitor()
    with app.connection_for_read() as connection:
        receiver = app.events.Receiver(connection, handlers={"*": monitor.on_event})
        thread = threading.Thread(target=receiver.capture, kwargs={"wakeup": False})
        thread.start()
        wait_until(shared_deployment.redis.client.pubsub_numpat)
        with app.events.default_dispatcher() as dispatcher:
            wait_until(lambda: dispatcher.send("task-sent", uuid="ping") or monitor.history)
        yield monitor
        receiver.should_stop = True
        thread.join()


def hold(deployment, task):
    gate = deployment.gate()
    result = task.delay(gate)
    deployment.journal.wait_for("start", task_id=result.id)
    return gate, result


def test_replaced_calls_show_as_revoked_and_the_last_as_succeeded(monitor, tasks, item):
    replaced = [tasks.debounce.apply_async((item, note), countdown=500) for note in range(15)]
    last = tasks.debounce.delay(item, "last")
    monitor.wait_for(last.id, "SUCCESS")
    for result in replaced:
        monitor.wait_for(result.id, "REVOKED")


def test_a_dropped_message_is_sent_and_logged_once(monitor, deployment, tasks, journal, item):
    # An id that the caller chose is not revoked by broadcast, so only the record can stop it.
    old = tasks.debounce.apply_async((item, "old"), countdown=0, queue=item, task_id=f"old-{item}")
    monitor.wait_for(tasks.debounce.delay(item, "new").id, "SUCCESS")
    deployment.consume(item)
    monitor.wait_for(old.id, "REVOKED")
    assert len(journal.entries("failed on message_dropped", task_id=old.id)) == 1
    line = (
        f"debounce[{old.id}] dropped on {tasks.debounce.lock_key(item)}: a newer call replaced it"
    )
    assert deployment.workers[0].logs().count(line) == 1


def test_a_skipped_call_with_its_own_id_shows_as_revoked(monitor, deployment, tasks):
    gate, holder = hold(deployment, tasks.finished)
    own_id = uuid.uuid4().hex
    tasks.finished.apply_async((gate,), task_id=own_id)
    assert monitor.wait_for(own_id, "REVOKED").name == "finished"
    monitor.wait_for(holder.id, "STARTED")


def test_a_call_that_the_worker_skips_shows_as_revoked(monitor, deployment, tasks, journal):
    gate, holder = hold(deployment, tasks.finished)
    foreign = deployment.app.send_task("finished", (gate,))
    monitor.wait_for(foreign.id, "REVOKED")
    deployment.open(gate)
    monitor.wait_for(holder.id, "SUCCESS")
    assert monitor.states(foreign.id)[-1] == "REVOKED"
    assert len(journal.entries("failed on task_skipped", task_id=foreign.id)) == 1


def test_a_call_that_is_put_off_shows_as_retried_then_succeeded(
    monitor, deployment, tasks, journal
):
    gate, _ = hold(deployment, tasks.wait)
    waiter = tasks.wait.delay(gate)
    wait_until(lambda: "RETRY" in monitor.states(waiter.id))
    deployment.open(gate)
    assert monitor.wait_for(waiter.id, "SUCCESS").retries == 0
    put_off = journal.entries("failed on task_put_off", task_id=waiter.id)
    assert len(put_off) == len(journal.entries("received", task_id=waiter.id)) - 1
    assert len(journal.entries("failed on run_started", task_id=waiter.id)) == 1
    assert f"wait[{waiter.id}] put off for" in deployment.workers[0].logs()


def test_calls_that_take_turns_all_end_as_succeeded(monitor, tasks, item):
    results = [tasks.wait.delay(item, note) for note in range(40)]
    for result in results:
        result.get(timeout=60)
    for result in results:
        monitor.wait_for(result.id, "SUCCESS")


def test_a_released_orphan_shows_as_failed(monitor, deployment, tasks, item):
    lost = tasks.finished.apply_async((item,), queue="purged")
    deployment.redis.client.delete("purged")
    unique(deployment, "release", tasks.finished.lock_key(item), *BRIEFLY)
    assert "HolderLostError" in monitor.wait_for(lost.id, "FAILURE").exception


def test_a_lost_lock_is_sent_and_logged_once(monitor, deployment, tasks, journal):
    gate, result = hold(deployment, tasks.finished)
    tasks.finished.release_lock(gate)
    deployment.open(gate)
    monitor.wait_for(result.id, "SUCCESS")
    assert len(journal.entries("failed on lock_lost", task_id=result.id)) == 1
    assert deployment.workers[0].logs().count(f"finished[{result.id}] lost its hold") == 1


def test_a_killed_childs_lock_is_recovered_and_logged_once(monitor, deployment, tasks, journal):
    _, result = hold(deployment, tasks.finished)
    deployment.workers[0].kill_child(journal.entries("start", task_id=result.id)[0].pid)
    monitor.wait_for(result.id, "FAILURE")
    assert len(journal.entries("failed on lock_recovered", task_id=result.id)) == 1
    assert deployment.workers[0].logs().count(f"finished[{result.id}] recovered") == 1
