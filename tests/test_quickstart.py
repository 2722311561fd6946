"""The quickstart shows what the README says it shows."""

import subprocess
import sys
from collections import Counter

import pytest

from tests.support.processes import ROOT

QUICKSTART = ROOT / "examples" / "quickstart.py"


def run(*arguments, python=sys.executable, script=QUICKSTART):
    return subprocess.run([python, script, *arguments], capture_output=True, text=True, timeout=150)


def assert_shows_every_mode(done):
    assert done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr
    events = [line.split(maxsplit=1) for line in done.stdout.splitlines() if line.startswith("  ")]
    assert Counter(map(" ".join, events)) == {
        "called build_report('2026-12')": 1,
        "skipped build_report('2026-12')": 2,
        "run build_report('2026-12')": 1,
        f"results {['report for 2026-12'] * 3}": 1,
        "called reindex(7)": 2,
        "skipped reindex(7)": 2,
        "run reindex(7)": 2,
        **{f"called save(1, '{text}')": 1 for text in ("H", "He", "Hel", "Hello")},
        "run save(1, 'Hello')": 1,
        "states ['REVOKED', 'REVOKED', 'REVOKED', 'SUCCESS']": 1,
    }


def test_it_runs_with_no_server():
    assert_shows_every_mode(run())


def test_it_runs_on_redis_and_leaves_the_default_queue_alone(redis_server):
    redis_server.client.lpush("celery", "an application's message")

    assert_shows_every_mode(run(redis_server.url))

    assert redis_server.command_counts()["eval"] > 0
    assert redis_server.client.llen("celery") == 1


@pytest.mark.parametrize("url", ["127.0.0.1:{port}", "redis://:hunter2@127.0.0.1:{port}/0"])
def test_a_redis_that_cannot_be_used_gets_a_short_error(redis_server, url):
    redis_server.kill()

    done = run(url.format(port=redis_server.port))

    assert done.returncode != 0
    assert "redis" in done.stderr.lower()
    assert "Traceback" not in done.stderr
    assert "hunter2" not in done.stderr
