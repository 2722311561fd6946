"""A call needs one pooled connection, which is all that some hosted brokers advise."""

import base64
import json

import pytest

from tests.support.processes import TIMEOUT, wait_until

# In a process of its own, since kombu has one limit for every pool.
CALLS = """
import contextlib, sys
app, option = tasks.app, sys.argv[1]
own = {"producer": app.producer_or_acquire, "connection": app.connection_or_acquire}
with own.get(option, contextlib.nullcontext)() as held:
    options = {option: held} if held else {}
    ended = [tasks.debounce.apply_async(("replaced", note), **options) for note in "ab"]
    ended += tasks.debounce.apply_async_many([("replaced", n) for n in "cd"], **options)[:1]
    for task_id in "xy":
        tasks.finished.apply_async(("skipped",), task_id=task_id, **options)
    while not tasks.finished.get_lock("skipped").call.resent:
        tasks.finished.apply_async(("skipped",), **options)
print(*(type(r.get(30, propagate=False)).__name__ for r in [*ended, app.AsyncResult("y")]))
"""


@pytest.mark.parametrize("results", [{}, {"result_backend": "rpc://"}], ids=["stored", "rpc"])
@pytest.mark.parametrize("option", ["producer", "connection", "neither"])
def test_replacing_skipping_and_healing_work_on_a_pool_of_one(deploy, option, results):
    deployment = deploy("tests.faults.tasks", broker_pool_limit=1, unique_lease=0.1, **results)
    listener = deployment.redis.client.pubsub()
    listener.psubscribe("*pidbox*")
    wait_until(listener.get_message)

    caller = deployment.start_python(CALLS, option)

    assert caller.wait(TIMEOUT) == 0, caller.logs()
    assert "Could not" not in caller.logs()
    assert caller.logs().split()[-4:] == ["TaskRevokedError"] * 4
    broadcast = json.loads(wait_until(listener.get_message)["data"])
    assert b"revoke" in base64.b64decode(broadcast["body"])
