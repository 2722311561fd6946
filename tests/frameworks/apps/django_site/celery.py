from celery import Celery, shared_task

from celery_unique import UniqueTask
from tests.support.app import recorded_run, wait_at

app = Celery("site")
app.config_from_object("django.conf:settings", namespace="CELERY")


@shared_task(base=UniqueTask, name="sync")
def sync(item):
    with recorded_run():
        wait_at(item)
        return item


@shared_task(base=UniqueTask, name="save", debounce_for=600, debounce_id="item")
def save(item, text):
    with recorded_run():
        return text
