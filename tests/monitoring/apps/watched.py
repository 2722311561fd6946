"""A task in every mode, with a failing receiver on each of a worker's signals."""

from celery import signals as celery_signals

from celery_unique import signals
from tests.support.app import record
from tests.support.modes import app, debounce, finished, wait

__all__ = ["app", "debounce", "finished", "wait"]


def fail(signal, task_id, **_):
    record(f"failed on {signal.name}", task_id=task_id)
    raise RuntimeError("a receiver's bug")


@celery_signals.worker_init.connect
def connect(**_):
    names = ("task_skipped", "task_put_off", "message_dropped", "run_started")
    for name in (*names, "lock_lost", "lock_recovered"):
        getattr(signals, name).connect(fail)
