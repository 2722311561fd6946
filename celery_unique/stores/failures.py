"""Turn a driver's error into ours, without its passwords."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NoReturn

from celery_unique.errors import ConfigurationError, StoreError


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield a driver's error and those that led to it."""
    # What the caller was handling when it called us is no cause, and our own errors end the chain.
    seen = set()
    while error is not None and id(error) not in seen:
        if isinstance(error, (StoreError, ConfigurationError)):
            return
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def fail(
    store: object, error: Exception, fix: str | None, secrets: Iterable[object] = ()
) -> NoReturn:
    """Raise `ConfigurationError` if there is a `fix` to name, else `StoreError`.

    The driver's error is chained unless a traceback of it would show one of `secrets`.
    """
    hidden = [s.decode(errors="replace") if isinstance(s, bytes) else str(s) for s in secrets if s]
    reason = " ".join(str(error).split()).rstrip(".") or type(error).__name__
    for secret in sorted(hidden, key=len, reverse=True):
        reason = reason.replace(secret, "***")
    leaks = any(secret in f"{cause} {cause!r}" for cause in causes(error) for secret in hidden)
    cause = None if leaks else error
    if fix:
        raise ConfigurationError(f"{store} cannot be used: {reason}. {fix}") from cause
    raise StoreError(f"{store} is unavailable: {reason}.") from cause
