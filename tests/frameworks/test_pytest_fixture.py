"""The `unique_tasks` fixture applies the real rules with no broker or worker, then leaves."""

import subprocess
import sys
import threading
from datetime import datetime, timedelta, timezone
from unittest.mock import patch

import pytest
from celery import Celery, Task, chord
from celery.exceptions import Reject

from celery_unique import DuplicateTaskError, ResultUnavailableError, UniqueError, UniqueTask
from celery_unique.contrib.testing import UniqueTasks
from tests.support.processes import wait_until


def body(item, text=None):
    return text or item


@pytest.fixture
def define(app):
    def define(base=UniqueTask, name="echo", **options):
        return app.task(base=base, name=name, **options)(body)

    return define


def test_it_shows_what_was_sent_skipped_and_run(unique_tasks, define):
    echo = define()
    first, second, _ = echo.delay(7), echo.delay(item=7), echo.delay(8)

    assert unique_tasks.sent == [echo.s(7), echo.s(8)]
    assert unique_tasks.skipped == [echo.s(item=7)]
    assert unique_tasks.ran == []

    unique_tasks.run_due()

    assert unique_tasks.ran == [echo.s(7), echo.s(8)]
    assert (first.get(), second.get(), second.duplicate) == (7, 7, True)
    assert not echo.delay(7).duplicate


def test_a_debounce_runs_the_last_call_when_the_quiet_time_is_over(unique_tasks, define):
    save = define(debounce_for=30, debounce_id="item")
    old = save.delay(1, "old")
    unique_tasks.advance(20)
    new = save.delay(1, "new")

    unique_tasks.advance(29.999)
    assert unique_tasks.ran == []
    unique_tasks.advance(0.001)
    assert unique_tasks.ran == [save.s(1, "new")]
    assert (old.state, new.get()) == ("REVOKED", "new")


def test_identical_debounced_calls_are_one_message_that_max_wait_bounds(unique_tasks, define):
    save = define(debounce_for=30, max_wait=timedelta(minutes=1))
    for _ in range(3):
        assert unique_tasks.ran == []
        save.delay(1)
        unique_tasks.advance(20)

    assert unique_tasks.sent == unique_tasks.ran == [save.s(1)]


def test_a_cooldown_ends_by_the_clock(unique_tasks, define):
    mail = define(unique_cooldown=3600)
    mail.delay(1)
    unique_tasks.advance(3599)
    assert mail.delay(1).duplicate
    unique_tasks.advance(timedelta(seconds=2))
    assert not mail.delay(1).duplicate


def test_a_held_key_skips_calls_however_far_the_clock_moves(unique_tasks, define):
    echo = define(duplicates="raise")
    with unique_tasks.hold(echo, 7) as lock:
        unique_tasks.advance(3600)
        with pytest.raises(DuplicateTaskError) as refusal:
            echo.delay(7)
        assert (refusal.value.task_id, lock.state) == (lock.task_id, "running")

    assert echo.get_lock(7) is None
    assert unique_tasks.sent == unique_tasks.ran == []


@pytest.mark.parametrize(
    "options", [{"unique_until": "processing"}, {"duplicates": "wait"}, {"debounce_for": 5}]
)
def test_a_call_that_waits_for_a_held_key_runs_after_it(unique_tasks, define, options):
    echo = define(**options)
    with unique_tasks.hold(echo, 7):
        result = echo.delay(7)
        unique_tasks.advance(60)
        assert unique_tasks.ran == []
    unique_tasks.advance(60)

    assert unique_tasks.sent == unique_tasks.ran == [echo.s(7)]
    assert result.get() == 7


def test_hold_refuses_a_plain_task_and_a_key_that_is_running(unique_tasks, define):
    echo = define()
    with pytest.raises(TypeError, match="base=UniqueTask"):
        unique_tasks.hold(define(base=Task, name="plain"), 7).__enter__()
    with unique_tasks.hold(echo, 7), pytest.raises(UniqueError, match="other hold"):
        unique_tasks.hold(echo, 7).__enter__()


def test_retries_keep_the_key_and_only_the_final_failure_is_raised(unique_tasks, app):
    @app.task(base=UniqueTask, autoretry_for=[OSError], max_retries=2, default_retry_delay=60)
    def fetch():
        raise OSError("down")

    result = fetch.delay()
    unique_tasks.advance(119)
    assert fetch.delay().duplicate
    with pytest.raises(OSError, match="down"):
        unique_tasks.advance(1)

    assert (len(unique_tasks.sent), len(unique_tasks.ran), result.state) == (1, 3, "FAILURE")
    again = fetch.delay()
    unique_tasks.advance(120, throw=False)
    assert (again.duplicate, again.state) == (False, "FAILURE")


def test_a_requeued_message_comes_back(unique_tasks, app):
    @app.task(base=UniqueTask, acks_late=True)
    def flaky():
        if len(unique_tasks.ran) == 1:
            raise Reject(requeue=True)
        return "done"

    result = flaky.delay()
    unique_tasks.run_due()
    assert result.get() == "done"


def test_workflows_and_plain_tasks_run(unique_tasks, define):
    echo, plain = define(), define(base=Task, name="plain")
    result = (echo.si(1) | chord([echo.s(), echo.s()], plain.s())).delay()
    unique_tasks.run_due()

    assert result.get() == [1, 1]
    assert unique_tasks.ran == [echo.s(1)] * 3 + [plain.s([1, 1])]


def test_messages_sent_by_name_are_admitted_at_the_worker(unique_tasks, app, define):
    save = define(debounce_for=30, debounce_id="item")
    app.send_task("echo", [1, "old"])
    unique_tasks.advance(1)
    app.send_task("echo", [1, "new"])
    app.send_task("elsewhere.notify")
    unique_tasks.advance(30)

    assert unique_tasks.ran == [save.s(1, "new")]
    assert unique_tasks.sent[-1] == app.signature("elsewhere.notify")


def test_an_option_can_be_patched_after_the_task_was_called(unique_tasks, define, monkeypatch):
    echo = define(debounce_for=60)
    echo.delay(1)
    monkeypatch.setattr(echo, "debounce_for", 5)
    echo.delay(2)
    unique_tasks.advance(5)

    assert unique_tasks.ran == [echo.s(2)]


def test_the_real_clock_expires_nothing(unique_tasks, define):
    echo, expires = define(), unique_tasks.now + timedelta(milliseconds=1)
    wait_until(lambda: datetime.now(timezone.utc) > expires)
    result = echo.apply_async([1], expires=expires)
    unique_tasks.run_due()

    assert result.state == "SUCCESS"


def test_remote_control_finds_no_worker(unique_tasks, app):
    assert app.control.inspect(timeout=0.01).active() is None


def test_revoked_and_expired_calls_do_not_run(unique_tasks, app, define):
    echo = define()
    results = [echo.delay(1), echo.delay(2), echo.apply_async([3], countdown=9, expires=5)]
    results[0].revoke()
    app.control.revoke(results[1].id)
    unique_tasks.advance(9)

    assert unique_tasks.ran == []
    assert [result.state for result in results] == ["REVOKED"] * 3
    assert [echo.get_lock(item) for item in (1, 2, 3)] == [None] * 3


@pytest.mark.parametrize(
    "settings",
    [
        {"task_always_eager": True},
        {"task_protocol": 1},
        {"task_compression": "gzip", "task_serializer": "msgpack", "accept_content": ["msgpack"]},
        {"timezone": "Asia/Tokyo"},
        {"timezone": "Asia/Tokyo", "enable_utc": False},
        {"result_backend": "rpc://"},
        {"unique_backend": "redis+socket:///nonexistent/locks.sock"},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_it_works_whatever_the_app_configures(unique_tasks, app, define, settings):
    app.conf.update(result_accept_content=["json"], **settings)
    echo = define()
    echo.apply_async([7], eta=unique_tasks.now + timedelta(seconds=10))
    duplicate = echo.delay(7)
    unique_tasks.advance(9)
    assert unique_tasks.ran == []
    unique_tasks.advance(1)

    assert (duplicate.duplicate, duplicate.get()) == (True, 7)


def test_a_body_can_be_mocked_after_it_has_run(unique_tasks, define):
    plain = define(base=Task)
    plain.delay(7)
    unique_tasks.run_due()
    with patch.object(plain, "run", return_value="mocked"):
        result = plain.delay(7)
        unique_tasks.run_due()
    assert result.get() == "mocked"


def test_waiting_for_a_call_that_has_not_run_fails_at_once(unique_tasks, define):
    with pytest.raises(ResultUnavailableError, match="run_due"):
        define().delay(7).get()


def test_an_endless_loop_is_an_error(unique_tasks, app, monkeypatch):
    monkeypatch.setattr("celery_unique.contrib.testing.tasks.MAX_AT_ONE_MOMENT", 20)

    @app.task(base=UniqueTask, unique_until="processing", name="again")
    def again():
        again.delay()

    again.delay()
    with pytest.raises(UniqueError, match="again keeps being called"):
        unique_tasks.run_due()


def test_the_clock_does_not_go_back(unique_tasks):
    with pytest.raises(ValueError, match="advance"):
        unique_tasks.advance(-1)


@pytest.mark.parametrize("used_before", [False, True])
def test_it_undoes_itself(redis_server, used_before):
    app = Celery(broker=redis_server.url, fixups=[])
    echo = app.task(base=UniqueTask, name="echo")(body)
    if used_before:
        echo.delay(1)
    classes, threads = [dict(vars(cls)) for cls in (Celery, Task)], set(threading.enumerate())

    with UniqueTasks() as tasks:
        assert not echo.delay(1).duplicate
        tasks.run_due()
        echo.delay(2)

    assert [dict(vars(cls)) for cls in (Celery, Task)] == classes
    assert set(threading.enumerate()) <= threads
    assert [echo.delay(2).duplicate, echo.delay(2).duplicate] == [False, True]
    assert echo.lock_key(2).startswith("unique:0:")
    assert redis_server.client.llen("celery") == 1 + used_before
    assert tasks.skipped == []


def test_the_plugin_imports_no_celery_for_suites_that_do_not_use_it():
    code = "import sys, celery_unique.contrib.pytest; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()

    assert "celery_unique.contrib.pytest" in loaded
    assert not {"celery", "kombu", "redis"} & set(loaded)
