"""One body under many options. Its key is `item`, and it returns `note`."""

import ctypes
import os
import signal
import time

from celery import signals as celery_signals
from celery.exceptions import Reject
from celery.worker.request import Request
from kombu import Exchange, Queue

from celery_unique import UniqueTask, signals
from tests.faults.timing import LEASE
from tests.support.app import make_app, record, recorded_run, wait_at

app = make_app(
    unique_lease=LEASE,
    worker_lost_wait=0.1,
    accept_content=["json", "pickle"],
    task_queues=[
        Queue("celery", Exchange("celery"), "celery"),
        Queue("side", Exchange("side"), "side"),
        Queue("routed", Exchange("events", "topic"), "orders.#"),
    ],
)


class Interrupt(BaseException):
    pass


def work(self, item, note=None, *, gate=None, seconds=0, keep_gil=0, ending="return"):
    with recorded_run(note=note):
        if keep_gil:
            ctypes.PyDLL(None).sleep(keep_gil)
        time.sleep(seconds)
        wait_at(gate or item)
        first_attempt = not self.request.retries
        if ending == "fail":
            raise ValueError(note)
        if ending == "retry" and first_attempt:
            raise self.retry(countdown=0)
        if ending == "retry unread" and first_attempt:
            raise self.retry(countdown=0, queue="unread")
        if ending == "requeue" and not self.request.delivery_info["redelivered"]:
            raise Reject(requeue=True)
        if ending == "interrupt":
            raise Interrupt
        if ending == "replace":
            raise self.replace(self.si(item, f"{note} again"))
    return note


def define(name, body=work, **options):
    options.setdefault("debounce_id" if "debounce_for" in options else "unique_id", "item")
    return app.task(body, name=name, base=UniqueTask, bind=True, **options)


plain = app.task(work, name="plain", bind=True)
finished = define("finished")
processing = define("processing", unique_until="processing")
wait = define("wait", duplicates="wait", max_retries=0)
debounce = define("debounce", debounce_for=0.2)

LATE = {"acks_late": True, "reject_on_worker_lost": True}
late_finished = define("late_finished", **LATE)
late_processing = define("late_processing", unique_until="processing", **LATE)
late_wait = define("late_wait", duplicates="wait", **LATE)
late_debounce = define("late_debounce", debounce_for=0.2, **LATE)

retrying_wait = define("retrying_wait", duplicates="wait")
bounded_wait = define("bounded_wait", duplicates="wait", unique_for=1)
deposit = define("deposit", duplicates="wait", unique_scope="account")
withdraw = define("withdraw", duplicates="wait", unique_scope="account")
ignored = define("ignored", ignore_result=True)
tracked = define("tracked", track_started=True)


class OwnRequest(Request):
    def on_accepted(self, pid, time_accepted):
        record("own request accepted", task_id=self.id)
        super().on_accepted(pid, time_accepted)

    def on_failure(self, exc_info, **options):
        record("own request failed", task_id=self.id)
        super().on_failure(exc_info, **options)


with_own_request = define("with_own_request", Request=OwnRequest)


class HesitantRequest(Request):
    def on_accepted(self, pid, time_accepted):
        """On the threads pool, this stops a message between its acknowledgement and its start."""
        super().on_accepted(pid, time_accepted)
        record("accepted", task_id=self.id)
        wait_at(self.args[0])


hesitant = define("hesitant", Request=HesitantRequest)


def describe_request(self, item, extra=None):
    """Return what the message brought, less what must differ from one trip to the next."""
    with recorded_run():
        wait_at(item)
    request = self.request
    names = ("retries", "timelimit", "argsrepr", "kwargsrepr", "shadow", "expires", "origin")
    names += ("root_id", "parent_id", "reply_to", "stamps", "ignore_result", "compression")
    headers = {k: v for k, v in (request.headers or {}).items() if k != "unique_ticket"}
    return {
        **{name: repr(request.get(name)) for name in names},
        "headers": headers,
        "priority": request.delivery_info["priority"],
        "route": [request.delivery_info["exchange"], request.delivery_info["routing_key"]],
        "extra": repr(extra),
    }


describe = define("describe", describe_request, duplicates="wait")


def pass_on(self, value, item):
    with recorded_run(note=value):
        wait_at(item)
        return value


finished_step = define("finished_step", pass_on)
debounce_step = define("debounce_step", pass_on, debounce_for=0.2)


@app.task(name="echo")
def echo(value, label=None):
    record("echo", value=value, label=label)
    return value


@app.task(name="on_error")
def on_error(request, error, traceback):
    record("errback", task_id=request.id, error=repr(error))


@app.task(name="is_held")
def is_held(item):
    return finished.get_lock(item) is not None


def die_before_publishing():
    """Have this caller killed between its next lock and its publish."""
    celery_signals.before_task_publish.connect(
        lambda **_: os.kill(os.getpid(), signal.SIGKILL), weak=False
    )


def _record_put_off(sender, task_id, reason, **_):
    record("put off", task=sender.name, task_id=task_id, reason=reason)


def _record_store_failure(first, **_):
    record("store failed", first=first)


signals.task_put_off.connect(_record_put_off, weak=False, dispatch_uid="faults")
signals.store_failed.connect(_record_store_failure, weak=False, dispatch_uid="faults")
