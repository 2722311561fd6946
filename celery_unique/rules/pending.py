"""The two places where a call can await its run: `waiting` and `owed`."""

from __future__ import annotations

from celery_unique.record import Call, Record


def find(record: Record, call: Call) -> Call | None:
    """The record's own entry for this attempt, or for one before it."""
    for entry in (record.waiting, record.owed):
        if entry and entry.token == call.token and entry.attempt <= call.attempt:
            return entry
    return None


def rewrite(record: Record, call: Call, new: Call | None) -> Record:
    """Put `new` in place of this call's entry, if it has one."""
    entry = find(record, call)
    if entry is None:
        return record
    return record._replace(waiting=new) if entry is record.waiting else record._replace(owed=new)
