"""Read the options of a Redis connection, however Celery, kombu or redis-py spell them."""

from __future__ import annotations

import os
import ssl
from collections.abc import Mapping
from typing import Any

import redis
from kombu.utils.imports import symbol_by_name
from redis import exceptions
from redis.connection import URL_QUERY_ARGUMENT_PARSERS

from celery_unique.errors import ConfigurationError
from celery_unique.stores.urls import TIMEOUT, Url, flag, seconds

# Good in a URL shared with Celery, but pooling, retries and replies are this store's business.
_IGNORED = (
    "max_connections",
    "retry_on_timeout",
    "retry_on_error",
    "health_check_interval",
    "decode_responses",
    "protocol",
)


def url_options(*urls: Url) -> dict[str, Any]:
    """Return what URLs say about the connection, addresses aside. The first to say it wins."""
    options: dict[str, Any] = {}
    for url in reversed(urls):
        given = {"username": url.username, "password": url.password}
        if url.scheme not in ("redis+socket", "unix"):
            given["db"] = url.path.strip("/")
        options |= {name: value for name, value in given.items() if value} | url.query
        if url.scheme.startswith("rediss"):
            options["ssl"] = True
    return options


def database_number(value: object) -> int:
    text = str(value or "").strip("/ ") or "0"
    if not text.isdecimal():
        raise ConfigurationError("The Redis database must be a number, as in redis://host:6379/0.")
    return int(text)


def connection_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Check the options, and return them as `new_connection` takes them."""
    options = {name: value for name, value in given.items() if name not in _IGNORED}
    options["db"] = database_number(options.get("db", options.pop("virtual_host", 0)))
    timeout = seconds("timeout", options.pop("timeout", None) or TIMEOUT)
    for name in ("socket_timeout", "socket_connect_timeout"):
        options[name] = seconds(name, options.get(name) or timeout)
    _read_tls(options)
    try:
        for name, value in options.items():
            if isinstance(value, str) and name in URL_QUERY_ARGUMENT_PARSERS:
                parse: Any = URL_QUERY_ARGUMENT_PARSERS[name]
                options[name] = parse(value)
        if provider := options.get("credential_provider"):
            if isinstance(provider, str):
                options["credential_provider"] = symbol_by_name(provider)()
            options["username"] = options["password"] = None
        if "path" in options:
            options.pop("socket_keepalive", None)
        else:
            options.setdefault("socket_keepalive", True)
        options["protocol"] = 2
        new_connection(options)
    except (TypeError, ValueError, ImportError, AttributeError, exceptions.RedisError) as error:
        raise ConfigurationError(
            f"A Redis store option is wrong: {error}. The store takes redis-py's connection "
            f"options, such as password, socket_timeout and ssl_ca_certs."
        ) from None
    return options


def _read_tls(options: dict[str, Any]) -> None:
    """Leave `ssl=True` and checked `ssl_` options, or none of them."""
    wanted = options.pop("ssl", None)
    if isinstance(wanted, Mapping):
        options.update(wanted)
        wanted = options.pop("ssl", True if wanted else None)
    names = [name for name in options if name.startswith("ssl_")]
    if not (names if wanted is None else flag("ssl", wanted)):
        for name in names:
            del options[name]
        return
    options["ssl"] = True
    if isinstance(required := options.get("ssl_cert_reqs"), str):
        name = "CERT_" + required.strip().upper().removeprefix("SSL.").removeprefix("CERT_")
        if name not in ssl.VerifyMode.__members__:
            raise ConfigurationError("ssl_cert_reqs must be required, optional or none.")
        options["ssl_cert_reqs"] = ssl.VerifyMode[name]
    for name in ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile"):
        path = options.get(name)
        if path and not (isinstance(path, (str, bytes, os.PathLike)) and os.access(path, os.R_OK)):
            raise ConfigurationError(f"{name} must name a file that this process can read.")


def passwords(options: Mapping[str, Any]) -> list[object]:
    return [options.get("password"), options.get("ssl_password")]


def new_connection(options: Mapping[str, Any], **address: Any) -> Any:
    """Make a connection, which opens when first used."""
    arguments = {**options, **address}
    kind: Any = redis.SSLConnection if arguments.pop("ssl", False) else redis.Connection
    if "path" in arguments:
        kind = redis.UnixDomainSocketConnection
    return arguments.pop("connection_class", kind)(**arguments)
