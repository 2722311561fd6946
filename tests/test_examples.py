"""Each example does what its docstring says, on a real Redis and a real worker."""

import contextlib
import re
import sqlite3
import sys

import pytest

from tests.support.processes import ROOT, Process


@pytest.fixture
def start(redis_server, tmp_path):
    """Start Python with these arguments, with the examples importable."""
    env = {
        "REDIS_URL": redis_server.url,
        "SHOP_DATABASE": str(tmp_path / "shop.sqlite3"),
        "DOCUMENTS": str(tmp_path / "documents"),
        "PYTHONPATH": f"{ROOT}/examples:{ROOT}/examples/django_shop",
        "PYTHONUNBUFFERED": "1",
        "PYTHONDONTWRITEBYTECODE": "",
    }
    with contextlib.ExitStack() as stack:

        def start(*arguments):
            log = tmp_path / f"{len(list(tmp_path.glob('*.log')))}.log"
            process = Process([sys.executable, *arguments], log, env=env, cwd=tmp_path)
            return stack.enter_context(process)

        yield start


def worker(app):
    return "-m", "celery", "-A", app, "worker", "--concurrency=2", "--without-mingle"


def output_of(process):
    assert process.wait() == 0, process.logs()
    return process.logs()


EDIT_A_PRODUCT = """
from django.db import transaction
from shop.models import Product

lamp = Product.objects.create(name="Lamp")
for lamp.name in ("Desk lamp", "Brass desk lamp"):
    lamp.save()
with transaction.atomic():
    Product.objects.create(name="Never sold")
    transaction.set_rollback(True)
"""


def test_the_shop_indexes_a_product_once_for_many_saves(start, redis_server, tmp_path):
    manage = ROOT / "examples" / "django_shop" / "manage.py"
    output_of(start(manage, "migrate"))
    output_of(start(manage, "shell", "-c", EDIT_A_PRODUCT))
    assert redis_server.client.llen("example-shop") == 1

    start(*worker("shop")).wait_for_log("Indexed product 1")

    with contextlib.closing(sqlite3.connect(tmp_path / "shop.sqlite3")) as database:
        rows = database.execute("SELECT search_terms FROM shop_product").fetchall()
    assert rows == [("brass desk lamp",)]


TYPE = """
from flask_autosave import app

for text in ("H", "He", "Hel", "Hello"):
    assert app.test_client().put("/documents/1", data=text).status_code == 202
"""
READ = "from flask_autosave import app; print(app.test_client().get('/documents/1').text)"


def test_the_autosave_writes_only_the_last_text(start):
    assert output_of(start("-c", TYPE)) == ""  # No warning either.
    saver = start(*worker("flask_autosave.celery"))
    saver.wait_for_log("Saved document 1")
    saver.stop()

    assert saver.logs().count("Saved document") == 1
    assert output_of(start("-c", READ)) == "Hello\n"


def test_the_beat_job_neither_piles_up_nor_overlaps(start, redis_server):
    beat = start("-m", "celery", "-A", "beat_job", "beat", "--loglevel=INFO")
    beat.wait_until(lambda: beat.logs().count("import_orders skipped") >= 2)
    assert redis_server.client.llen("example-beat") == 1

    importer = start(*worker("beat_job"))
    importer.wait_until(lambda: importer.logs().count("Import started") >= 2)

    assert re.findall(r"Import (\w+)", importer.logs())[:3] == ["started", "finished", "started"]
