"""Records as files in a directory, for the processes of one host."""

from __future__ import annotations

import errno
import hashlib
import json
import os
import random
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, unquote

from filelock import FileLock

from celery_unique.errors import ConfigurationError
from celery_unique.stores.base import Store
from celery_unique.stores.failures import fail
from celery_unique.stores.urls import TIMEOUT, refuse_unknown, seconds

# A record's shard is its name's first digit. Keys share lock files, which must stay.
_SHARDS = "0123456789abcdef"
_RECORDS = "[0-9a-f]" * 64
_WRONG_PATH = {errno.EACCES, errno.EPERM, errno.ENOTDIR, errno.EEXIST, errno.ENAMETOOLONG}


class FileStore(Store):
    """One file per key, named by its hash: a line with the expiry and the key, then the value."""

    def __init__(
        self, directory: str | os.PathLike[str], timeout: float = TIMEOUT, sweep_every: float = 60
    ) -> None:
        self._directory = Path(directory).resolve()
        self._timeout = seconds("timeout", timeout)
        self._sweep_every = seconds("sweep_every", sweep_every)
        self._next_sweep = 0.0
        self._unswept: list[str] = []

    def swap(self, key: str, expected: bytes | None, new: bytes | None, ttl: float) -> bytes | None:
        path = self._path(key)
        with self._errors():
            # Files are replaced whole, so a swap that changes nothing needs no lock.
            held = _value(path)
            if held != expected or (held is None and new is None):
                return held
            self._sweep_one_shard()
            with self._lock(path.parent):
                held = _value(path)
                if held == expected and new is None:
                    path.unlink(missing_ok=True)
                elif held == expected and new is not None:
                    draft = path.with_name("draft")
                    draft.write_bytes(json.dumps([time.time() + ttl, key]).encode() + b"\n" + new)
                    draft.replace(path)
                return held

    def get(self, key: str) -> bytes | None:
        return self.swap(key, None, None, 0)

    def scan(self, prefix: str) -> Iterator[tuple[str, bytes]]:
        with self._errors():
            for shard in _SHARDS:
                for path in (self._directory / shard).glob(_RECORDS):
                    if (record := _read(path)) and record[0].startswith(prefix):
                        yield record

    def _path(self, key: str) -> Path:
        name = hashlib.sha256(key.encode()).hexdigest()
        return self._directory / name[0] / name

    @contextmanager
    def _lock(self, shard: Path) -> Iterator[None]:
        shard.mkdir(parents=True, exist_ok=True)
        with FileLock(shard / "lock").acquire(self._timeout, poll_interval=0.002):
            yield

    def _sweep_one_shard(self) -> None:
        """Spread each sweep over several writes, in an order that short-lived processes vary."""
        if not self._unswept and time.monotonic() >= self._next_sweep:
            self._next_sweep = time.monotonic() + self._sweep_every
            self._unswept = random.SystemRandom().sample(_SHARDS, len(_SHARDS))
        try:
            shard = self._directory / self._unswept.pop()
        except IndexError:
            return
        expired = [path for path in shard.glob(_RECORDS) if not _read(path)]
        for start in range(0, len(expired), 500):
            with self._lock(shard):
                for path in expired[start : start + 500]:
                    if not _read(path):
                        path.unlink(missing_ok=True)

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            fix = "Name a directory that callers and workers can all write to."
            fail(self, error, fix if error.errno in _WRONG_PATH else None)

    def __str__(self) -> str:
        return f"file://{self._directory}"


def _read(path: Path) -> tuple[str, bytes] | None:
    """Return a live record's key and value. A file cut short by a power loss counts as expired."""
    try:
        header, _, value = path.read_bytes().partition(b"\n")
        expires_at, key = json.loads(header)
        return (str(key), value) if expires_at > time.time() else None
    except (FileNotFoundError, ValueError, TypeError):
        return None


def _value(path: Path) -> bytes | None:
    record = _read(path)
    return record[1] if record else None


def from_url(url: str, options: dict[str, Any]) -> Store:
    location, _, query = url.partition("://")[2].partition("?")
    path, options = unquote(location), dict(parse_qsl(query, keep_blank_values=True)) | options
    refuse_unknown("file", options, ("timeout", "sweep_every"))
    path = path.removeprefix("localhost") if path.startswith("localhost/") else path
    if not path or "\0" in path:
        raise ConfigurationError("file:// needs a directory, as in file:///var/lib/myapp/unique.")
    return FileStore(os.path.expanduser(path), **options)
