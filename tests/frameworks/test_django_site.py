"""A whole Django project, with its worker, its database scheduler and its results table."""

import contextlib
import json
import sqlite3
import sys
from types import SimpleNamespace

import pytest

from tests.support.app import DIRECTORY_VARIABLE
from tests.support.journal import Journal
from tests.support.processes import ROOT, Process
from tests.support.redis_server import RedisServer

SITE = "tests.frameworks.apps.django_site"
PRELUDE = f"""
import json, django
django.setup()
from django.db import transaction
from {SITE}.celery import save, sync
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    directory = tmp_path_factory.mktemp("site")
    with contextlib.ExitStack() as stack:
        redis = stack.enter_context(RedisServer(directory))
        env = {
            DIRECTORY_VARIABLE: str(directory),
            "DJANGO_SETTINGS_MODULE": f"{SITE}.settings",
            "SITE_BROKER": redis.url,
            "SITE_LOCKS": f"{redis.address}/3",
            "PYTHONPATH": str(ROOT),
            "PYTHONDONTWRITEBYTECODE": "",
        }

        def start(*arguments):
            log = directory / f"{len(list(directory.glob('*.log')))}.log"
            process = Process([sys.executable, *arguments], log, env=env, cwd=directory)
            return stack.enter_context(process)

        def run(code):
            """Run code in the project, and return what it printed last, read as JSON."""
            process = start("-c", PRELUDE + code)
            assert process.wait() == 0, process.logs()
            return json.loads(["null", *process.logs().splitlines()][-1])

        def celery(*arguments):
            return start("-m", "celery", "-A", f"{SITE}.celery", *arguments)

        migration = start("-m", "django", "migrate")
        assert migration.wait() == 0, migration.logs()
        celery("worker", "--concurrency=2", "--without-mingle")
        journal = Journal(directory / "journal.jsonl")
        yield SimpleNamespace(
            directory=directory, redis=redis, journal=journal, run=run, celery=celery
        )


def stored_state(site, task_id):
    with contextlib.closing(sqlite3.connect(site.directory / "site.sqlite3", timeout=60)) as db:
        query = "SELECT status FROM django_celery_results_taskresult WHERE task_id = ?"
        return db.execute(query, [task_id]).fetchone()[0]


def test_a_commit_runs_the_call_once_and_duplicates_share_its_row(site):
    (site.directory / "gate-commit").touch()
    duplicate, task_id, value, rolled_back = site.run(
        """
import os
with transaction.atomic():
    sync.delay_on_commit("gate-commit")
    sync.delay_on_commit("gate-commit")
with transaction.atomic():
    sync.delay_on_commit("rolled back")
    transaction.set_rollback(True)
lock, result = sync.get_lock("rolled back"), sync.delay("gate-commit")
os.remove("gate-commit")
print(json.dumps([result.duplicate, result.id, result.get(timeout=50, interval=0.05), lock]))
"""
    )

    assert (duplicate, value, rolled_back) == (True, "gate-commit", None)
    assert [run.task_id for run in site.journal.entries("start", args=[value])] == [task_id]
    assert site.journal.entries("start", args=["rolled back"]) == []
    assert stored_state(site, task_id) == "SUCCESS"


def test_a_replaced_call_is_revoked_in_the_results_table(site):
    old, text = site.run(
        """
old, new = save.delay(1, "old"), save.apply_async([1, "new"], countdown=0)
print(json.dumps([old.id, new.get(timeout=50, interval=0.05)]))
"""
    )

    assert (stored_state(site, old), text) == ("REVOKED", "new")
    assert [run.args for run in site.journal.entries("start", task="save")] == [[1, "new"]]


def test_the_database_scheduler_skips_while_the_job_runs(site):
    gate = site.directory / "gate-beat"
    gate.touch()
    site.run(
        """
from django_celery_beat.models import IntervalSchedule, PeriodicTask
often = IntervalSchedule.objects.create(every=200_000, period="microseconds")
PeriodicTask.objects.create(name="often", task="sync", args='["gate-beat"]', interval=often)
"""
    )
    beat = site.celery("beat")
    [first] = site.journal.wait_for("start", args=["gate-beat"])
    site.journal.wait_for("task_skipped", count=3, holder_id=first.task_id)

    assert len(site.journal.entries("published", pid=beat.pid)) == 1
    assert "db3" in site.redis.client.info("keyspace")  # Where CELERY_UNIQUE_BACKEND points.
    gate.unlink()
    site.journal.wait_for("start", count=2, args=["gate-beat"])
    beat.kill()
