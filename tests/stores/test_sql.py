"""What is particular to the SQL store."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa

from celery_unique.errors import ConfigurationError
from celery_unique.stores.sql import records_table


@pytest.fixture(params=["postgresql", "mariadb", "sqlite"])
def kind(request):
    return request.param


@pytest.fixture
def engine(servers, kind):
    return sa.create_engine(servers(kind).url.removeprefix("db+"), poolclass=sa.NullPool)


def test_workers_that_start_at_once_create_the_table_between_them(connect, kind):
    barrier = threading.Barrier(8)

    def first_call(store):
        barrier.wait()
        return store.swap("key", None, b"held", 60)

    stores = [connect(kind, table="raced", timeout=30) for _ in range(8)]
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(first_call, stores)).count(None) == 1


def test_a_migration_can_supply_the_table(connect, kind, engine):
    store = connect(kind, table="migrated", create_table=False)
    with pytest.raises(ConfigurationError, match="Run its migration"):
        store.get("key")
    metadata = sa.MetaData()
    records_table(metadata, "migrated")
    metadata.create_all(engine)
    assert store.swap("key", None, b"held", 60) is None
    assert store.get("key") == b"held"


def test_another_table_of_the_same_name_is_refused(connect, kind, engine):
    with engine.begin() as connection:
        connection.exec_driver_sql("CREATE TABLE orders (id INTEGER)")
    with pytest.raises(ConfigurationError, match="Another table has this name"):
        connect(kind, table="orders").swap("key", None, b"held", 60)


def test_a_scan_goes_on_past_its_first_page(connect, kind, engine):
    store = connect(kind, table="paged")
    store.swap("other", None, b"held", 60)
    rows = [{"id": b"key%d" % n, "record": b"%d" % n, "expires_at": 2**60} for n in range(1100)]
    with engine.begin() as connection:
        connection.execute(records_table(sa.MetaData(), "paged").insert(), rows)
    assert sorted(store.scan("key")) == sorted((row["id"].decode(), row["record"]) for row in rows)


@pytest.mark.parametrize("kind", ["postgresql"])
def test_the_table_can_be_in_a_schema(connect, kind, engine):
    with engine.begin() as connection:
        connection.exec_driver_sql('CREATE SCHEMA "Tasks"')
    connect(kind, schema="Tasks").swap("key", None, b"held", 60)
    assert sa.inspect(engine).get_table_names("Tasks") == ["celery_unique"]


def test_postgresql_accepts_or_finds_a_duplicate_in_one_statement(connect):
    store, statements = connect("postgresql", table="counted"), []
    store.swap("first", None, b"held", 60)

    def count(connection, cursor, statement, *_):
        statements.append(statement)

    sa.event.listen(sa.Engine, "before_cursor_execute", count)
    try:
        assert store.swap("key", None, b"held", 60) is None
        assert store.swap("key", None, b"other", 60) == b"held"
        assert store.swap("key", b"held", None, 0) == b"held"
    finally:
        sa.event.remove(sa.Engine, "before_cursor_execute", count)
    assert len(statements) == 3


def test_it_can_do_without_a_pool_as_behind_pgbouncer(connect, kind):
    store = connect(kind, table="unpooled", poolclass=sa.NullPool)
    assert [store.swap("key", None, b"held", 60) for _ in range(2)] == [None, b"held"]
