"""Kill real workers under load, then check the guarantees. Needs `redis-server`.

python -m tests.chaos --minutes 10 --kills 200
"""

import argparse
import logging
import shutil
import statistics
import sys
import tempfile
from itertools import pairwise

from tests.chaos import checks, storm


def report(history):
    whole = sum(kill.whole for kill in history.kills)
    print(
        f"{len(history.calls)} calls and {len(history.runs)} runs, with a {history.lease} s lease"
    )
    print(
        f"{len(history.kills)} kills: {whole} whole workers, {len(history.kills) - whole} children"
    )
    pauses = [
        later.start - earlier.end
        for runs in history.runs_by_key.values()
        for earlier, later in pairwise(runs)
        if earlier.killed
    ]
    if pauses:
        middle, longest = statistics.median(pauses), max(pauses)
        print(
            f"{len(pauses)} killed runs; the next began {middle:.1f} s later (most {longest:.1f})"
        )
    for fate, count in checks.fates(history).most_common():
        print(f"{count:7}  {fate}")


def main():
    parser = argparse.ArgumentParser("python -m tests.chaos", description=__doc__.split("\n")[0])
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1, help="chooses the calls, not the timing")
    arguments = parser.parse_args()
    if not arguments.minutes > 0 or arguments.kills < 0:
        parser.error("--minutes must be above 0, and --kills at least 0")

    logging.getLogger("celery_unique").setLevel(logging.ERROR)  # Recoveries are expected here.
    directory = tempfile.mkdtemp(prefix="chaos-")
    print(f"The journal and the logs are in {directory}, and stay there if a check fails.")
    history = storm.run(directory, arguments.minutes * 60, arguments.kills, arguments.seed)
    report(history)
    breaches = checks.breaches(history)
    for name, found in breaches.items():
        print(f"{name}: {len(found)}", *found[:10], sep="\n    ")
    if any(breaches.values()):
        return 1
    shutil.rmtree(directory)
    return 0


if __name__ == "__main__":
    sys.exit(main())
