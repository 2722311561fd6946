"""Publish the message at hand again, as it was, to wake later."""

from __future__ import annotations

import re
from copy import deepcopy
from functools import partial
from typing import Any

from celery.app.routes import Router
from kombu import Exchange, Queue
from kombu.transport.virtual.exchange import TopicExchange

from celery_unique.guard import Guard
from celery_unique.publishing import publish_to_wake, with_ticket
from celery_unique.record import HEADER, IGNORED, Call
from celery_unique.worker.arrival import PROPERTY, Arrival

# These describe one trip through the broker, or are set again from the request.
_TRIP_HEADERS = re.compile(r"eta|compression|redelivered|x-(.*death.*|delivery-count|acquired.*)")
_TRIP_PROPERTIES = frozenset(
    {PROPERTY, "application_headers", "body_encoding", "content_encoding", "content_type"}
    | {"correlation_id", "delivery_info", "delivery_tag", "expiration", "redelivered", "user_id"}
)
_DELAY_PREFIX = re.compile(r"\A(?:[01]\.){28}")  # What RabbitMQ's delayed delivery prepends.


def put_off(guard: Guard, request: Any, arrival: Arrival, call: Call) -> None:
    fields = vars(request)
    options = {
        **{k: v for k, v in request.properties.items() if k not in _TRIP_PROPERTIES},
        **request.as_execution_options(),
        **_destination(guard.app, request.delivery_info),
        "headers": {
            name: fields[name]
            for name in arrival.header_names
            if name in fields and not _TRIP_HEADERS.fullmatch(name)
        },
        "serializer": arrival.serializer,
        "compression": fields.get("compression"),
        "ignore_result": bool(call.flags & IGNORED),
        "add_to_parent": False,
        "task_type": guard.task,
    }
    options = with_ticket(options, arrival.key, call)
    with guard.app.producer_or_acquire() as producer:
        options["producer"] = _AsItCame(producer, deepcopy(options["headers"]), arrival.body)
        # Not through `apply_async`: a subclass's override has had its say on this message.
        send = partial(guard.app.send_task, guard.task.name, request.args, request.kwargs)
        publish_to_wake(send, options, call.wake)


class _AsItCame:
    """A producer that undoes what handlers have done to a message since it came.

    Those that carry a tenant take it out of the arguments before a run, or write the current one
    into the headers of each message that is sent, and here there is none.
    """

    def __init__(self, producer: Any, headers: dict[str, Any], body: Any) -> None:
        self._producer = producer
        self._headers = headers
        self._body = body

    def __getattr__(self, name: str) -> Any:
        return getattr(self._producer, name)

    def publish(self, body: Any, **options: Any) -> Any:
        headers = options.get("headers") or {}
        if HEADER in headers and self._body and "task" in headers:
            body, options["content_type"], options["content_encoding"] = self._body
            options["headers"] = {**self._headers, "eta": headers["eta"]}
        elif HEADER in headers:  # The first protocol. An event has no ticket.
            options["headers"] = {**headers, **self._headers}
        return self._producer.publish(body, **options)


def _destination(app: Any, delivery_info: dict[str, Any]) -> dict[str, Any]:
    """The options that send a message the way this one came, whatever `task_routes` says."""
    options: dict[str, Any] = {"router": Router((), app.amqp.queues, app=app)}
    name, key = delivery_info.get("exchange"), delivery_info.get("routing_key") or ""
    if not name:
        return options | {"queue": key}
    key, delayed = _DELAY_PREFIX.subn("", key)  # Then `name` is the delay's own exchange.
    bound = [
        (queue, link.exchange)
        for queue in app.amqp.queues.values()
        for link in (queue, *queue.bindings)
        if link.exchange and (delayed or link.exchange.name == name) and _takes(link, key)
    ]
    if bound:
        queue, exchange = bound[0]
    elif key in app.amqp.queues:  # Some clients push to a queue, and name any exchange.
        return options | {"queue": key}
    else:
        queue = app.amqp.default_queue
        exchange = queue.exchange if delayed else Exchange(name)
    return options | {
        "queue": Queue(queue.name, exchange, key),  # Delayed delivery reads the route from this.
        "exchange": exchange.name,
        "routing_key": key,
        "exchange_type": "topic",  # With "direct" and no key, Celery would go by the queue's name.
        # Where kombu does the routing, it knows only the bindings that this process has declared.
        "declare": [queue for queue, _ in bound],
    }


def _takes(link: Any, key: str) -> bool:
    """Whether a queue's binding to an exchange lets this routing key through."""
    if link.exchange.type == "topic":
        return bool(re.match(TopicExchange(None).key_to_pattern(link.routing_key), key))
    return bool(link.exchange.type != "direct" or link.routing_key == key)
