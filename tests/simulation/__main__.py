"""Play many histories: `python -m tests.simulation --histories 1000000`."""

import argparse
import sys
import time

from tests.simulation.history import play
from tests.simulation.world import Violation

REPORT_EVERY = 50_000


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("--histories", type=int, default=10_000, help="how many to play")
    parser.add_argument("--seed", type=int, default=0, help="the first history's seed")
    parser.add_argument("--trace", action="store_true", help="print every step")
    options = parser.parse_args(argv)

    began, broken, calls, runs = time.monotonic(), 0, 0, 0
    seeds = range(options.seed, options.seed + options.histories)
    for count, seed in enumerate(seeds, 1):
        try:
            referee = play(seed, print if options.trace else None)
        except Violation as violation:
            broken += 1
            print(f"seed {seed}: {violation}", flush=True)
        except Exception:
            print(f"seed {seed} raised", file=sys.stderr)
            raise
        else:
            calls += len(referee.jobs)
            runs += len(referee.runs)
        if count % REPORT_EVERY == 0 or count == len(seeds):
            print(
                f"{count} histories (seeds {seeds[0]} to {seed}), {calls} calls, {runs} runs,"
                f" {broken} broken, in {time.monotonic() - began:.0f} s"
                f" ({time.process_time():.0f} s of CPU)",
                flush=True,
            )
    return 1 if broken else 0


if __name__ == "__main__":
    sys.exit(main())
