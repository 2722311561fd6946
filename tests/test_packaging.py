"""A user's three ways in: a wheel, a git URL, and a clone with nothing but Python."""

import shutil
import subprocess
import sys
import venv
import zipfile
from types import SimpleNamespace

import pytest

from tests.support.processes import ROOT, require_program
from tests.test_quickstart import assert_shows_every_mode
from tests.test_quickstart import run as run_quickstart

pytestmark = pytest.mark.timeout(400)

APP = """
from celery import Celery
from celery_unique import UniqueTask
app = Celery(broker="memory://")
@app.task(base=UniqueTask)
def sync(item): ...
"""


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy of the project as it stands, committed or not."""
    copy = tmp_path_factory.mktemp("source")
    for name in ("celery_unique", "examples"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    return copy


@pytest.fixture(scope="module")
def user(tmp_path_factory):
    """An empty environment and an application's folder, far from the checkout."""
    home = tmp_path_factory.mktemp("user")
    venv.create(home / "env", symlinks=True)
    (home / "shop.py").write_text(APP)
    python = home / "env" / "bin" / "python"

    def install(requirement):
        pip = [sys.executable, "-m", "pip", "--python", python]
        run(*pip, "uninstall", "--yes", "celery-unique", cwd=home)
        run(*pip, "install", "--no-compile", requirement, cwd=home)

    return SimpleNamespace(home=home, python=python, install=install)


def assert_works(user):
    code = (
        "import celery_unique, shop\n"
        "print(celery_unique.__file__, *(shop.sync.delay(7).duplicate for _ in range(2)))"
    )
    location, *duplicates = run(user.python, "-c", code, cwd=user.home).split()
    assert location.startswith(str(user.home))
    assert duplicates == ["False", "True"]
    listing = run(
        user.python, "-m", "celery", "-A", "shop", "unique", "list", "--json", cwd=user.home
    )
    assert listing.split() in (["[]"], ["[", "]"])


def test_the_wheel_holds_only_the_typed_package_and_works(source, user, tmp_path):
    run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, cwd=source)
    [wheel] = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()

    assert "celery_unique/py.typed" in names
    assert all(name.startswith(("celery_unique/", "celery_unique-")) for name in names)
    user.install(wheel)
    assert_works(user)


def test_it_installs_from_a_git_url(source, user):
    git = [require_program("git"), "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message=Test"]):
        run(*git, *command, cwd=source)

    user.install(f"git+{source.as_uri()}")

    assert_works(user)


def test_the_quickstart_sets_itself_up_in_a_fresh_clone(source, tmp_path):
    clone = shutil.copytree(source, tmp_path / "a clone")
    venv.create(tmp_path / "bare", symlinks=True)

    done = run_quickstart(
        python=tmp_path / "bare" / "bin" / "python", script=clone / "examples" / "quickstart.py"
    )

    assert_shows_every_mode(done)
    assert (clone / ".venv").is_dir()
