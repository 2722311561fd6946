"""Read a call's arguments and options into what the rules need. Nothing is locked or sent."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from celery.utils.time import maybe_iso8601, maybe_make_aware

from celery_unique import keys
from celery_unique.canonical import NoStableForm, canonical, digest
from celery_unique.guard import Guard
from celery_unique.options import read_call_options
from celery_unique.record import COPIES, EMPTY, IGNORED, NAMED, ROUTED, SECOND, TURN, Call, Record
from celery_unique.rules import Mode

# Options that say when or through what a call is sent, and not what it asks for.
TRANSIENT = frozenset(
    {"countdown", "eta", "task_id", "producer", "publisher", "connection", "add_to_parent"}
    | {"retry", "retry_policy", "reply_to", "root_id"}
)
_WORKFLOW = ("chord", "group_id", "link", "parent_id", "replaced_task_nesting")


@dataclass(slots=True)
class Order:
    guard: Guard
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    options: dict[str, Any]
    key: str
    call: Call
    raises: bool = False
    seen: Record = EMPTY  # The record as the rules left it: the guess for the next swap.


def prepare(guard: Guard, args: Any, kwargs: Any, options: dict[str, Any]) -> Order:
    """Take ownership of `options`."""
    args, kwargs = args or (), kwargs or {}
    duplicates, scope = read_call(guard, args, kwargs, options)
    key, label = guard.identify(args, kwargs, scope, guard.context())
    task, policy = guard.task, guard.policy
    now = due = guard.locks.now()  # Opening the store raises for a wrong configuration.
    flags = TURN if duplicates == "wait" else 0
    task_id, queue = None, ""
    if options:
        task_id, queue = options.get("task_id"), queue_name(options.get("queue") or "")
        flags |= TURN if _in_workflow(guard, options) else 0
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
        fingerprint = (
            not expires and _fingerprint(guard, args, kwargs, options)
        ) or keys.new_token()
    reply_to = options.get("reply_to") or guard.app.thread_oid if guard.replies_to_caller else ""
    call = Call(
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
        task=keys.unspelled(task.name, scope or guard.scope),
        reply_to=reply_to,
    )
    return Order(guard, args, kwargs, options, key, call, duplicates == "raise")


def read_call(
    guard: Guard, args: Any, kwargs: Any, options: dict[str, Any]
) -> tuple[str, str | None]:
    """Check a call, and take its `duplicates` and `unique_scope` out of its options."""
    if not isinstance(args, (list, tuple)):
        raise TypeError("task args must be a list or tuple")
    if not isinstance(kwargs, (dict, Mapping)):
        raise TypeError("task keyword arguments must be a mapping")
    if not options:
        return guard.options.duplicates, None
    return read_call_options(guard.task.name, guard.options, options)


def is_scheduled(options: Mapping[str, Any]) -> bool:
    return options.get("countdown") is not None or options.get("eta") is not None


def due_time(options: Mapping[str, Any], now: int) -> int:
    return max(moment(options.get("countdown") or options.get("eta"), now), now)


def moment(value: Any, now: int) -> int:
    """Seconds from now, a datetime or its ISO text, as Celery reads them; 0 for `None`."""
    if value is None:
        return 0
    if not isinstance(value, str) and not hasattr(value, "tzinfo"):
        return max(now + round(value * SECOND), 1)
    aware: Any = maybe_make_aware(maybe_iso8601(value))  # type: ignore[arg-type]
    return max(int(aware.timestamp() * SECOND), 1)


def queue_name(queue: Any) -> str:
    name: str = getattr(queue, "name", queue)
    return name


def _in_workflow(guard: Guard, options: Mapping[str, Any]) -> bool:
    # The last step of a chain has an empty one.
    if options.get("chain") is not None or any(map(options.get, _WORKFLOW)):
        return True
    # Celery 5.5 marks a chord's body in no way, so it is known by the task that sends it.
    sender = options.get("task_id") and guard.app.current_worker_task
    if not sender:
        return False
    body = sender.request.chord or {}
    same_id = body.get("options", {}).get("task_id") == options["task_id"]
    return bool(same_id or sender.name == "celery.chord_unlock")


def _fingerprint(guard: Guard, args: Any, kwargs: Any, options: Mapping[str, Any]) -> str:
    asked = {name: value for name, value in options.items() if name not in TRANSIENT}
    if "queue" in asked:
        asked["queue"] = queue_name(asked["queue"])
    with suppress(NoStableForm):
        # With no `debounce_id`, the key has already compared the arguments.
        arguments = guard.all_arguments(args, kwargs) if guard.options.identity.chosen else []
        return digest(canonical([*arguments, asked]), 16)
    return ""
