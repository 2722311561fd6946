"""Records on the Redis master that a group of Sentinels names."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from redis.sentinel import MasterNotFoundError

from celery_unique.errors import ConfigurationError
from celery_unique.stores.base import Store
from celery_unique.stores.redis import RedisStore
from celery_unique.stores.redis_errors import DRIVER_ERRORS, fix_for
from celery_unique.stores.redis_options import (
    connection_options,
    new_connection,
    passwords,
    url_options,
)
from celery_unique.stores.urls import address, split_list


class SentinelStore(RedisStore):
    """Asks the Sentinels for the master before each new connection.

    As in Celery, `options` are the master's, and their `sentinel_kwargs` the Sentinels'.
    """

    def __init__(self, sentinels: Sequence[tuple[str, int]], options: Mapping[str, Any]) -> None:
        options = dict(options)
        self._master_name = options.pop("master_name", None)
        if not self._master_name:
            raise ConfigurationError(
                "sentinel:// needs the master's name. "
                "Set unique_backend_options = {'master_name': 'mymaster'}."
            )
        others = str(options.pop("min_other_sentinels", 0)).strip()
        if not others.isdecimal():
            raise ConfigurationError("min_other_sentinels must be a whole number.")
        self._min_others = int(others)
        own = options.pop("sentinel_kwargs", None) or {}
        if not isinstance(own, Mapping):
            raise ConfigurationError("sentinel_kwargs must be a dict, as in {'password': ...}.")
        super().__init__(options)
        timeouts = {
            name: value
            for name, value in options.items()
            if name.startswith(("socket_", "timeout"))
        }
        self._sentinel_options = connection_options({**timeouts, **own})
        self._secrets += passwords(own)
        self._sentinels = list(sentinels)

    def _connect(self) -> Any:
        # redis-py's own search reports a wrong password or name just as it reports a failover.
        errors = []
        for sentinel in self._sentinels:
            try:
                host, port = self._ask(*sentinel)
            except DRIVER_ERRORS as error:
                errors.append(error)
            else:
                self._sentinels = sorted(self._sentinels, key=lambda other: other != sentinel)
                return new_connection(self._options, host=host, port=port)
        # One that sees a failover knows best; one that is down knows nothing.
        raise max(errors, key=lambda e: (isinstance(e, MasterNotFoundError), bool(fix_for(e))))

    def _ask(self, host: str, port: int) -> tuple[str, int]:
        connection = new_connection(self._sentinel_options, host=host, port=port)
        try:
            connection.send_command("SENTINEL", "MASTER", self._master_name)
            words = [word.decode() for word in connection.read_response()]
        finally:
            connection.disconnect()
        master = dict(zip(words[::2], words[1::2], strict=True))
        if "_down" in master["flags"]:
            raise MasterNotFoundError("The master is down, and no replica has taken over yet")
        if int(master["num-other-sentinels"]) < self._min_others:
            raise MasterNotFoundError("Fewer Sentinels than min_other_sentinels watch the master")
        return master["ip"], int(master["port"])

    def __str__(self) -> str:
        sentinels = ";".join(sorted({address(*sentinel) for sentinel in self._sentinels}))
        return f"sentinel://{sentinels}/{self._options['db']}?master_name={self._master_name}"


def from_url(url: str, options: dict[str, Any]) -> Store:
    members = split_list(url)
    sentinels = [(member.host or "localhost", member.port or 26379) for member in members]
    return SentinelStore(sentinels, url_options(*members) | options)
