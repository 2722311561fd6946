"""The tasks that the behaviour tests' workers run: every mode, and variants of each."""

from datetime import timedelta

from celery import shared_task

from celery_unique import UniqueTask
from tests.support.app import recorded_run, wait_at
from tests.support.modes import app, debounce, define, finished, plain, processing, wait

__all__ = ["app", "debounce", "finished", "plain", "processing", "wait"]

late_ack = define("late_ack", unique_id="item", acks_late=True)
unheard = define("unheard", unique_id="item", ignore_result=True)
bounded = define("bounded", unique_id="item", unique_for=1)
bounded_by_a_day = define("bounded_by_a_day", unique_id="item", unique_for=timedelta(days=1))
cooling = define("cooling", unique_id="item", unique_cooldown=3600)
cooling_briefly = define("cooling_briefly", unique_id="item", unique_cooldown=1)
overlapping = define("overlapping", unique_id="item", unique_until="processing", max_running=None)
two_at_once = define("two_at_once", unique_id="item", duplicates="wait", max_running=2)
debounce_twice_at_once = define(
    "debounce_twice_at_once", debounce_id="item", debounce_for=0.1, max_running=2
)
debounce_slowly = define("debounce_slowly", debounce_id="item", debounce_for=2)
debounce_long = define("debounce_long", debounce_id="item", debounce_for=300)
deadline = define("deadline", debounce_id="item", debounce_for=1, max_wait=1.5)


@app.task(base=UniqueTask, name="echo")
def echo(value, other=None, flag=False):
    with recorded_run():
        wait_at(other)
        return value


@app.task(
    base=UniqueTask,
    name="flaky",
    duplicates="raise",
    autoretry_for=(OSError,),
    max_retries=2,
    default_retry_delay=0,
    bind=True,
)
def flaky(self, gates):
    with recorded_run():
        wait_at(gates[self.request.retries])
        raise OSError("still down")


@app.task(name="call_flaky")
def call_flaky(gates):
    flaky.delay(gates)


@shared_task(base=UniqueTask, name="shared_unbound")
def shared_unbound(item):
    with recorded_run():
        wait_at(item)


@shared_task(base=UniqueTask, name="shared_bound", bind=True, unique_id="item")
def shared_bound(self, item):
    with recorded_run():
        wait_at(item)


class ByItem(UniqueTask):
    unique_id = "item"


@app.task(base=ByItem, name="by_class_attribute")
def by_class_attribute(item):
    with recorded_run():
        wait_at(item)


class Registered(ByItem):
    name = "registered_class"

    def run(self, item):
        with recorded_run():
            wait_at(item)


registered_class = app.register_task(Registered())
