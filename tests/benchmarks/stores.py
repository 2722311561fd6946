"""What each store costs beyond its driver: `python -m tests.benchmarks.stores [KIND ...]`.

An accepted call is one swap of a new key. It is timed against the bare driver's one write of the
same key and value, in alternating batches on a local server, and the medians are compared.
"""

import argparse
import contextlib
import hashlib
import itertools
import os
import statistics
import tempfile
import time
from pathlib import Path

import boto3
import redis
import sqlalchemy as sa
from pymemcache.client.base import Client
from tabulate import tabulate

from celery_unique.stores import Swap, open_store
from tests.support import store_servers
from tests.support.store_servers import PASSWORD

KINDS = [kind for kind in store_servers.KINDS if kind != "memory"]
VALUE = b"x" * 150
TTL = 3600
_numbers = itertools.count()


def new_keys(count):
    digests = (hashlib.sha256(b"%d" % next(_numbers)).hexdigest() for _ in range(count))
    return [f"unique:0:shop.tasks.reindex:{digest[:32]}" for digest in digests]


def _redis(client, *servers):
    def size():
        return sum(server.client.info("memory")["used_memory"] for server in servers)

    return lambda key: client.set(key, VALUE, nx=True, ex=TTL), size


def _sql(server, kind):
    url = server.url.removeprefix("db+")
    cursor = sa.create_engine(url, isolation_level="AUTOCOMMIT").raw_connection()
    cursor.detach()
    cursor = cursor.cursor()
    mark = "?" if kind == "sqlite" else "%s"
    insert = f"INSERT INTO celery_unique VALUES ({mark}, {mark}, {mark})"

    def size():
        if kind == "sqlite":
            return os.path.getsize(sa.make_url(url).database)
        if kind == "mariadb":
            cursor.execute("ANALYZE TABLE celery_unique")
            cursor.execute(
                "SELECT data_length + index_length FROM information_schema.tables"
                " WHERE table_name = 'celery_unique'"
            )
        else:
            cursor.execute("SELECT pg_total_relation_size('celery_unique')")
        return cursor.fetchone()[0]

    def write(key):
        cursor.execute(insert, (key.encode(), VALUE, int((time.time() + TTL) * 1000)))

    return write, size


def bare_driver(kind, server, directory):
    """Return the driver's own write of a key, and a measure of the space in use."""
    if kind == "redis":
        return _redis(server.client, server)
    if kind == "sentinel":
        sentinel = redis.Sentinel(
            [("127.0.0.1", server.port)], sentinel_kwargs=server.options["sentinel_kwargs"]
        )
        return _redis(sentinel.master_for("main", password=PASSWORD), server.master)
    if kind == "cluster":
        client = redis.RedisCluster("127.0.0.1", server.nodes[0].port, password=PASSWORD)
        return _redis(client, *server.nodes)
    if kind == "memcached":
        client = Client(("127.0.0.1", server.port), no_delay=True, default_noreply=False)
        return lambda key: client.add(key, VALUE, TTL), lambda: client.stats()[b"bytes"]
    if kind == "file":
        return (
            lambda key: (directory / key).write_bytes(VALUE),
            lambda: sum(path.stat().st_blocks * 512 for path in directory.glob("records/*/*")),
        )
    if kind == "dynamodb":
        client = boto3.client(
            "dynamodb",
            "us-east-1",
            endpoint_url=f"http://127.0.0.1:{server.port}",
            aws_access_key_id="testing",
            aws_secret_access_key="testing",
        )
        return (
            lambda key: client.put_item(
                TableName="records", Item={"id": {"S": key}, "record_value": {"B": VALUE}}
            ),
            None,  # An emulator's size says nothing of the service's.
        )
    return _sql(server, kind)


def microseconds_each(action, keys):
    started = time.perf_counter()
    for key in keys:
        action(key)
    return (time.perf_counter() - started) / len(keys) * 1e6


def measure(kind, server, directory, rounds, keys):
    store = open_store(server.url, server.options)
    store.swap("first", None, VALUE, TTL)
    write, size = bare_driver(kind, server, directory)
    bytes_per_key = None
    if size:
        before = size()
        store.swap_many([Swap(key, None, VALUE, TTL) for key in new_keys(keys)])
        bytes_per_key = round((size() - before) / keys)

    def swap(key):
        store.swap(key, None, VALUE, TTL)

    def one_round():
        ours = new_keys(20)
        batches = [(write, new_keys(20)), (swap, ours), (swap, ours)]
        return [microseconds_each(*batch) for batch in batches]

    bare, accepted, duplicate = map(
        statistics.median, zip(*(one_round() for _ in range(rounds)), strict=True)
    )
    store.close()
    return [kind, bytes_per_key, round(bare), round(accepted), accepted / bare, round(duplicate)]


def seconds_to_scan(server, count):
    store = open_store(server.url, server.options)
    for _ in range(count // 10_000):
        store.swap_many([Swap(f"scan:{key}", None, VALUE, TTL) for key in new_keys(10_000)])
    started = time.perf_counter()
    listed = sum(1 for _ in store.scan("scan:"))
    return listed, time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=KINDS, help=", ".join(KINDS))
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--keys", type=int, default=20_000, help="keys to measure space over")
    parser.add_argument("--scan", type=int, default=0, help="also time a scan of this many keys")
    arguments = parser.parse_args()
    if unknown := set(arguments.kinds) - set(KINDS):
        parser.error(f"no such store: {', '.join(sorted(unknown))}")
    rows = []
    for kind in arguments.kinds:
        with contextlib.ExitStack() as stack:
            directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            # As they are installed, these two write each commit to disk.
            options = {"durable": True} if kind in ("postgresql", "mariadb") else {}
            server = stack.enter_context(store_servers.start(kind, directory, **options))
            rows.append(measure(kind, server, directory, arguments.rounds, arguments.keys))
            if arguments.scan:
                print(
                    "{}: scanned {} keys in {:.1f} s".format(
                        kind, *seconds_to_scan(server, arguments.scan)
                    )
                )
    headers = ["Store", "Bytes per key", "Bare write, µs", "Accepted, µs", "Ratio", "Duplicate, µs"]
    print(tabulate(rows, headers, "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
