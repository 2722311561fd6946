"""The journal of a storm, read into calls, runs and kills."""

import math
from collections import defaultdict
from dataclasses import dataclass


@dataclass
class Run:
    task_id: str
    key: tuple
    number: int
    last_attempt: bool
    start: float
    end: float = math.inf
    killed: bool = False


class History:
    def __init__(self, entries, lease):
        self.lease = lease
        self._events = defaultdict(list)
        self._by_id = defaultdict(list)
        for entry in sorted(entries, key=lambda entry: entry.time):
            self._events[entry.event].append(entry)
            self._by_id[entry.event, getattr(entry, "task_id", None)].append(entry)
        self.calls, self.kills = self.events("call"), self.events("kill")
        self.runs = [self._read_run(start) for start in self.events("start")]
        self.runs_by_key, self.runs_by_id = defaultdict(list), defaultdict(list)
        for run in self.runs:
            self.runs_by_key[run.key].append(run)
            self.runs_by_id[run.task_id].append(run)

    def events(self, event, task_id=None):
        return self._by_id[event, task_id] if task_id else self._events[event]

    def kill_of(self, pid, after):
        """The kill that ended a process which was alive at that time."""
        # A kill is journalled just before it is dealt.
        return next((k for k in self.kills if pid in k.pids and k.time > after - 1), None)

    def _read_run(self, start):
        item, number, _, attempts = start.args
        run = Run(
            start.task_id, (start.task, item), number, start.retries + 1 >= attempts, start.time
        )
        ends = self.events("end", start.task_id)
        if end := next((e for e in ends if e.pid == start.pid and e.time >= start.time), None):
            run.end = end.time
        elif kill := self.kill_of(start.pid, start.time):
            run.end, run.killed = max(kill.time, start.time), True
        return run
