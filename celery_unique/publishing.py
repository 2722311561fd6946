"""Send a message that carries a ticket."""

from __future__ import annotations

from collections.abc import Callable
from datetime import datetime, timezone
from typing import Any

from celery_unique.guard import HEADER, Guard
from celery_unique.record import SECOND, Call, encode_ticket


def with_ticket(options: dict[str, Any], key: str, call: Call) -> dict[str, Any]:
    # Signatures and beat reuse their dict of headers, so it is copied.
    headers = {**(options.get("headers") or {}), HEADER: encode_ticket(key, call)}
    return {**options, "task_id": call.id, "headers": headers}


def publish_to_wake(
    guard: Guard, publish: Callable[..., Any], options: dict[str, Any], wake: int
) -> Any:
    """Call `publish(**options)` with a countdown of our own choosing."""
    countdown = (wake - guard.now()) / SECOND
    options = {**options, "eta": None, "countdown": countdown if countdown > 0 else None}
    try:
        return publish(**options)
    except ValueError:
        if not 0 < countdown < 1:
            raise
    # RabbitMQ's delayed delivery refuses less than a second, so the worker does the waiting.
    eta = datetime.fromtimestamp(wake / SECOND, timezone.utc).isoformat()
    return publish(**{**options, "countdown": None, "headers": {**options["headers"], "eta": eta}})
