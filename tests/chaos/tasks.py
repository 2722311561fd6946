"""A task in every mode, acknowledging early and late, and what the checks need journalled."""

import time

from celery import signals
from celery.worker.request import Request
from kombu.transport import redis

from celery_unique import UniqueTask
from tests.support.app import make_app, record, recorded_run

MODES = {
    "finished": {"unique_id": "item"},
    "processing": {"unique_id": "item", "unique_until": "processing"},
    "wait": {"unique_id": "item", "duplicates": "wait"},
    "debounce": {"debounce_id": "item", "debounce_for": 0.3, "max_wait": 1.5},
}
ACKS = {"early": {}, "late": {"acks_late": True, "reject_on_worker_lost": True}}
NAMES = [f"{ack}.{mode}" for ack in ACKS for mode in MODES]

app = make_app(broker_transport=f"{__name__}:RecordedTransport")


class RecordedRequest(Request):
    def on_accepted(self, pid, time_accepted):
        # From here on, plain Celery too loses a call that it acknowledges early.
        began = time.time() - (time.monotonic() - time_accepted)
        record("accepted", task_id=self.id, child=pid, at=began)
        super().on_accepted(pid, time_accepted)


def work(self, item, number, seconds, attempts):
    with recorded_run():
        time.sleep(seconds)
        if self.request.retries + 1 < attempts:
            raise self.retry(countdown=0.1)


for _ack, _ack_options in ACKS.items():
    for _mode, _options in MODES.items():
        _options = {**_options, **_ack_options, "Request": RecordedRequest}
        app.task(work, name=f"{_ack}.{_mode}", base=UniqueTask, bind=True, **_options)


@signals.before_task_publish.connect(weak=False, dispatch_uid="chaos")
def _record_sending(headers, **_):
    record("sending", task_id=headers["id"])


class RecordedChannel(redis.Channel):
    def _do_restore_message(self, payload, *args):
        # A requeue or a redelivery hands a message to Redis too, and kombu has no signal for it.
        record("sending", task_id=payload["headers"]["id"])
        super()._do_restore_message(payload, *args)


class RecordedTransport(redis.Transport):
    Channel = RecordedChannel
