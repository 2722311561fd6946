"""Django's transactions and settings."""

import warnings

import django
import pytest
from celery import Celery
from django.conf import settings
from django.db import transaction
from django.test import TestCase, override_settings

from celery_unique import ConfigurationError, UniqueTask
from tests.support.store_servers import Sentinel

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(scope="module", autouse=True)
def _django():
    if not settings.configured:
        database = {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}
        settings.configure(DATABASES={"default": database, "other": {**database}})
        django.setup()


def body(item, text=None):
    return item


@pytest.fixture
def sync(app):
    return app.task(base=UniqueTask, name="sync")(body)


@pytest.fixture
def save(app):
    return app.task(base=UniqueTask, name="save", debounce_for=30, debounce_id="item")(body)


def test_a_call_is_published_at_the_commit_and_under_the_rules(unique_tasks, sync):
    with transaction.atomic():
        with transaction.atomic():
            sync.apply_async_on_commit([7], countdown=60)
        sync.delay_on_commit(item=7)
        assert (unique_tasks.sent, sync.get_lock(7)) == ([], None)

    assert (unique_tasks.sent, unique_tasks.skipped) == ([sync.s(7)], [sync.s(item=7)])
    assert sync.get_lock(7).state == "scheduled"


def test_outside_a_transaction_the_call_goes_out_at_once(unique_tasks, sync):
    sync.delay_on_commit(7)
    assert unique_tasks.sent == [sync.s(7)]


def test_a_rollback_leaves_no_message_key_or_debounce_record(unique_tasks, sync, save):
    with pytest.raises(LookupError), transaction.atomic():
        sync.delay_on_commit(7)
        save.delay_on_commit(7, "never")
        raise LookupError

    assert (unique_tasks.sent, sync.get_lock(7), save.get_lock(7)) == ([], None, None)


def test_a_savepoint_rolls_back_only_its_own_calls(unique_tasks, sync):
    with transaction.atomic():
        sync.delay_on_commit(1)
        with transaction.atomic():
            sync.delay_on_commit(2)
            transaction.set_rollback(True)
        sync.delay_on_commit(3)

    assert (unique_tasks.sent, sync.get_lock(2)) == ([sync.s(1), sync.s(3)], None)


def test_a_rollback_leaves_another_calls_hold_alone(unique_tasks, sync, save):
    holder, pending = sync.delay(7), save.delay(7, "kept")
    with transaction.atomic():
        sync.delay_on_commit(7)
        save.delay_on_commit(7, "never")
        transaction.set_rollback(True)

    assert (sync.get_lock(7).task_id, save.get_lock(7).task_id) == (holder.id, pending.id)
    unique_tasks.advance(30)
    assert unique_tasks.ran == [sync.s(7), save.s(7, "kept")]


@pytest.mark.parametrize("database", ["default", "other"])
def test_a_skip_inside_a_transaction_warns_once(unique_tasks, sync, database):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        sync.delay(7)
        sync.delay(7)
        with transaction.atomic(database):
            sync.delay(8)
            assert caught == []
            sync.delay(7)
            sync.delay(8)

    [warning] = caught
    assert "sync was skipped inside an open transaction" in str(warning.message)
    assert "delay_on_commit" in str(warning.message)


def test_the_transaction_around_a_django_test_is_no_cause_for_warning(unique_tasks, sync):
    class Case(TestCase):
        pass

    Case.setUpClass()
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            with Case.captureOnCommitCallbacks(execute=True):
                sync.delay_on_commit(7)
                sync.delay_on_commit(7)
    finally:
        Case.tearDownClass()
        Case.doClassCleanups()

    assert (unique_tasks.skipped, caught) == ([sync.s(7)], [])


def configured_task():
    app = Celery(broker="memory://", task_cls="celery.contrib.django.task:DjangoTask")
    app.config_from_object("django.conf:settings", namespace="CELERY")
    return app.task(base=UniqueTask, name="sync")(body)


def tenant():
    return "acme"


def test_settings_are_read_under_the_namespace_and_from_strings(redis_server):
    with override_settings(
        CELERY_UNIQUE_BACKEND=f" {redis_server.url}\n",
        CELERY_UNIQUE_BACKEND_OPTIONS='{"client_name": "from-settings"}',
        CELERY_UNIQUE_PREFIX="staging",
        CELERY_UNIQUE_CONTEXT=f"{__name__}.tenant",
        CELERY_UNIQUE_LEASE="7.5",
        CELERY_UNIQUE_RETENTION=" 900000 ",
        CELERY_UNIQUE_ON_STORE_ERROR="Raise",
    ):
        sync = configured_task()
        sync.apply_async([7], queue="django-settings")

        [key] = redis_server.client.keys()
        assert key.startswith(b"staging:sync:")
        assert redis_server.client.ttl(key) > 800_000
        assert "from-settings" in [client["name"] for client in redis_server.client.client_list()]
        assert "acme" in sync.get_lock(7).id


def test_the_store_can_be_a_list_of_sentinels_as_the_broker_can(tmp_path):
    with (
        Sentinel(tmp_path) as sentinel,
        override_settings(
            CELERY_UNIQUE_BACKEND=sentinel.url.split(";"),
            CELERY_UNIQUE_BACKEND_OPTIONS=sentinel.options,
        ),
    ):
        sync = configured_task()
        results = [sync.apply_async([7], queue="django-settings") for _ in range(2)]

        assert [result.duplicate for result in results] == [False, True]
        assert sentinel.master.client.info("keyspace")["db1"]["keys"] == 1


def test_an_empty_environment_variable_means_the_default():
    with override_settings(CELERY_UNIQUE_BACKEND="", CELERY_UNIQUE_LEASE=""):
        assert configured_task().get_lock("unused") is None


@pytest.mark.parametrize(
    ("setting", "complaint"),
    [
        ({"CELERY_UNIQUE_LEASE": "soon"}, "unique_lease"),
        ({"CELERY_UNIQUE_BACKEND_URL": "memory://"}, "did you mean unique_backend"),
    ],
)
def test_a_wrong_setting_is_refused_by_name(setting, complaint):
    with override_settings(**setting), pytest.raises(ConfigurationError, match=complaint):
        configured_task().delay(7)
