"""Check a call, and work out its key. Nothing is locked or sent."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from celery_unique.calls import new_call, queue_name
from celery_unique.canonical import NoStableForm, likeness
from celery_unique.errors import ConfigurationError
from celery_unique.guard import Guard
from celery_unique.options import read_call_options
from celery_unique.record import EMPTY, Call, Record

# Options that say when or through what a call is sent, and not what it asks for.
TRANSIENT = frozenset(
    {"countdown", "eta", "task_id", "producer", "publisher", "connection", "add_to_parent"}
    | {"retry", "retry_policy", "reply_to", "root_id"}
)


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

    @property
    def producer(self) -> Any:
        """The caller's own. It may be the pool's last, so asking for another could hang."""
        if connection := self.options.get("connection"):
            return self.guard.app.amqp.Producer(connection, auto_declare=False)
        return self.options.get("producer") or self.options.get("publisher")


def prepare(guard: Guard, args: Any, kwargs: Any, options: dict[str, Any]) -> Order:
    """Take ownership of `options`."""
    args, kwargs = args or (), kwargs or {}
    duplicates, scope = read_call(guard, args, kwargs, options)
    key, label = guard.identify(args, kwargs, scope, guard.context())
    _ = guard.locks  # A wrong configuration raises here, even for a call that asks no store.
    takes_turn = duplicates == "wait" or ("task_id" in options and _is_chord_body(guard, options))
    describe = partial(_fingerprint, guard, args, kwargs, options)
    call = new_call(guard, options, label, scope or guard.scope, takes_turn, describe)
    if call.fingerprint and 0 < call.expires <= call.due:
        raise ConfigurationError(
            f"{guard.task.name}: expires ends this call before it is due, so it would replace the "
            "pending call and never run; raise it above debounce_for or the countdown."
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


def _is_chord_body(guard: Guard, options: Mapping[str, Any]) -> bool:
    """Celery 5.5 marks a chord's body in no way, so it is known by the task that sends it."""
    sender = options["task_id"] and guard.app.current_worker_task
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
        return likeness([*arguments, asked])
    return ""
