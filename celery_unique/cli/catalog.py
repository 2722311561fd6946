"""An app's unique tasks and their stores: where the commands look for keys."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from contextlib import redirect_stdout
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import cache
from typing import Any, NamedTuple

import click

from celery_unique import clock, keys, views
from celery_unique.cli import UNAVAILABLE, Failure
from celery_unique.cli.output import with_progress
from celery_unique.errors import ScanUnsupportedError, StoreError, UniqueError
from celery_unique.guard import Guard
from celery_unique.locks import Locks
from celery_unique.runtime import Runtime
from celery_unique.views import Lock
from celery_unique.worker.control import guards_of


class Found(NamedTuple):
    key: str
    locks: Locks
    lock: Lock | None
    guard: Guard | None  # Unless the app no longer has the task.
    arguments: tuple[list[Any], dict[str, Any]] | None = None  # If it was named by them.


class Catalog:
    def __init__(self) -> None:
        ctx = click.get_current_context()
        self.app = app = ctx.obj.app
        with redirect_stdout(sys.stderr):  # A module that prints must not spoil the JSON.
            app.loader.import_default_modules()
            self.guards: dict[str, Guard] = guards_of(app)
        if not self.guards and not ctx.find_root().params.get("app"):
            raise Failure("No unique task was found; name the app, as in `celery -A app unique`.")
        self.settings = Runtime.of(app).settings

    def stores(self, names: Iterable[str] = ()) -> dict[Locks, list[str]]:
        """Each store of these tasks, or of all, with the tasks that use it."""
        places: dict[object, tuple[Locks, list[str]]] = {}
        for name in list(names) or self.guards:
            locks = self.guards[name].locks
            place = str(locks.store) if "://" in str(locks.store) else locks.store
            places.setdefault(place, (locks, []))[1].append(name)
        return dict(places.values()) or {Runtime.of(self.app).locks(): []}

    def read(self, locks: Locks, key: str) -> Lock | None:
        return views.get(locks, self.settings.prefix, key, self.settings.lease)

    def find(self, target: str, **call: Any) -> Found:
        """Look up a key, or a task's call."""
        target = target.strip()
        scope = keys.scope_of(self.settings.prefix, target)
        if scope is None:
            contexts = call.pop("context", None)
            if contexts and not self.settings.context:
                raise Failure("This app has no unique_context; leave out --context.")
            each = [self._find_call(target, **call, context=value) for value in contexts or [None]]
            return next((found for found in each if found.lock), each[0])
        if any(value is not None for value in call.values()):
            raise Failure("--args, --kwargs, --context and --scope go with a task, not a key.")
        users = [name for name, guard in self.guards.items() if guard.scope == scope]
        for locks in self.stores(users):
            if lock := self.read(locks, target):
                return Found(target, locks, lock, self.guards.get(lock.task))
        return Found(target, locks, None, self.guards[users[0]] if users else None)

    def scan(
        self, task: str | None = None, state: Any = None, older_than: int | None = None
    ) -> Iterator[Found]:
        """Stream the held keys that match. One store's failure does not hide the others' keys."""
        matches = cache(lambda name: task is None or name == task or fnmatchcase(name, task))
        names, problems, found = [*filter(matches, self.guards)], [], False
        latest = float("inf") if older_than is None else clock.now() - older_than
        prefix, lease = self.settings.prefix, self.settings.lease
        for locks in self.stores(names):
            try:
                for lock in with_progress(views.scan(locks, prefix, lease)):
                    if matches(lock.task):
                        found = True
                        if (not state or lock.state in state) and lock.began <= latest:
                            yield Found(lock.key, locks, lock, self.guards.get(lock.task))
            except (ScanUnsupportedError, StoreError) as error:
                problems.append(str(error))
        if problems:
            raise Failure(" ".join(problems), UNAVAILABLE)
        if task is not None and not names and not found:
            raise self._unknown(task)

    def held(self, **filters: Any) -> Iterator[Lock]:
        return (found.lock for found in self.scan(**filters) if found.lock)

    def _find_call(
        self,
        name: str,
        args: Any = None,
        kwargs: Any = None,
        context: Any = None,
        scope: Any = None,
    ) -> Found:
        if name not in self.guards:
            raise self._unknown(name)
        guard, arguments = self.guards[name], (args or [], kwargs or {})
        try:
            context = guard.context() if context is None else context
            key, _ = guard.identify(*arguments, scope, context)
        except UniqueError as error:
            raise Failure(error) from None
        except Exception as error:  # The user's `unique_id` or `unique_context` may raise anything.
            wanted = ", ".join(guard.options.identity.parameters)
            options = (
                "--args, --kwargs and --context" if self.settings.context else "--args or --kwargs"
            )
            why = f"{type(error).__name__}: {error}"
            raise Failure(f"No key for {name}({wanted}) ({why}); check {options}.") from None
        lock = self.read(guard.locks, key)
        holder = self.guards.get(lock.task, guard) if lock else guard
        return Found(key, guard.locks, lock, holder, arguments if holder is guard else None)

    def _unknown(self, name: str) -> Failure:
        if name in self.app.tasks:
            return Failure(f"{name} is not a unique task; give it base=UniqueTask.")
        if ":" in name:
            return Failure(f"{name} is not a key under this app's prefix, {self.settings.prefix}.")
        near = [known for known in self.guards if known.endswith(f".{name}")]
        near += get_close_matches(name.lower(), self.guards, 1)
        hint = f"Did you mean {near[0]}?" if near else "`unique doctor` lists the app's."
        return Failure(f"No unique task matches {name!r}. {hint}")
