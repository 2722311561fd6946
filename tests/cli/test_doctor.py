import time

import pytest

from celery_unique.stores import MemoryStore
from tests.cli.running import BRIEFLY, SHOP, eventually, shown, unique, unique_json
from tests.support.processes import free_port


def findings(report, level):
    return [finding for finding in report["findings"] if finding["level"] == level]


def only_failure(deployment):
    report = unique_json(deployment, "doctor", *BRIEFLY, code=1)
    [failure] = findings(report, "fail")
    assert not report["ok"]
    return failure


def test_with_no_workers_it_passes_says_so_and_leaves_nothing_behind(deploy):
    deployment = deploy(SHOP)
    report = unique_json(deployment, "doctor", *BRIEFLY)
    assert [finding["check"] for finding in findings(report, "ok")] == [
        "store",
        "clock",
        "retention",
    ]
    [warning] = findings(report, "warn")
    assert "none answered" in warning["message"]
    assert deployment.redis.client.keys("unique*") == []
    assert report["tasks"]["shop.mail"] == {
        "unique_id": ["to"],
        "unique_until": "finished",
        "duplicates": "skip",
        "unique_cooldown": 3600,
        "max_running": 1,
    }
    assert "debounce_id=['doc'] debounce_for=300" in unique(deployment, "doctor", *BRIEFLY).stdout


def test_each_worker_that_differs_is_named(deploy, tmp_path):
    deployment = deploy(SHOP, unique_lease=30)
    environments = [
        {"SHOP_UNIQUE_BACKEND": f"file://{tmp_path}"},
        {"SHOP_UNIQUE_PREFIX": "staging"},
        {"SHOP_SKEW": "-60"},
        {"SHOP_UNIQUE_BACKEND": f"redis://127.0.0.1:{free_port()}"},
        {},
    ]
    for environment in environments:
        deployment.start_worker(pool="solo", env=environment, wait=False)
    for worker in deployment.workers:
        worker.wait_until_ready()
    report = eventually(
        lambda: unique_json(deployment, "doctor", *BRIEFLY, code=None),
        lambda report: sum(f["check"] == "sharing" for f in report["findings"]) == 5,
    )
    store, prefix, clock, broken = findings(report, "fail")
    assert store["message"].startswith(f"worker1@test uses file://{tmp_path}")
    assert "unique_backend" in store["fix"]
    assert prefix["message"].startswith("worker2@test has the prefix staging")
    assert "unique_prefix" in prefix["fix"]
    assert clock["message"].startswith("worker3@test is ")
    assert "behind" in clock["message"]
    assert broken["message"].startswith("worker4@test: redis://127.0.0.1:")
    assert broken["fix"].startswith("Let that host reach the store")


def first_failure(deployment):
    """On a busy machine a worker may answer too late to be counted at all."""
    report = eventually(
        lambda: unique_json(deployment, "doctor", *BRIEFLY, code=None), lambda r: not r["ok"]
    )
    return findings(report, "fail")[0]


def test_a_worker_that_has_the_task_as_a_plain_one_fails_and_its_run_is_no_orphan(deploy):
    deployment = deploy(SHOP)
    deployment.start_worker(env={"SHOP_PLAIN": "report"})
    assert "worker1@test runs shop.report without" in first_failure(deployment)["message"]
    gate = deployment.gate()
    result = deployment.tasks.report.delay(gate)
    deployment.journal.wait_for("start")
    assert shown(deployment, "reserved", deployment.tasks.report, gate)["task_id"] == result.id


def test_a_worker_whose_store_hangs_is_waited_for_and_fails(deploy, redis_server):
    deployment = deploy(SHOP)
    deployment.start_worker(env={"SHOP_UNIQUE_BACKEND": redis_server.url})
    redis_server.freeze()
    assert first_failure(deployment)["message"].startswith("worker1@test: redis://")


def test_a_store_on_one_host_is_warned_of_before_any_worker_is_up(deploy, tmp_path):
    for url in (f"file://{tmp_path}", f"db+sqlite:///{tmp_path}/locks.db"):
        report = unique_json(deploy(SHOP, unique_backend=url), "doctor", *BRIEFLY)
        assert findings(report, "warn")[0]["message"].startswith("Other hosts cannot reach")


def test_an_evicting_redis_fails(deploy):
    arguments = ("--maxmemory", "100mb", "--maxmemory-policy", "volatile-lru")
    failure = only_failure(deploy(SHOP, redis_args=arguments))
    assert "volatile-lru" in failure["message"]
    assert failure["fix"] == "Set maxmemory-policy to noeviction."


def test_a_redis_that_hides_its_policy_only_warns(deploy):
    deployment = deploy(SHOP)
    deployment.redis.client.execute_command("ACL", "SETUSER", "default", "-info")
    report = unique_json(deployment, "doctor", *BRIEFLY)
    assert findings(report, "warn")[0]["check"] == "eviction"


def test_a_retention_below_twice_the_visibility_timeout_fails(deploy):
    options = {"visibility_timeout": 7200}
    failure = only_failure(deploy(SHOP, unique_retention=10_000, broker_transport_options=options))
    assert failure["fix"].startswith("Raise unique_retention to 14400")


def test_a_wrong_setting_fails(deploy):
    assert "unique_lease" in only_failure(deploy(SHOP, unique_lease="soon"))["message"]


def test_a_dead_store_fails_with_a_fix_of_ours_and_not_the_drivers_words(deploy):
    failure = only_failure(deploy(SHOP, unique_backend=f"redis://127.0.0.1:{free_port()}"))
    assert "Connection refused" in failure["message"]
    assert failure["fix"] == "Start it, or correct its URL."


class Careless(MemoryStore):
    def swap(self, key, expected, new, ttl):
        held = self.get(key)
        time.sleep(0.05)
        if held == expected:
            super().swap(key, self.get(key), new, ttl)
        return held


class Fast(MemoryStore):
    def clock(self):
        return time.time() + 3600


@pytest.mark.parametrize(("store", "fault"), [(Careless, "is not atomic"), (Fast, "ahead of")])
def test_a_faulty_store_fails(deploy, store, fault):
    deployment = deploy(SHOP)
    deployment.app.conf.unique_backend = store()
    assert fault in only_failure(deployment)["message"]
