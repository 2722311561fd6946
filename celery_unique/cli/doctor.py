"""`celery unique doctor`."""

from __future__ import annotations

import json
import os
import re
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

import click

from celery_unique import keys
from celery_unique.cli import FOUND_FAULT, options, output
from celery_unique.cli.catalog import Catalog
from celery_unique.cli.survey import Survey
from celery_unique.errors import ConfigurationError, StoreError, UniqueError
from celery_unique.guard import Guard
from celery_unique.record import SECOND
from celery_unique.rules import Mode
from celery_unique.stores import Store
from celery_unique.worker.control import probe_key

RACERS, ROUNDS = 8, 5
ONE_HOST = re.compile(r"memory:|file:|db\+sqlite")
SHARE = "Give every caller and worker the same unique_backend or unique_via, on a shared server."


class Finding(NamedTuple):
    level: str
    check: str
    message: str
    fix: str | None = None


@click.command("doctor")
@options.timeout
@options.as_json
def command(timeout: float, as_json: bool) -> None:
    """Check the stores, the workers and the settings; exit with 1 on a failure.

    \b
      celery -A app unique doctor && ./deploy
      celery -A app unique doctor --timeout 5 --json
    """
    findings, tasks = list[Finding](), {}
    try:
        catalog = Catalog()
        tasks = {name: _effective(guard) for name, guard in catalog.guards.items()}
        findings.extend(_examine(catalog, Survey(catalog.app, timeout)))
    except UniqueError as error:
        findings.append(Finding("fail", "settings", *_with_fix(error)))
    healthy = all(finding.level != "fail" for finding in findings)
    if as_json:
        listed = [finding._asdict() for finding in findings]
        print(json.dumps({"ok": healthy, "findings": listed, "tasks": tasks}, indent=2))
    else:
        for level, check, message, fix in findings:
            output.say(f"{level.upper():<6}{check:<11}{message}")
            if fix:
                output.say(f"{'':<17}Fix: {fix}")
        print()
        rows = [(n, " ".join(f"{k}={v}" for k, v in o.items())) for n, o in tasks.items()]
        output.table(("TASK", "OPTIONS"), rows)
    sys.exit(0 if healthy else FOUND_FAULT)


def _examine(catalog: Catalog, survey: Survey) -> Iterator[Finding]:
    settings, token = catalog.settings, keys.new_token()
    key, marks = probe_key(settings.prefix, token), dict[Store, bytes]()
    if not catalog.guards:
        yield Finding("warn", "tasks", "The app has no unique task.", "Check -A, and `include`.")
    stores = {locks.store: names for locks, names in catalog.stores().items()}
    try:
        for store in stores:
            if ONE_HOST.match(str(store)) and survey.driver not in ("memory", "filesystem"):
                yield Finding("warn", "sharing", f"Other hosts cannot reach {store}.", SHARE)
            try:
                yield from _store(store, key, settings.lease)
                mark = os.urandom(8).hex().encode()
                store.swap(key, store.get(key), mark, survey.timeout + 60)
                marks[store] = mark
            except StoreError as error:
                yield Finding("fail", "store", str(error), "Start it, or correct its URL.")
            except UniqueError as error:
                yield Finding("fail", "store", *_with_fix(error))
        registered = survey.ask("registered")  # Any worker answers this, and at once.
        asked = time.time()
        replies = survey.ask("unique_probe", [*registered], token=token) if registered else {}
    finally:
        for store, mark in marks.items():
            with suppress(UniqueError):
                store.swap(key, mark, None, 0)
    for what in survey.unchecked:
        fix = "Run this again with the broker and the workers up, or with a longer --timeout."
        yield Finding("warn", "workers", f"Could not check {what}.", fix)
    for worker, listed in sorted(registered.items()):
        tasks = sorted(catalog.guards.keys() & {line.partition(" [")[0] for line in listed})
        yield from _guards(worker, tasks, replies.get(worker))
    for worker, reply in sorted(replies.items()):
        yield _clock(worker, reply["time"], asked, survey.arrived[worker], settings.lease)
        for store, mark in marks.items():
            views = [reply["tasks"][name] for name in stores[store] if name in reply["tasks"]]
            yield from dict.fromkeys(
                _shared(worker, v, store, mark, settings.prefix) for v in views
            )
    chosen = "visibility_timeout" in (catalog.app.conf.broker_transport_options or {})
    if chosen or survey.driver in ("redis", "sqs"):
        yield _retention(settings.retention, settings.visibility / SECOND)


def _guards(worker: str, tasks: list[str], reply: dict[str, Any] | None) -> Iterator[Finding]:
    """A worker that has one of our tasks must have it as a unique one."""
    if reply is None and tasks:
        fix = "Install celery_unique there, and let that host reach the store."
        yield Finding("fail", "workers", f"{worker} is up, but did not report on its store.", fix)
    elif reply and (plain := [name for name in tasks if name not in reply["tasks"]]):
        message = f"{worker} runs {', '.join(plain)} without UniqueTask, so it frees no keys."
        yield Finding("fail", "workers", message, "Deploy the workers before the callers.")


def _store(store: Store, key: str, lease: int) -> Iterator[Finding]:
    with ThreadPoolExecutor(RACERS) as pool:
        for _ in range(ROUNDS):
            held, values = store.get(key), [keys.new_token().encode() for _ in range(RACERS)]
            answers = list(
                pool.map(store.swap, [key] * RACERS, [held] * RACERS, values, [60] * RACERS)
            )
            winners = [v for v, answer in zip(values, answers, strict=True) if answer == held]
            if winners != [store.get(key)]:
                message = f"{store} is not atomic: {len(winners)} of {RACERS} racing swaps won."
                yield Finding("fail", "store", message, "Use one server, or repair its `swap`.")
                break
        else:
            yield Finding("ok", "store", f"{store} answers, and swaps atomically.")
    try:
        yield from (Finding("fail", "eviction", *_with_fix(hazard)) for hazard in store.hazards())
    except ConfigurationError as error:  # A server that will not tell may well be sound.
        message = f"Could not check whether it evicts: {_with_fix(error)[0]}"
        yield Finding("warn", "eviction", message, "Check by hand that it keeps keys when full.")
    asked, clock = time.time(), store.clock()
    if clock is not None:
        yield _clock(store, clock, asked, time.time(), lease)


def _shared(worker: str, view: dict[str, str], store: Store, mark: bytes, prefix: str) -> Finding:
    if "problem" in view:
        fix = "Let that host reach the store, with the same settings as this one."
        return Finding("fail", "sharing", f"{worker}: {view['problem']}", fix)
    if view["prefix"] != prefix:
        message = f"{worker} has the prefix {view['prefix']}, and this host {prefix}."
        return Finding("fail", "sharing", message, "Set the same unique_prefix everywhere.")
    if view["mark"] != mark.hex():
        message = f"{worker} uses {view['store']}, and cannot see what this host wrote to {store}."
        return Finding("fail", "sharing", message, SHARE)
    return Finding("ok", "sharing", f"{worker} sees {store}, with the prefix {prefix}.")


def _clock(whose: object, reading: float, asked: float, answered: float, lease: int) -> Finding:
    # Only what the time on the way cannot explain counts.
    skew = max(reading - answered, 0) + min(reading - asked, 0)
    if abs(skew) * SECOND <= lease / 4:
        return Finding("ok", "clock", f"{whose} agrees with this host.")
    message = f"{whose} is {abs(skew):.1f}s {'ahead of' if skew > 0 else 'behind'} this host."
    return Finding("fail", "clock", message, "Run NTP on every host, or raise unique_lease.")


def _retention(retention: int, visibility: float) -> Finding:
    times = output.span(retention), output.span(visibility * SECOND)
    message = "unique_retention is {}, and the visibility timeout {}.".format(*times)
    if retention >= 2 * visibility * SECOND:
        return Finding("ok", "retention", message)
    fix = f"Raise unique_retention to {2 * visibility:.0f}, or a redelivered message may run twice."
    return Finding("fail", "retention", message, fix)


def _with_fix(problem: object) -> tuple[str, str]:
    """A wrong setting or a hazard names its fix in a last sentence, where it knows one."""
    message, _, fix = str(problem).rpartition(". ")
    return (f"{message}.", fix) if message else (fix, "Correct that setting.")


def _effective(guard: Guard) -> dict[str, Any]:
    policy, identity = guard.policy, guard.options.identity
    chosen = "(a function)" if identity.function else "(all arguments)"
    effective: dict[str, Any] = {
        identity.option: chosen if identity.names is None else [*identity.names]
    }
    if policy.mode is Mode.DEBOUNCE:
        effective["debounce_for"] = policy.debounce_for / SECOND
    else:
        effective |= {"unique_until": policy.mode.value, "duplicates": guard.options.duplicates}
    limits = {"max_wait": policy.max_wait, "unique_for": policy.unique_for}
    limits["unique_cooldown"] = policy.cooldown
    effective |= {name: limit / SECOND for name, limit in limits.items() if limit}
    effective |= {"max_running": policy.max_running or "unlimited"}
    if guard.options.scope:
        effective["unique_scope"] = guard.options.scope
    if guard.options.via:
        effective[identity.option.replace("_id", "_via")] = str(guard.locks.store)
    return effective
