"""A short storm, and a made-up history for each check to show that it can fail."""

from types import SimpleNamespace

import pytest

from tests.chaos import checks, storm
from tests.chaos.history import History


def test_a_short_storm_breaches_nothing(tmp_path):
    history = storm.run(tmp_path, seconds=15, kills=6, seed=1)
    assert {kill.whole for kill in history.kills} == {True, False}
    assert any(run.killed for run in history.runs)
    assert len(history.runs_by_key) == 16
    assert not {name: found for name, found in checks.breaches(history).items() if found}


def entry(event, time, task_id="a", pid=1, **fields):
    return SimpleNamespace(event=event, time=time, task_id=task_id, pid=pid, **fields)


def call(time, task_id="a", task="late.finished", duplicate=False, probe=False):
    fields = {"task": task, "item": "x", "number": 1, "began": time, "probe": probe}
    sent = [] if duplicate else [entry("sending", time, task_id), entry("received", time, task_id)]
    return [entry("call", time, task_id, duplicate=duplicate, **fields), *sent]


def run(start, end, task_id="a", task="late.finished", number=1, pid=1):
    fields = {"task": task, "args": ["x", number, 0, 1], "retries": 0}
    ended = [entry("end", end, task_id, pid)] if end else []
    return [entry("start", start, task_id, pid, **fields), *ended]


def kill(time):
    return [entry("kill", time, None, pids=[1], whole=True)]


BREACHES = {
    "two runs at once": ("overlaps", run(1, 3) + run(2, 4, "b", pid=2)),
    "a run beside one killed later": ("overlaps", run(1, None) + run(2, 3, "b", pid=2) + kill(4)),
    "out of order": (
        "older calls after newer",
        run(1, 2, "b", "late.debounce", 2) + run(3, 4, "a", "late.debounce", 1),
    ),
    "skipped for a dead run": (
        "mute keys",
        call(0, task="early.finished")
        + run(1, None, task="early.finished")
        + kill(2)
        + call(7, task="early.finished", duplicate=True),
    ),
    "a probe that runs too late": (
        "mute keys",
        [*call(0, probe=True), entry("probed", 1), *run(2, 3)],
    ),
    "never run": ("lost calls", call(0)),
    "not run again after a kill": ("lost calls", call(0) + run(1, None) + kill(2)),
    "given to a run that had begun": (
        "lost calls",
        call(0, task="late.processing")
        + run(1, 3, task="late.processing")
        + call(2, task="late.processing", duplicate=True),
    ),
    "run twice": ("repeated runs", run(1, 2) + run(3, 4)),
    "no result": ("hanging results", [*call(0), *run(1, 2), entry("result", 3, state="PENDING")]),
}


@pytest.mark.parametrize(("name", "entries"), BREACHES.values(), ids=BREACHES)
def test_each_breach_is_found_by_its_own_check(name, entries):
    breaches = checks.breaches(History(entries, lease=2))
    assert [check for check, found in breaches.items() if found] == [name]
