import re

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from prometheus_client import REGISTRY, CollectorRegistry
from prometheus_client.multiprocess import MultiProcessCollector

from celery_unique import signals
from celery_unique.contrib import opentelemetry, prometheus
from tests.support.processes import ROOT

PAGE = (ROOT / "docs" / "pages" / "monitoring.md").read_text()


def stage(caller):
    """Cause each outcome, and return the counts to expect. A worker's signals are sent by hand."""
    unique, debounced = caller.unique, caller.debounced
    caller.call_long_ago(unique, 1)
    for number in (1, 1, 2, 2):
        unique.delay(number)
    for note in "abc":
        debounced.delay(1, note)
    caller.store.down = True
    unique.delay(3)
    about = {"key": "key", "task_id": "id"}
    signals.lock_lost.send(unique, **about)
    signals.task_put_off.send(unique, countdown=1, reason="busy", **about)
    signals.run_started.send(unique, waited=2.5, **about)
    return {
        ("calls_accepted", "task", unique.name): 3,
        ("calls_accepted", "task", debounced.name): 3,
        ("calls_skipped", "task", unique.name): 3,
        ("calls_replaced", "task", debounced.name): 2,
        ("calls_put_off", "task", unique.name): 1,
        ("locks_recovered", "task", unique.name): 1,
        ("locks_lost", "task", unique.name): 1,
        ("store_errors", "store", "flaky"): 1,
        ("wait", "task", unique.name): 2.5,
    }


class KeepingRegistry(CollectorRegistry):
    def unregister(self, collector):
        """Keep it, to show that nothing is counted once it has been stopped."""


def test_prometheus_can_be_installed_again_once_stopped():
    registry = CollectorRegistry()
    for _ in range(2):
        prometheus.install(registry)()
        assert list(registry.collect()) == []


def test_prometheus_counts_each_outcome_by_task(caller):
    registry = KeepingRegistry()
    stop = prometheus.install(registry)
    try:
        expected = stage(caller)
    finally:
        stop()
    caller.unique.delay("not counted")
    counted = {
        (match[1], *label): sample.value
        for metric in registry.collect()
        for sample in metric.samples
        if (match := re.fullmatch("celery_unique_(.*)_(total|seconds_sum)", sample.name))
        for label in sample.labels.items()
        if sample.labels.get("store", "flaky") == "flaky"
    }
    assert counted == expected
    assert all(f"`{metric.name}" in PAGE for metric in registry.collect())


def test_opentelemetry_counts_each_outcome_by_task(caller):
    reader = InMemoryMetricReader()
    stop = opentelemetry.install(MeterProvider(metric_readers=[reader]))
    try:
        expected = stage(caller)
    finally:
        stop()
    metrics = reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
    counted = {
        (metric.name.removeprefix("celery_unique."), *label): getattr(point, "sum", 0)
        or point.value
        for metric in metrics
        for point in metric.data.data_points
        for label in point.attributes.items()
        if point.attributes.get("store", "flaky") == "flaky"
    }
    assert counted == expected
    assert all(f"`{metric.name}`" in PAGE for metric in metrics)


def test_a_prefork_workers_children_are_counted(deploy, tmp_path):
    deployment = deploy("tests.monitoring.apps.exported")
    deployment.tasks.stop()
    forget_default_metrics()
    deployment.start_worker(env={"PROMETHEUS_MULTIPROC_DIR": str(tmp_path)})
    for result in [deployment.tasks.finished.delay(number) for number in range(4)]:
        result.get(timeout=30)
    registry = CollectorRegistry()
    MultiProcessCollector(registry, str(tmp_path))
    assert registry.get_sample_value("celery_unique_wait_seconds_count", {"task": "finished"}) == 4


def test_the_pages_examples_work(caller, capsys):
    examples = [{} for _ in range(3)]
    for code, names in zip(re.findall(r"```python\n(.*?)```", PAGE, re.S), examples, strict=True):
        exec(code, names)
    try:
        holder = caller.unique.delay(1)
        caller.unique.delay(1)
        labels = {"task": caller.unique.name}
        assert REGISTRY.get_sample_value("celery_unique_calls_skipped_total", labels) == 1
        assert f"gave way to {holder.id}" in capsys.readouterr().out
    finally:
        signals.task_skipped.disconnect(examples[0]["report_skip"])
        for names in examples[1:]:
            names["stop"]()
        forget_default_metrics()


def forget_default_metrics():
    for collector, names in list(REGISTRY._collector_to_names.items()):
        if any(name.startswith("celery_unique") for name in names):
            REGISTRY.unregister(collector)
