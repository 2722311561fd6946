"""A key is `<prefix>:<scope>:<digest>`: short, and safe on every store whatever the arguments."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from datetime import date
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from typing import Any
from urllib.parse import quote, unquote
from uuid import UUID

from celery_unique.canonical import canonical, digest

MAX_SCOPE = 100
MAX_LABEL = 40

_AFTER_PREFIX = re.compile(r":([\w.~%-]+):[\w-]{22}", re.ASCII)
_READABLE = (str, int, float, UUID, date, Decimal, Enum, type(None))


def make_key(prefix: str, scope: str, identity: list[Any], context: Any) -> str:
    text = canonical(identity)
    if context is not None:
        text += canonical([[context]])
    return f"{prefix}:{_spell(scope)}:{digest(text)}"


def scope_of(prefix: str, key: str) -> str | None:
    """The scope that a key spells, or `None` if it is not a key under this prefix."""
    match = key.startswith(prefix) and _AFTER_PREFIX.fullmatch(key, len(prefix))
    return unquote(match[1]) if match else None


@lru_cache(maxsize=1024)
def unspelled(task_name: str, scope: str) -> str:
    """The task's name where a key in this scope does not spell it, so the record must."""
    return "" if task_name == scope and len(_spell(scope)) < MAX_SCOPE else task_name


def new_token() -> str:
    return os.urandom(7).hex()


def new_task_id() -> str:
    """A version 4 UUID, at a quarter of the cost of `str(uuid4())`, which a duplicate pays too."""
    h = os.urandom(16).hex()
    return f"{h[:8]}-{h[8:12]}-4{h[13:16]}-a{h[17:20]}-{h[20:]}"


def make_label(chosen: Sequence[Any], context: Any) -> str:
    """The id as an operator reads it. Only values that the user chose for the key appear."""
    label = ", ".join(map(_readable, chosen))
    if context is not None:
        label = f"{_readable(context)}/{label}"
    return label if len(label) <= MAX_LABEL else label[: MAX_LABEL - 3] + "..."


def _readable(value: Any) -> str:
    return str(value) if isinstance(value, _READABLE) else "..."


@lru_cache(maxsize=1024)
def _spell(scope: str) -> str:
    spelled = quote(scope, safe="", errors="surrogatepass")
    if len(spelled) > MAX_SCOPE:
        return f"{spelled[: MAX_SCOPE - 23]}~{digest(spelled)}"
    return spelled
