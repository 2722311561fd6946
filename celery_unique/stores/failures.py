"""Turn a driver's error into ours, without its passwords."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NoReturn

from celery_unique.errors import ConfigurationError, StoreError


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
    cause = None if any(secret in text for text in _texts(error) for secret in hidden) else error
    if fix:
        raise ConfigurationError(f"{store} cannot be used: {reason}. {fix}") from cause
    raise StoreError(f"{store} is unavailable: {reason}.") from cause


def _texts(error: BaseException | None) -> Iterator[str]:
    """Yield what a traceback or an error tracker would show of an error and those behind it."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield f"{error} {error!r}"
        error = error.__cause__ or error.__context__
