"""Sentry, OpenTelemetry and `pydantic=True`, each of which wraps a task in its own way."""

import celery
import pytest

IN_A_TRACE = """
import sys, sentry_sdk
from opentelemetry import trace

tasks.instrument()
item = sys.argv[1]
with sentry_sdk.start_span(name="view"), trace.get_tracer("test").start_as_current_span("view"):
    tasks.record("called", ids=[result.id for result in {calls}], **tasks.traces())
"""


@pytest.fixture(scope="module")
def shared_deployment(deploy_for_module):
    deployment = deploy_for_module("tests.frameworks.apps.instrumented", unique_lease=3)
    deployment.start_worker("--include", "tests.frameworks.apps.instrument_worker")
    return deployment


def call_in_a_trace(deployment, calls, item):
    process = deployment.start_python(IN_A_TRACE.format(calls=calls), item)
    assert process.wait() == 0, process.logs()
    return deployment.journal.entries("called")[-1]


def test_traces_reach_a_run_that_was_put_off_and_waiting_is_no_error(deployment, journal, tasks):
    gate = deployment.gate()
    holder = tasks.sync.delay(gate)
    journal.wait_for("start", task_id=holder.id)
    calls = "(tasks.sync.delay(item), tasks.sync.apply_async([item], duplicates='wait'))"
    caller = call_in_a_trace(deployment, calls, gate)
    skipped_id, waiter_id = caller.ids
    dropped = deployment.app.send_task("sync", [gate])
    journal.wait_for("span", name="run/sync", task_id=waiter_id)
    journal.wait_for("span", name="run/sync", task_id=dropped.id)
    deployment.open(gate)
    [run] = journal.wait_for("end", task_id=waiter_id)

    assert skipped_id == holder.id
    assert (run.sentry, run.otel) == (caller.sentry, caller.otel)
    assert journal.most_at_once(task="sync") == 1
    assert journal.entries("span", failed=True) == journal.entries("sentry") == []


def test_a_final_failure_is_reported_once_in_the_callers_trace(deployment, journal, tasks, item):
    caller = call_in_a_trace(deployment, "[tasks.fail.delay(item)]", item)
    journal.wait_for("span", count=2, name="run/fail")

    [event] = journal.wait_for("sentry")
    assert (set(event.errors), event.trace) == ({"LookupError"}, caller.sentry)
    assert [span.trace for span in journal.entries("span", failed=True)] == [caller.otel]
    assert tasks.fail.get_lock(item) is None


@pytest.mark.parametrize("name", ["ship", "invoice"])
def test_a_pydantic_task_has_one_key_for_a_model_and_its_dump(deployment, journal, tasks, name):
    task, order = deployment.app.tasks[name], tasks.Order(reference=deployment.gate())
    # Celery itself takes a model as an argument from 5.7.
    first = task.delay(order if celery.VERSION >= (5, 7) else order.model_dump())
    journal.wait_for("start", task_id=first.id)

    assert task.delay(order=order.model_dump()).id == first.id
    assert task.get_lock(order).task_id == first.id
    by_name = deployment.app.send_task(name, [order.model_dump()])
    journal.wait_for("postrun", task_id=by_name.id)
    assert by_name.state == "REVOKED"

    deployment.open(order.reference)
    assert first.get(timeout=50) == order.model_dump()
    assert task.get_lock(order) is None


def test_an_invalid_pydantic_argument_fails_the_call_and_frees_the_key(tasks, item):
    order = {"reference": item, "quantity": "many"}
    result = tasks.ship.delay(order)
    result.get(timeout=50, propagate=False)

    assert (result.state, tasks.ship.get_lock(order)) == ("FAILURE", None)
