"""A brief run of the simulation. `python -m tests.simulation` runs it at length."""

import pytest

from celery_unique.rules import Action, Mode, running
from tests.simulation.__main__ import main
from tests.simulation.history import play
from tests.simulation.scenario import Faults, Habits

BATCH = 1000


@pytest.mark.parametrize("first", range(0, 4 * BATCH, BATCH))
def test_no_history_breaks_a_guarantee(first, capsys):
    status = main(["--seed", str(first), "--histories", str(BATCH)])
    output = capsys.readouterr().out
    assert status == 0, output
    assert output.startswith(f"{BATCH} histories")


def test_the_command_names_the_seed_that_fails(monkeypatch, capsys):
    monkeypatch.setattr(running, "_is_busy", lambda *_: False)
    assert main(["--histories", "50"]) == 1
    seed = capsys.readouterr().out.split(":")[0].removeprefix("seed ")
    assert main(["--seed", seed, "--histories", "1", "--trace"]) == 1
    assert "body starts" in capsys.readouterr().out


def trace_of(seed):
    lines = []
    play(seed, lambda *words: lines.append(" ".join(words)))
    return "\n".join(lines)


def test_a_seed_decides_its_whole_history():
    traces = [trace_of(seed) for seed in range(10)]
    assert traces == [trace_of(seed) for seed in range(10)]
    assert len(set(traces)) == len(traces)


def test_the_histories_reach_every_mode_fault_and_verdict():
    text = "\n".join(trace_of(seed) for seed in range(200))
    options = ("unique_for", "cooldown", "max_wait", "acks_late")
    expected = [
        *(f"={member}" for member in (*Mode, *Action)),
        *(f"{name}=" for name in (*Faults._fields, *Habits._fields, *options)),
        *(f"{name}=" for name in ("owed", "overdue", "dead", "resent", "closing")),
    ]
    assert [word for word in expected if word not in text] == []
