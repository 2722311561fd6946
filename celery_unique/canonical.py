"""One text for each value: the same in every process, and different for different values."""

from __future__ import annotations

import dataclasses
import json
import marshal
import sys
from base64 import urlsafe_b64encode
from collections.abc import Collection, Mapping, Set
from contextlib import suppress
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from hashlib import sha256
from itertools import chain, islice
from pathlib import PurePath
from typing import Any
from uuid import UUID

MAX_DEPTH = 100
MAX_VALUES = 2_000_000
LARGE = 64 * 1024

SCALARS = frozenset({str, int, float, bool, type(None)})
_FEW = 8
_TEXT = frozenset({str})
_TAG = "\0"  # Marks our own forms. A user's dict with this key is written as pairs.
_dumps = json.JSONEncoder(separators=(",", ":"), sort_keys=True, check_circular=False).encode


class NoStableForm(Exception):
    """The message completes the sentence "an argument ..."."""


class LongText(bytes):
    """Text that is quicker to hash as it is than to write as JSON."""


def canonical(value: Any) -> str:
    return _as_json(_Walk().plain(value, 0))


def digest(text: str, length: int = 22) -> str:
    return _short_hash(text.encode(), length)


def likeness(value: Any) -> str:
    """A digest that differs for different values, and is the same for equal, small ones.

    JSON costs as much as the publish, so a large value is hashed as it is spelled: the order of its
    dicts counts, and so does tuple or list. That will not do for a key.
    """
    plain = _Walk().plain(value, 0)
    with suppress(ValueError):  # It holds a subclass, such as an IntEnum.
        if len(spelled := marshal.dumps(plain, 2)) > LARGE:  # Later versions note object identity.
            return _short_hash(spelled, 16)
    return digest(_as_json(plain), 16)


def holds_set(value: Any) -> bool:
    return f'{_dumps(_TAG)}:["set",' in canonical(value)


def is_model(value: Any) -> bool:
    pydantic = sys.modules.get("pydantic")
    return pydantic is not None and isinstance(value, pydantic.BaseModel)


def _as_json(plain: Any) -> str:
    try:
        return _dumps(plain)
    except ValueError as error:  # An integer with more digits than Python will print.
        raise NoStableForm("is too large") from error


def _short_hash(data: bytes, length: int) -> str:
    return urlsafe_b64encode(sha256(data).digest())[:length].decode()


def _are_names(keys: Collection[Any]) -> bool:
    return _TEXT.issuperset(map(type, keys)) and _TAG not in keys


class _Walk:
    """Turns a value into plain JSON data, within the limits."""

    __slots__ = ("_seen",)

    def __init__(self) -> None:
        self._seen = 0

    def plain(self, value: Any, depth: int) -> Any:
        if type(value) in SCALARS:
            return value
        if isinstance(value, (list, tuple)):
            return self._items(value, depth)
        if isinstance(value, (dict, Mapping)):
            values = self._items(list(value.values()), depth)
            if _are_names(value):
                return dict(zip(value, values, strict=True))
            keys = self._items(list(value), depth)
            if all(isinstance(key, str) and key != _TAG for key in keys):
                return dict(zip(keys, values, strict=True))
            return {_TAG: ["map", sorted(map(_as_json, zip(keys, values, strict=True)))]}
        if isinstance(value, (str, int, float)):
            return value  # A subclass, such as an IntEnum, reaches the worker as its plain value.
        return {_TAG: self._tagged(value, depth)}

    def _items(self, items: list[Any] | tuple[Any, ...], depth: int) -> Any:
        self._limit(len(items), depth)
        self._seen += len(items)
        if SCALARS.issuperset(map(type, items)):
            return items
        if len(items) > _FEW and (rows := self._rows(items, depth + 1)):
            return rows
        return [item if type(item) in SCALARS else self.plain(item, depth + 1) for item in items]

    def _rows(self, rows: Any, depth: int) -> Any:
        """What `plain` gives for each of many lists or plain dicts, in one pass."""
        kinds = set(map(type, rows))
        keyed = kinds == {dict} and _are_names(set(chain.from_iterable(rows)))
        if not keyed and not kinds <= {list, tuple}:
            return None
        self._limit(sum(map(len, rows)), depth)  # Before the cells are gathered.
        cells = list(chain.from_iterable(map(dict.values, rows) if keyed else rows))
        converted = self._items(cells, depth)
        if converted is cells:
            return rows
        rest = iter(converted)
        if keyed:
            return [dict(zip(row, rest, strict=False)) for row in rows]
        return [list(islice(rest, len(row))) for row in rows]

    def _limit(self, more: int, depth: int) -> None:
        if depth > MAX_DEPTH + 1:  # Callers wrap the arguments in two levels of their own.
            raise NoStableForm(f"is nested more than {MAX_DEPTH} levels deep, or contains itself")
        if self._seen + more > MAX_VALUES:
            raise NoStableForm(f"holds more than {MAX_VALUES:,} values")

    def _tagged(self, value: Any, depth: int) -> list[Any]:
        for kind in (UUID, Decimal, PurePath):
            if isinstance(value, kind):
                return [kind.__name__, str(value)]
        if isinstance(value, (date, time)):
            return ["time", value.isoformat()]
        if isinstance(value, timedelta):
            return ["timedelta", value.days, value.seconds, value.microseconds]
        if isinstance(value, (bytes, bytearray, memoryview)):
            return ["text" if type(value) is LongText else "bytes", sha256(value).hexdigest()]
        if isinstance(value, Set):
            return ["set", sorted(map(_as_json, self._items(list(value), depth)))]
        # The module is left out: it is `__main__` in one process and not in another.
        name = type(value).__qualname__
        if isinstance(value, Enum):
            return [name, self._items([value.value], depth)]
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            fields = {f.name: getattr(value, f.name) for f in dataclasses.fields(value)}
            return [name, self.plain(fields, depth)]
        if is_model(value):
            return [name, self.plain(dict(value), depth)]
        if type(value).__module__.startswith("pydantic"):  # Field types: secrets and URLs.
            if hasattr(value, "get_secret_value"):
                return [name, self._items([value.get_secret_value()], depth)]
            if hasattr(value, "unicode_string"):
                return [name, value.unicode_string()]
        raise NoStableForm(f"holds a {name}, which has no stable form")
