"""Refuse names that were meant for us but that we would not read."""

from __future__ import annotations

from collections.abc import Iterable
from difflib import get_close_matches
from functools import lru_cache

from celery_unique.errors import ConfigurationError

UNIQUE_OPTIONS = (
    "unique_until",
    "unique_id",
    "unique_for",
    "unique_via",
    "unique_scope",
    "unique_cooldown",
    "duplicates",
)
DEBOUNCE_OPTIONS = ("debounce_for", "max_wait", "debounce_id", "debounce_via")
OPTIONS = (*UNIQUE_OPTIONS, *DEBOUNCE_OPTIONS, "max_running")
CALL_OPTIONS = ("duplicates", "unique_scope")
SETTINGS = (
    "unique_backend",
    "unique_backend_options",
    "unique_prefix",
    "unique_context",
    "unique_lease",
    "unique_retention",
    "unique_on_store_error",
)

_OTHER_SPELLINGS = {
    "once": "unique_id, unique_until and duplicates",
    **{f"unique_{word}": "unique_id" for word in ("on", "by", "key", "keys", "args", "fields")},
    **{f"unique_{word}": "unique_for" for word in ("ttl", "timeout", "expires", "within")},
    **{f"unique_{word}": "unique_backend or unique_via" for word in ("store", "url", "redis_url")},
    "lock_timeout": "unique_for",
    "on_duplicate": "duplicates, or the task_skipped signal",
    "unique": "base=UniqueTask alone",
    "lock_expiry": "unique_for, or nothing: a dead holder is recovered without it",
    "raise_on_duplicate": 'duplicates="raise"',
    "unlock_before_run": 'unique_until="processing"',
    "queue_lock": "unique_until",
    "running_lock": "max_running",
    "debounce": "debounce_for",
    "debounce_key": "debounce_id",
    "cooldown": "unique_cooldown",
}


def check(where: str, names: Iterable[str], accepted: tuple[str, ...]) -> None:
    for name in names:
        if name not in accepted and (fix := _fix(name)):
            raise ConfigurationError(
                f"{where}: {name} is not read here; {fix}. Rename it if it is your own."
            )


@lru_cache(maxsize=1024)
def _fix(name: str) -> str | None:
    cleaned = name.strip().lower()
    if cleaned in _OTHER_SPELLINGS:
        return f"use {_OTHER_SPELLINGS[cleaned]}"
    for meant in get_close_matches(cleaned, (*OPTIONS, *SETTINGS), n=1, cutoff=0.86):
        home = "the app's configuration" if meant in SETTINGS else "the task's definition"
        if meant != name:
            return f"did you mean {meant}, in {home}"
        return f"it belongs in {home}"
    if cleaned.startswith("debounce_"):
        return f"the debounce options are {', '.join(DEBOUNCE_OPTIONS)}"
    for setting in SETTINGS:
        if cleaned.startswith(f"{setting}_"):
            return f"did you mean {setting}"
    return None
