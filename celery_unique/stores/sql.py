"""Records as rows in PostgreSQL, MySQL, MariaDB or SQLite, outside any caller's transaction."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import sqlalchemy as sa
from sqlalchemy.dialects import mysql

from celery_unique.errors import ConfigurationError
from celery_unique.stores import sql_engine
from celery_unique.stores.base import Store
from celery_unique.stores.failures import fail
from celery_unique.stores.per_process import PerProcess
from celery_unique.stores.urls import TIMEOUT, flag, seconds

T = TypeVar("T")

_TABLE = "celery_unique"
_BATCH = 500
_ATTEMPTS = 8
_NO_TABLE = re.compile(r"^relation .* does not exist|Table .* doesn't exist|no such table")
_CLOCKS = {
    "postgresql": "SELECT extract(epoch FROM clock_timestamp())",
    "mysql": "SELECT unix_timestamp(now(6))",
}
# Inserts, or reads the live row, in one round trip and without an error in the server's log.
_POSTGRESQL_INSERT = """
    WITH inserted AS (
        INSERT INTO {table} (id, record, expires_at) VALUES (:key, :new, :until)
        ON CONFLICT DO NOTHING RETURNING 1
    )
    SELECT EXISTS (SELECT FROM inserted),
           (SELECT record FROM {table} WHERE id = :key AND expires_at > :now)
"""


def records_table(metadata: sa.MetaData, name: str = _TABLE, schema: str | None = None) -> sa.Table:
    """Add the store's table to `metadata`, so that a migration can create it."""
    # Keys are bytes, so that no collation can make two of them equal.
    key = sa.LargeBinary().with_variant(mysql.VARBINARY(2048), "mysql", "mariadb")
    record = sa.LargeBinary().with_variant(mysql.MEDIUMBLOB(), "mysql", "mariadb")
    return sa.Table(
        name,
        metadata,
        sa.Column("id", key, primary_key=True),
        sa.Column("record", record, nullable=False),
        sa.Column("expires_at", sa.BigInteger, nullable=False, index=True),  # In milliseconds.
        schema=schema,
    )


class SQLStore(Store):
    """`url` is SQLAlchemy's, and `engine_options` are arguments of its `create_engine`."""

    def __init__(
        self,
        url: str,
        /,
        table: str = _TABLE,
        schema: str | None = None,
        create_table: bool = True,
        timeout: float = TIMEOUT,
        sweep_every: float = 60,
        **engine_options: Any,
    ) -> None:
        self._name = f"{schema}.{table}" if schema else table
        if not all(re.fullmatch(r"[\w-]+", str(name)) for name in (table, schema or table)):
            raise ConfigurationError("The store options table and schema take plain names.")
        self._url = sql_engine.read_url(url)
        self._may_create = flag("create_table", create_table)
        self._timeout = seconds("timeout", timeout)
        self._sweep_every = seconds("sweep_every", sweep_every)
        self._next_sweep = 0.0
        self._engine = PerProcess(
            lambda: sql_engine.new_engine(self._url, self._timeout, engine_options)
        )
        dialect = self._engine.get().dialect
        self._secrets = sql_engine.passwords(self._url, engine_options)

        self._table = rows = records_table(sa.MetaData(), table, schema)
        keyed = rows.c.id == sa.bindparam("key")
        self._live = live = rows.c.expires_at > sa.bindparam("now")
        unchanged = keyed & live & (rows.c.record == sa.bindparam("expected"))
        written: dict[str, Any] = {
            "record": sa.bindparam("new"),
            "expires_at": sa.bindparam("until"),
        }
        self._select = sa.select(rows.c.record).where(keyed & live)
        self._insert = rows.insert().values(id=sa.bindparam("key"), **written)
        self._update = rows.update().where(unchanged).values(written)
        self._delete = rows.delete().where(unchanged)
        self._take_over = rows.update().where(keyed & ~live).values(written)
        self._insert_or_read = None
        if dialect.name == "postgresql":
            quoted = dialect.identifier_preparer.format_table(rows)
            self._insert_or_read = sa.text(_POSTGRESQL_INSERT.format(table=quoted))

    def swap(self, key: str, expected: bytes | None, new: bytes | None, ttl: float) -> bytes | None:
        if expected is None and new is None:
            return self.get(key)
        if time.monotonic() >= self._next_sweep:
            self._run(self._sweep)
        now = _now()
        values = {"key": key.encode(), "now": now, "new": new, "until": now + math.ceil(ttl * 1000)}
        if expected is None:
            return self._run(lambda connection: self._create(connection, values))
        return self._run(lambda connection: self._replace(connection, values, expected))

    def get(self, key: str) -> bytes | None:
        values = {"key": key.encode(), "now": _now()}
        return self._run(lambda connection: self._read(connection, values))

    def scan(self, prefix: str) -> Iterator[tuple[str, bytes]]:
        # No UTF-8 text holds the byte 0xFF, so it sorts after every key with this prefix.
        start, end = prefix.encode(), prefix.encode() + b"\xff"
        while page := self._page(start, end):
            yield from ((key.decode(errors="backslashreplace"), value) for key, value in page)
            start = page[-1][0] + b"\0"

    def clock(self) -> float | None:
        query = _CLOCKS.get(sql_engine.dialect_of(self._url))
        return float(self._run(lambda c: c.scalar(sa.text(query)))) if query else None

    def close(self) -> None:
        self._engine.get().dispose()

    def _read(self, connection: sa.Connection, values: dict[str, Any]) -> bytes | None:
        held: bytes | None = connection.scalar(self._select, values)
        return held

    def _create(self, connection: sa.Connection, values: dict[str, Any]) -> bytes | None:
        while True:
            if self._insert_or_read is not None:
                inserted, held = connection.execute(self._insert_or_read, values).one()
            else:
                try:
                    connection.execute(self._insert, values)
                    inserted, held = True, None
                except sa.exc.IntegrityError:
                    inserted, held = False, self._read(connection, values)
            if not inserted and held is not None:
                return bytes(held)
            if inserted or connection.execute(self._take_over, values).rowcount:
                return None

    def _replace(
        self, connection: sa.Connection, values: dict[str, Any], expected: bytes
    ) -> bytes | None:
        statement = self._delete if values["new"] is None else self._update
        while not connection.execute(statement, values | {"expected": expected}).rowcount:
            if (held := self._read(connection, values)) != expected:
                return held
        return expected

    def _page(self, start: bytes, end: bytes) -> list[tuple[bytes, bytes]]:
        key, record = self._table.c.id, self._table.c.record
        query = sa.select(key, record).where(key >= start, key < end, self._live)
        query = query.order_by(key).limit(_BATCH)
        return self._run(lambda c: [(k, v) for k, v in c.execute(query, {"now": _now()})])

    def _sweep(self, connection: sa.Connection) -> None:
        """Delete one batch of expired rows. If there may be more, the next write goes on."""
        self._next_sweep = time.monotonic() + self._sweep_every
        key, expired = self._table.c.id, self._table.c.expires_at <= _now()
        if keys := connection.scalars(sa.select(key).where(expired).limit(_BATCH)).all():
            connection.execute(self._table.delete().where(key.in_(keys), expired))
        if len(keys) == _BATCH:
            self._next_sweep = 0

    def _create_table(self, connection: sa.Connection) -> None:
        try:
            self._table.create(connection, checkfirst=True)
        except sa.exc.DBAPIError:
            # Each database has its own errors for losing this race.
            if not sa.inspect(connection).has_table(self._table.name, self._table.schema):
                raise

    def _run(self, action: Callable[[sa.Connection], T], attempts: int = _ATTEMPTS) -> T:
        started = time.monotonic()
        try:
            with self._engine.get().connect() as connection:
                try:
                    with sql_engine.reply_limit(connection, self._timeout):
                        return action(connection)
                except BaseException:
                    # It may be in mid-statement, or attached to a primary that has been demoted.
                    connection.invalidate()
                    raise
        except sa.exc.DBAPIError as error:
            reason, stale = error.orig or error, error.connection_invalidated and error.statement
        except (sa.exc.SQLAlchemyError, OSError, TypeError) as error:
            reason, stale = error, False
        assert isinstance(reason, Exception)
        no_table = _NO_TABLE.search(str(reason))
        if no_table and not self._may_create:
            fail(self, reason, "Run its migration, or set the store option create_table.")
        if no_table and attempts:
            self._run(self._create_table, 0)
        in_time = time.monotonic() - started < self._timeout
        # MySQL settles some races between an insert and a delete by calling them deadlocks.
        if attempts and (no_table or (in_time and (stale or "deadlock" in str(reason).lower()))):
            return self._run(action, attempts - 1)
        fail(self, reason, sql_engine.fix_for(reason), self._secrets)

    def __str__(self) -> str:
        table = "" if self._name == _TABLE else f" (table {self._name})"
        return sql_engine.describe(self._url) + table


def _now() -> int:
    return int(time.time() * 1000)


def from_url(url: str, options: dict[str, Any]) -> Store:
    return SQLStore(url.partition("+")[2], **options)
