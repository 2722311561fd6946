"""A job that is scheduled every second, takes three, and never piles up. With Redis running:

    celery -A beat_job beat --loglevel INFO
    celery -A beat_job worker

Run these from this folder. Stop the worker for a while: one message waits for it, however long beat
goes on. `REDIS_URL` overrides the default below.
"""

import os
import time

from celery import Celery

from celery_unique import UniqueTask

app = Celery("beat_job", broker=os.environ.get("REDIS_URL", "redis://localhost:6379/0"))
app.conf.task_default_queue = "example-beat"
app.conf.beat_schedule = {"import-orders": {"task": "beat_job.import_orders", "schedule": 1}}


@app.task(base=UniqueTask)
def import_orders():
    print("Import started")
    time.sleep(3)
    print("Import finished")
