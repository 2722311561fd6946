"""An app on a real Redis with no worker, for tests of what a call does."""

import base64
import json
from types import SimpleNamespace

import pytest
from celery import Celery

from celery_unique import UniqueTask, signals
from tests.support.deployment import close_app
from tests.support.redis_server import RedisServer


@pytest.fixture(scope="module")
def _module_redis(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture
def server(_module_redis):
    _module_redis.client.flushall()
    return _module_redis


@pytest.fixture
def new_app(server):
    apps = []

    def make(**settings):
        app = Celery("behaviour")
        app.conf.update({"broker_url": server.url, "result_backend": server.url, **settings})
        apps.append(app)
        return app

    yield make
    for app in apps:
        close_app(app)


@pytest.fixture
def app(new_app):
    return new_app()


@pytest.fixture
def define(app):
    """`define(**options)` returns a unique task `(item, note=None)`."""

    def make(name="sync", *, on=app, base=UniqueTask, **options):
        def body(item, note=None):
            return note

        return on.task(body, name=name, base=base, lazy=False, shared=False, **options)

    return make


@pytest.fixture
def queued(server):
    """`queued()` returns the messages in the broker, oldest first."""

    def read(queue="celery"):
        messages = map(json.loads, reversed(server.client.lrange(queue, 0, -1)))
        return [
            SimpleNamespace(
                id=message["headers"]["id"],
                args=json.loads(base64.b64decode(message["body"]))[0],
                kwargs=json.loads(base64.b64decode(message["body"]))[1],
                headers=message["headers"],
                properties=message["properties"],
            )
            for message in messages
        ]

    return read


def _heard(signal):
    events = []

    def receiver(signal, **fields):
        events.append(SimpleNamespace(**fields))

    signal.connect(receiver)
    yield events
    signal.disconnect(receiver)


@pytest.fixture
def skips():
    yield from _heard(signals.task_skipped)


@pytest.fixture
def replacements():
    yield from _heard(signals.task_debounced)
