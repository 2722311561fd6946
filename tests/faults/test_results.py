"""No `get()` hangs, whether results are stored, ignored, absent or sent to one client."""

import sys

import pytest
from celery import Celery
from celery.exceptions import TaskRevokedError

from celery_unique import HolderLostError
from tests.faults.timing import let_leases_pass
from tests.support.processes import TIMEOUT


@pytest.fixture(scope="module")
def shared_deployment(deploy_for_module):
    deployment = deploy_for_module("tests.faults.tasks", result_backend="rpc://")
    deployment.start_worker(queues="celery")
    return deployment


OTHER_CLIENT = """
import sys
result = getattr(tasks, sys.argv[1]).delay(sys.argv[2])
print("duplicate:", result.duplicate, flush=True)
try:
    print("value:", result.get())
except Exception as error:
    print("raised:", type(error).__name__)
"""


def get_elsewhere(deployment, name, gate):
    """Make the same call in another process, let the holder finish, and return what it got."""
    client = deployment.start_python(OTHER_CLIENT, name, gate)
    client.wait_for_log("duplicate: True")
    deployment.open(gate)
    assert client.wait() == 0
    return client.logs()


def test_another_client_gets_a_stored_result_and_returns_at_once_from_an_ignored_one(deploy):
    deployment = deploy("tests.faults.tasks")
    deployment.start_worker()
    for name, expected in (("finished", "value: shared"), ("ignored", "value: None")):
        gate = deployment.gate()
        getattr(deployment.tasks, name).delay(gate, "shared")
        assert expected in get_elsewhere(deployment, name, gate)
    gate = deployment.gate()
    deployment.tasks.finished.apply_async((gate, "shared"), ignore_result=True)
    assert "value: None" in get_elsewhere(deployment, "finished", gate)


def test_keys_work_and_recover_with_no_result_backend(deploy, item):
    deployment = deploy("tests.faults.tasks", result_backend=None)
    worker, task, journal = deployment.start_worker(), deployment.tasks.finished, deployment.journal
    holder = task.delay(item, gate=deployment.gate())
    journal.wait_for("start")
    assert task.delay(item).id == holder.id
    worker.kill()
    worker = deployment.start_worker(wait=False)
    let_leases_pass(1)
    journal.wait_for("postrun", task_id=task.delay(item).id, state="SUCCESS")
    assert "Traceback" not in worker.logs()


class TestRpc:
    def test_a_duplicate_in_another_client_raises(self, deployment, tasks):
        gate = deployment.gate()
        holder = tasks.finished.delay(gate, "mine")
        assert "raised: ResultUnavailableError" in get_elsewhere(deployment, "finished", gate)
        assert holder.get(TIMEOUT) == "mine"

    @pytest.mark.parametrize("order", [1, -1], ids=["holder first", "duplicate first"])
    def test_a_duplicate_in_the_same_client_shares_the_result(self, deployment, tasks, order):
        gate = deployment.gate()
        results = [tasks.finished.delay(gate, "shared"), tasks.finished.delay(gate)]
        deployment.open(gate)
        assert [result.get(TIMEOUT) for result in results[::order]] == ["shared"] * 2

    def test_a_call_that_was_put_off_still_replies(self, deployment, tasks, journal):
        gate = deployment.gate()
        results = [tasks.wait.delay(gate, number) for number in range(2)]
        journal.wait_for("put off")
        deployment.open(gate)
        assert [result.get(TIMEOUT) for result in results] == [0, 1]

    def test_a_replaced_call_and_a_skipped_one_end_revoked(self, deployment, tasks, journal, item):
        replaced = tasks.debounce.apply_async((item, "old"), countdown=600)
        assert tasks.debounce.delay(item, "new").get(TIMEOUT) == "new"
        gate = deployment.gate()
        journal.wait_for("start", task_id=tasks.finished.delay(gate).id)
        skipped = deployment.app.send_task("finished", (gate,))
        for result in (replaced, skipped):
            with pytest.raises(TaskRevokedError):
                result.get(TIMEOUT)

    def test_a_dead_holders_caller_is_told(self, deployment, tasks, journal, item):
        worker = deployment.start_worker(queues="side", concurrency=1)
        dead = tasks.wait.apply_async((item,), {"gate": deployment.gate()}, queue="side")
        journal.wait_for("start", task_id=dead.id)
        worker.kill()
        assert tasks.wait.delay(item, "after").get(TIMEOUT) == "after"
        with pytest.raises(HolderLostError):
            dead.get(TIMEOUT)

    def test_a_message_sent_again_by_another_client_replies_to_the_first(
        self, deployment, tasks, item
    ):
        first = tasks.finished.apply_async((item,), queue="unread")
        deployment.redis.client.delete("unread")
        let_leases_pass(1)
        assert deployment.start_python(f"tasks.finished.delay({item!r}, 'healed')").wait() == 0
        deployment.consume("unread")
        assert first.get(TIMEOUT) == "healed"


GREENLETS = """
import gevent.monkey
gevent.monkey.patch_all()
import tests.faults.tasks as tasks
tasks.echo.delay(0).get(30)  # Celery's own first waits must not race.
results = [tasks.finished.delay("shared", "value", seconds=0.5) for _ in range(3)]
waits = [gevent.spawn(result.get, 30) for result in results]
print([wait.get() for wait in waits])
"""


def test_greenlets_can_wait_for_one_result_together(deploy):
    pytest.importorskip("gevent")
    deployment = deploy("tests.faults.tasks")
    deployment.start_worker()
    client = deployment.start_process([sys.executable, "-c", GREENLETS])
    assert client.wait() == 0, client.logs()
    assert "['value', 'value', 'value']" in client.logs()


def test_a_duplicate_of_a_call_sent_by_name_does_not_wait_for_an_ignored_result(deploy):
    deployment = deploy("tests.faults.tasks")
    deployment.start_worker()
    gate = deployment.gate()
    with Celery(broker=deployment.redis.url, set_as_current=False) as stranger:
        stranger.send_task("ignored", (gate,))
    deployment.journal.wait_for("start")
    duplicate = deployment.tasks.ignored.delay(gate)
    deployment.open(gate)
    assert duplicate.duplicate
    assert duplicate.get(TIMEOUT) is None
