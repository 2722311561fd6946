import os

from celery_unique import Store, UniqueTask
from celery_unique.stores import open_store
from tests.cli.apps.elsewhere import app
from tests.support.app import DIRECTORY_VARIABLE

print("A module may print as it is imported.")
FILES = f"file://{os.environ[DIRECTORY_VARIABLE]}"


class Unlisted(Store):
    inner = open_store(f"{FILES}/unlisted")

    def swap(self, key, expected, new, ttl):
        return self.inner.swap(key, expected, new, ttl)

    def get(self, key):
        return self.inner.get(key)


def body(number):
    pass


def define(name, **options):
    return app.task(body, name=name, base=UniqueTask, shared=False, **options)


usual = define("listed.usual")
spelled_out = define("listed.spelled_out", unique_via=app.conf.broker_url)
in_files = define("listed.in_files", unique_via=f"{FILES}/locks")
unlisted = define("unlisted", unique_via=Unlisted())
