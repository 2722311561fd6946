"""What the worker's main process learns from a message, and hands to the pool with it."""

from __future__ import annotations

from typing import Any, NamedTuple

from kombu.serialization import registry  # type: ignore[attr-defined]

from celery_unique import keys
from celery_unique.canonical import digest
from celery_unique.errors import NewerFormatError
from celery_unique.guard import HEADER, Guard
from celery_unique.log import logger, printable
from celery_unique.record import (
    COPIES,
    FOREIGN,
    IGNORED,
    NAMED,
    ROUTED,
    SECOND,
    TURN,
    Call,
    Ticket,
    decode_ticket,
)
from celery_unique.rules import Mode

#: The message property that carries an `Arrival`. Unlike a header, a retry does not copy it.
PROPERTY = "unique_arrival"


class Arrival(NamedTuple):
    run_id: str
    key: str
    call: Call
    serializer: str | None
    header_names: tuple[str, ...]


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
    return Arrival(keys.new_token(), key, call, serializer, tuple(headers))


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
    fields = request.request_dict
    embedded = request.message.payload[2] if request.content_type else request.body[2]
    embedded = embedded or {}
    attempt = int(fields.get("retries") or 0)
    in_workflow = embedded.get("chain") is not None or any(
        (
            embedded.get("chord"),
            embedded.get("callbacks"),
            fields.get("group"),
            fields.get("replaced_task_nesting"),
        )
    )
    # Its caller's `unique_context` is unknown, so it may only look like a duplicate.
    unsure = must_run or guard.settings.context is not None
    turn = unsure or attempt or in_workflow or guard.options.duplicates == "wait"
    debounced = guard.policy.mode is Mode.DEBOUNCE and not turn
    now = guard.now()
    due = now + guard.policy.debounce_for if debounced else now
    if request.eta:
        due = max(round(request.eta.timestamp() * SECOND), now)
    flags = FOREIGN | NAMED | (TURN if turn else 0) | (COPIES if request.eta or debounced else 0)
    route = request.delivery_info or {}
    flags |= ROUTED if route.get("exchange") else 0
    call = Call(
        id=str(request.id),
        # Copies of a countdown message share both; a later call under the same id does not.
        token=digest(f"{request.id} {request.eta}", 14) if request.eta else keys.new_token(),
        stamp=now,
        due=due,
        wake=due,
        flags=flags | (IGNORED if request.ignore_result else 0),
        label=label,
        fingerprint=keys.new_token() if debounced else "",
        expires=round(request.expires.timestamp() * SECOND) if request.expires else 0,
        attempt=attempt,
        queue="" if flags & ROUTED else route.get("routing_key") or "",
        task=keys.unspelled(guard.task.name, guard.scope),
        reply_to=(request.reply_to or "") if guard.replies_to_caller else "",
    )
    return Ticket(key, call)
