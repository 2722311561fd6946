"""A retry comes back through `apply_async`. It carries its call on, and is never a duplicate."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from celery_unique import clock
from celery_unique.calls import due_time, moment, queue_name
from celery_unique.errors import NewerFormatError
from celery_unique.guard import Guard
from celery_unique.options import read_call_options
from celery_unique.publishing import with_ticket
from celery_unique.record import HEADER, Ticket, decode_ticket
from celery_unique.results import UniqueResult
from celery_unique.worker.delivery import current_delivery, next_attempt


def send_retry(
    guard: Guard, args: Any, kwargs: Any, options: dict[str, Any]
) -> UniqueResult[Any] | None:
    """Publish the call if it is a retry; otherwise return `None`."""
    task_id, delivery = options.get("task_id"), current_delivery.get()
    if delivery and not (delivery.guard is guard and delivery.call.id == task_id):
        delivery = None
    ticket = Ticket(delivery.key, delivery.call) if delivery else _ticket_in(options)
    if not ticket and not (task_id and options["retries"]):
        return None
    read_call_options(guard.task.name, guard.options, options)
    if not ticket or (delivery and delivery.sequel):
        # With no ticket, the worker lets a retry take its turn.
        headers = {k: v for k, v in (options.get("headers") or {}).items() if k != HEADER}
        return guard.publish(args, kwargs, **{**options, "headers": headers})
    now = clock.now()
    sequel = next_attempt(ticket.call, now, due_time(options, now))._replace(
        expires=moment(options.get("expires"), now),
        queue=queue_name(options.get("queue") or ticket.call.queue),
    )
    # The store is not asked: the run's end records the retry, once its message surely exists.
    result = guard.publish(args, kwargs, **with_ticket(options, ticket.key, sequel))
    if delivery:
        delivery.sequel = sequel
    return result


def _ticket_in(options: dict[str, Any]) -> Ticket | None:
    """The ticket of a retry that the worker's main process sends for a lost child."""
    with suppress(ValueError, NewerFormatError):
        ticket = decode_ticket((options.get("headers") or {}).get(HEADER))
        if ticket.call.id == options.get("task_id"):
            return ticket
    return None
