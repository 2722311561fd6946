"""Reach a database on connections of our own, and tell its outages from wrong configuration."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import sqlalchemy as sa

from celery_unique.errors import ConfigurationError
from celery_unique.stores.per_process import PerProcess
from celery_unique.stores.urls import UNREADABLE, address
from celery_unique.stores.watchdog import Watchdog

_watchdog = PerProcess(Watchdog)

_PORTS = {"postgresql": 5432, "mysql": 3306, "sqlite": None}

# Drivers give a failed connection no code that they share, so this goes by the servers' words.
_FIXES = {
    r"authentication failed|no password supplied|pg_hba|role .* does not exist|Access denied"
    r"|not allowed to connect": "Check the user name, the password and the database's name.",
    r"database .* does not exist|Unknown database": "Create the database, or check its name.",
    r"unable to open database|not a database|readonly database": (
        "Name a database file that callers and workers can all write to."
    ),
    r"permission denied|command denied|no schema has been selected|schema .* does not exist": (
        "Grant SELECT, INSERT, UPDATE and DELETE on the table, and CREATE unless it exists."
    ),
    r"column .* does not exist|Unknown column|no such column|has no column": (
        "Another table has this name; set the store option table."
    ),
    r"(?i)certificate|does not support SSL|insecure transport": "Check the TLS options.",
    r"invalid connection option|invalid \w+ value|unexpected keyword|invalid keyword": (
        "Check the URL's query and connect_args."
    ),
    r"not supported between instances": "Give create_engine's numbers as numbers, not as text.",
    r"unsupported startup parameter": (
        "Behind PgBouncer, set unique_backend_options = {'connect_args': {'options': ''}}."
    ),
}


def fix_for(error: Exception) -> str | None:
    """Say how to mend the configuration behind an error, or nothing if it is an outage."""
    if isinstance(error, FileNotFoundError):  # A missing socket comes as the driver's own error.
        return "Check the files that the TLS options name."
    return next((fix for pattern, fix in _FIXES.items() if re.search(pattern, str(error))), None)


def dialect_of(url: sa.URL) -> str:
    return url.get_backend_name().replace("mariadb", "mysql")


def read_url(text: str) -> sa.URL:
    try:
        url = sa.make_url(text)
    except (ValueError, sa.exc.ArgumentError):
        raise ConfigurationError(UNREADABLE) from None
    if dialect_of(url) not in _PORTS:
        raise ConfigurationError(
            f"The SQL store runs on postgresql, mysql, mariadb and sqlite, not {dialect_of(url)}."
        )
    if dialect_of(url) != "sqlite":
        if "@" in f"{url.host}{url.database}{list(url.query)}":
            raise ConfigurationError(UNREADABLE)
        return url
    if not url.database or ":memory:" in url.database:
        raise ConfigurationError("An in-memory SQLite database is not shared; use memory://.")
    return url if "uri" in url.query else url.set(database=os.path.realpath(url.database))


def describe(url: sa.URL) -> str:
    dialect = dialect_of(url)
    if dialect == "sqlite":
        return f"db+sqlite:///{url.database}"
    host = url.host or url.query.get("host") or url.query.get("unix_socket") or ""
    return f"db+{dialect}://{address(str(host), url.port or _PORTS[dialect])}/{url.database or ''}"


def passwords(url: sa.URL, options: Mapping[str, Any]) -> list[object]:
    given = {**url.query, **options.get("connect_args", {})}
    return [url.password, *(value for name, value in given.items() if "passw" in name)]


def new_engine(url: sa.URL, timeout: float, options: Mapping[str, Any]) -> sa.Engine:
    """Make an engine on which each statement commits itself, in one round trip."""
    try:
        timeouts = {n: v for n, v in _timeouts(url, timeout).items() if n not in url.query}
        engine = sa.create_engine(
            url,
            **{
                **({} if options.keys() & {"pool", "poolclass"} else {"pool_timeout": 5 * timeout}),
                **options,
                "connect_args": timeouts | dict(options.get("connect_args", {})),
                "isolation_level": "AUTOCOMMIT",
                "skip_autocommit_rollback": True,
                "hide_parameters": True,
            },
        )
    except ImportError as error:
        raise ConfigurationError(
            f"db+{url.drivername}:// needs the driver {error.name}. Install it, or name another, "
            f"as in db+postgresql+psycopg:// or db+mysql+pymysql://."
        ) from error
    except (TypeError, ValueError, sa.exc.SQLAlchemyError) as error:
        raise ConfigurationError(
            f"An SQL store option is wrong: {str(error).rstrip('.')}. The store takes table, "
            f"schema, create_table, timeout, sweep_every and the arguments of create_engine."
        ) from None
    if engine.dialect.is_async:
        raise ConfigurationError(f"The SQL store needs a blocking driver, not {engine.driver}.")
    return engine


def _timeouts(url: sa.URL, timeout: float) -> dict[str, Any]:
    whole, milliseconds = math.ceil(timeout), math.ceil(timeout * 1000)
    if dialect_of(url) == "sqlite" or url.get_driver_name() == "pg8000":
        return {"timeout": timeout}
    if dialect_of(url) == "mysql":
        return {"connect_timeout": whole, "read_timeout": whole, "write_timeout": whole}
    return {"connect_timeout": whole, "options": f"-c statement_timeout={milliseconds}"}


def reply_limit(connection: sa.Connection, timeout: float) -> AbstractContextManager[None]:
    """Bound the wait for a PostgreSQL that has frozen, since libpq would wait for ever."""
    if not connection.dialect.driver.startswith("psycopg"):
        return nullcontext()
    # A second more, so that a live server cancels the statement first.
    return _watchdog.get().limit(connection.connection.fileno(), timeout + 1)
