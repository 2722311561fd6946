"""Wrong options and settings are refused early, by name; right ones work however spelled."""

import time
from datetime import timedelta

import pytest
from celery import Celery

from celery_unique import ConfigurationError, UniqueTask
from celery_unique.stores import MemoryStore

# The options, then words that the error must contain besides the task's name.
WRONG_OPTIONS = [
    ({"unique_until": "started"}, "unique_until finished processing"),
    ({"unique_until": True}, "unique_until finished processing"),
    ({"duplicates": "ignore"}, "duplicates skip raise wait"),
    ({"unique_id": "itme"}, "unique_id itme item"),
    ({"unique_id": ["item", "missing"]}, "unique_id missing"),
    ({"unique_id": 7}, "unique_id"),
    ({"unique_for": 0}, "unique_for"),
    ({"unique_for": -1}, "unique_for"),
    ({"unique_for": "soon"}, "unique_for"),
    ({"unique_for": True}, "unique_for"),
    ({"unique_for": float("nan")}, "unique_for"),
    ({"unique_for": timedelta(seconds=-1)}, "unique_for"),
    ({"unique_via": 7}, "unique_via"),
    ({"unique_scope": ""}, "unique_scope"),
    ({"unique_scope": 7}, "unique_scope"),
    ({"unique_cooldown": -1}, "unique_cooldown"),
    ({"debounce_for": -1}, "debounce_for"),
    ({"debounce_for": float("inf")}, "debounce_for"),
    ({"debounce_for": 5, "debounce_id": "missing"}, "debounce_id missing"),
    ({"debounce_for": 5, "max_wait": 4}, "max_wait debounce_for"),
    ({"duplicates": "wait", "max_running": 0}, "max_running"),
    ({"duplicates": "wait", "max_running": 1.5}, "max_running"),
    # Debounce excludes uniqueness.
    ({"debounce_for": 5, "unique_until": "finished"}, "debounce_for unique_until"),
    ({"debounce_for": 5, "unique_id": "item"}, "unique_id debounce_id"),
    ({"debounce_for": 5, "unique_for": 5}, "debounce_for unique_for"),
    ({"debounce_for": 5, "unique_via": "memory://"}, "unique_via debounce_via"),
    ({"debounce_for": 5, "unique_scope": "a"}, "debounce_for unique_scope"),
    ({"debounce_for": 5, "unique_cooldown": 5}, "debounce_for unique_cooldown"),
    ({"debounce_for": 5, "duplicates": "skip"}, "debounce_for duplicates"),
    # An option that would have no effect.
    ({"max_wait": 5}, "max_wait debounce_for"),
    ({"debounce_id": "item"}, "debounce_id debounce_for"),
    ({"debounce_via": "memory://"}, "debounce_via debounce_for"),
    ({"max_running": 2}, "max_running"),
    ({"unique_until": "processing", "unique_cooldown": 5}, "unique_cooldown processing"),
    ({"duplicates": "wait", "unique_cooldown": 5}, "unique_cooldown"),
    ({"duplicates": "wait", "unique_until": "processing"}, "unique_until"),
    # Near misses.
    ({"unique_ids": "item"}, "unique_ids unique_id"),
    ({"unique_untill": "processing"}, "unique_untill unique_until"),
    ({"debounce": 5}, "debounce_for"),
    ({"duplicate": "raise"}, "duplicates"),
    ({"unique_lease": 5}, "unique_lease"),
    # Other packages' spellings.
    ({"unique_on": ["item"]}, "unique_on unique_id"),
    ({"lock_expiry": 5}, "lock_expiry unique_for"),
    ({"raise_on_duplicate": True}, "raise_on_duplicate duplicates"),
    ({"once": {"graceful": True}}, "once"),
]


def assert_names(error, words):
    assert [word for word in words.split() if word not in str(error.value)] == [], error.value


@pytest.mark.parametrize(("options", "words"), WRONG_OPTIONS, ids=str)
@pytest.mark.parametrize("given_as", ["arguments", "attributes"])
def test_a_wrong_option_fails_at_definition(define, options, words, given_as):
    with pytest.raises(ConfigurationError) as error:
        if given_as == "arguments":
            define("shop.sync", **options)
        else:
            define("shop.sync", base=type("Base", (UniqueTask,), options))

    assert_names(error, f"shop.sync {words}")


def test_a_lazy_task_with_a_wrong_option_fails_when_the_app_is_finalised(app):
    with pytest.raises(ConfigurationError, match="unique_until"):

        @app.task(base=UniqueTask, unique_until="never")
        def sync(): ...

        app.finalize()


@pytest.mark.parametrize(
    "options",
    [{"unique_until": "processing"}, {"duplicates": "wait"}, {"unique_via": MemoryStore()}],
    ids=["variant", "waiting", "store"],
)
def test_tasks_in_one_scope_must_agree(define, options):
    define("shop.first", unique_scope="stock")

    with pytest.raises(ConfigurationError) as error:
        define("shop.second", unique_scope="stock", **options)

    assert_names(error, "shop.first shop.second stock")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"duplicates": "ignore"}, "duplicates raise wait"),
        ({"unique_scope": ""}, "unique_scope"),
        ({"unique_scope": 7}, "unique_scope"),
        ({"unique_for": 5}, "unique_for"),
        ({"unique_id": "item"}, "unique_id"),
        ({"debounce_for": 5}, "debounce_for"),
        ({"unique_on": ["item"]}, "unique_on"),
        ({"lock_expiry": 5}, "lock_expiry"),
        ({"once": {"graceful": True}}, "once"),
    ],
    ids=str,
)
def test_a_wrong_option_at_a_call_is_refused_and_nothing_is_sent(define, server, options, words):
    with pytest.raises(ConfigurationError) as error:
        define("shop.sync").apply_async((7,), **options)

    assert_names(error, f"shop.sync {words}")
    assert server.client.keys() == []


def test_a_tasks_other_attributes_are_left_alone(define):
    sync = define(max_retries=5, rate_limit="1/s", database="replica", max_weight=3)

    assert (sync.database, sync.max_weight) == ("replica", 3)
    assert [sync.delay(7).duplicate, sync.delay(7).duplicate] == [False, True]


def test_a_subclass_inherits_options_and_the_decorator_overrides_them(define):
    class Debounced(UniqueTask):
        debounce_for = timedelta(minutes=5)
        debounce_id = "item"

    class Child(Debounced):
        pass

    for task, delay in [
        (define("a", base=Child), 300),
        (define("b", base=Child, debounce_for=60), 60),
    ]:
        first, second = task.delay(7, "a"), task.delay(7, "b")
        assert first.state == "REVOKED"
        assert task.get_lock(7).task_id == second.id
        assert task.get_lock(7).due.timestamp() == pytest.approx(time.time() + delay, abs=20)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("unique_lease", 0),
        ("unique_lease", -1),
        ("unique_lease", "soon"),
        ("unique_retention", -1),
        ("unique_retention", "long"),
        ("unique_on_store_error", "ignore"),
        ("unique_context", 7),
        ("unique_prefix", 7),
        ("unique_backend_options", "ssl"),
        ("unique_backend", 7),
        ("unique_context", "no.such.function"),
        ("unique_prefix", "two words"),
        # A near miss, and a task's option.
        ("unique_leese", 30),
        ("unique_backend_url", "memory://"),
        ("unique_until", "processing"),
    ],
)
def test_a_wrong_setting_is_refused_by_name(new_app, define, server, name, value):
    with pytest.raises(ConfigurationError, match=name):
        define(on=new_app(**{name: value})).delay(7)

    assert server.client.keys() == []


def test_an_unknown_store_lists_the_known_ones_and_hides_the_password(new_app, define):
    with pytest.raises(ConfigurationError, match="redis://") as error:
        define(on=new_app(unique_backend="mongo://user:hunter2@127.0.0.1/0")).delay(7)

    assert "hunter2" not in str(error.value)


def test_a_store_function_that_raises_is_a_wrong_configuration(define, queued):
    def store_url():
        raise KeyError("hunter2")

    with pytest.raises(ConfigurationError, match=r"unique_via .* raised KeyError") as error:
        define(unique_via=store_url).delay(7)

    assert "hunter2" not in str(error.value)
    assert queued() == []


@pytest.mark.parametrize("path", [7, True, ["ca.pem"]])
def test_a_certificate_must_be_named_by_its_path(new_app, define, path):
    with pytest.raises(ConfigurationError, match="ssl_ca_certs must name a file"):
        define(on=new_app(unique_backend_options={"ssl_ca_certs": path})).delay(7)


def test_settings_may_be_strings_from_the_environment(new_app, define, server):
    app = new_app(
        unique_lease=" 10 ",
        unique_retention="86400",
        unique_on_store_error="Raise ",
        unique_backend=f" {server.url} ",
    )
    sync = define(on=app)

    assert [sync.delay(7).duplicate, sync.delay(7).duplicate] == [False, True]


def test_settings_are_read_beside_celerys_old_names(server, define):
    tenants = iter(["acme", "globex"])
    app = Celery("old")
    app.config_from_object(
        {
            "BROKER_URL": server.url,
            "CELERY_UNIQUE_CONTEXT": lambda: next(tenants),
            "CELERY_UNIQUE_PREFIX": "staging",
        }
    )
    sync = define(on=app)

    assert [sync.delay(7).duplicate for _ in range(2)] == [False, False]
    assert len(server.client.keys("staging:*")) == 2


def test_a_misspelled_setting_is_refused_beside_celerys_old_names(server, define):
    app = Celery("old")
    app.config_from_object({"BROKER_URL": server.url, "CELERY_UNIQUE_LEESE": 5})

    with pytest.raises(ConfigurationError, match="did you mean unique_lease"):
        define(on=app).delay(7)


@pytest.mark.parametrize(
    ("named", "start"), [(False, "staging_unique:"), (True, "unique:")], ids=["derived", "named"]
)
def test_a_store_derived_from_the_result_backend_takes_its_key_prefix(
    new_app, define, server, named, start
):
    app = new_app(
        broker_url="memory://",
        result_backend_transport_options={"global_keyprefix": "staging"},
        unique_backend=server.url if named else None,
    )

    assert define(on=app).lock_key(7).startswith(start)


def test_a_visibility_timeout_that_stands_for_never_is_accepted(new_app, define):
    sync = define(on=new_app(broker_transport_options={"visibility_timeout": 2**31}))

    assert [sync.delay(7).duplicate, sync.delay(7).duplicate] == [False, True]


def test_settings_made_after_the_task_is_defined_apply(app, define):
    sync = define()
    app.conf.unique_prefix = "late"

    assert sync.lock_key(7).startswith("late:")


def test_the_default_store_is_the_redis_broker(new_app, define, server):
    sync = define(on=new_app(result_backend=f"{server.address}/1"))

    sync.delay(7)

    assert server.client.exists(sync.lock_key(7))


def test_with_another_broker_the_default_store_is_the_result_backend(new_app, define, server):
    sync = define(on=new_app(broker_url="memory://"))

    sync.delay(7)

    assert server.client.exists(sync.lock_key(7))


@pytest.mark.parametrize("broker", ["memory://", "filesystem://"])
def test_a_local_broker_gets_a_store_that_reaches_as_far(new_app, define, tmp_path, broker):
    folders = dict.fromkeys(["data_folder_in", "data_folder_out", "control_folder"], str(tmp_path))
    one, other = (
        define(on=new_app(broker_url=broker, result_backend=None, broker_transport_options=folders))
        for _ in range(2)
    )

    assert one.delay(str(tmp_path)).id == other.delay(str(tmp_path)).id


@pytest.mark.parametrize("backend", [None, "rpc://", "cache+memory://", "file://{}"])
def test_with_no_shared_store_the_error_asks_for_one(new_app, define, server, tmp_path, backend):
    app = new_app(
        broker_url=f"amqp://127.0.0.1:{server.port}",  # Never connected to.
        result_backend=backend and backend.format(tmp_path),
    )

    with pytest.raises(ConfigurationError, match="unique_backend"):
        define(on=app).delay(7)


def test_two_environments_on_one_store_stay_apart(new_app, define, server):
    staging, production = (
        define(on=new_app(broker_url=f"{server.address}/{database}", unique_backend=server.url))
        for database in (1, 2)
    )

    assert [staging.delay(7).duplicate, production.delay(7).duplicate] == [False, False]


def test_keys_honour_the_brokers_global_prefix(new_app, define, server):
    app = new_app(broker_transport_options={"global_keyprefix": "shop/"}, result_backend=None)
    sync = define(on=app)

    sync.delay(7)

    assert sync.get_lock(7)
    assert [key for key in server.client.scan_iter() if not key.startswith(b"shop/")] == []
