"""One task body in every mode, for a deployment. Its key is `item`, and it returns `note`."""

from celery.exceptions import Ignore, Reject

from celery_unique import UniqueTask
from tests.support.app import make_app, recorded_run, wait_at

# A lease longer than any test, so that recovery cannot hide a key that was never freed.
app = make_app(unique_lease=600, worker_lost_wait=0.1)


def work(self, item, note=None, *, gate=None, ending="return", retry_queue=None):
    with recorded_run(note=note):
        wait_at(gate or item)
        if ending == "fail":
            raise ValueError(note)
        if ending == "ignore":
            raise Ignore
        if ending == "reject":
            raise Reject(requeue=False)
        if ending == "requeue" and not self.request.delivery_info["redelivered"]:
            raise Reject(requeue=True)
        if ending == "replace":
            raise self.replace(plain.s(item, note))
        if ending == "retry" and not self.request.retries:
            raise self.retry(countdown=0, **({"queue": retry_queue} if retry_queue else {}))
        if ending == "retry for ever":
            raise self.retry(countdown=0, max_retries=2, exc=ValueError(note))
        if ending == "poll" and note < 3:
            self.apply_async((item, note + 1), {"ending": "poll"}, countdown=0.1)
        if ending == "call again":
            return self.delay(item).duplicate
        return note


def define(name, **options):
    return app.task(work, name=name, base=UniqueTask, bind=True, **options)


plain = app.task(work, name="plain", bind=True)
finished = define("finished", unique_id="item")
processing = define("processing", unique_id="item", unique_until="processing")
wait = define("wait", unique_id="item", duplicates="wait")
debounce = define("debounce", debounce_id="item", debounce_for=0.3)
