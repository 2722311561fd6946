"""With no `unique_backend`, the store is one that the whole app already shares."""

import ssl
import sys
import traceback
import uuid

import pytest
from celery import Celery
from redis.credentials import UsernamePasswordCredentialProvider

from celery_unique.errors import ConfigurationError
from celery_unique.stores import broker_namespace, default_store, open_store
from tests.support.store_servers import PASSWORD

RABBIT = "amqp://user:hunter2@rabbit//"


def app_with(broker, backend=None, **settings):
    app = Celery(broker=broker, backend=backend, set_as_current=False)
    app.conf.update(settings)
    return app


def assert_same_data(store, other):
    key = f"unique:{uuid.uuid4()}"
    assert store.swap(key, None, b"held", 60) is None
    assert other.get(key) == b"held"
    assert str(store) == str(other)
    store.close()


@pytest.mark.parametrize(
    ("broker", "backend", "expected"),
    [
        ("redis://a/1", "redis://b/2", "redis://a/1"),
        ("redis://a/1?heartbeat=5", None, "redis://a/1"),
        ("redis://[::1]:7000", None, "redis://[::1]:7000"),
        (["redis://a", "redis://b"], None, "redis://a"),
        (RABBIT, "redis://b/2", "redis://b/2"),
        (RABBIT, "redis://:semi;colon@b/2", "redis://b/2"),
        (RABBIT, "db+postgresql+psycopg://h/app", "db+postgresql+psycopg://h/app"),
        (RABBIT, "cache+memcached://a;b/", "cache+memcached://a;b/"),
        (RABBIT, "dynamodb://@eu-west-1/results?read=5", "dynamodb://eu-west-1/results_unique"),
        ("memory://", "redis://b/2", "redis://b/2"),
        ("memory://", None, "memory://"),
        ("memory://", "cache+memory://", "memory://"),
        ("memory://", "db+sqlite://", "memory://"),
        ("memory://", "rpc://", "memory://"),
        ("filesystem://", "file:///srv/results", "file:///srv/results/unique"),
        ("filesystem://", "db+sqlite:////srv/a.db", "db+sqlite:////srv/a.db"),
        ("sqla+sqlite:////srv/b.db", "db+sqlite:////srv/a.db", "db+sqlite:////srv/a.db"),
    ],
)
def test_the_store_is_the_broker_or_else_the_result_backend(broker, backend, expected):
    assert str(default_store(app_with(broker, backend))) == str(open_store(expected))


@pytest.mark.parametrize(
    "backend",
    [
        None,
        "rpc://",
        "django-db",
        "mongodb://u:hunter2@h",
        "db+sqlite:///a.db",
        "file:///srv",
        "cache+memory://",
    ],
)
def test_a_network_broker_never_gets_a_store_of_one_host(backend):
    with pytest.raises(ConfigurationError, match="Set unique_backend") as caught:
        default_store(app_with(RABBIT, backend))
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("broker", "backend", "advice"),
    [
        ("redis://:hunter2/x@h", None, "broker URL cannot be read"),
        ("reddis://:hunter2@h", None, "Check its scheme"),
        ("redis://:hunter2@h?colour=red", None, "options in its query"),
        (RABBIT, "redis://:hunter2/x@h", "percent-encode"),
        (RABBIT, "rediss://:hunter2@h", "ssl_cert_reqs"),
    ],
)
def test_a_url_that_celery_refuses_is_not_repeated(broker, backend, advice):
    app = app_with(broker, backend)
    with pytest.raises(ConfigurationError, match=advice) as caught:
        default_store(app)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("redis", {"redis_host": "b", "redis_db": 2}, "redis://b/2"),
        ("database", {"database_url": "mysql+pymysql://h/app"}, "db+mysql+pymysql://h/app"),
        ("cache", {"cache_backend": "memcached://a/"}, "cache+memcached://a/"),
    ],
)
def test_a_result_backend_may_be_a_bare_name(name, settings, expected):
    assert str(default_store(app_with(RABBIT, name, **settings))) == str(open_store(expected))


def test_a_space_in_a_brokers_list_of_sentinels_changes_no_address():
    app = app_with("sentinel://a:1; sentinel://b:2", broker_transport_options={"master_name": "m"})
    assert str(default_store(app)) == "sentinel://a:1;b:2/0?master_name=m"


def test_a_broker_without_its_driver_names_the_driver(monkeypatch):
    monkeypatch.setitem(sys.modules, "kombu.transport.etcd", None)
    with pytest.raises(ConfigurationError, match=r"broker needs kombu\.transport\.etcd"):
        default_store(app_with("etcd://h"))


def test_both_ends_of_a_filesystem_broker_share_a_store(tmp_path):
    def end(reads, writes):
        folders = {"data_folder_in": tmp_path / reads, "data_folder_out": tmp_path / writes}
        app = app_with("filesystem://", "cache+memory://", broker_transport_options=folders)
        return default_store(app)

    assert_same_data(end("a 100%", "b"), end("b", "a 100%"))


def test_the_environment_overrides_the_settings_as_it_does_for_celery(monkeypatch):
    monkeypatch.setenv("CELERY_RESULT_BACKEND", "redis://b/2")
    app = app_with(RABBIT, result_backend="redis://a/1")
    assert str(default_store(app)) == "redis://b:6379/2"


@pytest.mark.parametrize("way", ["tls", "socket", "acl"])
@pytest.mark.parametrize("role", ["broker", "backend"])
def test_a_redis_url_that_works_for_celery_works_here(servers, connect, role, way):
    url = servers("redis").urls[way]
    app = app_with(url) if role == "broker" else app_with(RABBIT, url)
    assert_same_data(default_store(app), connect(f"redis-{way}"))


@pytest.mark.parametrize("role", ["broker", "backend"])
def test_tls_settings_are_taken_over(servers, connect, role):
    server = servers("redis")
    url = f"redis://:{PASSWORD}@127.0.0.1:{server.tls_port}/1"
    tls = {"ssl_cert_reqs": ssl.CERT_REQUIRED, "ssl_ca_certs": server.certificate}
    if role == "broker":
        app = app_with(url, broker_use_ssl=tls)
    else:
        app = app_with(RABBIT, url.replace("redis:", "rediss:"), redis_backend_use_ssl=tls)
    assert_same_data(default_store(app), connect("redis-tls"))
    with pytest.raises(ConfigurationError, match="CERTIFICATE_VERIFY_FAILED"):
        default_store(app, {"ssl_ca_certs": None}).get("key")


def test_the_result_backends_separate_settings_are_taken_over(servers, connect):
    settings = {"redis_host": "127.0.0.1", "redis_port": servers("redis").port}
    app = app_with(RABBIT, "redis://", redis_password=PASSWORD, **settings)
    assert_same_data(default_store(app), connect("redis"))


class Provider(UsernamePasswordCredentialProvider):
    def __init__(self):
        super().__init__(password=PASSWORD)


def test_a_credential_provider_can_be_named_in_the_url(servers, connect):
    url = f"redis://127.0.0.1:{servers('redis').port}?credential_provider={__name__}.Provider"
    assert_same_data(open_store(url), connect("redis"))


@pytest.mark.parametrize("role", ["broker", "backend"])
def test_sentinel_settings_are_taken_over(servers, connect, role):
    server = servers("sentinel")
    options = server.options | {"visibility_timeout": 60}
    if role == "broker":
        app = app_with(server.url, broker_transport_options=options)
    else:
        app = app_with(RABBIT, server.url, result_backend_transport_options=options)
    assert_same_data(default_store(app), connect("sentinel"))


def test_the_databases_connect_args_are_taken_over(servers, connect):
    url = servers("postgresql").url.replace(f":{PASSWORD}", "")
    engine = {"connect_args": {"password": PASSWORD}, "isolation_level": "SERIALIZABLE"}
    app = app_with(RABBIT, url, database_engine_options=engine)
    assert_same_data(default_store(app), connect("postgresql"))


def test_the_dynamodb_endpoint_is_taken_over(servers, connect):
    endpoint = f"http://127.0.0.1:{servers('dynamodb').port}"
    app = app_with(RABBIT, "dynamodb://id:secret@us-east-1", dynamodb_endpoint_url=endpoint)
    store, expected = (
        default_store(app, {"timeout": 30}),
        connect("dynamodb", table="celery_unique"),
    )
    assert str(store) == str(expected)  # Before any request, which must not leave this machine.
    assert_same_data(store, expected)


@pytest.mark.parametrize(
    ("broker", "namespace"),
    [
        ("redis://h", "0"),
        ("redis://h/", "0"),
        ("redis://h:6379/0", "0"),
        ("redis://h/07/", "7"),
        ("redis+socket:///run/r.sock", "0"),
        ("redis+socket:///run/r.sock?virtual_host=4", "4"),
        ("sentinel://a/2;sentinel://b/2", "2"),
        ("amqp://h", "/"),
        ("amqp://h/", "/"),
        ("pyamqp://h//", "/"),
        ("amqp://h/%2F", "/"),
        ("amqp://h/staging", "staging"),
        ("memory://localhost/", ""),
        ("filesystem://", ""),
    ],
)
def test_the_namespace_is_the_virtual_host_however_it_is_spelled(broker, namespace):
    assert broker_namespace(app_with(broker)) == ("", namespace)


def test_the_namespace_has_the_brokers_key_prefix():
    app = app_with("redis://h/1", broker_transport_options={"global_keyprefix": "shop:"})
    assert broker_namespace(app) == ("shop:", "1")
