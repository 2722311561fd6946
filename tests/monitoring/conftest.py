import uuid
from types import SimpleNamespace

import pytest
from celery import Celery

from celery_unique import StoreError, UniqueTask, clock
from celery_unique.record import SECOND
from celery_unique.stores import MemoryStore


class Flaky(MemoryStore):
    down = False

    def swap(self, *swap):
        if self.down:
            raise StoreError("flaky is down")
        return super().swap(*swap)

    def __str__(self):
        return "flaky"


@pytest.fixture
def caller(monkeypatch):
    """An app with no worker. Its tasks have fresh names, since warnings are limited by name."""
    app, store, name = Celery(broker="memory://"), Flaky(), uuid.uuid4().hex
    app.conf.update(unique_backend=store, unique_lease=1, task_default_queue=name)

    def body(item, note=None):
        pass

    def define(suffix, **options):
        return app.task(body, name=f"{name}.{suffix}", base=UniqueTask, lazy=False, **options)

    def call_long_ago(task, *args):
        with monkeypatch.context() as patch:
            patch.setattr(clock, "now", lambda now=clock.now: now() - 3600 * SECOND)
            return task.delay(*args)

    with app:
        yield SimpleNamespace(
            store=store,
            unique=define("unique"),
            debounced=define("debounced", debounce_id="item", debounce_for=60),
            call_long_ago=call_long_ago,
        )
