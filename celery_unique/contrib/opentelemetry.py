"""OpenTelemetry metrics. Needs the `opentelemetry` extra."""

from __future__ import annotations

from collections.abc import Callable

from opentelemetry.metrics import MeterProvider, get_meter

from celery_unique.contrib.metrics import WAIT_BUCKETS, Metric, Recorder, subscribe


def install(meter_provider: MeterProvider | None = None) -> Callable[[], None]:
    """Call this once in each process that calls or runs tasks. Returns a function to stop."""
    meter = get_meter("celery_unique", meter_provider=meter_provider)

    def recorder(metric: Metric) -> Recorder:
        name = f"celery_unique.{metric.name}"
        if metric.seconds:
            return meter.create_histogram(
                name, "s", metric.description, explicit_bucket_boundaries_advisory=WAIT_BUCKETS
            ).record
        return meter.create_counter(name, "1", metric.description).add

    return subscribe(recorder)
