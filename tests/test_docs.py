"""The manual builds, and every `python` block in it and in the README runs.

A page becomes one test module, with the page's own line numbers, and pytest runs it in a process of
its own: the blocks in order in one namespace, then any `test_*` functions. What a page can rely on:

- `app` and `UniqueTask` are ready. Defining a task again replaces it.
- The broker, the result backend and the store are in memory, whatever the page configures, and the
  network is closed. No worker runs: to run calls, write a test with the `unique_tasks` fixture.
- A block whose first line is a file name, such as `# proj/tasks.py`, is also that importable file.
- A page whose code mentions `django` or `_on_commit` has Django set up, with tables for its models.
- A block under the line `<!-- not run: REASON -->` is only compiled. That is for another package's
  code, or code that opens a port.
"""

import os
import re
import subprocess
import sys
import textwrap

import pytest

from tests.support.processes import ROOT

PAGES = ROOT / "docs" / "pages"
BLOCK = re.compile(
    r"(?P<not_run><!-- not run: .+ -->\s+?)?^(?P<indent> *)```py(thon)?\b.*\n"
    r"(?P<code>(.*\n)*?)(?P=indent)```",
    re.MULTILINE,
)
FILE_NAME = re.compile(r"# ([\w/]+)\.py\n")
GIVEN = "from tests.frameworks.page_setup import UniqueTask, app"


def write_module(text, directory):
    lines = [GIVEN] + [""] * text.count("\n")
    for block in BLOCK.finditer(text):
        code, start = textwrap.dedent(block["code"]), text.count("\n", 0, block.start("code"))
        compile("\n" * start + code, "the page", "exec")
        if block["not_run"]:
            continue
        if named := FILE_NAME.match(code):
            path = directory / f"{named[1]}.py"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{GIVEN}  {code}")
            code = f"from {named[1].replace('/', '.')} import *"
        lines[start : start + len(code.splitlines())] = code.splitlines()
    (directory / "shop").mkdir(exist_ok=True)
    (directory / "shop" / "__init__.py").touch()
    (directory / "shop" / "page.py").write_text("\n".join(lines))


def run_page(text, directory):
    write_module(text, directory)
    code = "".join(path.read_text() for path in directory.rglob("*.py"))
    plugins = ["-p", "celery_unique.contrib.pytest", "-p", "tests.frameworks.page_setup"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--basetemp=temp", *plugins, "shop/page.py"],
        cwd=directory,
        env={
            **os.environ,
            "PYTHONPATH": str(ROOT),
            "PYTHONDONTWRITEBYTECODE": "",
            "PYTEST_ADDOPTS": "",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "CELERY_BROKER_URL": "memory://",
            "CELERY_RESULT_BACKEND": "cache+memory://",
            "PAGE_USES_DJANGO": "1" if re.search("django|_on_commit", code) else "",
        },
        capture_output=True,
        text=True,
        timeout=120,
    )
    passed = done.returncode in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)
    return passed, done.stdout + done.stderr


@pytest.mark.parametrize(
    "page",
    [p for p in (ROOT / "README.md", *sorted(PAGES.rglob("*.md"))) if BLOCK.search(p.read_text())],
    ids=lambda page: page.stem,
)
def test_the_examples_on_a_page_run(page, tmp_path):
    passed, output = run_page(page.read_text(), tmp_path)
    assert passed, output


@pytest.mark.parametrize(
    ("code", "complaint"),
    [
        ("def test_it():\n    assert 1 + 1 == 3", "page.py:10: AssertionError"),
        ("@app.task(base=UniqueTask, unique_ids='a')\ndef sync(a): ...", "did you mean unique_id"),
        ("app.conf.unique_lease = 'soon'", "unique_lease"),
    ],
    ids=["failing test", "wrong option", "wrong setting"],
)
def test_a_wrong_example_is_caught(code, complaint, tmp_path):
    first = "@app.task(base=UniqueTask)\ndef sync(a): ..."
    page = f"# Page\n\n```python\n{first}\n```\n\n```python\n{code}\n```\n"
    passed, output = run_page(page, tmp_path)
    assert not passed
    assert complaint in output


def test_the_manual_builds_with_no_broken_link_or_page_left_out(tmp_path):
    command = ["mkdocs", "build", "--strict", "-f", ROOT / "docs" / "mkdocs.yml", "-d", tmp_path]
    done = subprocess.run([sys.executable, "-m", *command], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
