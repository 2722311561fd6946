"""One task's options, put together with its app's settings and its store."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

from celery.backends.base import DisabledBackend
from celery.backends.rpc import RPCBackend
from kombu.utils.limits import TokenBucket

from celery_unique import internals, keys, rules
from celery_unique.canonical import NoStableForm
from celery_unique.errors import ConfigurationError, UniqueError, UnstableKeyError
from celery_unique.identity import signature_of, takes_task
from celery_unique.locks import Locks
from celery_unique.options import Options
from celery_unique.record import Call
from celery_unique.runtime import Runtime
from celery_unique.stores import Store

if TYPE_CHECKING:
    from celery_unique.results import UniqueResult

MAX_CACHED = 256  # The longest text argument whose key is remembered.


class Guard:
    def __init__(
        self, task: Any, options: Options, publish: Callable[..., UniqueResult[Any]]
    ) -> None:
        self.publish = publish  # Celery's own `apply_async`.
        self.task = task
        self.app = task.app
        self.options = options
        self.runtime = Runtime.of(self.app)
        self.settings = settings = self.runtime.settings
        self.scope: str = options.scope or task.name
        self.policy = options.policy._replace(
            lease=settings.lease, retention=settings.retention, max_countdown=settings.max_countdown
        )
        # How often a replaced call is revoked from the caller, on the workers and in its result.
        self.broadcasts = TokenBucket(fill_rate=2, capacity=10)
        self.settlements = TokenBucket(fill_rate=100, capacity=200)
        self._identify_again = lru_cache(256)(
            lambda args, scope: self._identify(args, {}, scope, None)
        )

    @property
    def locks(self) -> Locks:
        return Runtime.stand_in or self._locks

    @cached_property
    def has_results(self) -> bool:
        return not isinstance(self.task.backend, DisabledBackend)

    @cached_property
    def replies_to_caller(self) -> bool:
        """Whether a result reaches only the client that published the call."""
        return isinstance(self.task.backend, RPCBackend)

    def withdraw(self, key: str, call: Call, forbid: bool = False) -> rules.Verdict | None:
        """Free the key of a call that will not start: now, or once the store is back."""
        return self.locks.apply_soon(key, self.policy, rules.withdraw, call, forbid)

    def context(self) -> Any:
        return self.settings.context() if self.settings.context else None

    def identify(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], scope: str | None, context: Any
    ) -> tuple[str, str]:
        """A call's key, and its readable id."""
        if not kwargs and context is None and not self.options.identity.function:
            for value in args:
                if type(value) is not int and (type(value) is not str or len(value) > MAX_CACHED):
                    break
            else:  # Duplicates repeat themselves, and these values are equal only if the same.
                return self._identify_again(tuple(args), scope)
        return self._identify(args, kwargs, scope, context)

    def _identify(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], scope: str | None, context: Any
    ) -> tuple[str, str]:
        identity, chosen = self.options.identity, []
        if identity.chosen:
            chosen = identity.select(self.task, self._bind(args, kwargs))
        try:
            values = [chosen] if identity.chosen else self.all_arguments(args, kwargs)
            key = keys.make_key(self.settings.prefix, scope or self.scope, values, context)
        except NoStableForm as problem:
            source = f"the value of {identity.option}" if identity.function else "an argument"
            source += "" if context is None else ", or unique_context,"
            raise UnstableKeyError(
                f"{self.task.name}: {source} {problem}; pass a plain id instead, "
                f"or set {identity.option} to the arguments that identify the call."
            ) from None
        return key, keys.make_label(chosen, context) if chosen or context is not None else ""

    def all_arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        identity = self.options.identity
        try:
            return identity.whole(identity.bind(args, kwargs))
        except TypeError:
            if not internals.check_arguments(self.task, args, kwargs):
                raise
            return [None, args, kwargs]  # A decorator on the body supplies the rest.

    def _bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        try:
            return self.options.identity.bind(args, kwargs)
        except TypeError:
            if not (self.task.typing and internals.check_arguments(self.task, args, kwargs)):
                raise
            return self.options.identity.bind_keywords(kwargs)

    @cached_property
    def _locks(self) -> Locks:
        via = self.options.via
        return self.runtime.locks(self._ask_for_store(via) if callable(via) else via)

    def _ask_for_store(self, via: Callable[..., Any]) -> str | Store:
        what = f"{self.task.name}: the function in unique_via or debounce_via"
        fix = "have it return a URL or a Store."
        try:
            where = via(self.task) if takes_task(signature_of(via)) else via()
        except UniqueError:
            raise
        except Exception as error:  # Its text may hold a password.
            raise ConfigurationError(f"{what} raised {type(error).__name__}; {fix}") from error
        if not isinstance(where, (str, Store)):
            raise ConfigurationError(f"{what} returned a {type(where).__name__}; {fix}")
        return where
