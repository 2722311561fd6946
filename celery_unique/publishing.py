"""Send a message that carries a ticket."""

from __future__ import annotations

from collections.abc import Callable
from datetime import datetime, timezone
from functools import lru_cache
from typing import Any

from celery.app.routes import MapRoute

from celery_unique import clock
from celery_unique.guard import Guard
from celery_unique.record import HEADER, SECOND, Call, encode_ticket

_ROUTING = ("queue", "exchange", "routing_key")


def without_declaring(guard: Guard, options: dict[str, Any]) -> dict[str, Any]:
    """Spare kombu's check that the queue is declared, a tenth of a publish, where it is idle."""
    if options.keys().isdisjoint(_ROUTING) and _goes_to_a_list(guard.task, guard.app.amqp.router):
        options.setdefault("declare", [])
    return options


@lru_cache(maxsize=1024)
def _goes_to_a_list(task: Any, router: Any) -> bool:
    """On Redis, a message for a plain, direct queue is pushed to a list that needs no declaring."""
    on_redis = task.app.pool.connection.transport.driver_type == "redis"
    if not on_redis or not all(isinstance(route, MapRoute) for route in router.routes):
        return False
    route = router.route({name: getattr(task, name, None) for name in _ROUTING}, task.name)
    queue = route.get("queue")
    if queue is None or route.get("exchange") or route.get("routing_key"):
        return False
    direct = queue.exchange is not None and queue.exchange.type == "direct"
    return direct and not queue.expires and not queue.queue_arguments


def with_ticket(options: dict[str, Any], key: str, call: Call) -> dict[str, Any]:
    # Signatures and beat reuse their dict of headers, so it is copied.
    headers = {**(options.get("headers") or {}), HEADER: encode_ticket(key, call)}
    return {**options, "task_id": call.id, "headers": headers}


def publish_to_wake(publish: Callable[..., Any], options: dict[str, Any], wake: int) -> Any:
    """Call `publish(**options)` with a countdown of our own choosing."""
    countdown = (wake - clock.now()) / SECOND
    options = {**options, "eta": None, "countdown": countdown if countdown > 0 else None}
    try:
        return publish(**options)
    except ValueError:
        if not 0 < countdown < 1:
            raise
    # RabbitMQ's delayed delivery refuses less than a second, so the worker does the waiting.
    eta = datetime.fromtimestamp(wake / SECOND, timezone.utc).isoformat()
    return publish(**{**options, "countdown": None, "headers": {**options["headers"], "eta": eta}})
