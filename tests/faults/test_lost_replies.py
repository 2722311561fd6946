"""A write lands, and its reply never arrives."""

import contextlib
import uuid

import pytest

from celery_unique import StoreError
from tests.faults.proxy import LossyProxy
from tests.support.processes import TIMEOUT, wait_until
from tests.support.redis_server import RedisServer

RUN = b'"r":[['  # A swap names the record twice: as it expects it, and as it writes it.
STEPS = {
    "call": lambda request: b'"w":[' in request,
    "start": lambda request: RUN in request,
    "renewal": lambda request: request.count(RUN) == 2,
}


@pytest.fixture(scope="module")
def proxy(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("store")) as store, LossyProxy(store.port) as proxy:
        yield proxy


@pytest.fixture(scope="module", params=["wait", "run", "raise"])
def policy(request):
    return request.param


@pytest.fixture(scope="module")
def shared_deployment(deploy_for_module, proxy, policy):
    deployment = deploy_for_module(
        "tests.faults.tasks",
        unique_backend=proxy.url,
        unique_backend_options={"socket_timeout": 0.3},
        unique_on_store_error=policy,
    )
    deployment.start_worker(concurrency=1)
    return deployment


def wait_until_free(task, item):
    def free():
        try:
            return task.get_lock(item) is None
        except StoreError:
            return False

    wait_until(free, 20, message=lambda: f"it is held: {task.get_lock(item)}")


def both_sides_use_the_store(task, journal):
    """After the last test's timeout, each process leaves the store alone for a moment."""
    journal.clear()
    with contextlib.suppress(StoreError):
        journal.wait_for("postrun", task_id=task.delay(uuid.uuid4().hex).id, state="SUCCESS")
    failures = journal.entries("store failed")
    journal.clear()
    return not failures


@pytest.mark.parametrize("hang_up", [False, True], ids=["silence", "hang-up"])
@pytest.mark.parametrize("step", [*STEPS, "end"])
def test_the_call_runs_once_and_frees_its_key(
    deployment, tasks, journal, proxy, policy, step, hang_up
):
    task, gate = tasks.finished, deployment.gate()
    wait_until(lambda: both_sides_use_the_store(task, journal))
    if step in STEPS:
        proxy.lose(STEPS[step], hang_up)
    try:
        result = task.delay(gate, "once")
    except StoreError:
        assert (policy, step) == ("raise", "call")
        wait_until_free(task, gate)
        result = task.delay(gate, "once")
    assert not result.duplicate
    journal.wait_for("start")
    if step == "end":
        proxy.lose(lambda request: request.count(RUN) == 1, hang_up)
        deployment.open(gate)
    wait_until(lambda: proxy.lost)
    deployment.open(gate)
    assert result.get(TIMEOUT) == "once"
    journal.wait_for("postrun", state="SUCCESS")
    wait_until_free(task, gate)
    assert len(journal.entries("start")) == 1
    assert not journal.entries("lock_recovered")
    # A release that is sent again finds no hold, just as if the store had restarted empty.
    assert not journal.entries("lock_lost") or (step, hang_up) == ("end", True)
