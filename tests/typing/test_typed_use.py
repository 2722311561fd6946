"""An application that uses the package passes strict mypy."""

import subprocess
import sys
from pathlib import Path

from tests.support.processes import ROOT


def test_typed_use_passes_mypy_and_wrong_use_does_not():
    usage = Path(__file__).with_name("usage.py")
    # As for an installed package, only the user's own file is reported on.
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", usage]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
