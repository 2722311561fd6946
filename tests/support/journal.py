"""What happened in any process, in an append-only file that needs no server.

Each entry has `event`, `time` and `pid`, and its own fields:

    start, end       task, task_id, args, kwargs, retries, worker    (from `recorded_run`)
    task_skipped, task_debounced, lock_recovered, lock_lost          task, and the signal's keywords
    published        task, task_id, eta, routing_key, retries
    received         task, task_id, worker
    postrun          task, task_id, state    (the worker's child is done with a delivery)
    revoked          task, task_id, expired, terminated

    journal.entries("start", task_id=result.id)         # those so far
    journal.wait_for("end", count=2, task="sync")       # waits, then returns the list
    journal.most_at_once(task="sync")                   # the greatest overlap of runs
"""

import json
import os
import time
from pathlib import Path
from types import SimpleNamespace

from tests.support.processes import TIMEOUT, wait_until


class Journal:
    def __init__(self, path):
        self.path = Path(path)
        self._offset = 0
        self._entries = []

    def record(self, event, **fields):
        entry = {"event": event, "time": time.time(), "pid": os.getpid(), **fields}
        # One appending write, so that lines from several processes never mix.
        with self.path.open("ab", buffering=0) as file:
            file.write(json.dumps(entry, default=str, skipkeys=True).encode() + b"\n")

    def entries(self, event=None, **fields):
        """Return the entries of that event whose fields have these values, oldest first."""
        self._read_new_lines()
        wanted = {"event": event, **fields} if event else fields
        return [
            SimpleNamespace(**entry)
            for entry in self._entries
            if all(entry.get(name) == value for name, value in wanted.items())
        ]

    def wait_for(self, event, count=1, timeout=TIMEOUT, **fields):
        """Wait for at least `count` such entries, and return them all."""
        wait_until(
            lambda: len(self.entries(event, **fields)) >= count,
            timeout,
            message=lambda: f"fewer than {count} of {event} {fields} in:\n{self}",
        )
        return self.entries(event, **fields)

    def most_at_once(self, **fields):
        running = most = 0
        for entry in self.entries(**fields):
            running += {"start": 1, "end": -1}.get(entry.event, 0)
            most = max(most, running)
        return most

    def clear(self):
        """Forget the entries so far."""
        self._read_new_lines()
        self._entries = []

    def __str__(self):
        self._read_new_lines()
        return "\n".join(map(json.dumps, self._entries[-60:]))

    def _read_new_lines(self):
        if self.path.exists():
            with self.path.open("rb") as file:
                file.seek(self._offset)
                lines = [line for line in file if line.endswith(b"\n")]
            self._offset += sum(map(len, lines))
            self._entries += map(json.loads, lines)
