"""`celery unique release`."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import click

from celery_unique import results, views
from celery_unique.cli import FOUND_FAULT, Failure, options, output
from celery_unique.cli.catalog import Catalog, Found
from celery_unique.cli.diagnosis import diagnose
from celery_unique.cli.survey import Survey
from celery_unique.errors import HolderLostError
from celery_unique.rules import Policy
from celery_unique.views import Lock

BATCH = 10_000  # The workers are asked once for this many keys.


@click.command("release")
@click.argument("targets", metavar="[KEY... | TASK]", nargs=-1)
@options.call
@options.filters
@click.option("--orphans", is_flag=True, help="Only holds whose message or worker is gone.")
@click.option("--all", "everything", is_flag=True, help="Every held key.")
@click.option("--dry-run", is_flag=True, help="Only show what would be released.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
@options.timeout
@options.as_json
def command(targets: tuple[str, ...], orphans: bool, dry_run: bool, **given: Any) -> None:
    """Free keys. A queued message still runs, and a run goes on.

    \b
      celery -A app unique release KEY
      celery -A app unique release app.report --args '[42]'
      celery -A app unique release --orphans --dry-run
      celery -A app unique release --task 'reports.*' --older-than 1d --yes
    """
    call = {n: given[n] for n in ("args", "kwargs", "context", "scope") if given[n] is not None}
    filters = {n: given[n] for n in ("task", "state", "older_than") if given[n] is not None}
    bulk = orphans or given["everything"] or bool(filters)
    if bulk == bool(targets) or (bulk and call):
        raise Failure("Give either keys or a task with its --args, or --task, --orphans or --all.")
    catalog, count = Catalog(), 0
    named = {target: catalog.find(target, **call) for target in map(str.strip, targets)}
    chosen: Iterable[Found] = named.values() or catalog.scan(**filters)
    live = any(_is_running(found) and target != found.key for target, found in named.items())
    if (bulk or live) and not given["yes"] and not dry_run:
        if not sys.stdin.isatty():
            what = "a live run's key" if live else "keys in bulk"
            raise Failure(f"There is no terminal to ask on; add --yes to release {what}.")
        if orphans:
            chosen = (found for found, _ in _diagnosed(catalog, chosen, given["timeout"], True))
        _confirm(chosen := list(chosen))

    def released() -> Iterator[Lock]:
        nonlocal count
        for found, verdict in _diagnosed(catalog, chosen, given["timeout"], orphans):
            if found.lock and (dry_run or _release(catalog, found, verdict, orphans)):
                count += 1
                yield found.lock

    if given["as_json"]:
        output.array(output.fields(lock) | {"released": not dry_run} for lock in released())
    else:
        output.lock_table(released())
        output.say(f"{'Would release' if dry_run else 'Released'} {count}.")
    if count < len(named):
        raise Failure(f"{len(named) - count} not released: free, or newly held.", FOUND_FAULT)


def _is_running(found: Found) -> bool:
    return found.lock is not None and found.lock.state == "running"


def _confirm(shown: list[Found]) -> None:
    if output.lock_table((found.lock for found in shown if found.lock), err=True):
        running = sum(map(_is_running, shown))
        warning = f" {running} running, which a new call could then overlap." if running else ""
        click.confirm(f"{len(shown)} held.{warning} Release?", abort=True, err=True)


def _diagnosed(
    catalog: Catalog, chosen: Iterable[Found], timeout: float, only_orphans: bool
) -> Iterator[tuple[Found, str]]:
    """Pair each key with its verdict."""
    chosen = iter(chosen)
    while batch := list(islice(chosen, BATCH)):
        survey = Survey(catalog.app, timeout)
        if any(f.lock and f.lock.state not in ("running", "cooling down") for f in batch):
            survey.look_for(batch)
        for found in batch:
            verdict = diagnose(catalog, survey, found).verdict
            if verdict == "orphaned" or not only_orphans:
                yield found, verdict
        for what in survey.unchecked if only_orphans else ():
            output.say(f"Could not check {what}.", err=True)


def _release(catalog: Catalog, found: Found, verdict: str, keep_others: bool) -> bool:
    lock, guard, settings = found.lock, found.guard, catalog.settings
    assert lock
    policy = guard.policy if guard else Policy(lease=settings.lease, retention=settings.retention)
    if verdict == "unrenewed":
        guard = None  # The run is alive, so its result is not ours to settle.
    released = views.release(found.locks, policy, lock, guard, keep_others)
    if released and verdict == "orphaned" and guard and not lock.run:
        error = HolderLostError("The call's message was gone, so its key was released.")
        results.settle(guard, lock.call, error, announce=True)
    return released
