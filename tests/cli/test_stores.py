"""Where the commands look, and what they say when they cannot."""

import importlib
import json
import subprocess
import sys
import uuid

import pytest
from kombu import Exchange, Queue

from celery_unique import UniqueTask
from tests.cli.running import BRIEFLY, SHOP, refusal, shown, unique, unique_json
from tests.support.processes import TIMEOUT, free_port
from tests.support.redis_server import RedisServer


def test_discovered_tasks_and_their_own_stores_are_covered(deploy, monkeypatch):
    deployment = deploy("tests.cli.apps.elsewhere")
    monkeypatch.delitem(sys.modules, "tests.cli.apps.discovered", raising=False)
    tasks = importlib.import_module("tests.cli.apps.discovered")
    listed = [task.delay(1).id for task in (tasks.usual, tasks.spelled_out, tasks.in_files)]
    unlisted = tasks.unlisted.delay(1)

    done = deployment.celery("unique", "list", "--json", check=False)
    assert sorted(row["task_id"] for row in json.loads(done.stdout)) == sorted(listed)
    assert done.returncode == 69
    assert "Unlisted cannot list its keys" in done.stderr
    assert unique_json(deployment, "stats", code=69)["held"] == 3
    assert len(unique_json(deployment, "list", "--task", "listed.*")) == 3

    key = tasks.unlisted.lock_key(1)
    assert unique_json(deployment, "show", key, *BRIEFLY)["task_id"] == unlisted.id
    unique(deployment, "release", key, tasks.in_files.lock_key(1), *BRIEFLY)
    assert tasks.unlisted.get_lock(1) is tasks.in_files.get_lock(1) is None


def test_the_key_of_a_task_that_was_removed_can_be_seen_and_released(deploy):
    deployment = deploy(SHOP)
    deployment.tasks.report.delay(1)
    del deployment.app.tasks["shop.report"]
    [row] = unique_json(deployment, "list", "--task", "shop.report")
    assert unique_json(deployment, "show", row["key"], *BRIEFLY)["verdict"] == "unknown"
    unique(deployment, "release", row["key"], *BRIEFLY)
    assert unique_json(deployment, "list") == []


def test_a_context_is_given_as_an_option(deploy):
    deployment, tenant = deploy(SHOP), ["acme"]
    deployment.app.conf.unique_context = lambda: tenant[0]
    result = deployment.tasks.report.delay(1)
    show = ("show", "shop.report", "--args", "[1]", *BRIEFLY)
    assert unique_json(deployment, "list")[0]["id"] == "acme/"
    tenant[0] = None
    assert "--context" in unique_json(deployment, *show)["unchecked"][0]
    tenant.clear()
    assert "--context" in refusal(deployment, *show)
    assert unique_json(deployment, *show, "--context", "acme")["task_id"] == result.id


@pytest.mark.parametrize("tenant", [42, "42", uuid.UUID(int=5)], ids=repr)
def test_a_context_is_given_as_the_list_shows_it(deploy, tenant):
    deployment = deploy(SHOP)
    deployment.app.conf.unique_context = lambda: tenant
    result = deployment.tasks.report.delay(1)
    show = ("show", "shop.report", "--args", "[1]", "--context", tenant, *BRIEFLY)
    assert unique_json(deployment, *show)["task_id"] == result.id


def test_a_context_is_refused_where_the_app_has_none(deploy):
    line = refusal(deploy(SHOP), "show", "shop.report", "--args", "[1]", "--context", "acme")
    assert "no unique_context" in line


def test_a_malformed_typed_argument_gives_one_line(deploy):
    arguments = '[{"__type__": "uuid", "__value__": {"hex": 5}}]'
    assert "must be JSON" in refusal(deploy(SHOP), "show", "shop.report", "--args", arguments)


def test_a_route_that_depends_on_arguments_is_not_guessed(deploy):
    deployment = deploy(SHOP)
    deployment.app.conf.task_routes = lambda name, args, *_, **__: {"queue": f"q{len(args)}"}
    deployment.app.amqp.flush_routes()
    deployment.app.amqp.router = deployment.app.amqp.Router()
    deployment.tasks.report.delay(1)
    facts = shown(deployment, "no consumer", deployment.tasks.report, 1, answered=False)
    assert "-Q q1" in facts["advice"]
    assert unique_json(deployment, "release", "--orphans", "--yes", *BRIEFLY) == []


def test_a_holder_is_not_looked_for_by_arguments_that_its_key_ignores(deploy):
    deployment = deploy(SHOP)
    deployment.app.conf.task_routes = lambda name, args, *_, **__: {"queue": args[1]}
    deployment.app.amqp.flush_routes()
    deployment.app.amqp.router = deployment.app.amqp.Router()
    result = deployment.tasks.invoice.delay("acme", "may")
    unique(deployment, "release", "shop.invoice", "--args", '["acme", "june"]', *BRIEFLY)
    assert result.state == "PENDING"


def test_a_forgotten_app_is_asked_for(tmp_path):
    command = [sys.executable, "-m", "celery", "--broker", "memory://", "unique", "list"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    assert "celery -A app unique" in done.stderr


def test_without_remote_control_no_message_is_called_an_orphan(deploy):
    deployment = deploy(SHOP, worker_enable_remote_control=False)
    deployment.tasks.report.delay(1)
    deployment.app.control.purge()
    facts = shown(deployment, "unknown", deployment.tasks.report, 1, answered=False)
    assert "no remote control" in facts["unchecked"][0]


def test_show_answers_with_the_broker_and_the_result_backend_down(deploy, tmp_path):
    deployment = deploy(SHOP, unique_backend=f"file://{tmp_path}")
    result = deployment.tasks.report.apply_async((1,), ignore_result=True)
    deployment.redis.kill()
    facts = shown(deployment, "unknown", deployment.tasks.report, 1, answered=False)
    assert facts["task_id"] == result.id
    assert [what.split(" (")[0] for what in facts["unchecked"]] == [
        "the workers",
        "the result backend",
    ]


def test_a_dead_store_gives_one_line_without_its_password(deploy):
    deployment = deploy(SHOP, unique_backend=f"redis://:hunter2@127.0.0.1:{free_port()}/0")
    call = ("shop.report", "--args", "[1]")
    lines = [
        refusal(deployment, *arguments, code=69)
        for arguments in [
            ("list", "--json"),
            ("stats",),
            ("release", *call),
            ("release", "--all", "-y"),
        ]
    ]
    done = deployment.celery("unique", "show", *call, check=False)
    assert (done.returncode, done.stderr.count("\n")) == (69, 1)
    doctor = unique(deployment, "doctor", *BRIEFLY, code=1).stdout
    for text in [*lines, done.stderr, doctor]:
        assert "is unavailable" in text
        assert "hunter2" not in text


@pytest.mark.parametrize(("password", "code"), [("hunter2", 0), ("hunter3", 2)])
def test_a_password_is_never_printed(deploy, tmp_path, password, code):
    with RedisServer(tmp_path, password="hunter2") as server:
        deployment = deploy(SHOP, unique_backend=server.url.replace("hunter2", password))
        text = unique(deployment, "show", "shop.report", "-a", "[1]", code=code).output
        text += unique(deployment, "doctor", "--json", *BRIEFLY, code=None).output
    assert str(server.port) in text
    assert "hunter" not in text


def test_a_workers_settings_show_no_password_however_they_are_written(deploy):
    deployment = deploy(
        SHOP,
        unique_backend=[f"sentinel://:hunter2@127.0.0.1:{free_port()}/0" for _ in range(2)],
        unique_backend_options='{"master_name": "m", "sentinel_kwargs": {"password": "hunter3"}}',
    )
    worker = deployment.start_worker(concurrency=1)
    shown = str(deployment.app.control.inspect([worker.hostname], timeout=TIMEOUT).conf())
    assert "sentinel://" in shown and "master_name" in shown
    assert "hunter" not in shown


def test_a_result_backend_that_celery_cannot_load_gives_one_line(deploy, tmp_path):
    deployment = deploy(SHOP, broker_url="memory://", result_backend=f"unix://{tmp_path}/redis")
    assert "Celery refuses the result backend" in refusal(deployment, "list")


def test_other_celery_commands_load_little_of_ours():
    code = (
        "import sys, celery.bin.celery, celery.worker.control as c\n"
        "assert 'unique_locks' in c.Panel.data\n"
        "print(*sorted(m for m in sys.modules if m.startswith(('celery_unique', 'redis'))))"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    parts = ["", ".cli", ".errors", ".internals", ".record", ".worker", ".worker.control"]
    assert done.stdout.split() == [f"celery_unique{part}" for part in parts]


def test_a_queued_message_is_found_under_the_brokers_key_prefix(deploy):
    deployment = deploy(SHOP, broker_transport_options={"global_keyprefix": "shop:"})
    result = deployment.tasks.report.delay(1)
    assert unique_json(deployment, "release", "--orphans", "--yes", *BRIEFLY) == []
    shown(deployment, "no consumer", deployment.tasks.report, 1, answered=False)
    assert result.state == "PENDING"


@pytest.mark.filterwarnings("ignore::celery.exceptions.CDeprecationWarning")
@pytest.mark.parametrize("named_by", ["call", "task"])
def test_a_message_routed_by_its_exchange_is_no_orphan(deploy, named_by):
    deployment, route = deploy(SHOP), {"exchange": "media", "routing_key": "video"}
    task = deployment.tasks.report
    with deployment.app.connection_for_write() as broker:
        Queue("films", Exchange("media"), "video", channel=broker.default_channel).declare()
    if named_by == "task":
        task = deployment.app.task(task.run, base=UniqueTask, name="film", shared=False, **route)
    result = task.apply_async((1,), **(route if named_by == "call" else {}))
    assert deployment.redis.client.llen("films") == 1
    assert unique_json(deployment, "release", "--orphans", "--yes", *BRIEFLY) == []
    shown(deployment, "unknown", task, 1, answered=False)
    assert result.state == "PENDING"
