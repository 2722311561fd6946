"""`celery unique`. Every `celery` command imports this, so a subcommand loads only when used."""

from __future__ import annotations

from importlib import import_module
from typing import Any

import click
from celery.bin.base import handle_preload_options

from celery_unique.errors import ConfigurationError, UniqueError
from celery_unique.worker import control  # noqa: F401 - `celery inspect` must know its commands.

FOUND_FAULT, BAD_INPUT, UNAVAILABLE = 1, 2, 69  # The last is what `celery inspect` uses.
COMMANDS = ("list", "show", "release", "stats", "doctor")


class Failure(click.ClickException):
    """Ends a command with one line and no traceback."""

    def __init__(self, message: object, exit_code: int = BAD_INPUT) -> None:
        from celery_unique.log import printable

        super().__init__(printable(message))
        self.exit_code = exit_code  # type: ignore[misc,unused-ignore]


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*COMMANDS]  # Here `list` is the subcommand's module.

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        return import_module(f"{__name__}.{name}").command if name in COMMANDS else None

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except UniqueError as error:
            code = BAD_INPUT if isinstance(error, ConfigurationError) else UNAVAILABLE
            raise Failure(error, code) from None


@click.group(cls=_Commands)
@click.pass_context
@handle_preload_options
def unique(ctx: click.Context, /, **_: Any) -> None:
    """Inspect and release unique locks.

    \b
    Why did my task stop running?
      celery -A app unique show app.report --args '[42]'

    \b
    Exit codes: 0 done; 1 a check failed, or a named key was not released;
    2 bad input or settings; 69 a store is down or cannot list.
    """
