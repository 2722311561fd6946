"""What the worker's main process learns from a message, and hands to the pool with it."""

from __future__ import annotations

from typing import Any, NamedTuple

from kombu.serialization import registry  # type: ignore[attr-defined]

from celery_unique import internals, keys
from celery_unique.calls import new_call
from celery_unique.canonical import digest
from celery_unique.errors import NewerFormatError
from celery_unique.guard import Guard
from celery_unique.log import logger, printable
from celery_unique.record import COPIES, FOREIGN, HEADER, Call, Ticket, decode_ticket

#: The message property that carries an `Arrival`. Unlike a header, a retry does not copy it.
PROPERTY = "unique_arrival"


class Arrival(NamedTuple):
    run_id: str
    key: str
    call: Call
    serializer: str | None
    header_names: tuple[str, ...]
    body: tuple[Any, str, str] | None = None  # As it came, with its type and encoding.


def read_arrival(guard: Guard, request: Any) -> Arrival | None:
    """Return `None` for a message that has no key, and so must run unguarded."""
    message = request.message
    headers = message.headers or {}
    try:
        key, call = _ticket(guard, request, headers.get(HEADER))
    except Exception as error:  # The user's `unique_id` may raise anything.
        problem = printable(f"{request.name}[{request.id}] has no key ({type(error).__name__})")
        logger.warning("%s, so it runs unguarded", problem)
        return None
    serializer = registry.type_to_name.get(message.content_type)
    # The first protocol's body holds the ETA, so it cannot be sent again as it is.
    reusable = not isinstance(message.payload, dict)
    body = (message.body, message.content_type, message.content_encoding) if reusable else None
    return Arrival(keys.new_token(), key, call, serializer, tuple(headers), body)


def _ticket(guard: Guard, request: Any, header: Any) -> Ticket:
    if header is not None:
        try:
            ticket = decode_ticket(header)
            if keys.scope_of(guard.settings.prefix, ticket.key) is None:
                raise ValueError("its key is not under this worker's unique_prefix")
            if ticket.call.id == request.id:  # Otherwise it was copied from another message.
                return ticket
        except (ValueError, NewerFormatError) as error:
            problem = printable(f"{request.name}[{request.id}]: {error}")
            logger.warning("Ignoring the %s header of %s", HEADER, problem)
            return _issue(guard, request, must_run=True)
    return _issue(guard, request, must_run=False)


def _issue(guard: Guard, request: Any, must_run: bool) -> Ticket:
    """A ticket for a message that was sent around `apply_async`, as if it were called now."""
    key, label = guard.identify(request.args, request.kwargs, None, None)
    attempt = int(request.request_dict.get("retries") or 0)
    # Its caller's `unique_context` is unknown, so it may only look like a duplicate.
    unsure = must_run or guard.settings.context is not None
    takes_turn = unsure or attempt > 0 or guard.options.duplicates == "wait"
    call = new_call(guard, _options_of(request), label, guard.scope, takes_turn)
    call = call.flagged(FOREIGN | (COPIES if request.eta or call.fingerprint else 0))
    # Copies of a countdown message share both; a later call under the same id does not.
    token = digest(f"{request.id} {request.eta}", 14) if request.eta else call.token
    return Ticket(key, call._replace(token=token, attempt=attempt))


def _options_of(request: Any) -> dict[str, Any]:
    """The options of `apply_async` that would have sent this message."""
    fields, route = request.request_dict, request.delivery_info or {}
    embedded = (request.message.payload if request.content_type else request.body)[2] or {}
    return {
        "task_id": str(request.id),
        "eta": request.eta,
        "expires": request.expires,
        "ignore_result": internals.ignores_result(request),
        "reply_to": request.reply_to,
        "exchange": route.get("exchange"),
        "queue": None if route.get("exchange") else route.get("routing_key"),
        "chain": embedded.get("chain"),
        "chord": embedded.get("chord"),
        "link": embedded.get("callbacks"),
        "group_id": fields.get("group"),
        "replaced_task_nesting": fields.get("replaced_task_nesting"),
    }
