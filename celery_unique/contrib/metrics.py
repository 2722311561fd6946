"""The measurements that the Prometheus and OpenTelemetry exporters share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from celery.utils.dispatch import Signal

from celery_unique import signals


class Metric(NamedTuple):
    name: str
    signal: Signal
    description: str
    label: str = "task"  # Never the key: there is no bound on their number.
    seconds: str | None = None  # For a histogram, the signal's field that it observes.


METRICS = (
    Metric("calls_accepted", signals.task_sent, "Calls that were published."),
    Metric("calls_skipped", signals.task_skipped, "Calls that gave way to a holder."),
    Metric("calls_replaced", signals.task_debounced, "Debounced calls that another stood in for."),
    Metric("calls_put_off", signals.task_put_off, "Messages that went back to their queue."),
    Metric(
        "locks_recovered", signals.lock_recovered, "Dead holds ended, and lost messages resent."
    ),
    Metric("locks_lost", signals.lock_lost, "Live runs that lost their hold."),
    Metric("store_errors", signals.store_failed, "Store operations that failed.", label="store"),
    Metric(
        "wait", signals.run_started, "Time from a call's due time to its start.", seconds="waited"
    ),
)
WAIT_BUCKETS = (0.01, 0.05, 0.25, 1, 5, 15, 60, 300, 900, 3600)

#: Takes an amount, and its labels.
Recorder = Callable[[float, dict[str, str]], object]


def subscribe(make_recorder: Callable[[Metric], Recorder]) -> Callable[[], None]:
    """Feed each metric from its signal. Return a function that stops this."""
    receivers = [(metric.signal, _receiver(metric, make_recorder(metric))) for metric in METRICS]
    for signal, receiver in receivers:
        signal.connect(receiver, weak=False)

    def unsubscribe() -> None:
        for signal, receiver in receivers:
            signal.disconnect(receiver)

    return unsubscribe


def _receiver(metric: Metric, record: Recorder) -> Callable[..., None]:
    def receiver(sender: Any, **fields: Any) -> None:
        label = sender.name if metric.label == "task" else str(sender)
        record(fields[metric.seconds] if metric.seconds else 1, {metric.label: label})

    return receiver
