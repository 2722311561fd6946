"""Run the tests, with nothing installed but Python: `python tests/run.py [pytest arguments]`.

A test whose server is not installed is skipped; `.ci/run` lists Debian's packages for them all.
"""

import runpy
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

if __name__ == "__main__":
    run_in_venv = runpy.run_path(str(ROOT / "examples" / "bootstrap.py"))["run_in_venv"]
    # Tests mostly wait, so four run at once even on two cores. Those of a file share workers.
    parallel = ["--numprocesses=4", "--dist=loadfile"]
    run_in_venv("-m", "pytest", *parallel, *sys.argv[1:], groups=["test"], cwd=ROOT)
