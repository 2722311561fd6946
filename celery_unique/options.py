"""A task's options, validated once."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from celery_unique import spelling, values
from celery_unique.errors import ConfigurationError
from celery_unique.identity import Identity
from celery_unique.record import SECOND
from celery_unique.rules import Mode, Policy
from celery_unique.stores import Store
from celery_unique.stores.schemes import known_kind

MAX_RUNNING = 1000  # Every run is listed in the key's one record.

Via = str | Store | Callable[..., str | Store] | None


@dataclass(frozen=True)
class Options:
    policy: Policy  # The app's settings are merged in later.
    duplicates: str
    scope: str | None
    identity: Identity
    via: Via = field(repr=False)


def read_options(cls: type, defaults: type, name: str, own: Mapping[str, Any]) -> Options:
    """Read what an instance has of its `own`, and `cls` and its bases other than `defaults`."""
    given: dict[str, Any] = {}
    for base in reversed(cls.__mro__):
        if base not in defaults.__mro__:
            given.update(vars(base))
    given.update(own)
    # A method named `cooldown` is the user's own, but one named `unique_ids` is meant for us.
    names = (key for key, value in given.items() if "_" in key or not callable(value))
    spelling.check(name, (key for key in names if not key.startswith("_")), spelling.OPTIONS)
    # Read from the class's own dict, so a function is not yet bound to the task.
    given = {
        option: value.__get__(None, cls)
        if isinstance(value, (staticmethod, classmethod))
        else value
        for option in spelling.OPTIONS
        if option in given and ((value := given[option]) is not None or option == "max_running")
    }

    def read(option: str, parse: Callable[..., Any], default: Any, *limits: Any) -> Any:
        value = given.get(option)
        return default if value is None else parse(f"{name}: {option}", value, *limits)

    until = read("unique_until", values.choice, "finished", "finished", "processing")
    duplicates = read("duplicates", values.choice, "skip", "skip", "raise", "wait")
    policy = Policy(
        mode=Mode.DEBOUNCE if "debounce_for" in given else Mode(until),
        max_running=read("max_running", values.count, int("max_running" not in given), MAX_RUNNING),
        unique_for=read("unique_for", values.duration, 0),
        cooldown=read("unique_cooldown", values.duration, 0),
        debounce_for=read("debounce_for", values.duration, 0, 0),
        max_wait=read("max_wait", values.duration, 0),
    )
    _refuse_idle_options(name, given, policy, duplicates)
    expires = own.get("expires", getattr(cls, "expires", None))
    if isinstance(expires, (int, float)) and 0 < expires * SECOND <= policy.debounce_for:
        raise ConfigurationError(
            f"{name}: expires ends each call before it is due; raise it above debounce_for."
        )
    family = "debounce" if policy.mode is Mode.DEBOUNCE else "unique"
    run = inspect.getattr_static(cls, "run")
    return Options(
        policy=policy,
        duplicates=duplicates,
        scope=read("unique_scope", values.name, None),
        identity=Identity(run, name, f"{family}_id", given.get(f"{family}_id")),
        via=read(f"{family}_via", _via, None),
    )


def read_call_options(name: str, task: Options, options: dict[str, Any]) -> tuple[str, str | None]:
    """Take `duplicates` and `unique_scope` out of a call's options."""
    spelling.check(name, options, spelling.CALL_OPTIONS)
    duplicates, scope = options.pop("duplicates", None), options.pop("unique_scope", None)
    if duplicates is not None:
        duplicates = values.choice(f"{name}: duplicates", duplicates, "skip", "raise", "wait")
    if scope is not None:
        scope = values.name(f"{name}: unique_scope", scope)
    if task.policy.mode is Mode.DEBOUNCE and (scope or duplicates not in (None, "wait")):
        option = "unique_scope" if scope else f"duplicates={duplicates!r}"
        raise ConfigurationError(f"{name}: {option} has no effect on a debounced call; remove it.")
    return duplicates or task.duplicates, scope


def _refuse_idle_options(name: str, given: dict[str, Any], policy: Policy, duplicates: str) -> None:
    def refuse(options: tuple[str, ...], why: str) -> None:
        for option in options:
            if option in given:
                raise ConfigurationError(f"{name}: {option} has no effect {why}.")

    if policy.mode is Mode.DEBOUNCE:
        fix = "remove it, or use debounce_id or debounce_via"
        refuse(spelling.UNIQUE_OPTIONS, f"with debounce_for; {fix}")
        if 0 < policy.max_wait < policy.debounce_for:
            raise ConfigurationError(f"{name}: max_wait is below debounce_for; raise max_wait.")
        return
    refuse(spelling.DEBOUNCE_OPTIONS, "without debounce_for; add that, or remove it")
    if duplicates == "wait":
        refuse(("unique_until", "unique_cooldown"), 'with duplicates="wait"; remove one of them')
    elif policy.mode is Mode.PROCESSING:
        refuse(("unique_cooldown",), 'with unique_until="processing"; remove one of them')
    else:
        fix = 'add unique_until="processing" or duplicates="wait", or remove it'
        refuse(("max_running",), f"while calls are skipped until the run has finished; {fix}")


def _via(where: str, value: Any) -> Via:
    if isinstance(value, str) and "://" in value:
        known_kind(value, where)
        return value.strip()
    if isinstance(value, Store) or callable(value):
        via: Via = value
        return via
    raise ConfigurationError(f"{where} must be a URL, a Store, or a function that returns one.")
