"""Read the options of `apply_async`, as a caller gave them or a message shows them, into a call."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

from celery.utils.time import maybe_iso8601, maybe_make_aware

from celery_unique import clock, keys
from celery_unique.guard import Guard
from celery_unique.record import COPIES, IGNORED, NAMED, ROUTED, SECOND, TURN, Call
from celery_unique.rules import Mode

_WORKFLOW = ("chord", "group_id", "link", "parent_id", "replaced_task_nesting")


def new_call(
    guard: Guard,
    options: Mapping[str, Any],
    label: str,
    scope: str,
    takes_turn: bool,
    describe: Callable[[], str] | None = None,
) -> Call:
    """The call, made now. `describe` gives a fingerprint, so identical debounced calls can join."""
    task, policy = guard.task, guard.policy
    now = due = clock.now()
    flags = TURN if takes_turn else 0
    task_id, queue = None, ""
    if options:
        task_id, queue = options.get("task_id"), queue_name(options.get("queue") or "")
        flags |= TURN if in_workflow(options) else 0
        flags |= NAMED if task_id else 0
        flags |= ROUTED if options.get("exchange") or options.get("routing_key") else 0
        due = due_time(options, now)
        flags |= COPIES if due > now else 0
    if options.get("ignore_result", task.ignore_result):
        flags |= IGNORED
    expires = moment(options.get("expires", task.expires), now)
    fingerprint = ""
    if policy.mode is Mode.DEBOUNCE and not flags & TURN:
        due = due if is_scheduled(options) else now + policy.debounce_for
        # A call that no other may join still gets one: it marks the call as debounced.
        fingerprint = (describe() if describe and not expires else "") or keys.new_token()
    reply_to = options.get("reply_to") or guard.app.thread_oid if guard.replies_to_caller else ""
    return Call(
        str(task_id) if task_id else keys.new_task_id(),
        keys.new_token(),
        now,
        due,
        due,
        flags,
        label,
        fingerprint=fingerprint,
        expires=expires,
        queue=queue,
        task=keys.unspelled(task.name, scope),
        reply_to=reply_to,
    )


def is_scheduled(options: Mapping[str, Any]) -> bool:
    return options.get("countdown") is not None or options.get("eta") is not None


def due_time(options: Mapping[str, Any], now: int) -> int:
    countdown, eta = options.get("countdown"), options.get("eta")
    # A debounced call's are never shown to Celery, which would refuse these.
    if countdown and not isinstance(countdown, Real):
        raise TypeError(f"countdown is a {type(countdown).__name__}; give seconds, as a number")
    if eta and not _is_time(eta):
        raise TypeError(f"eta is a {type(eta).__name__}; give a datetime, or use countdown")
    return max(moment(countdown or eta, now), now)


def moment(value: Any, now: int) -> int:
    """Seconds from now, a datetime or its ISO text, as Celery reads them; 0 for `None`."""
    if value is None:
        return 0
    if isinstance(value, Real):
        return max(now + round(float(value) * SECOND), 1)
    if not _is_time(value):
        raise TypeError(f"expires is a {type(value).__name__}; give seconds or a datetime")
    aware: Any = maybe_make_aware(maybe_iso8601(value))  # type: ignore[arg-type]
    return max(int(aware.timestamp() * SECOND), 1)


def queue_name(queue: Any) -> str:
    name: str = getattr(queue, "name", queue)
    return name


def in_workflow(options: Mapping[str, Any]) -> bool:
    # The last step of a chain has an empty one.
    return options.get("chain") is not None or any(map(options.get, _WORKFLOW))


def _is_time(value: Any) -> bool:
    return isinstance(value, str) or hasattr(value, "tzinfo")
