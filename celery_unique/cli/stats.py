"""`celery unique stats`."""

from __future__ import annotations

import json
from collections import Counter
from typing import Any

import click

from celery_unique.cli import options, output
from celery_unique.cli.catalog import Catalog
from celery_unique.views import Lock


@click.command("stats")
@options.filters
@options.as_json
def command(as_json: bool, **filters: Any) -> None:
    """Count the held keys by task and state.

    \b
      celery -A app unique stats
      celery -A app unique stats --older-than 1h --json
    """
    counts: Counter[tuple[str, str]] = Counter()
    oldest: dict[tuple[str, str], Lock] = {}
    try:
        for lock in Catalog().held(**filters):
            group = lock.task, lock.state
            counts[group] += 1
            if lock.began < oldest.setdefault(group, lock).began:
                oldest[group] = lock
    except click.ClickException:
        if counts:  # Those of the stores that did answer.
            _report(counts, oldest, as_json)
        raise
    _report(counts, oldest, as_json)


def _report(counts: Counter[Any], oldest: dict[Any, Lock], as_json: bool) -> None:
    first = min(oldest.values(), key=lambda lock: lock.began, default=None)
    if as_json:
        tasks: dict[str, dict[str, int]] = {}
        for (task, state), count in sorted(counts.items()):
            tasks.setdefault(task, {})[state] = count
        summary = {"held": counts.total(), "tasks": tasks, "oldest": first and output.fields(first)}
        print(json.dumps(summary, indent=2))
    elif first:
        rows = ((*group, str(n), output.age(oldest[group].began)) for group, n in counts.items())
        output.table(("TASK", "STATE", "KEYS", "OLDEST"), rows)
        output.say(f"{counts.total()} held. The oldest, at {output.age(first.began)}: {first.key}")
    else:
        output.say("No held keys.")
