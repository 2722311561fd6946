"""Read a server's URL without ever repeating it, since it may hold a password."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from kombu.utils.url import url_to_parts

from celery_unique.errors import ConfigurationError
from celery_unique.record import SECOND
from celery_unique.values import duration

#: Seconds that any store waits for a connection or a reply, unless told otherwise.
TIMEOUT = 2.0

UNREADABLE = (
    "The store URL cannot be read. Check its host and port, and percent-encode "
    "any of / ? # @ ; [ ] in its password."
)

# An "@" after the host part, in no query value, is the end of a password that was cut in two.
_CUT_PASSWORD = re.compile(r"[^/]*://(?!/)[^/?#]*(/[^?]*@|[^=]*\?[^=]*@|.*#)")


class Url(NamedTuple):
    scheme: str
    host: str | None
    port: int | None
    username: str | None
    password: str | None
    path: str
    query: dict[str, Any]


def split(url: str) -> Url:
    """Split a URL as Celery does. The path loses its first slash."""
    try:
        scheme, host, port, username, password, path, query = url_to_parts(url)
    except ValueError:
        raise ConfigurationError(UNREADABLE) from None
    if _CUT_PASSWORD.match(url) or re.search(r"[\s;,]", host or ""):
        raise ConfigurationError(UNREADABLE)
    return Url(scheme or "", host, port, username, password, path or "", dict(query))


def split_list(urls: str) -> list[Url]:
    """Split `scheme://a;scheme://b`, or `scheme://a;b`."""
    scheme = urls.partition("://")[0]
    members = [member for member in map(str.strip, urls.split(";")) if member]
    if any("@" in member and "://" not in member for member in members):
        raise ConfigurationError(UNREADABLE)
    return [split(member if "://" in member else f"{scheme}://{member}") for member in members]


def address(host: str | None, port: object) -> str:
    """Spell a server one way, so that processes can compare their stores."""
    host = "127.0.0.1" if not host or host.lower() == "localhost" else host.lower()
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def refuse_unknown(store: str, given: Iterable[str], known: Collection[str]) -> None:
    """Raise for the first option that the store does not have."""
    for name in given:
        if name not in known:
            fix = f"It takes {', '.join(sorted(known))}." if known else "It takes none."
            raise ConfigurationError(f"The {store} store has no option {name!r}. {fix}")


def seconds(name: str, value: Any) -> float:
    return duration(f"The store option {name}", value) / SECOND


def flag(name: str, value: Any) -> bool:
    """Read a yes-or-no option, which may be text too."""
    text = str(value).strip().lower()
    if text not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ConfigurationError(f"The store option {name} must be true or false.")
    return text in ("true", "yes", "on", "1")
