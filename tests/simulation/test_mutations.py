"""The simulation can fail: break one rule at a time, and some history must show it."""

import importlib
import inspect

import pytest

from celery_unique import rules
from tests.simulation.history import play
from tests.simulation.world import Violation

PATIENCE = 20_000  # Histories.

# What goes wrong: (the function, its text, the faulty text, the violation that must follow).
MUTATIONS = {
    "a waiting call skips nobody": (
        "calling.admit", "if waiting and (", "if False and (", "two holders",
    ),
    "a running call skips nobody": (
        "calling.admit", "now < run.lease", "False", "two holders",
    ),
    "a dead run goes on skipping": (
        "calling.admit", "now < run.lease", "True", "mute",
    ),
    "a finished run skips while its result is saved": (
        "calling.admit", "not run.closing", "True", "not freed",
    ),
    "a follow-up is a duplicate of its own run": (
        "calling.admit", "run.id != follows", "True", "skipped for itself",
    ),
    "a call that can expire absorbs one that cannot": (
        "calling.admit", "new.expires or not waiting.expires", "True", "lost",
    ),
    "a cooldown skips nobody": (
        "calling.admit", "if record.cooling and", "if False and", "two holders",
    ),
    "a lost message is never looked for": (
        "calling.call", "now >= next_look(entry, policy)", "False", "mute",
    ),
    "a revoked call is not forbidden": (
        "calling.withdraw", "if forbid:", "if False:", "revoked",
    ),
    "the limit on runs is ignored": (
        "running._is_busy", "<= len(record.running)", "< len(record.running)", "overlap",
    ),
    "a copy of an ended call runs": (
        "running.start", "is_stale(record, call)", "False", "second run",
    ),
    "a copy of a running call is dropped": (
        "running._start", "Action.TWIN", "Action.STALE", "lost",
    ),
    "a debounced call does not wait for quiet": (
        "running._start", "now < call.due", "False", "early",
    ),
    "a start leaves older calls pending": (
        "debouncing.overtake", "c.rank < call.rank", "False", "out of order",
    ),
    "a renewal extends nothing": (
        "running.renew", "lease=now + policy.lease, noticed=0", "", "hold lost",
    ),
    "a lapsed run is evicted with no grace": (
        "running._evict", "run._replace(noticed=now)", "None", "hold lost",
    ),
    "a dead run is never evicted": (
        "running._evict", "run.noticed + policy.heartbeat <= now", "False", "never comes to rest",
    ),
    "any delivery ends any run": (
        "running._find", "run.id == run_id", "True", "overlap",
    ),
    "a retry frees the key": (
        "running._reenter", "if record.waiting or", "if True or", "two holders",
    ),
    "a call is buried before its result is saved": (
        "running.end", "policy.lease, False", "policy.lease, True", "lost",
    ),
    "a slot is freed before the child is killed": (
        "running.end", "= ending.linger,", "= 0,", "overlap",
    ),
    "a call is not stamped above the record": (
        "debouncing.propose", "rank[0] + 1", "0", "lost",
    ),
    "calls with different arguments share a message": (
        "debouncing._join", "call.fingerprint != waiting.fingerprint", "False", "arguments",
    ),
    "an ended burst is forgotten": (
        "debouncing.is_superseded", "floor and rank < floor", "False", "out of order",
    ),
    "each call begins a new burst": (
        "debouncing._in_burst", "deadline = waiting.deadline", "return call", "starved",
    ),
    "a call past its deadline is replaced": (
        "debouncing.replace", "not owed", "False", "starved",
    ),
    "unique_for ends no run's hold": (
        "expiry._keeps_slot", "0 < run.call.until <= now", "False", "not freed",
    ),
    "a far countdown outlives its ban": (
        "expiry.outlast", "max(now, call.wake)", "now", "revoked",
    ),
    "a record is kept for ever": (
        "expiry.lifetime", "max(end - now, 0)", "10**15", "not freed",
    ),
}  # fmt: skip


def mutate(monkeypatch, path, text, faulty):
    module, name = path.split(".")
    function = getattr(importlib.import_module(f"{rules.__name__}.{module}"), name)
    source = inspect.getsource(function)
    assert source.count(text) == 1, f"{path} has changed; update its mutation"
    mutants = {}
    exec(source.replace(text, faulty), function.__globals__, mutants)
    monkeypatch.setattr(function, "__code__", mutants[name].__code__)


def first_history_with(symptom):
    for seed in range(PATIENCE):
        try:
            play(seed)
        except Violation as violation:
            if symptom in str(violation):
                return seed
    pytest.fail(f"no history showed {symptom!r}")


@pytest.mark.parametrize("fault", MUTATIONS)
def test_a_broken_rule_is_caught(fault, monkeypatch):
    *mutation, symptom = MUTATIONS[fault]
    with monkeypatch.context() as patch:
        mutate(patch, *mutation)
        seed = first_history_with(symptom)
    play(seed)  # With the rule whole, the same history is sound.
