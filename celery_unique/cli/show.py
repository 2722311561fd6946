"""`celery unique show`."""

from __future__ import annotations

import json
from contextlib import suppress
from typing import Any

import click
from celery import states

from celery_unique.cli import options, output
from celery_unique.cli.catalog import Catalog, Found
from celery_unique.cli.diagnosis import diagnose
from celery_unique.cli.survey import Survey
from celery_unique.results import state_of


@click.command("show")
@click.argument("target", metavar="KEY|TASK")
@options.call
@options.timeout
@options.as_json
def command(target: str, timeout: float, as_json: bool, **call: Any) -> None:
    """Say who holds a key, why, and what to do.

    \b
      celery -A app unique show app.report --args '[42]' --kwargs '{"year": 2027}'
      celery -A app unique show KEY --json
    """
    catalog = Catalog()
    found, survey = catalog.find(target, **call), Survey(catalog.app, timeout)
    lock, guard, result = found.lock, found.guard, None
    if lock:
        survey.look_for([found])
    verdict, summary, advice = diagnose(catalog, survey, found)
    if lock and guard:
        with survey.checking("the result backend"):
            result = state_of(guard, lock.call)
    if verdict == "orphaned" and result in (states.SUCCESS, states.FAILURE):
        advice += " It has a result, so its worker may use another store: run `unique doctor`."
    if found.arguments and catalog.settings.context and call["context"] is None:
        survey.unchecked["other values of unique_context (give one with --context)"] = None
    ignored = _ignored_arguments(found)
    facts = {
        "key": found.key,
        "store": str(found.locks.store),
        "task": guard and guard.task.name,
        "state": "free",
        **(output.fields(lock) if lock else {"task_id": None}),
        "result": result,
        "ignored_arguments": ignored,
        "unchecked": [*survey.unchecked],
    }
    if as_json:
        print(
            json.dumps(facts | {"verdict": verdict, "summary": summary, "advice": advice}, indent=2)
        )
        return
    for name, title in _TITLES.items():
        for value in facts[name] if isinstance(facts.get(name), list) else [facts.get(name)]:
            if value:
                output.say(f"{title:<13}{value}")
    print()
    if ignored:
        verb = "seems to ignore" if guard and guard.options.identity.function else "ignores"
        output.say(f"The key {verb} {', '.join(ignored)}: calls that differ only there share it.")
    output.say(summary)
    output.say(advice)


_TITLES = {
    "key": "Key",
    "store": "Store",
    "task": "Task",
    "id": "Id",
    "state": "State",
    "task_id": "Holder",
    "others": "Also held by",
    "result": "Result",
    "unchecked": "Not checked",
}


def _ignored_arguments(found: Found) -> list[str]:
    if not found.guard or not found.guard.options.identity.chosen:
        return []
    task, identity = found.guard.task, found.guard.options.identity
    if identity.names is not None:
        return [name for name in identity.parameters if name not in identity.names]
    if not found.arguments:
        return []
    # A function ignores an argument if it gives the same id whatever stands in its place.
    given, ignored = identity.bind(*found.arguments), []
    chosen = identity.select(task, given)
    for name in identity.parameters:
        with suppress(Exception):
            if all(identity.select(task, given | {name: v}) == chosen for v in (object(), None)):
                ignored.append(name)
    return ignored
