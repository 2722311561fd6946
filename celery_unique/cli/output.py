"""Tables and JSON that stream, and times in words."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any, TypeVar

from celery_unique import clock
from celery_unique.log import printable
from celery_unique.record import SECOND
from celery_unique.views import Lock

T = TypeVar("T")
Row = tuple[str, ...]

UNITS = {"d": 86_400, "h": 3600, "m": 60, "s": 1}
MEASURED_ROWS = 500  # These are sorted, and set the widths; the rest stream.
PROGRESS_STEP = 10_000


def say(text: str, err: bool = False) -> None:
    print(text if text.isprintable() else printable(text), file=sys.stderr if err else sys.stdout)


def span(microseconds: float) -> str:
    """A length of time, in its two greatest units."""
    seconds, parts = round(abs(microseconds) / SECOND), list[str]()
    for unit, size in UNITS.items():
        count, seconds = divmod(seconds, size)
        if count or parts:
            parts.append(f"{count}{unit}" if count else "")
    return " ".join(parts[:2]).strip() or "0s"


def age(moment: int) -> str:
    return span(clock.now() - moment)


def when(moment: float) -> str:
    ahead = moment - clock.now()
    return f"in {span(ahead)}" if ahead > 0 else f"{span(ahead)} ago"


def fields(lock: Lock) -> dict[str, Any]:
    names = ("key", "task", "id", "state", "task_id", "others", "worker", "retries")
    data = {name: getattr(lock, name) for name in names}
    data.update(since=lock.since.isoformat(), due=lock.due.isoformat())
    return data | {"age": round((clock.now() - lock.began) / SECOND, 3)}


def array(items: Iterable[dict[str, Any]]) -> None:
    """Print one JSON array. If `items` fails midway, what came before is still valid JSON."""
    before = "[\n"
    try:
        for item in items:
            sys.stdout.write(before + json.dumps(item))
            before = ",\n"
    finally:
        if before == ",\n":
            print("\n]")
    if before != ",\n":
        print("[]")


def table(header: Row, rows: Iterable[Row], err: bool = False) -> bool:
    """Return whether there was a row. If `rows` fails midway, what came before is printed."""
    rows, head = iter(rows), list[Row]()
    try:
        head.extend(islice(rows, MEASURED_ROWS))
    finally:
        if head:
            widths = [max(map(len, map(printable, c))) for c in zip(header, *head, strict=True)]
            for row in chain([header], sorted(head), rows):
                cells = (cell if cell.isprintable() else printable(cell) for cell in row)
                say("  ".join(map(str.ljust, cells, widths)).rstrip(), err)
    return bool(head)


def lock_table(locks: Iterable[Lock], err: bool = False) -> bool:
    def row(lock: Lock) -> Row:
        holder = f"{lock.task_id} +{len(others)}" if (others := lock.others) else lock.task_id
        times = age(lock.began), "-" if lock.run else when(lock.due.timestamp() * SECOND)
        return lock.task, lock.id or "-", lock.state, holder, lock.worker or "-", *times, lock.key

    header = "TASK", "ID", "STATE", "HOLDER", "WORKER", "AGE", "DUE", "KEY"
    return table(header, map(row, locks), err)


def with_progress(items: Iterable[T]) -> Iterator[T]:
    if not sys.stderr.isatty():
        yield from items
        return
    try:
        for count, item in enumerate(items, 1):
            if count % PROGRESS_STEP == 0:
                print(f"{count:,} keys read", end="\r", file=sys.stderr, flush=True)
            yield item
    finally:
        print("\x1b[K", end="", file=sys.stderr, flush=True)
