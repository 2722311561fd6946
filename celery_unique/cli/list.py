"""`celery unique list`."""

from __future__ import annotations

from typing import Any

import click

from celery_unique.cli import options, output
from celery_unique.cli.catalog import Catalog


@click.command("list")
@options.filters
@options.as_json
def command(as_json: bool, **filters: Any) -> None:
    """List the held keys.

    \b
      celery -A app unique list --task 'reports.*' --older-than 10m
      celery -A app unique list --state overdue,lease-lapsed --json
    """
    locks = Catalog().held(**filters)
    if as_json:
        output.array(map(output.fields, locks))
    elif not output.lock_table(locks):
        output.say("No held keys.")
