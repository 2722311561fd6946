"""Every error that the package raises."""

from __future__ import annotations

from typing import Any


class UniqueError(Exception):
    """The root of this package's errors."""


class ConfigurationError(UniqueError, ValueError):
    """An option, a setting or a store's credentials are wrong. Waiting will not help."""


class StoreError(UniqueError):
    """The store cannot serve for now. A write that raised this may still have landed."""


class NotWrittenError(StoreError):
    """The store was not asked to write, so nothing has landed."""


class NewerFormatError(NotWrittenError):
    """A later release wrote this key's record, so this one must leave it alone."""


class ScanUnsupportedError(UniqueError):
    """The store cannot list its keys."""


class UnstableKeyError(UniqueError, TypeError):
    """An argument has no form that is the same in every process."""


class HolderLostError(UniqueError):
    """The result of a call whose worker died, or whose message vanished."""


class ResultUnavailableError(UniqueError):
    """The holder's result goes to another client, so waiting for it here would never end."""


class DuplicateTaskError(UniqueError):
    """Another call holds the key. `task_id` is that call's id."""

    # Result backends rebuild an exception from its `args`, so they hold every field.
    def __init__(self, task_name: str, key: str, task_id: str) -> None:
        super().__init__(task_name, key, task_id)
        self.task_name = task_name
        self.key = key
        self.task_id = task_id

    def __str__(self) -> str:
        return f"{self.task_name} was not sent: {self.task_id} holds {self.key}"


class PartialDispatchError(UniqueError):
    """`apply_async_many` stopped midway; the cause is chained.

    `results` has an entry for each call that was read: its result, or `None` if it did not go out.
    """

    def __init__(self, message: str, results: list[Any] | None = None) -> None:
        super().__init__(message)
        self.results = results or []
