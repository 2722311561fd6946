"""Records in memcached, which cannot list them and forgets them when it restarts."""

from __future__ import annotations

import hashlib
import math
import ssl
import struct
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from pymemcache import exceptions
from pymemcache.client.base import Client

from celery_unique.errors import ConfigurationError
from celery_unique.stores.base import Store
from celery_unique.stores.connections import Connections
from celery_unique.stores.failures import fail
from celery_unique.stores.urls import TIMEOUT, address, refuse_unknown, seconds, split_list

T = TypeVar("T")

# The server counts whole seconds and may be one early, so each value starts with its own expiry.
_EXPIRY = struct.Struct("!d")
_LONGEST_RELATIVE_EXPIRY = 30 * 86400
_STALE = (exceptions.MemcacheUnexpectedCloseError, ConnectionError, ssl.SSLEOFError)
_WRONG_SERVER = (exceptions.MemcacheClientError, exceptions.MemcacheUnknownError)


class MemcachedStore(Store):
    """Keys spread over `servers`. One that is down keeps its keys, or two callers could win."""

    def __init__(
        self,
        servers: Sequence[tuple[str, int]],
        timeout: float = TIMEOUT,
        tls_context: ssl.SSLContext | None = None,
    ) -> None:
        if not isinstance(tls_context, (ssl.SSLContext, type(None))):
            raise ConfigurationError("The store option tls_context must be an ssl.SSLContext.")
        timeout = seconds("timeout", timeout)
        client = partial(
            Client,
            connect_timeout=timeout,
            timeout=timeout,
            no_delay=True,
            default_noreply=False,
            tls_context=tls_context,
        )
        self._servers = {
            address(*server): Connections(partial(client, server), Client.close, _STALE)
            for server in servers
        }

    def swap(self, key: str, expected: bytes | None, new: bytes | None, ttl: float) -> bytes | None:
        # Memcached's keys are short, and have no spaces.
        name = "unique:" + _digest(key)[:40]
        server = max(self._servers, key=lambda server: _digest(server + name))
        return self._use(server, _swap, name, expected, new, ttl)

    def get(self, key: str) -> bytes | None:
        return self.swap(key, None, None, 0)

    def clock(self) -> float:
        return float(self._use(min(self._servers), Client.stats)[b"time"])

    def hazards(self) -> list[str]:
        return [
            f"Memcached at {server} evicts keys when full. Start it with -M."
            for server in self._servers
            if self._use(server, Client.stats, "settings").get(b"evictions") != b"off"
        ]

    def close(self) -> None:
        for connections in self._servers.values():
            connections.close()

    def _use(self, server: str, action: Callable[..., T], *args: Any) -> T:
        try:
            return self._servers[server].use(action, *args)
        except _WRONG_SERVER as error:
            fail(self, error, "Check that this is a memcached port that needs no password.")
        except ssl.SSLCertVerificationError as error:
            fail(self, error, "Check tls_context.")
        except (exceptions.MemcacheError, OSError) as error:
            fail(self, error, None)

    def __str__(self) -> str:
        return "cache+memcached://" + ";".join(sorted(self._servers))


def _swap(
    client: Any, name: str, expected: bytes | None, new: bytes | None, ttl: float
) -> bytes | None:
    # An item that has expired already is the only delete that can be conditional.
    item, expiry = (
        (b"", -1) if new is None else (_EXPIRY.pack(time.time() + ttl) + new, _expiry(ttl))
    )
    while True:
        if expected is None and new is not None and client.add(name, item, expiry):
            return None
        stored, version = client.gets(name)
        if version == b"0":
            raise ConfigurationError("Memcached has compare-and-swap off. Start it without -C.")
        held = _live(stored)
        if held != expected or (held is None and new is None):
            return held
        if stored is not None and client.cas(name, item, version, expiry):
            return held


def _live(stored: bytes | None) -> bytes | None:
    if stored is None or len(stored) < _EXPIRY.size:
        return None
    return stored[_EXPIRY.size :] if _EXPIRY.unpack_from(stored)[0] > time.time() else None


def _expiry(ttl: float) -> int:
    whole = math.ceil(ttl) + 2
    if whole <= _LONGEST_RELATIVE_EXPIRY:
        return whole
    return min(int(time.time()) + whole, 2**31 - 1)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def from_url(url: str, options: dict[str, Any]) -> Store:
    members = split_list(url)
    if any(member.username or member.password or member.path.strip("/") for member in members):
        raise ConfigurationError(
            "The memcached store takes only hosts and ports, as in "
            "cache+memcached://a:11211;b:11211/, and no user, password or path."
        )
    options = members[-1].query | options
    refuse_unknown("memcached", options, ("timeout", "tls_context"))
    return MemcachedStore([(m.host or "localhost", m.port or 11211) for m in members], **options)
