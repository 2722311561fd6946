"""Opening a store reads its URL and options, and connects to nothing."""

import subprocess
import sys
import traceback

import pytest

from celery_unique.errors import ConfigurationError
from celery_unique.stores import MemoryStore, open_store

SPELLINGS = {
    "redis://127.0.0.1:6379/0": [
        "redis://",
        "redis://localhost",
        " REDIS://LocalHost:6379/ \n",
        "redis://user:hunter2@127.0.0.1/0",
        "redis://localhost?password=hunter2&socket_timeout=1&max_connections=5",
        "rediss://localhost/0?ssl_cert_reqs=CERT_NONE&ssl_check_hostname=false",
    ],
    "redis://[::1]:7000/2": ["redis://[::1]:7000/2/", "redis://[::1]:7000?db=2"],
    "redis+socket:///run/r.sock?virtual_host=3": [
        "redis+socket://:hunter2@/run/r.sock?virtual_host=3",
        "unix:///run/r.sock?db=3",
    ],
    "sentinel://a:26379;b:26380/1?master_name=main": [
        "sentinel://:hunter2@a/1?master_name=main;sentinel://:hunter2@b:26380/1",
        "sentinel://b:26380; sentinel://a:26379/1?master_name=main;",
        "sentinel://:hunter2@a;b:26380/1?master_name=main",
    ],
    "redis+cluster://a:6379;b:7000": [
        "redis+cluster://:hunter2@a;redis+cluster://:hunter2@b:7000/0",
        "rediss+cluster://b:7000;a",
    ],
    "db+postgresql://h:5432/app": [
        "db+postgresql+psycopg://user:hunter2@H/app",
        "database+postgresql+psycopg://h:5432/app?password=hunter2",
    ],
    "db+mysql://h:3306/app": ["db+mysql+pymysql://u:hunter2@h/app", "db+mariadb+pymysql://h/app"],
    "db+sqlite:////srv/a.db": ["db+sqlite:////srv/a.db", "db+sqlite+pysqlite:////srv/x/../a.db"],
    "cache+memcached://a:11211;b:11212": [
        "cache+memcached://a;b:11212/",
        "cache+pylibmc://b:11212;a",
    ],
    "dynamodb://eu-west-1/celery_unique": [
        "dynamodb://eu-west-1",
        "dynamodb://id:hunter2@eu-west-1/celery_unique?read=5&write=5&ttl_seconds=60",
    ],
    "dynamodb://127.0.0.1:8000/locks": ["dynamodb://@localhost:8000/locks"],
    "file:///srv/my locks": ["file:///srv/my locks/", "file://localhost/srv/my%20locks?timeout=5"],
}


@pytest.mark.parametrize(
    ("url", "name"), [(url, name) for name, urls in SPELLINGS.items() for url in urls]
)
def test_spellings_of_one_store_have_one_name_without_the_password(url, name):
    assert str(open_store(url)) == name


def test_options_override_the_url():
    assert str(open_store("redis://h/1", {"db": "2", "port": 7000})) == "redis://h:7000/2"


def test_memory_stores_share_their_data_by_url():
    open_store("memory://shared").swap("key", None, b"held", 60)
    assert open_store("MEMORY://shared/").get("key") == b"held"
    assert open_store("memory://other").get("key") is None
    assert MemoryStore().get("key") is None


@pytest.mark.parametrize(
    ("url", "options", "advice"),
    [
        ("amqp://user:hunter2@h", None, "amqp:// is not a store.*redis://.*dynamodb://"),
        ("postgresql://user:hunter2@h/app", None, r"db\+postgresql://"),
        ("user:hunter2@h:6379", None, "has no scheme"),
        ("", None, "has no scheme"),
        (b"redis://:hunter2@h", None, "string, not a bytes"),
        ("redis://h", "password=hunter2", "must be a dict"),
        ("redis://:hunter2@h:port", None, "host and port"),
        ("redis://:hunter2@h:99999", None, "host and port"),
        ("redis://:hunter2/x@h", None, "percent-encode"),
        ("redis://:1/hunter2@h", None, "percent-encode"),
        ("redis://:1#hunter2@h", None, "percent-encode"),
        ("redis://:1?hunter2@h", None, "percent-encode"),
        ("redis://:[hunter2@h", None, "percent-encode"),
        ("redis://:hunter2@h/one", None, "must be a number"),
        ("redis://:hunter2@h/-1", None, "must be a number"),
        ("redis://:hunter2@a;redis://:hunter2@b", None, "sentinel://"),
        ("redis://:hunter2@h?pasword=hunter2", None, "pasword"),
        ("redis://h", {"visibility_timeout": 60}, "visibility_timeout"),
        ("redis://h", {"timeout": "soon"}, "timeout is 'soon'; give seconds"),
        ("redis://h", {"socket_timeout": "soon"}, "socket_timeout is 'soon'; give seconds"),
        ("rediss://h?ssl_cert_reqs=maybe", None, "required, optional or none"),
        ("rediss://h", {"ssl_ca_certs": "/no/such.pem"}, "ssl_ca_certs must name a file"),
        ("redis+socket://run/r.sock", None, "absolute"),
        ("sentinel://:hunter2@a;sentinel://:hunter2@b", None, "master_name"),
        ("sentinel://:1;hunter2@a", {"master_name": "m"}, "percent-encode"),
        ("sentinel://a", {"master_name": "m", "sentinel_kwargs": {"pw": "hunter2"}}, "pw"),
        ("sentinel://a", {"master_name": "m", "sentinel_kwargs": "hunter2"}, "sentinel_kwargs"),
        ("redis+cluster://:hunter2@a/1", None, "only database 0"),
        ("redis+cluster://a", {"colour": "red"}, "colour"),
        ("db+postgresql+psycopg://u:x@hunter2@h/app", None, "percent-encode"),
        ("db+postgresql+psycopg://u:hunter2@h:port/app", None, "host and port"),
        ("db+postgresql+psycopg://u:hunter2@h/app", {"colour": "red"}, "colour"),
        ("db+postgresql+psycopg://u:hunter2@h/app", {"table": "a; DROP"}, "plain names"),
        ("db+postgresql+psycopg://u:hunter2@h/app", {"create_table": "never"}, "true or false"),
        ("db+postgresql+psycopg_async://u:hunter2@h/app", None, "blocking driver"),
        ("db+postgresql+nosuch://u:hunter2@h/app", None, "nosuch"),
        ("db+oracle://u:hunter2@h/app", None, "not oracle"),
        ("db+sqlite://", None, "use memory://"),
        ("cache+memcached://u:hunter2@h", None, "no user, password or path"),
        ("cache+memcached://a:1,b:2", None, "host and port"),
        ("cache+memcached://h", {"behaviors": {}}, "behaviors.*timeout"),
        ("dynamodb://id@eu-west-1", None, "both"),
        ("dynamodb://id:hunter2@eu-west-1/a b", None, "table's name"),
        ("dynamodb://eu-west-1", {"endpoint_url": "h:8000"}, "https://"),
        ("dynamodb://eu-west-1?colour=red", None, "colour"),
        ("file://", None, "needs a directory"),
        ("file:///srv", {"timeout": 0}, "timeout is 0; give seconds"),
        ("file:///srv?colour=red", None, "colour"),
        ("memory://", {"timeout": 1}, "takes none"),
    ],
)
def test_a_wrong_url_or_option_is_refused_with_advice_and_no_password(url, options, advice):
    with pytest.raises(ConfigurationError, match=advice) as caught:
        open_store(url, options)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("url", "missing", "advice"),
    [
        ("db+sqlite:///a.db", "sqlalchemy", r"\[sql\] extra"),
        ("cache+memcached://h", "pymemcache", r"\[memcached\] extra"),
        ("dynamodb://eu-west-1", "boto3", r"\[dynamodb\] extra"),
        ("db+mysql+pymysql://h/app", "pymysql", "needs the driver pymysql"),
    ],
)
def test_a_missing_driver_names_what_to_install(monkeypatch, url, missing, advice):
    for module in ("sql", "memcached", "dynamodb"):
        monkeypatch.delitem(sys.modules, f"celery_unique.stores.{module}", raising=False)
    monkeypatch.setitem(sys.modules, missing, None)
    with pytest.raises(ConfigurationError, match=advice):
        open_store(url)


def test_no_driver_is_imported_before_its_store_is_opened():
    code = "import sys, celery_unique.stores; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "celery_unique.stores" in imported
    assert not {"redis", "sqlalchemy", "boto3", "pymemcache", "filelock"} & set(imported)
