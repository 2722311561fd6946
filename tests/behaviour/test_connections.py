"""A call needs one pooled connection, which is all that some hosted brokers advise."""

import pytest

from tests.support.processes import TIMEOUT, wait_until

# In a process of its own, since kombu has one limit for every pool.
CALLS = """
import contextlib, sys
own = tasks.app.producer_or_acquire() if sys.argv[1] == "own" else contextlib.nullcontext()
with own as producer:
    for note in "abc":
        tasks.debounce.apply_async(("replaced", note), producer=producer)
    tasks.debounce.apply_async_many([("replaced", "d")], producer=producer)
    for task_id in "xy":
        tasks.finished.apply_async(("skipped",), task_id=task_id, producer=producer)
    while not tasks.finished.get_lock("skipped").call.resent:
        tasks.finished.apply_async(("skipped",), producer=producer)
"""


@pytest.mark.parametrize("producer", ["own", "pooled"])
def test_replacing_skipping_and_healing_work_on_a_pool_of_one(deploy, producer):
    deployment = deploy("tests.faults.tasks", broker_pool_limit=1, unique_lease=0.1)
    listener = deployment.redis.client.pubsub(ignore_subscribe_messages=True)
    listener.psubscribe("*pidbox*")

    caller = deployment.start_python(CALLS, producer)

    assert caller.wait(TIMEOUT) == 0, caller.logs()
    assert "Could not" not in caller.logs()
    assert deployment.app.AsyncResult("y").state == "REVOKED"
    wait_until(listener.get_message, message="no revocation was broadcast")
