"""What the unique tasks of one app share: settings, stores and scopes."""

from __future__ import annotations

from functools import cached_property
from typing import Any, ClassVar

from celery_unique.errors import ConfigurationError
from celery_unique.locks import Locks
from celery_unique.options import Options
from celery_unique.settings import Settings, read_settings
from celery_unique.stores import Store, default_store, open_store


class Runtime:
    #: While set, every task of every app uses these locks. The pytest fixture sets it.
    stand_in: ClassVar[Locks | None] = None

    def __init__(self, app: Any) -> None:
        self.app = app
        self.warned_of_base = False
        self._locks: dict[str | Store | None, Locks] = {}
        self._scopes: dict[str, tuple[str, Options]] = {}

    @classmethod
    def of(cls, app: Any) -> Runtime:
        runtime: Runtime = vars(app).setdefault("unique_runtime", cls(app))
        return runtime

    @cached_property
    def settings(self) -> Settings:
        return read_settings(self.app)

    def locks(self, where: str | Store | None = None) -> Locks:
        """The locks in the store at a URL, in a given store, or in the app's own."""
        settings = self.settings
        where = where or settings.backend
        if where not in self._locks:
            if where is None:
                store = default_store(self.app, settings.backend_options)
            elif isinstance(where, str):
                own = where == settings.backend
                store = open_store(where, settings.backend_options if own else None)
            else:
                store = where
            self._locks.setdefault(where, Locks(store, settings.lease))
        return self._locks[where]

    def join_scope(self, name: str, options: Options) -> None:
        """Tasks that share keys must agree on what a record means, and on where it is."""
        scope = options.scope or name
        other, theirs = self._scopes.setdefault(scope, (name, options))
        for what, differ in {
            "unique_until, or debounce": options.policy.mode is not theirs.policy.mode,
            'duplicates="wait"': (options.duplicates == "wait") != (theirs.duplicates == "wait"),
            "max_running": options.policy.max_running != theirs.policy.max_running,
            "unique_via": _differ(options.via, theirs.via),
        }.items():
            if differ and other != name:
                raise ConfigurationError(
                    f"{name}: its unique_scope {scope!r} is shared with {other}, which differs in "
                    f"{what}; give both the same options, or separate scopes."
                )


def _differ(one: Any, other: Any) -> bool:
    # Two functions may return one store, and it is too early to call them.
    return bool(one != other) and not (callable(one) and callable(other))
