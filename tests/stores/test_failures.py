"""An outage is a `StoreError` that passes; a wrong configuration is a `ConfigurationError`."""

import contextlib
import signal
import traceback
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa
from filelock import FileLock

from celery_unique.errors import ConfigurationError, StoreError
from celery_unique.stores import open_store
from celery_unique.stores.failures import fail
from tests.support.processes import free_port, wait_until
from tests.support.redis_server import RedisServer
from tests.support.store_servers import PASSWORD, Memcached, make_certificate


def write(store):
    """Write a new key, and return what was found in it."""
    return store.swap(f"unique:{uuid.uuid4()}", None, b"held", 60)


@contextlib.contextmanager
def raises(kind, match=None):
    with pytest.raises(kind, match=match) as caught:
        yield
    assert PASSWORD not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    "kind", ["redis", "redis-tls", "redis-socket", "postgresql", "mariadb", "memcached", "dynamodb"]
)
def test_a_store_outlives_a_restart(servers, connect, kind):
    server = servers(kind.partition("-")[0])
    busy, idle = connect(kind), connect(kind)
    with ThreadPoolExecutor(4) as threads:  # So that several connections go stale.
        list(threads.map(write, [busy, idle] * 8))
    server.stop()
    try:
        with raises(StoreError, "is unavailable"):
            write(busy)
    finally:
        server.start()
    assert [write(store) for store in [busy, idle] * 4] == [None] * 8


def test_a_cluster_outlives_a_restart_of_every_node(servers, connect):
    store, nodes = connect("cluster"), servers("cluster").nodes
    write(store)
    for node in nodes:
        node.stop()
    try:
        for each in (store, connect("cluster")):
            with raises(StoreError, "is unavailable"):
                write(each)
    finally:
        for node in nodes:
            node.start()
    wait_until(
        lambda: all("state:ok" in str(n.client.execute_command("CLUSTER", "INFO")) for n in nodes)
    )
    assert [write(store) for _ in range(20)] == [None] * 20


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("redis", {"socket_timeout": 1}),
        ("redis", {"timeout": 1}),
        ("postgresql", {"timeout": 1}),
        ("mariadb", {"timeout": 1}),
        ("memcached", {"timeout": 1}),
        ("dynamodb", {"timeout": 2}),
    ],
)
def test_a_frozen_server_times_out_and_its_late_reply_misleads_nobody(
    servers, connect, kind, options
):
    key = f"unique:{uuid.uuid4()}"
    connect(kind).swap(key, None, b"held", 60)
    store = connect(kind, **options)
    store.get(key)
    servers(kind).freeze()
    try:
        with raises(StoreError, "is unavailable"):
            store.get(key)
    finally:
        servers(kind).thaw()
    assert write(store) is None


class Interruption(BaseException):
    """As gevent's `Timeout` is."""


@pytest.mark.parametrize("interruption", [Interruption, RuntimeError])
@pytest.mark.parametrize("kind", ["redis", "cluster", "postgresql", "mariadb", "memcached"])
@pytest.mark.timeout(method="thread")
def test_a_swap_interrupted_by_a_signal_leaves_no_reply_behind(
    servers, connect, kind, interruption
):
    store, key = connect(kind), f"unique:{{{uuid.uuid4()}}}"
    store.swap(key, None, b"held", 60)
    processes = getattr(servers(kind), "nodes", [servers(kind)])

    def interrupt(*_):
        raise interruption

    previous = signal.signal(signal.SIGALRM, interrupt)
    try:
        for process in processes:
            process.freeze()
        with pytest.raises(interruption):
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            store.get(key)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)  # An alarm with no handler would end this process.
        signal.signal(signal.SIGALRM, previous)
        for process in processes:
            process.thaw()
    assert store.get(key + "other") is None


@pytest.mark.parametrize(
    ("kind", "lock"),
    [("postgresql", "LOCK TABLE celery_unique"), ("sqlite", "BEGIN EXCLUSIVE")],
)
def test_a_locked_table_times_out(servers, connect, kind, lock):
    write(connect(kind))
    engine = sa.create_engine(servers(kind).url.removeprefix("db+"), poolclass=sa.NullPool)
    with engine.connect() as other, raises(StoreError, "timeout|locked"):
        other.exec_driver_sql(lock)
        write(connect(kind, timeout=0.2))


def test_a_locked_directory_times_out(tmp_path):
    store = open_store(f"file://{tmp_path}", {"timeout": 0.05})
    store.swap("key", None, b"held", 60)
    [lock] = [record.with_name("lock") for record in tmp_path.glob("*/" + "?" * 64)]
    with FileLock(lock), raises(StoreError, "could not be acquired"):
        store.swap("key", b"held", None, 0)


@pytest.mark.parametrize(
    ("kind", "old", "new", "advice"),
    [
        ("redis", PASSWORD, PASSWORD + "x", "user name and password"),
        ("redis", f":{PASSWORD}@", "", "user name and password"),
        ("redis", "/0", "/99", "database number"),
        ("redis", "redis://", "redis+cluster://", "redis:// for a single server"),
        ("sentinel", PASSWORD, PASSWORD + "x", "user name and password"),
        ("cluster", PASSWORD, PASSWORD + "x", "user name and password"),
        ("postgresql", PASSWORD, PASSWORD + "x", "password"),
        ("postgresql", "/postgres", "/nothing", "Create the database"),
        ("postgresql", "/postgres", "/postgres?colour=red", "URL's query"),
        ("postgresql", "/postgres", "/postgres?sslmode=require", "TLS"),
        ("mariadb", PASSWORD, PASSWORD + "x", "password"),
        ("mariadb", "/app", "/nothing", "Create the database"),
        ("mariadb", "/app", "/app?colour=red", "URL's query"),
        ("sqlite", "/records.db", "/no/records.db", "database file"),
        ("dynamodb", "/records", "/absent?create_table=no", "Create the table"),
    ],
)
def test_a_wrong_url_is_no_outage(servers, kind, old, new, advice):
    url = servers(kind).url
    url = url.replace(old, new) if old == PASSWORD else new.join(url.rsplit(old, 1))
    with raises(ConfigurationError, advice):
        write(open_store(url, servers(kind).options))


@pytest.mark.parametrize(
    ("options", "advice"),
    [({"master_name": "other"}, "master_name"), ({"sentinel_kwargs": None}, "password")],
)
def test_a_wrong_sentinel_option_is_no_outage_even_with_a_sentinel_down(connect, options, advice):
    with raises(ConfigurationError, advice):
        write(connect("sentinel", **options))


def test_a_missing_certificate_file_is_no_outage(servers):
    store = open_store(f"{servers('mariadb').url}?ssl_ca=/no/such.pem")
    with pytest.raises(ConfigurationError, match="files that the TLS options name"):
        store.get("key")


def test_a_missing_database_socket_is_an_outage(tmp_path):
    with pytest.raises(StoreError):
        open_store(f"db+mysql+pymysql:///app?unix_socket={tmp_path}/gone").get("key")


def test_an_engines_number_given_as_text_is_no_outage(tmp_path):
    store = open_store(f"db+sqlite:///{tmp_path}/a.db", {"pool_recycle": "300"})
    with pytest.raises(ConfigurationError, match="numbers, not as text"):
        store.get("key")


def test_too_few_sentinels_are_an_outage(connect):
    with raises(StoreError):
        write(connect("sentinel", min_other_sentinels="2"))


def test_a_cluster_node_is_not_taken_for_a_single_server(servers):
    store = open_store(servers("cluster").nodes[0].url)
    with raises(ConfigurationError, r"use redis\+cluster://"):
        for n in range(10):
            store.get(f"unique:{n}")


def test_an_acl_refusal_is_no_outage(servers, connect):
    with raises(ConfigurationError, "Let this user run"):
        connect("redis-acl").get("forbidden")
    rules = ("on", f">{PASSWORD}", "~*", "+eval", "+get")
    servers("redis").client.execute_command("ACL", "SETUSER", "reader", *rules)
    with raises(ConfigurationError, "Let this user run"):
        write(connect("redis", username="reader"))


def test_an_untrusted_certificate_is_no_outage(connect, tmp_path):
    other, _ = make_certificate(tmp_path)
    with raises(ConfigurationError, "CERTIFICATE_VERIFY_FAILED"):
        write(connect("redis-tls", ssl_ca_certs=other))
    assert write(connect("redis-tls", ssl_ca_certs=other, ssl_cert_reqs="none")) is None


def test_a_password_for_a_redis_without_one_is_no_outage(tmp_path):
    with RedisServer(tmp_path) as server, raises(ConfigurationError, "password"):
        write(open_store(server.url, {"password": PASSWORD}))


def test_another_kind_of_server_is_no_outage(servers):
    with raises(ConfigurationError, "Redis server's port"):
        write(open_store(f"redis://127.0.0.1:{servers('memcached').port}"))
    with raises(ConfigurationError, "memcached port"):
        write(open_store(f"cache+memcached://127.0.0.1:{servers('redis').port}"))


def test_memcached_without_compare_and_swap_is_refused(tmp_path):
    with Memcached(tmp_path, "-C") as server, raises(ConfigurationError, "without -C"):
        store = open_store(server.url)
        store.swap("key", None, b"held", 60)
        store.swap("key", b"held", None, 0)


def test_a_file_in_the_directorys_place_is_no_outage(tmp_path):
    (tmp_path / "file").touch()
    with raises(ConfigurationError, "Name a directory"):
        write(open_store(f"file://{tmp_path}/file"))


def test_a_full_or_read_only_redis_is_an_outage_that_still_reads(tmp_path):
    with RedisServer(tmp_path) as server:
        store = open_store(server.url)
        store.swap("key", None, b"held", 60)
        for harm, mend in [
            (f"REPLICAOF 127.0.0.1 {free_port()}", "REPLICAOF NO ONE"),
            ("CONFIG SET maxmemory 1", "CONFIG SET maxmemory 0"),
        ]:
            server.client.execute_command(*harm.split())
            with raises(StoreError, "read only|maxmemory"):
                write(store)
            assert store.swap("key", None, b"other", 60) == b"held"
            server.client.execute_command(*mend.split())
            assert write(store) is None


def test_a_dead_memcached_keeps_its_share_of_the_keys(servers, tmp_path):
    with Memcached(tmp_path) as doomed:
        store = open_store(
            f"cache+memcached://127.0.0.1:{servers('memcached').port};127.0.0.1:{doomed.port}"
        )
        keys = [f"unique:{uuid.uuid4()}" for _ in range(40)]
        for key in keys:
            store.swap(key, None, b"held", 60)
    found = set()
    for key in keys * 3:
        try:
            found.add(store.swap(key, None, b"second", 60))
        except StoreError:
            found.add("outage")
    assert found == {b"held", "outage"}


def test_a_drivers_error_is_chained_unless_it_shows_a_password():
    plain, wrapper = OSError("refused"), OSError("refused")
    wrapper.__cause__ = OSError(f"Pool(password={PASSWORD})")
    for error, cause in [(plain, plain), (wrapper, None), (wrapper.__cause__, None)]:
        with pytest.raises(StoreError) as caught:
            fail("the store", error, None, [None, PASSWORD.encode()])
        assert caught.value.__cause__ is cause
        assert PASSWORD not in "".join(traceback.format_exception(caught.value))
