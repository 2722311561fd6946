"""Prometheus metrics. Needs the `prometheus` extra."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack

from prometheus_client import REGISTRY, CollectorRegistry, Counter, Histogram

from celery_unique.contrib.metrics import WAIT_BUCKETS, Metric, Recorder, subscribe


def install(registry: CollectorRegistry = REGISTRY) -> Callable[[], None]:
    """Call this once in each process that calls or runs tasks. Returns a function to stop."""

    undo = ExitStack()

    def recorder(metric: Metric) -> Recorder:
        name, about = f"celery_unique_{metric.name}", (metric.description, [metric.label])
        if metric.seconds:
            times = Histogram(f"{name}_seconds", *about, registry=registry, buckets=WAIT_BUCKETS)
            undo.callback(registry.unregister, times)
            return lambda seconds, labels: times.labels(**labels).observe(seconds)
        counter = Counter(name, *about, registry=registry)
        undo.callback(registry.unregister, counter)
        return lambda count, labels: counter.labels(**labels).inc(count)

    undo.callback(subscribe(recorder))
    return undo.close
