"""The pytest plugin under which `tests/test_docs.py` runs one page of the manual."""

import os
import sys

import pytest
from celery import Celery

from celery_unique import UniqueTask
from celery_unique.locks import Locks
from celery_unique.rules import Policy
from celery_unique.runtime import Runtime
from celery_unique.settings import read_settings
from celery_unique.stores.memory import MemoryStore

__all__ = ["UniqueTask", "app"]

USES_DJANGO = bool(os.environ.get("PAGE_USES_DJANGO"))


class PageApp(Celery):
    def _task_from_fun(self, fun, name=None, **options):
        name = name or self.gen_task_name(fun.__name__, fun.__module__)
        self._tasks.pop(name, None)  # Celery would ignore a second definition.
        return super()._task_from_fun(fun, name, **options)


app = PageApp("page")
app.finalize()  # A task's options are then checked where it is defined.


def pytest_configure():
    sys.addaudithook(_refuse_network)
    Runtime.stand_in = Locks(MemoryStore(), Policy().lease)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    if USES_DJANGO:
        import django
        from django.conf import settings

        database = {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}
        settings.configure(INSTALLED_APPS=["shop"], DATABASES={"default": database})
        django.setup()
    return (yield)


def pytest_collection_finish():
    page = vars(sys.modules["shop.page"]) if "shop.page" in sys.modules else {}
    for each in {app, *(value for value in page.values() if type(value) is Celery)}:
        each.finalize()
        read_settings(each)


@pytest.fixture(autouse=True, scope="session")
def _tables():
    if USES_DJANGO:
        from django.apps import apps
        from django.db import connection

        with connection.schema_editor() as editor:
            for model in apps.get_models():
                editor.create_model(model)


def _refuse_network(event, _):
    if event in ("socket.bind", "socket.connect", "socket.getaddrinfo"):
        raise NetworkUsed(f"An example in the manual reached for the network ({event}).")


class NetworkUsed(BaseException):
    """Not an `Exception`, which a client would take for an outage."""
