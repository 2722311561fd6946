"""Every record expires, and the stores without a server to delete it sweep up."""

import time
import tracemalloc
import uuid

import boto3
import pytest
import sqlalchemy as sa
from pymemcache.client.base import Client

from celery_unique.stores import MemoryStore, open_store
from tests.support.store_servers import Memcached


def test_redis_expires_each_record(servers, connect):
    store, key = connect("redis"), f"unique:{uuid.uuid4()}"
    store.swap(key, None, b"one", 1000)
    assert 900 < servers("redis").client.ttl(key) <= 1000
    store.swap(key, b"one", b"two", 200)
    assert 100 < servers("redis").client.ttl(key) <= 200
    assert store.swap(key, b"two", b"three", 1e-9) == b"two"


@pytest.mark.parametrize("ttl", [1000, 90 * 86400])
def test_memcached_expires_each_record(tmp_path, ttl):
    with Memcached(tmp_path) as server:
        open_store(server.url).swap("key", None, b"held", ttl)
        client = Client(("127.0.0.1", server.port))
        dump = server.wait_until(lambda: client.raw_command("lru_crawler metadump hash", "END\r\n"))
    fields = dict(field.split("=") for field in dump.decode().split())
    assert int(fields["exp"]) == pytest.approx(time.time() + ttl, abs=100)


def test_dynamodb_expires_each_record_or_says_that_it_will_not(servers, connect):
    store, table = connect("dynamodb", table="expiring"), {"TableName": "expiring"}
    store.swap("key", None, b"held", 1000)
    client = boto3.client(
        "dynamodb",
        "us-east-1",
        endpoint_url=f"http://127.0.0.1:{servers('dynamodb').port}",
        aws_access_key_id="testing",
        aws_secret_access_key="testing",
    )
    [item] = client.scan(**table)["Items"]
    assert int(item["ttl"]["N"]) == pytest.approx(time.time() + 1000, abs=100)
    assert store.hazards() == []
    off = {"Enabled": False, "AttributeName": "ttl"}
    client.update_time_to_live(**table, TimeToLiveSpecification=off)
    [hazard] = store.hazards()
    assert "Time to Live" in hazard


@pytest.mark.parametrize("kind", ["postgresql", "mariadb", "sqlite"])
def test_sql_writes_sweep_expired_rows_batch_after_batch(servers, connect, kind):
    connect(kind, table="swept").swap("live", None, b"held", 600)
    engine = sa.create_engine(servers(kind).url.removeprefix("db+"), poolclass=sa.NullPool)
    with engine.begin() as connection:
        expired = [{"id": b"%d" % n} for n in range(1200)]
        connection.execute(sa.text("INSERT INTO swept VALUES (:id, '', 1)"), expired)
    store = connect(kind, table="swept")
    for _ in range(3):
        store.swap("live", b"held", b"held", 600)
    with engine.connect() as connection:
        assert connection.scalars(sa.text("SELECT id FROM swept")).all() == [b"live"]


def test_file_writes_sweep_expired_records_and_nothing_else(tmp_path):
    store = open_store(f"file://{tmp_path}")
    for n in range(200):
        store.swap(f"key{n}", None, b"held", 0.001)
    (tmp_path / "a" / "notes.txt").write_text("mine")
    (tmp_path / "a" / ("a" * 64)).write_bytes(b"[17")  # Cut short by a power loss.
    time.sleep(0.01)
    later = open_store(f"file://{tmp_path}")
    for n in range(16):
        later.swap("live", b"%d" % (n - 1) if n else None, b"%d" % n, 600)
    assert len([path for path in tmp_path.glob("*/*") if path.name != "lock"]) == 2
    assert (tmp_path / "a" / "notes.txt").exists()
    assert later.get("live") == b"15"


def test_memory_expires_by_its_clock_and_gives_the_space_back():
    now = 1000.0
    store = MemoryStore(clock=lambda: now)
    tracemalloc.start()
    try:
        for n in range(1000):
            store.swap(f"key{n}", None, bytes(10_000), 100)
        full, _ = tracemalloc.get_traced_memory()
        now += 99
        assert store.get("key0") is not None
        now += 1
        assert store.swap("key0", None, b"new", 100) is None
        assert tracemalloc.get_traced_memory()[0] < full / 10
    finally:
        tracemalloc.stop()
