"""Set up `.venv` in the checkout, so that the quickstart and the tests need only Python.

`python examples/bootstrap.py [GROUP ...]` installs the project and those dependency groups.
"""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def install(*groups):
    """Install whatever `pyproject.toml`, as it now stands, has not yet had installed."""
    digest = hashlib.sha256((ROOT / "pyproject.toml").read_bytes()).hexdigest()[:12]
    stamps = [VENV / f"installed-{name}-{digest}" for name in ("project", *groups)]
    if PYTHON.exists() and all(stamp.exists() for stamp in stamps):
        return
    print(f"Installing into {VENV} ...", file=sys.stderr, flush=True)
    if not PYTHON.exists():
        venv.create(VENV, symlinks=os.name != "nt")
    _run_or_exit("ensurepip", stdout=subprocess.DEVNULL)
    if groups:
        _run_or_exit("pip", "install", "--quiet", "pip>=25.1")  # The first with --group.
    _run_or_exit("pip", "install", "--quiet", "--editable", ".", *(f"--group={g}" for g in groups))
    for stamp in stamps:
        stamp.touch()


def run_in_venv(*arguments, groups=(), cwd=None):
    """Run the environment's Python with these arguments, and exit as it does."""
    install(*groups)
    try:
        sys.exit(subprocess.call([PYTHON, *arguments], cwd=cwd))
    except KeyboardInterrupt:
        sys.exit(130)


def rerun_in_venv():
    """Run the current script again in the environment, after one of its imports failed."""
    if Path(sys.prefix).resolve() == VENV.resolve():
        sys.exit(f"{VENV} is incomplete. Delete it and run this again.")
    run_in_venv(*sys.argv)


def _run_or_exit(module, *arguments, **options):
    if subprocess.call([PYTHON, "-m", module, *arguments], cwd=ROOT, **options):
        sys.exit(f"Could not set up {VENV}: {module} failed, as shown above.")


if __name__ == "__main__":
    install(*sys.argv[1:])
