"""Records on a Redis server."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

from redis import exceptions

from celery_unique.errors import ConfigurationError
from celery_unique.stores.base import Store, Swap
from celery_unique.stores.connections import Connections
from celery_unique.stores.failures import fail
from celery_unique.stores.redis_errors import DRIVER_ERRORS, fix_for
from celery_unique.stores.redis_options import (
    connection_options,
    new_connection,
    passwords,
    url_options,
)
from celery_unique.stores.urls import address, split

# Sent whole each time: hashing it is cheap, and no new or restarted server can lack it.
# ARGV: "=" and the expected value, or "" for none; the new value; its milliseconds, or 0 to delete.
_SWAP = b"""\
local held=redis.pcall('GET',KEYS[1])
if type(held)=='table' then
if not held.err:find('WRONGTYPE') then return held end
held='(not a string)'
end
if (held and '='..held or '')==ARGV[1] then
if ARGV[3]~='0' then redis.call('SET',KEYS[1],ARGV[2],'PX',ARGV[3])
elseif held then redis.call('DEL',KEYS[1]) end
end
return held"""

#: The most commands or keys in one round trip, so that other clients never wait long.
BATCH = 2000

_STALE = (exceptions.ConnectionError, exceptions.ReadOnlyError)


def swap_command(
    key: str, expected: bytes | None, new: bytes | None, ttl: float
) -> tuple[bytes, ...]:
    wanted = b"" if expected is None else b"=" + expected
    milliseconds = b"0" if new is None else b"%d" % max(1, math.ceil(ttl * 1000))
    return b"EVAL", _SWAP, b"1", key.encode(), wanted, new or b"", milliseconds


def scan_pattern(prefix: str) -> bytes:
    return re.sub(r"[\\*?\[\]]", r"\\\g<0>", prefix).encode() + b"*"


def found(keys: Sequence[bytes], values: Sequence[bytes | None]) -> Iterator[tuple[str, bytes]]:
    """Pair scanned keys with their values, leaving out those that have gone since."""
    for key, value in zip(keys, values, strict=True):
        if value is not None:
            yield key.decode(errors="backslashreplace"), value


def eviction_hazards(server: object, memory: Mapping[str, Any]) -> list[str]:
    # Every record expires, so the volatile-* policies evict them too.
    policy = memory.get("maxmemory_policy", "noeviction")
    if policy == "noeviction" or str(memory.get("maxmemory")) == "0":
        return []
    return [f"{server} evicts keys when full ({policy}). Set maxmemory-policy to noeviction."]


def _pack(*words: bytes) -> bytes:
    """Encode a command. The driver's encoder handles every type, and is slower for it."""
    return b"*%d\r\n" % len(words) + b"".join([b"$%d\r\n%b\r\n" % (len(w), w) for w in words])


def _exchange(connection: Any, commands: bytes, count: int) -> list[Any]:
    connection.send_packed_command((commands,), False)
    return [connection.read_response() for _ in range(count)]


def _get(connection: Any, key: bytes) -> bytes | None:
    """Read one key with the least work, since this is most of a duplicate call."""
    connection.send_packed_command((b"*2\r\n$3\r\nGET\r\n$%d\r\n%b\r\n" % (len(key), key),), False)
    held: bytes | None = connection.read_response()
    return held


class RedisStore(Store):
    """One Redis server. `options` are those of a redis-py connection."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = connection_options(options)
        self._secrets = passwords(self._options)
        self._connections = Connections(self._connect, lambda c: c.disconnect(), _STALE)

    def swap(self, key: str, expected: bytes | None, new: bytes | None, ttl: float) -> bytes | None:
        held: bytes | None = self._send(_pack(*swap_command(key, expected, new, ttl)), 1)[0]
        return held

    def get(self, key: str) -> bytes | None:
        try:
            return self._connections.use(_get, key.encode())
        except DRIVER_ERRORS as error:
            if str(error).startswith("WRONGTYPE"):
                return self.swap(key, None, None, 0)
            self._fail(error)

    def swap_many(self, swaps: Sequence[Swap]) -> list[bytes | None]:
        held = []
        for start in range(0, len(swaps), BATCH):
            commands = [_pack(*swap_command(*swap)) for swap in swaps[start : start + BATCH]]
            held += self._send(b"".join(commands), len(commands))
        return held

    def scan(self, prefix: str) -> Iterator[tuple[str, bytes]]:
        cursor, match = b"0", (b"MATCH", scan_pattern(prefix), b"COUNT", b"%d" % BATCH)
        while True:
            cursor, keys = self._command(b"SCAN", cursor, *match)
            if keys:
                yield from found(keys, self._command(b"MGET", *keys))
            if cursor == b"0":
                return

    def clock(self) -> float:
        seconds, microseconds = self._command(b"TIME")
        return int(seconds) + int(microseconds) / 1e6

    def hazards(self) -> list[str]:
        # Hosted servers often refuse CONFIG GET, but seldom this.
        text = self._command(b"INFO", b"memory").decode()
        return eviction_hazards(self, dict(re.findall(r"(\w+):(\S*)", text)))

    def close(self) -> None:
        self._connections.close()

    def _connect(self) -> Any:
        return new_connection(self._options)

    def _command(self, *words: bytes) -> Any:
        return self._send(_pack(*words), 1)[0]

    def _send(self, commands: bytes, count: int) -> list[Any]:
        try:
            return self._connections.use(_exchange, commands, count)
        except DRIVER_ERRORS as error:
            self._fail(error)

    def _fail(self, error: Exception) -> NoReturn:
        moved = isinstance(error, exceptions.AskError) or str(error).startswith(("MOVED ", "ASK "))
        fix = "This server is part of a cluster; use redis+cluster://." if moved else fix_for(error)
        fail(self, error, fix, self._secrets)

    def __str__(self) -> str:
        options = self._options
        if "path" in options:
            return f"redis+socket://{options['path']}?virtual_host={options['db']}"
        return f"redis://{address(options.get('host'), options.get('port', 6379))}/{options['db']}"


def from_url(url: str, options: dict[str, Any]) -> Store:
    if re.search(r";\s*\w+://", url):
        raise ConfigurationError(
            "A Redis store has one URL. For several servers use sentinel:// or redis+cluster://."
        )
    parts = split(url)
    where: dict[str, Any] = {"host": parts.host or "localhost", "port": parts.port or 6379}
    if parts.scheme in ("redis+socket", "unix"):
        if parts.host or not parts.path:
            raise ConfigurationError(
                "A socket's path is absolute, as in redis+socket:///run/redis.sock."
            )
        where = {"path": "/" + parts.path.lstrip("/")}
    return RedisStore(where | url_options(parts) | options)
