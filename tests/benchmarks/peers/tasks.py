"""One task for each contender, on an app that the caller and the workers build alike."""

import json
import os
import time
import uuid
from types import SimpleNamespace

import redis
from celery import Celery
from celery_once import QueueOnce
from celery_once.backends import redis as once_redis
from celery_once_task import OnceTask, configure
from celery_once_task.utils import reset_redis
from celery_singleton import Singleton, backends

from celery_unique import UniqueTask

CONFIG_VARIABLE = "BENCHMARK_CONFIG"
QUIET = 3600  # No debounced call comes due while callers are being timed.


def build(broker, store, results, quiet=QUIET):
    app = Celery("benchmark", broker=broker, backend=broker if results else None)
    app.conf.update(
        unique_backend=store,
        singleton_backend_url=store,
        ONCE={"backend": "celery_once.backends.Redis", "settings": {"url": store}},
        broker_pool_limit=64,
        broker_transport_options={"visibility_timeout": 2 * QUIET},
    )
    # The peers keep their client in a global.
    once_redis.redis = backends._backend = None
    configure(redis_url=store)
    reset_redis()
    client, counter = redis.Redis.from_url(store), redis.Redis.from_url(broker)

    def define(name, **options):
        def body(key, payload=None):
            if payload == "mark":
                counter.rpush("marks", time.time())
            elif payload == "work":
                time.sleep(0.02)
                counter.rpush("marks", time.time())

        return app.task(name=f"shop.tasks.{name}", shared=False, lazy=False, **options)(body)

    recipe_task = define("recipe")

    def recipe(key, payload=None):
        """The usual hand-written debounce."""
        task_id = str(uuid.uuid4())
        if last := client.set(f"debounce:{key}", task_id, ex=2 * QUIET, get=True):
            app.control.revoke(last.decode())
        return recipe_task.apply_async((key, payload), countdown=quiet, task_id=task_id)

    unique = {
        "plain": define("plain"),
        "celery-once": define("once", base=QueueOnce, once={"graceful": True}),
        "celery-singleton": define("singleton", base=Singleton),
        "celery-once-task": define("once_task", base=OnceTask),
        "celery_unique": define("reindex", base=UniqueTask),
    }
    return SimpleNamespace(
        app=app,
        unique=unique,
        recipe=recipe,
        debounced=define("save", base=UniqueTask, debounce_for=quiet, debounce_id="key"),
        in_turn=define("in_turn", base=UniqueTask, duplicates="wait", unique_id=()),
    )


if CONFIG_VARIABLE in os.environ:
    built = build(**json.loads(os.environ[CONFIG_VARIABLE]))
    app = built.app
