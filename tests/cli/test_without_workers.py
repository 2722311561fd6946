"""`list`, `stats` and `release`, and `show` where no worker is up."""

import json
import re
import shlex
import uuid
from datetime import datetime, timedelta, timezone

import pytest

from celery_unique import HolderLostError, clock
from celery_unique.cli import COMMANDS
from celery_unique.record import SECOND
from tests.cli.running import BRIEFLY, SHOP, Terminal, refusal, shown, unique, unique_json
from tests.support.processes import ROOT, wait_until


@pytest.fixture(scope="module")
def shared_deployment(deploy_for_module):
    return deploy_for_module(SHOP)


@pytest.fixture(autouse=True)
def _empty_redis(deployment):
    deployment.redis.client.flushall()


def listed(deployment, *filters, field="task_id"):
    return sorted(row[field] for row in unique_json(deployment, "list", *filters))


def called_long_ago(monkeypatch, task, *args):
    with monkeypatch.context() as patch:
        patch.setattr(clock, "now", lambda now=clock.now: now() - 7200 * SECOND)
        return task.delay(*args)


def test_three_keys_are_listed_shown_and_released_and_no_other_data_is_touched(deployment, tasks):
    redis = deployment.redis.client
    results = [tasks.report.delay(number) for number in range(3)]
    keys = [tasks.report.lock_key(number) for number in range(3)]
    redis.set("session:1", "theirs")
    redis.set("unique:0:not-a-lock", "theirs")
    redis.set(keys[0].replace("unique:0", "unique:0:staging"), redis.get(keys[0]))

    def data():  # Less kombu's notes on the queue that the workers' replies would come to.
        return {key.decode(): redis.dump(key) for key in redis.scan_iter("[^_]*")}

    others = {key: value for key, value in data().items() if key not in keys}

    rows = {row["key"]: row for row in unique_json(deployment, "list")}
    assert {key: (row["task"], row["task_id"], row["state"]) for key, row in rows.items()} == {
        key: ("shop.report", result.id, "waiting")
        for key, result in zip(keys, results, strict=True)
    }
    assert results[1].id in unique(deployment, "show", keys[1], *BRIEFLY).stdout

    assert "Released 1." in unique(deployment, "release", keys[0], *BRIEFLY).stdout
    assert listed(deployment, field="key") == sorted(keys[1:])
    assert len(unique_json(deployment, "release", "--all", "--yes", *BRIEFLY)) == 2
    assert data() == others
    assert [result.state for result in results] == ["PENDING"] * 3
    assert not tasks.report.delay(0).duplicate


def test_an_empty_store_is_said_to_be_empty(deployment):
    assert unique_json(deployment, "list") == []
    assert unique_json(deployment, "stats") == {"held": 0, "tasks": {}, "oldest": None}
    assert unique(deployment, "list").stdout == unique(deployment, "stats").stdout
    assert unique(deployment, "list").stdout == "No held keys.\n"


def test_filters_select_by_task_state_and_age(deployment, tasks, monkeypatch):
    old = called_long_ago(monkeypatch, tasks.report, 1).id
    waiting = tasks.sync.delay("a").id
    scheduled = tasks.report.apply_async((2,), countdown=500).id
    debouncing = tasks.save.delay("doc", "text").id

    assert listed(deployment, "--task", "shop.s*") == sorted([waiting, debouncing])
    assert listed(deployment, "--state", "overdue") == [old]
    assert listed(deployment, "--state", " Scheduled,DEBOUNCING") == sorted([scheduled, debouncing])
    assert listed(deployment, "--state", "lease-lapsed, cooling_down") == []
    assert listed(deployment, "--older-than", "1.5H") == [old]
    assert listed(deployment, "--older-than", "3h") == []
    assert listed(deployment, "--task", "shop.report", "--state", "waiting") == []


def test_stats_count_by_task_and_state_and_name_the_oldest(deployment, tasks, monkeypatch):
    tasks.report.apply_async_many([(number,) for number in range(3)])
    old = called_long_ago(monkeypatch, tasks.report, 9)
    tasks.sync.delay("a")

    stats = unique_json(deployment, "stats")
    assert stats["held"] == 5
    assert stats["tasks"] == {
        "shop.report": {"overdue": 1, "waiting": 3},
        "shop.sync": {"waiting": 1},
    }
    assert stats["oldest"]["task_id"] == old.id
    lines = unique(deployment, "stats").stdout.splitlines()
    assert lines[1].split()[:4] == ["shop.report", "overdue", "1", "2h"]
    assert lines[-1].endswith(tasks.report.lock_key(9))


def test_a_long_scan_gives_every_row_and_shows_progress_on_a_terminal(deployment, tasks):
    tasks.report.delay(1)
    redis, key = deployment.redis.client, tasks.report.lock_key(1)
    record = redis.get(key)
    redis.mset({f"{key[:-22]}{number:022}": record for number in range(10_000)})

    table = unique(deployment, "list")
    assert len(table.stdout.splitlines()) == 10_002
    assert table.stderr == ""
    assert "keys" not in deployment.redis.command_counts()
    with Terminal(deployment, "stats") as terminal:
        terminal.wait_for("10,000 keys read")


def test_only_chosen_ids_are_shown_and_they_stay_text(deployment, tasks):
    tasks.report.delay("private")
    tasks.invoice.delay("\x1b[2Jacme\nü", "private")

    table = unique(deployment, "list").stdout
    details = unique(
        deployment, "show", tasks.invoice.lock_key("\x1b[2Jacme\nü", 0), *BRIEFLY
    ).stdout
    for text in (table, details):
        assert r"\x1b[2Jacme\nü" in text
    assert "private" not in table + details + unique(deployment, "list", "--json").stdout
    assert unique_json(deployment, "list", "--task", "*invoice")[0]["id"] == "\x1b[2Jacme\nü"


def test_a_record_that_cannot_be_read_does_not_stop_the_list(deployment, tasks):
    result = tasks.report.delay(1)
    deployment.redis.client.set(tasks.report.lock_key(2), b"\xff")
    deployment.redis.client.set(tasks.report.lock_key(3), b'{"v":99}')
    assert listed(deployment) == [result.id]


def test_show_finds_one_key_however_the_call_is_spelled(deployment, tasks):
    number = uuid.uuid4()
    tagged = json.dumps({"number": {"__type__": "uuid", "__value__": {"hex": number.hex}}})
    for arguments, key in {
        ("shop.report", "--args", "[42]"): tasks.report.lock_key(42),
        (" shop.report ", "-k", '{"number": 42, "gate": null}'): tasks.report.lock_key(42),
        ("shop.report", "--kwargs", tagged): tasks.report.lock_key(number),
        (f"{tasks.report.lock_key(7)}\n",): tasks.report.lock_key(7),
    }.items():
        facts = unique_json(deployment, "show", *arguments)
        assert (facts["key"], facts["verdict"]) == (key, "free")


def test_show_takes_the_scope_that_a_call_gave(deployment, tasks):
    result = tasks.report.apply_async((1,), unique_scope="urgent")
    facts = unique_json(
        deployment, "show", "shop.report", "-a", "[1]", "--scope", "urgent", *BRIEFLY
    )
    assert facts["task_id"] == result.id
    assert unique_json(deployment, "show", facts["key"], *BRIEFLY)["task"] == "shop.report"


def test_show_names_the_arguments_that_a_key_ignores(deployment, tasks):
    assert shown(deployment, "free", tasks.invoice, 1, "may")["ignored_arguments"] == ["month"]
    assert shown(deployment, "free", tasks.export, 1, "may")["ignored_arguments"] == ["month"]
    assert shown(deployment, "free", tasks.report, 1)["ignored_arguments"] == []


def test_show_says_that_no_worker_answered(deployment, tasks):
    tomorrow = datetime.now(timezone.utc) + timedelta(days=1)
    tasks.report.apply_async((1,), eta=tomorrow)
    facts = shown(deployment, "no consumer", tasks.report, 1, answered=False)
    assert facts["unchecked"] == ["the workers (none answered in 0.2s)"]
    assert f"{tomorrow:%Y-%m-%d %H:%M:%S}" in facts["summary"]


def test_releasing_a_purged_call_frees_its_key_and_fails_its_result(deployment, tasks):
    first = tasks.report.delay(1)
    deployment.app.control.purge()
    second = tasks.report.delay(1)
    assert second.duplicate
    assert "It heals in" in shown(deployment, "orphaned", tasks.report, 1, answered=False)["advice"]

    unique(deployment, "release", "shop.report", "--args", "[1]", *BRIEFLY)
    for result in (first, second):
        with pytest.raises(HolderLostError):
            result.get(timeout=30)
    assert not tasks.report.delay(1).duplicate


def test_a_key_that_changes_while_the_workers_are_asked_is_no_orphan(
    deployment, tasks, monkeypatch
):
    tasks.report.delay(1)
    deployment.app.control.purge()
    monkeypatch.setattr(
        deployment.app.control, "broadcast", lambda *_, **__: tasks.report.release_lock(1)
    )
    assert unique_json(deployment, "show", "shop.report", "-a", "[1]")["verdict"] == "changed"


def test_an_orphan_with_a_result_points_to_another_store(deployment, tasks):
    result = tasks.report.delay(1)
    deployment.app.control.purge()
    deployment.app.backend.mark_as_done(result.id, "done")
    facts = shown(deployment, "orphaned", tasks.report, 1, answered=False)
    assert "another store" in facts["advice"]
    unique(deployment, "release", facts["key"], *BRIEFLY)
    assert result.get(timeout=30) == "done"


def test_the_commands_on_the_reference_page_run(deployment, tasks):
    tasks.report.delay(42)
    page = (ROOT / "docs" / "pages" / "cli.md").read_text()
    commands = re.findall("^celery -A shop unique (.*)", page, re.MULTILINE)
    assert {command.split()[0] for command in commands} == set(COMMANDS)
    for command in commands:
        arguments = shlex.split(command.replace("KEY", tasks.report.lock_key(42)))
        waits = arguments[0] not in ("list", "stats")
        assert unique(deployment, *arguments, *(BRIEFLY if waits else ())).stdout


def test_a_dry_run_releases_nothing_and_asks_nothing(deployment, tasks):
    result = tasks.report.delay(1)
    deployment.app.control.purge()
    [row] = unique_json(deployment, "release", "--orphans", "--dry-run", *BRIEFLY)
    assert (row["task_id"], row["released"]) == (result.id, False)
    assert listed(deployment) == [result.id]
    assert result.state == "PENDING"


def test_release_takes_several_keys_or_a_pattern(deployment, tasks):
    tasks.report.apply_async_many([(1,), (2,), (3,)])
    kept = tasks.sync.delay("a")
    unique(deployment, "release", tasks.report.lock_key(1), tasks.report.lock_key(2), *BRIEFLY)
    assert len(listed(deployment)) == 2
    unique(deployment, "release", "--task", "*.rep*", "-y", *BRIEFLY)
    assert listed(deployment) == [kept.id]


def test_releasing_a_free_key_exits_with_one(deployment, tasks):
    assert "not released" in unique(deployment, "release", tasks.report.lock_key(1), code=1).stderr


@pytest.mark.parametrize("bulk", ["--all", "--orphans", "--task=shop.*", "--older-than=0"])
def test_a_bulk_release_with_no_terminal_is_refused(deployment, tasks, bulk):
    result = tasks.report.delay(1)
    assert "add --yes" in refusal(deployment, "release", bulk)
    assert listed(deployment) == [result.id]


def test_answering_no_releases_nothing(deployment, tasks):
    result = tasks.report.delay(1)
    with Terminal(deployment, "release", "--all") as terminal:
        terminal.wait_for("Release?")
        terminal.answer("n")
        assert terminal.process.returncode == 1
    assert listed(deployment) == [result.id]


def test_only_the_holds_that_were_shown_are_released(deployment, tasks):
    first, second = tasks.report.delay(1), tasks.report.delay(2)
    with Terminal(deployment, "release", "--all", "--json", *BRIEFLY) as terminal:
        terminal.wait_for("Release?")
        assert first.id in terminal.screen
        assert tasks.report.release_lock(1)
        newer = [tasks.report.delay(1).id, tasks.report.delay(3).id]
        released = json.loads(terminal.answer("y"))
    assert [row["task_id"] for row in released] == [second.id]
    assert listed(deployment) == sorted(newer)


def test_the_task_has_the_same_view_and_release(deployment, tasks):
    assert tasks.invoice.get_lock(7, "may") is None
    result = tasks.invoice.delay(7, "may")
    lock, [row] = tasks.invoice.get_lock(7, "june"), unique_json(deployment, "list")
    assert (lock.task_id, lock.id, lock.state) == (result.id, "7", "waiting")
    assert (lock.key, lock.since.isoformat()) == (row["key"], row["since"])
    with pytest.raises(AttributeError):
        lock.state = "running"
    assert [tasks.invoice.release_lock(7, "may") for _ in range(2)] == [True, False]


def test_an_expired_hold_is_not_listed(deployment, tasks):
    tasks.report.apply_async((1,), expires=0.05)
    wait_until(lambda: listed(deployment) == [])
    assert deployment.redis.client.exists(tasks.report.lock_key(1))


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (("show", "shop.report", "--args", "[42"), "--args must be JSON such as '[42]'"),
        (("show", "shop.report", "--args", "42"), "--args must be JSON"),
        (("show", "shop.report", "--args", "[" * 100_000), "--args must be JSON"),
        (("show", "shop.report", "--kwargs", "{'a': 1}"), "double quotes"),
        (("show", "shop.report"), "shop.report(number, gate)"),
        (("show", "shop.reprot"), "Did you mean shop.report?"),
        (("show", "SHOP.REPORT"), "Did you mean shop.report?"),
        (("show", "sync"), "Did you mean shop.sync?"),
        (("show", "shop.plain"), "base=UniqueTask"),
        (("show", "other:\x1b[2J\n"), r"other:\x1b[2J is not a key under this app's prefix"),
        (("show", f"unique:0:shop.report:{'a' * 22}", "-a", "[1]"), "not a key"),
        (("show", "shop.report", "--timeout", "0"), "--timeout must be above zero"),
        (("list", "--task", "shop.reprot", "--json"), "Did you mean shop.report?"),
        (("list", "--state", "stuck"), "waiting, scheduled"),
        (("stats", "--older-than", "-3"), "such as 90, 30s"),
        (("release",), "Give either"),
        (("release", "shop.report", "--all"), "Give either"),
        (("release", "--task", "shop.report", "--args", "[1]", "--yes"), "Give either"),
        (("release", "--task", "", "--yes"), "No unique task matches"),
    ],
    ids=lambda value: " ".join(value)[:50] if isinstance(value, tuple) else "",
)
def test_bad_input_gets_one_clear_line(deployment, arguments, expected):
    assert expected in refusal(deployment, *arguments)


@pytest.mark.parametrize("command", [(), "list", "show", "release", "stats", "doctor"])
def test_help_has_an_example(deployment, command):
    words = [command] if command else []
    assert (
        f"celery -A app unique {command or 'show'}" in unique(deployment, *words, "--help").stdout
    )
