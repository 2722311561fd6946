"""Connect to one Redis server: its options, its idle connections, and what its errors mean."""

from __future__ import annotations

import os
import re
import ssl
from collections.abc import Callable, Mapping
from typing import Any

import redis
from kombu.utils.imports import symbol_by_name
from redis import exceptions
from redis.connection import URL_QUERY_ARGUMENT_PARSERS

from celery_unique.errors import ConfigurationError
from celery_unique.stores.failures import causes
from celery_unique.stores.per_process import PerProcess
from celery_unique.stores.urls import TIMEOUT, Url, flag, seconds

# Good in a URL shared with Celery, but pooling, retries and replies are this store's business.
_IGNORED = (
    "max_connections",
    "timeout",
    "retry_on_timeout",
    "retry_on_error",
    "health_check_interval",
    "decode_responses",
    "protocol",
)

# Redis gives these no error class of their own, and redis-py keeps only the text of TLS errors.
_FIXES = {
    r"DB index is out of range|SELECT is not allowed|Invalid Database": "Check the database number.",
    r"ACL failure|user executing the script|no permissions|unknown command": (
        "Let this user run EVAL, GET, SET, DEL, SCAN, MGET and TIME on the store's keys."
    ),
    r"AUTH .*without any password|running in protected mode": "Check the user name and password.",
    r"CERTIFICATE_|_ALERT_.*(CERTIFICATE|UNKNOWN_CA)|WRONG_VERSION_NUMBER|PEM lib|KEY_VALUES": (
        "Check the scheme and the ssl_ options."
    ),
    r"No such master": "Check master_name.",
    r"[Cc]luster (mode is not enabled|support disabled)": "Use redis:// for a single server.",
    r"Protocol Error": "Check that this is a Redis server's port.",
}


def fix_for(error: Exception) -> str | None:
    """Say how to mend the configuration behind an error, or nothing if it is an outage."""
    for cause in causes(error):
        if not isinstance(cause, (exceptions.RedisError, exceptions.RedisClusterException)):
            break
        if isinstance(
            cause, (exceptions.AuthenticationError, exceptions.AuthenticationWrongNumberOfArgsError)
        ):
            return "Check the user name and password."
        for pattern, fix in _FIXES.items():
            if re.search(pattern, str(cause)):
                return fix
    return None


def url_options(url: Url) -> dict[str, Any]:
    """Return what a URL says about the connection, its address aside."""
    given = {"username": url.username, "password": url.password}
    options = {name: value for name, value in given.items() if value} | url.query
    if url.scheme.startswith("rediss"):
        options["ssl"] = True
    if url.path.strip("/") and url.scheme not in ("redis+socket", "unix"):
        options.setdefault("db", url.path)
    return options


def database_number(value: object) -> int:
    text = str(value or "").strip("/ ") or "0"
    if not text.isdecimal():
        raise ConfigurationError("The Redis database must be a number, as in redis://host:6379/0.")
    return int(text)


def connection_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Turn options as Celery, kombu or redis-py spell them into arguments of `new_connection`."""
    options = {name: value for name, value in given.items() if name not in _IGNORED}
    options["db"] = database_number(options.get("db", options.pop("virtual_host", 0)))
    for name in ("socket_timeout", "socket_connect_timeout"):
        options[name] = seconds(name, options.get(name) or TIMEOUT)
    _read_tls(options)
    try:
        for name, value in options.items():
            if isinstance(value, str) and name in URL_QUERY_ARGUMENT_PARSERS:
                options[name] = URL_QUERY_ARGUMENT_PARSERS[name](value)  # type: ignore[operator]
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
        if options.get(name) and not os.access(options[name], os.R_OK):
            raise ConfigurationError(f"{name} must name a file that this process can read.")


def new_connection(options: Mapping[str, Any], **address: Any) -> Any:
    """Make a connection, which opens when first used."""
    arguments = {**options, **address}
    kind: Any = redis.SSLConnection if arguments.pop("ssl", False) else redis.Connection
    if "path" in arguments:
        kind = redis.UnixDomainSocketConnection
    return arguments.pop("connection_class", kind)(**arguments)


def pack(*words: bytes) -> bytes:
    """Encode a command. The driver's encoder handles every type, and is slower for it."""
    return b"*%d\r\n" % len(words) + b"".join([b"$%d\r\n%b\r\n" % (len(w), w) for w in words])


class Connections:
    """As many connections as there are callers at once, reused last in, first out.

    redis-py's client and pool cost more than the round trip itself, and cap the callers.
    """

    def __init__(self, connect: Callable[[], Any]) -> None:
        self._connect = connect
        self._idle: PerProcess[list[Any]] = PerProcess(list)

    def send(self, commands: bytes, count: int) -> list[Any]:
        """Send `count` packed commands in one round trip, and return their replies."""
        idle = self._idle.get()
        try:
            connection = idle.pop()
        except IndexError:
            pass
        else:
            try:
                return _exchange(connection, commands, count, idle)
            except (exceptions.ConnectionError, exceptions.ReadOnlyError):
                # The server restarted or was demoted, so the other idle ones are stale too.
                self.close()
            except exceptions.TimeoutError:
                self.close()
                raise
        return _exchange(self._connect(), commands, count, idle)

    def close(self) -> None:
        idle = self._idle.get()
        while True:
            try:
                idle.pop().disconnect()
            except IndexError:
                return


def _exchange(connection: Any, commands: bytes, count: int, idle: list[Any]) -> list[Any]:
    try:
        connection.send_packed_command((commands,), False)
        replies = [connection.read_response() for _ in range(count)]
    except BaseException:
        # A reply may be on its way, and the next caller would take it for its own.
        connection.disconnect()
        raise
    idle.append(connection)
    return replies
