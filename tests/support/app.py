"""What a module of test tasks imports. `tests.support.deployment` runs such a module.

    app = make_app()    # keywords are defaults, which the deployment's settings override

    @app.task(base=UniqueTask, name="sync")
    def sync(item):
        with recorded_run():    # journals "start" and "end"
            wait_at(item)       # blocks if `item` is a closed gate; any other value passes
            return item

`record("anything", field=1)` adds an entry of your own to the journal.
"""

import ast
import contextlib
import os
import time
from pathlib import Path

from celery import Celery, current_task, signals

from celery_unique import signals as unique_signals
from tests.support.journal import Journal

DIRECTORY_VARIABLE = "TEST_DEPLOYMENT_DIRECTORY"
GATE_PREFIX = "gate-"


def _directory():
    return Path(os.environ[DIRECTORY_VARIABLE])


def deployment_settings():
    """Return the settings of the deployment that is loading this module."""
    return ast.literal_eval((_directory() / "settings.txt").read_text())


def make_app(name="tests", *, task_cls=None, **defaults):
    app = Celery(name, task_cls=task_cls)
    app.conf.update({**defaults, **deployment_settings()})
    return app


def record(event, **fields):
    if DIRECTORY_VARIABLE in os.environ:
        Journal(_directory() / "journal.jsonl").record(event, **fields)


@contextlib.contextmanager
def recorded_run(**extra):
    request = current_task.request
    fields = {
        "task": current_task.name,
        "task_id": request.id,
        "args": request.args,
        "kwargs": request.kwargs,
        "retries": request.retries,
        "worker": request.hostname,
        **extra,
    }
    record("start", **fields)
    try:
        yield
    finally:
        record("end", **fields)


def wait_at(gate):
    if isinstance(gate, str) and gate.startswith(GATE_PREFIX):
        while (_directory() / gate).exists():
            time.sleep(0.02)


def _record_signal(name):
    def receiver(sender=None, signal=None, **fields):
        record(name, **{"task": getattr(sender, "name", sender), **fields})

    getattr(unique_signals, name).connect(receiver, weak=False)


for _name in ("task_skipped", "task_debounced", "lock_recovered", "lock_lost"):
    _record_signal(_name)


@signals.after_task_publish.connect
def _record_publish(sender, headers, body, routing_key, **_):
    fields = headers if "id" in headers else body  # Protocol 1 has them in the body.
    record(
        "published",
        task=sender,
        task_id=fields["id"],
        eta=fields["eta"],
        retries=fields["retries"],
        routing_key=routing_key,
    )


@signals.task_received.connect
def _record_receipt(request, **_):
    record("received", task=request.name, task_id=request.id, worker=request.hostname)


@signals.task_postrun.connect
def _record_postrun(sender, task_id, state, **_):
    record("postrun", task=sender.name, task_id=task_id, state=state)


@signals.task_revoked.connect
def _record_revocation(sender, request, expired, terminated, **_):
    record("revoked", task=sender.name, task_id=request.id, expired=expired, terminated=terminated)


@signals.worker_ready.connect
def _announce_readiness(sender, **_):
    (_directory() / f"ready-{os.getpid()}").touch()
