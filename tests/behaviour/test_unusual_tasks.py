"""Tasks and calls that are written in a less usual way, and must lose nothing for it."""

import functools
from datetime import datetime, timedelta, timezone
from unittest import mock

import pydantic
import pytest
from celery.contrib.abortable import AbortableTask
from celery.contrib.testing.worker import start_worker
from celery.exceptions import TimeoutError
from celery.result import ResultSet
from kombu.exceptions import EncodeError

from celery_unique import ConfigurationError, ResultUnavailableError, UniqueTask, results
from tests.support.processes import TIMEOUT, wait_until


@pytest.fixture
def in_process_worker(app):
    app.conf.worker_hijack_root_logger = False
    return functools.partial(start_worker, app, perform_ping_check=False, shutdown_timeout=TIMEOUT)


def naive_utc(**offset):
    return datetime.now(timezone.utc).replace(tzinfo=None) + timedelta(**offset)


@pytest.mark.parametrize("options", [{}, {"debounce_for": 5}])
def test_a_naive_eta_is_utc_as_it_is_for_celery(new_app, define, options):
    task = define(on=new_app(timezone="Asia/Tokyo"), **options)
    eta = naive_utc(minutes=5)
    task.apply_async((1,), eta=eta)
    assert abs(task.get_lock(1).due - eta.replace(tzinfo=timezone.utc)) < timedelta(seconds=1)


def test_a_naive_expiry_is_utc_as_it_is_for_celery(new_app, define):
    task = define(on=new_app(timezone="Asia/Tokyo"))
    calls = [task.apply_async((1,), expires=naive_utc(minutes=5)) for _ in range(2)]
    assert [call.duplicate for call in calls] == [False, True]


def test_an_id_function_whose_names_would_get_other_values_is_refused(define):
    with pytest.raises(ConfigurationError, match=r"sync: unique_id .* after `self`"):
        define(unique_id=lambda task, item: item)


def test_an_id_function_may_return_none_only_for_an_argument_that_is_none(define):
    with pytest.raises(ConfigurationError, match="unique_id returned None"):
        define(unique_id=lambda *args, **kwargs: kwargs.get("item")).delay(item=1)
    assert not define("other", unique_id=lambda item: item).delay(None).duplicate


def test_a_decorator_that_supplies_an_argument_needs_the_id_by_keyword(app):
    def with_session(function):
        return functools.wraps(function)(lambda *a, **k: function(*a, **k, session=None))

    @app.task(base=UniqueTask, unique_id="user_id", shared=False, typing=True)
    @with_session
    def sync(user_id, session): ...

    with mock.patch.object(type(sync._get_current_object()), "__header__", lambda *a, **k: None):
        assert [sync.delay(user_id=n).duplicate for n in (1, 2, 1)] == [False, False, True]
        with pytest.raises(ConfigurationError, match="by keyword"):
            sync.delay(1)


def test_options_set_on_an_instance_count(app):
    class Save(UniqueTask):
        name = "save"

        def __init__(self, quiet):
            self.debounce_for, self.debounce_id = quiet, "doc"

        def run(self, doc, text): ...

    save = app.register_task(Save(5))
    save.delay(1, "a")
    assert save.get_lock(1, "b").state == "debouncing"


def test_an_option_changed_after_the_first_call_counts_until_it_is_undone(define):
    task = define()
    task.delay(1)
    with mock.patch.object(task, "duplicates", "wait"):
        assert not task.delay(1).duplicate
    assert task.delay(1).duplicate


@pytest.mark.parametrize("option", ["debounce_seconds", "unique_ttl", "unique_by", "lock_timeout"])
def test_an_invented_option_is_refused(define, option):
    with pytest.raises(ConfigurationError, match=f"sync: {option} is not read here"):
        define(**{option: 30})


def test_attributes_of_the_users_own_are_left_alone(define):
    task = define(unique_visitors=0, unique_count=0, cooldown=lambda self: None)
    assert not task.delay(1).duplicate


def test_an_unknown_store_is_refused_at_definition(define):
    with pytest.raises(ConfigurationError, match=r"sync: unique_via: postgres:// .*db\+"):
        define(unique_via="postgres://localhost/app")


def test_a_context_function_that_needs_arguments_is_refused(new_app, define):
    with pytest.raises(ConfigurationError, match="unique_context"):
        define(on=new_app(unique_context=lambda request: request)).delay(1)


def test_an_overdue_call_is_never_sent_again_as_another_task(new_app, define, server, queued):
    app = new_app(unique_lease=0.1)
    first, second = (define(name, on=app, unique_scope="shared") for name in ("first", "second"))
    held = first.delay(1)
    server.client.delete("celery")
    wait_until(lambda: first.get_lock(1).state == "overdue")
    result = second.delay(1)
    assert not result.duplicate
    assert result.id != held.id
    assert [(m.headers["task"], m.id) for m in queued()] == [("second", result.id)]


def test_many_calls_go_through_an_override_of_apply_async(define, queued):
    class Tenanted(UniqueTask):
        def apply_async(self, args=None, kwargs=None, **options):
            return super().apply_async(args, kwargs, headers={"tenant": "a"}, **options)

    sent = define(base=Tenanted).apply_async_many([(1,), (2,), (1,)])
    assert [result.duplicate for result in sent] == [False, False, True]
    assert [message.headers["tenant"] for message in queued()] == ["a", "a"]


@pytest.mark.parametrize("bases", [(UniqueTask, AbortableTask), (AbortableTask, UniqueTask)])
def test_an_abortable_task_stays_abortable(define, bases):
    task = define(base=type("Both", bases, {}))
    first, second = task.delay(1), task.delay(1)
    assert (first.duplicate, second.duplicate) == (False, True)
    second.abort()
    assert task.is_aborted(task_id=first.id)


def test_a_cooldown_that_outlives_its_result_does_not_hang(
    define, new_app, in_process_worker, monkeypatch
):
    task = define(unique_cooldown=100)
    first = task.delay(1, "value")
    with in_process_worker():
        assert first.get(TIMEOUT) == "value"
    monkeypatch.setattr(results, "SAVING_TIME", 0.1)
    assert task.delay(1, "value").get() == "value"
    first.forget()
    # Another client: before Celery 5.7, this one keeps a forgotten value in a buffer.
    elsewhere = define(on=new_app(), unique_cooldown=100)
    with pytest.raises(ResultUnavailableError, match="expired or been forgotten"):
        elsewhere.delay(1, "value").get()


def test_a_duplicate_gets_the_result_after_an_earlier_wait_gave_up(define, in_process_worker):
    task = define()
    first = task.delay(1, "value")
    with pytest.raises(TimeoutError):
        first.get(timeout=0.05)
    second = task.delay(1, "value")
    with in_process_worker():
        assert second.get(TIMEOUT) == "value"


def test_a_set_of_results_gives_each_duplicate_its_value(define, in_process_worker):
    batch = ResultSet(define().apply_async_many([(8, "a"), (8, "a"), (7, "b")]))
    with in_process_worker():
        assert batch.get(TIMEOUT) == ["a", "a", "b"]


def test_a_task_may_have_a_name_like_celerys_own(define):
    task = define("celery.sync_users")
    assert [task.delay(1).duplicate for _ in range(2)] == [False, True]


class Basket(pydantic.BaseModel):
    items: set[int]


def test_a_set_inside_a_model_has_no_order(app):
    @app.task(base=UniqueTask, pydantic=True, shared=False)
    def price(basket: Basket): ...

    one, other = Basket(items=[0, 8]), Basket(items=[8, 0])
    assert list(one.items) != list(other.items)
    assert price.lock_key(one) == price.lock_key(other)


def test_an_id_whose_publish_failed_starts_afresh_when_it_is_sent_again(define):
    task = define(unique_id="item")
    with pytest.raises(EncodeError):
        task.apply_async((1, object()), task_id="order-1")
    assert task.AsyncResult("order-1").state == "FAILURE"
    assert task.apply_async((1, "fine"), task_id="order-1").state == "PENDING"


def test_a_debounced_task_that_would_always_expire_is_refused(define):
    with pytest.raises(ConfigurationError, match=r"sync: expires .* above debounce_for"):
        define(debounce_for=30, expires=10)


def test_an_id_may_be_a_class_method(define):
    class ByItem(UniqueTask):
        @classmethod
        def unique_id(cls, item):
            return item

    task = define(base=ByItem)
    assert task.lock_key(1, "a") == task.lock_key(1, "b") != task.lock_key(2, "a")


def test_a_hook_may_be_any_callable(define, unique_tasks):
    hook = mock.Mock()
    result = define(before_start=hook).delay(1)
    unique_tasks.run_due()
    hook.assert_called_once_with(result.id, [1], {})
