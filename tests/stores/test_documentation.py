"""The examples on the two pages about stores work as printed."""

import re
import subprocess
import sys

from celery import Celery

from celery_unique.stores import open_store
from tests.support.processes import ROOT


def page(name):
    return (ROOT / "docs" / "pages" / name).read_text()


def examples(name):
    return re.findall(r"```python\n(.*?)```", page(name), re.DOTALL)


def test_the_custom_store_passes_the_contract_suite(tmp_path):
    for code in examples("custom-store.md"):
        (tmp_path / code.split()[1]).write_text(code)
    command = [sys.executable, "-m", "pytest", "-q", "--basetemp", tmp_path / "temp"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_settings_open_a_store_and_the_migration_has_its_table():
    names = {"app": Celery(set_as_current=False)}
    for code in examples("stores.md"):
        exec(code, names)
    conf = names["app"].conf
    assert "master_name=main" in str(open_store(conf.unique_backend, conf.unique_backend_options))
    assert list(names["metadata"].tables) == ["celery_unique"]


def test_every_url_in_the_table_opens_a_store():
    table = page("stores.md").partition("## The stores")[2].partition("##")[0]
    urls = re.findall(r"`([\w+]+://[^`]*)`", table)
    stores = [open_store(u, {"master_name": "m"} if "sentinel" in u else {}) for u in urls]
    assert len({type(store) for store in stores}) == 8
