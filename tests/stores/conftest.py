import contextlib
import functools

import pytest

from celery_unique.stores import open_store
from tests.support import store_servers


@pytest.fixture(scope="session")
def servers(tmp_path_factory):
    """`servers(kind)` starts that server once. Whoever harms it must restore it."""
    with contextlib.ExitStack() as stack:

        @functools.cache
        def server(kind):
            return stack.enter_context(store_servers.start(kind, tmp_path_factory.mktemp(kind)))

        yield server


@pytest.fixture
def connect(servers):
    """`connect(kind, **options)` opens a store on the shared server, for one test."""
    with contextlib.ExitStack() as stack:

        def connect(kind, **options):
            kind, _, way = kind.partition("-")
            server = servers(kind)
            store = open_store(server.urls[way] if way else server.url, server.options | options)
            stack.callback(store.close)
            return store

        yield connect


@pytest.fixture(autouse=True)
def _no_search_for_aws_credentials(monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
