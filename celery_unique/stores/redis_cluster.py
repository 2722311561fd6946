"""Records spread over a Redis Cluster. No swap touches two slots."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from redis.backoff import NoBackoff
from redis.cluster import ClusterNode, RedisCluster
from redis.exceptions import ResponseError
from redis.retry import Retry

from celery_unique.errors import ConfigurationError
from celery_unique.stores.base import Store, Swap
from celery_unique.stores.failures import fail
from celery_unique.stores.per_process import PerProcess
from celery_unique.stores.redis import BATCH, eviction_hazards, found, scan_pattern, swap_command
from celery_unique.stores.redis_errors import DRIVER_ERRORS, fix_for
from celery_unique.stores.redis_options import connection_options, passwords, url_options
from celery_unique.stores.urls import address, split_list

_CLUSTER_OPTIONS = ("address_remap", "dynamic_startup_nodes")


class ClusterStore(Store):
    """A cluster found through any of `nodes`. `options` are those of a redis-py connection."""

    def __init__(self, nodes: Sequence[tuple[str, int]], options: Mapping[str, Any]) -> None:
        options = dict(options)
        own = {name: options.pop(name) for name in _CLUSTER_OPTIONS if name in options}
        self._options = connection_options(options) | own
        if self._options.pop("db"):
            raise ConfigurationError("A Redis Cluster has only database 0; drop the number.")
        self._nodes = list(nodes)
        self._client = PerProcess(self._connect)

    def swap(self, key: str, expected: bytes | None, new: bytes | None, ttl: float) -> bytes | None:
        with self._cluster() as cluster:
            held: bytes | None = cluster.execute_command(*_command(key, expected, new, ttl))
            return held

    def get(self, key: str) -> bytes | None:
        with self._cluster() as cluster:
            try:
                held: bytes | None = cluster.get(key)
            except ResponseError as error:
                if not str(error).startswith("WRONGTYPE"):
                    raise
                return self.swap(key, None, None, 0)
            return held

    def swap_many(self, swaps: Sequence[Swap]) -> list[bytes | None]:
        held = []
        with self._cluster() as cluster:
            for start in range(0, len(swaps), BATCH):
                pipeline = cluster.pipeline()
                for swap in swaps[start : start + BATCH]:
                    pipeline.execute_command(*_command(*swap))
                held += pipeline.execute()
        return held

    def scan(self, prefix: str) -> Iterator[tuple[str, bytes]]:
        with self._cluster() as cluster:
            for node in cluster.get_primaries():
                server, cursor = cluster.get_redis_connection(node), None
                while cursor != 0:
                    cursor, keys = server.scan(cursor or 0, scan_pattern(prefix), BATCH, "string")
                    if keys:
                        yield from found(keys, cluster.mget_nonatomic(keys))

    def clock(self) -> float:
        with self._cluster() as cluster:
            seconds, microseconds = cluster.time(target_nodes=cluster.get_default_node())
            return int(seconds) + int(microseconds) / 1e6

    def hazards(self) -> list[str]:
        hazards = []
        with self._cluster() as cluster:
            for node in cluster.get_primaries():
                memory = cluster.get_redis_connection(node).info("memory")
                hazards += eviction_hazards(f"The cluster node {node.name}", memory)
        return hazards

    def close(self) -> None:
        if cluster := self._client.pop():
            cluster.close()

    def _connect(self) -> Any:
        defaults: dict[str, Any] = {
            "require_full_coverage": False,  # One lost shard should not take the others' keys.
            "dynamic_startup_nodes": False,  # Host names outlive the addresses behind them.
            "max_connections": 2**31,
            "retry": Retry(NoBackoff(), 1),
        }
        nodes = [ClusterNode(*node) for node in self._nodes]  # type: ignore[no-untyped-call]
        return RedisCluster(startup_nodes=nodes, **(defaults | self._options))

    @contextmanager
    def _cluster(self) -> Iterator[Any]:
        try:
            yield self._client.get()
        except DRIVER_ERRORS as error:
            fail(self, error, fix_for(error), passwords(self._options))

    def __str__(self) -> str:
        return "redis+cluster://" + ";".join(sorted({address(*node) for node in self._nodes}))


def _command(key: str, expected: bytes | None, new: bytes | None, ttl: float) -> tuple[Any, ...]:
    # The driver finds the slot only if the command's name is text and its key count a number.
    _, script, _, *arguments = swap_command(key, expected, new, ttl)
    return "EVAL", script, 1, *arguments


def from_url(url: str, options: dict[str, Any]) -> Store:
    members = split_list(url)
    nodes = [(member.host or "localhost", member.port or 6379) for member in members]
    return ClusterStore(nodes, url_options(*members) | options)
