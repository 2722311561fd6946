"""Run the benchmark, with only Python and Redis installed: `python tests/benchmarks/run.py`."""

import runpy
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

if __name__ == "__main__":
    run_in_venv = runpy.run_path(str(ROOT / "examples" / "bootstrap.py"))["run_in_venv"]
    run_in_venv("-m", "tests.benchmarks.peers", *sys.argv[1:], groups=["benchmark"], cwd=ROOT)
