"""Verdicts that need a real worker, or its death."""

import json
from datetime import datetime, timedelta, timezone

import pytest

from celery_unique import HolderLostError, clock
from celery_unique.record import SECOND
from tests.cli.running import BRIEFLY, SHOP, eventually, refusal, shown, unique, unique_json
from tests.support.processes import wait_until
from tests.support.rabbitmq_server import rabbitmq_server

SILENCE = ["the workers (none answered in 0.2s)"]


@pytest.fixture(scope="module")
def shared_deployment(deploy_for_module):
    deployment = deploy_for_module(SHOP)
    deployment.start_worker(concurrency=1)
    return deployment


def start(deployment, task):
    gate = deployment.gate()
    result = task.delay(gate)
    deployment.journal.wait_for("start", task_id=result.id)
    return gate, result


def test_a_run_is_shown_with_its_worker_and_the_call_behind_it(deployment, tasks):
    gate, result = start(deployment, tasks.sync)
    behind = tasks.sync.delay(gate)
    facts = shown(deployment, "running", tasks.sync, gate)
    assert facts["summary"].startswith("Running on worker1@test for ")
    assert "confirms" not in facts["summary"]
    assert (facts["task_id"], facts["others"]) == (result.id, [behind.id])
    table = unique(deployment, "list", "--state", "running").stdout
    assert f"{result.id} +1  worker1@test" in table


def test_inspect_asks_the_workers_which_holds_they_run(deployment, tasks):
    gate, result = start(deployment, tasks.report)
    tasks.report.apply_async((f"later than {gate}",), countdown=500)
    done = eventually(
        lambda: deployment.celery("inspect", "unique_locks", "--json", check=False),
        lambda done: done.returncode == 0,
    )
    [hold] = json.loads(done.stdout)["worker1@test"]
    assert (hold["key"], hold["task_id"]) == (tasks.report.lock_key(gate), result.id)


def test_a_call_behind_a_busy_worker_is_reserved_or_queued(deployment, tasks, item):
    start(deployment, tasks.report)
    results = tasks.report.apply_async_many([([item, number],) for number in range(12)])
    assert "worker1@test" in shown(deployment, "reserved", tasks.report, [item, 0])["summary"]
    assert "'celery'" in shown(deployment, "queued", tasks.report, [item, 11])["summary"]
    deployment.open_all_gates()
    results[-1].get(timeout=30)


def test_a_holder_that_is_due_tomorrow_is_shown_and_can_be_overtaken(deployment, tasks):
    tomorrow = datetime.now(timezone.utc) + timedelta(days=1)
    holder = tasks.report.apply_async((7,), eta=tomorrow)
    assert tasks.report.delay(7).duplicate
    facts = shown(deployment, "scheduled", tasks.report, 7)
    assert f"{tomorrow:%Y-%m-%d %H:%M:%S} UTC" in facts["summary"]
    assert 'duplicates="wait"' in facts["advice"]
    assert tasks.report.apply_async((7,), duplicates="wait").get(timeout=30) == 7
    assert tasks.report.get_lock(7).task_id == holder.id


def test_a_debounced_call_and_a_cooldown_are_told_apart(deployment, tasks, item):
    tasks.save.delay(item, "first")
    last = tasks.save.delay(item, "last")
    tasks.mail.delay(item).get(timeout=30)
    assert shown(deployment, "debouncing", tasks.save, item, "")["task_id"] == last.id
    assert shown(deployment, "cooling down", tasks.mail, item)["result"] == "SUCCESS"
    unique(deployment, "release", tasks.mail.lock_key(item))
    assert not tasks.mail.delay(item).duplicate


def test_a_live_run_is_released_by_key_but_by_arguments_only_if_confirmed(deployment, tasks):
    gate, result = start(deployment, tasks.report)
    by_arguments = ("release", "shop.report", "--args", json.dumps([gate]))
    assert "live run" in refusal(deployment, *by_arguments)
    assert tasks.report.get_lock(gate).state == "running"
    unique(deployment, "release", tasks.report.lock_key(gate))
    assert tasks.report.get_lock(gate) is None
    deployment.open(gate)
    assert result.get(timeout=30) == gate

    gate, _ = start(deployment, tasks.report)
    unique(deployment, "release", "shop.report", "--args", json.dumps([gate]), "--yes")
    assert tasks.report.get_lock(gate) is None


def test_a_live_run_whose_lease_has_lapsed_is_no_orphan(deployment, tasks, monkeypatch):
    gate, result = start(deployment, tasks.report)
    monkeypatch.setattr(clock, "now", lambda now=clock.now: now() + 700 * SECOND)
    assert shown(deployment, "unrenewed", tasks.report, gate)["state"] == "lease lapsed"
    unique(deployment, "release", tasks.report.lock_key(gate), "--timeout", "2")
    assert result.state == "PENDING"


def test_only_orphans_are_released_as_orphans(deployment, tasks, item):
    start(deployment, tasks.report)
    tasks.report.delay(f"{item} reserved")
    tasks.report.apply_async((f"{item} scheduled",), countdown=500)
    tasks.report.apply_async((f"{item} queued",), queue="unread")
    tasks.save.delay(item, "debouncing")
    lost = tasks.report.apply_async((f"{item} lost",), queue="purged")
    deployment.redis.client.delete("purged")

    released = unique_json(deployment, "release", "--orphans", "--yes", *BRIEFLY)
    assert [row["task_id"] for row in released] == [lost.id]
    with pytest.raises(HolderLostError):
        lost.get(timeout=30)


@pytest.mark.parametrize("options", [{}, {"global_keyprefix": "shop:"}], ids=["plain", "prefixed"])
def test_a_dead_workers_run_is_an_orphan_but_a_message_that_it_took_is_not(deploy, options):
    deployment = deploy(SHOP, unique_lease=1, broker_transport_options=options)
    tasks, worker = deployment.tasks, deployment.start_worker(concurrency=1)
    taken = tasks.report.apply_async((1,), countdown=500)
    gate, run = start(deployment, tasks.sync)
    behind = tasks.sync.apply_async((gate,), queue="unread")
    deployment.journal.wait_for("received", task_id=taken.id)
    worker.kill()
    wait_until(lambda: tasks.sync.get_lock(gate).state == "lease lapsed")

    assert shown(deployment, "taken", tasks.report, 1, answered=False)["unchecked"] == SILENCE
    facts = shown(deployment, "orphaned", tasks.sync, gate, answered=False)
    assert "worker1@test is gone" in facts["summary"]
    done = unique(deployment, "release", "--orphans", "--yes", "--json", *BRIEFLY)
    assert [row["task_id"] for row in json.loads(done.stdout)] == [run.id]
    assert "none answered" in done.stderr
    with pytest.raises(HolderLostError):
        run.get(timeout=30)
    assert tasks.sync.get_lock(gate).task_id == behind.id
    assert tasks.report.get_lock(1).task_id == taken.id


def test_a_message_sent_by_name_is_looked_for_in_the_queue_that_it_came_from(deploy):
    deployment = deploy(SHOP)
    worker = deployment.start_worker(concurrency=1, queues="drafts")
    result = deployment.app.send_task("shop.save", (1, "text"), queue="drafts")
    deployment.journal.wait_for("postrun", task_id=result.id)
    worker.stop()
    assert deployment.redis.client.llen("drafts") == 1
    assert unique_json(deployment, "release", "--orphans", "--yes", *BRIEFLY) == []
    facts = shown(deployment, "no consumer", deployment.tasks.save, 1, "", answered=False)
    assert "-Q drafts" in facts["advice"]


def test_messages_are_traced_on_rabbitmq(deploy, tmp_path):
    with rabbitmq_server(tmp_path) as url:
        store = f"file://{tmp_path}/locks"
        deployment = deploy(SHOP, broker_url=url, unique_backend=store)
        tasks = deployment.tasks
        tasks.report.delay(1)
        shown(deployment, "no consumer", tasks.report, 1, answered=False)
        deployment.app.control.purge()
        worker = deployment.start_worker(concurrency=1)
        shown(deployment, "orphaned", tasks.report, 1)

        start(deployment, tasks.report)
        deployment.journal.wait_for("received", task_id=tasks.report.delay(2).id)
        shown(deployment, "reserved", tasks.report, 2)
        worker.freeze()
        assert shown(deployment, "taken", tasks.report, 2, answered=False)["unchecked"] == SILENCE
        for number in range(3, 10):  # More than it may prefetch.
            tasks.report.delay(number)
        shown(deployment, "queued", tasks.report, 9, answered=False)
        worker.kill()
        deployment.app.close()
