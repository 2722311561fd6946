"""Open a store from its URL."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from importlib import import_module
from typing import Any

from celery_unique.errors import ConfigurationError
from celery_unique.stores.base import Store

#: Each scheme's module, which has a `from_url`. "db+" stands for every SQLAlchemy dialect.
_MODULES = {
    "redis": "redis",
    "rediss": "redis",
    "redis+socket": "redis",
    "unix": "redis",
    "sentinel": "redis_sentinel",
    "redis+cluster": "redis_cluster",
    "rediss+cluster": "redis_cluster",
    "db+": "sql",
    "database+": "sql",
    "cache+memcached": "memcached",
    "cache+memcache": "memcached",
    "cache+pylibmc": "memcached",
    "cache+pymemcache": "memcached",
    "dynamodb": "dynamodb",
    "file": "file",
    "memory": "memory",
    "cache+memory": "memory",
}
_EXTRAS = {"sql", "memcached", "dynamodb"}
_KNOWN = (
    "redis://, rediss://, redis+socket://, sentinel://, redis+cluster://, rediss+cluster://, "
    "db+postgresql://, db+mysql://, db+sqlite:///, cache+memcached://, dynamodb://, file:/// "
    "or memory://"
)


def scheme_of(url: str) -> str:
    """Return the URL's scheme in lower case, or "" if it has none."""
    match = re.match(r"\s*([A-Za-z][\w+.-]*)://", url)
    return match[1].lower() if match else ""


def kind_of(url: str) -> str | None:
    """Name the module that serves this URL, if one does."""
    scheme = scheme_of(url)
    return _MODULES.get(scheme) or _MODULES.get(scheme[: scheme.find("+") + 1])


def known_kind(url: str, where: str = "The store URL") -> str:
    if kind := kind_of(url):
        return kind
    scheme = scheme_of(url)
    problem = f": {scheme}:// is not a store" if scheme else " has no scheme"
    raise ConfigurationError(f"{where}{problem}. Start it with {_KNOWN}.")


def open_store(url: str, options: Mapping[str, Any] | None = None) -> Store:
    """Return the store at `url`, which connects when first used. `options` override the URL."""
    if not isinstance(url, str):
        raise ConfigurationError(f"A store URL is a string, not a {type(url).__name__}.")
    options = checked_options(options)
    scheme, kind = scheme_of(url), known_kind(url)
    try:
        module = import_module(f"{__package__}.{kind}")
    except ImportError as error:
        if kind not in _EXTRAS:
            raise
        raise ConfigurationError(
            f"{scheme}:// needs {error.name}. Install celery-unique with its [{kind}] extra."
        ) from error
    store: Store = module.from_url(scheme + url.strip()[len(scheme) :], options)
    return store


def checked_options(options: object) -> dict[str, Any]:
    """Return a copy of the driver options. They may hold a password, so no error shows them."""
    if options is None:
        return {}
    if isinstance(options, str):
        with suppress(ValueError):
            options = json.loads(options)
    if not isinstance(options, Mapping) or not all(isinstance(name, str) for name in options):
        raise ConfigurationError("unique_backend_options must be a dict, or a JSON object as text.")
    return dict(options)
