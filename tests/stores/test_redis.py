"""What is particular to Redis, Sentinel and Cluster."""

import subprocess
import sys
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from celery_unique.errors import ConfigurationError
from celery_unique.stores import Swap, open_store


@pytest.fixture
def key():
    return f"unique:{uuid.uuid4()}:"


def test_a_swap_is_one_command_and_a_duplicate_writes_nothing(servers, connect, key):
    store, server = connect("redis"), servers("redis")
    store.get(key)
    server.client.script_flush()
    server.client.config_resetstat()
    assert store.swap(key, None, b"held", 60) is None
    assert store.swap(key, None, b"other", 60) == b"held"
    assert store.get(key) == b"held"
    counts = server.command_counts()
    assert counts == {"config|resetstat": 1, "eval": 2, "get": 3, "set": 1}


@pytest.mark.parametrize("kind", ["redis", "cluster"])
def test_a_key_of_the_wrong_type_can_be_replaced(servers, connect, kind, key):
    store = connect(kind)
    store.swap(key, None, b"held", 60)
    clients = [node.client for node in getattr(servers(kind), "nodes", [servers(kind)])]
    [owner] = [client for client in clients if client.keys(key)]
    owner.delete(key)
    owner.lpush(key, "item")
    unreadable = store.swap(key, None, b"held", 60)
    assert isinstance(unreadable, bytes)
    assert store.get(key) == unreadable
    assert list(store.scan(key)) == []
    assert store.swap(key, unreadable, b"held", 60) == unreadable
    assert store.get(key) == b"held"


def test_a_url_that_asks_for_decoded_replies_still_gives_bytes(connect, key):
    store = connect("redis", decode_responses=True, protocol=3)
    store.swap(key, None, b"held", 60)
    assert store.get(key) == b"held"


@pytest.mark.parametrize("kind", ["redis", "cluster"])
def test_thousands_of_keys_are_swapped_and_scanned(connect, kind, key):
    store, records = connect(kind), {f"{key}{n}": b"%d" % n for n in range(4500)}
    swaps = [Swap(name, None, value, 60) for name, value in records.items()]
    assert store.swap_many(swaps) == [None] * len(records)
    assert store.swap_many(swaps) == list(records.values())
    assert dict(store.scan(key)) == records


@pytest.mark.parametrize("kind", ["redis", "cluster"])
def test_no_limit_on_connections_fails_a_crowd_of_threads(servers, connect, kind, key):
    store, crowd = connect(kind, socket_timeout=60), 150
    store.get(key)
    clients = [node.client for node in getattr(servers(kind), "nodes", [servers(kind)])]
    barrier = threading.Barrier(crowd, lambda: [c.client_pause(500) for c in clients])

    def call(_):
        barrier.wait()
        return store.swap(key, None, b"held", 60)

    with ThreadPoolExecutor(crowd) as threads:
        assert list(threads.map(call, range(crowd))).count(None) == 1


def test_greenlets_share_a_store(servers, key):
    code = """
from gevent import monkey; monkey.patch_all()
import sys, gevent.pool
from celery_unique.stores import open_store
store, key = open_store(sys.argv[1], {"socket_timeout": 60}), sys.argv[2]
def call(n):
    store.swap(key + n, None, n.encode(), 60)
    return store.get(key + n) == n.encode()
print(sum(gevent.pool.Pool(200).map(call, map(str, range(400)))))
"""
    command = [sys.executable, "-c", code, servers("redis").url, key]
    assert subprocess.check_output(command, text=True).strip() == "400"


@pytest.mark.parametrize("kind", ["redis", "cluster"])
@pytest.mark.parametrize(
    ("limit", "policy", "evicts"),
    [("1gb", "volatile-lru", True), ("1gb", "noeviction", False), (0, "allkeys-lru", False)],
)
def test_an_evicting_policy_is_a_hazard(servers, connect, kind, limit, policy, evicts):
    client = getattr(servers(kind), "nodes", [servers(kind)])[-1].client
    client.config_set("maxmemory", limit, "maxmemory-policy", policy)
    try:
        assert [policy in hazard for hazard in connect(kind).hazards()] == [True] * evicts
    finally:
        client.config_set("maxmemory", 0, "maxmemory-policy", "noeviction")


def test_a_policy_that_cannot_be_read_is_not_taken_for_a_sound_one(connect):
    with pytest.raises(ConfigurationError, match="INFO"):
        connect("redis-acl").hazards()


def test_a_key_is_found_at_every_step_of_its_move_to_another_node(servers, connect, key):
    store, held, absent = connect("cluster"), f"{{{key}}}held", f"{{{key}}}absent"
    store.swap(held, None, b"+", 60)
    seen = []

    def swap_both():
        value = store.get(held)
        seen.append(store.swap(held, value, value + b"+", 60))
        swaps = [
            Swap(absent, None, b"1", 60),
            Swap(absent, b"1", None, 0),
            Swap(held, None, b"", 1),
        ]
        assert store.swap_many(swaps) == [None, b"1", value + b"+"]

    servers("cluster").move_key(held, swap_both)
    assert seen == [b"+", b"++", b"+++"]


def test_a_cluster_works_with_the_documented_permissions_and_names_those_missing(servers, key):
    cluster, allowed = servers("cluster"), ["+eval", "+get", "+set", "+del"]
    url = f"redis+cluster://limited:secret@127.0.0.1:{cluster.nodes[0].port}"

    def swap():
        for node in cluster.nodes:
            node.client.execute_command(
                "ACL", "SETUSER", "limited", "on", ">secret", "~*", *allowed
            )
        return open_store(url).swap(key, None, b"held", 60)

    with pytest.raises(ConfigurationError, match="run CLUSTER SLOTS"):
        swap()
    allowed += ["+cluster|slots", "+command"]
    assert swap() is None
