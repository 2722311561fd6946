"""Measure celery_unique beside its peers and plain Celery. `tests/benchmarks/run.py` runs this."""

import argparse
import platform
import tempfile
from importlib.metadata import version
from pathlib import Path

import psutil
from tabulate import tabulate

from tests.benchmarks.peers import callers, chart, workers
from tests.benchmarks.peers.callers import US
from tests.support.redis_server import RedisServer

PEERS = ("celery-once", "celery-singleton", "celery-once-task")
RIVALS = {
    "duplicate": PEERS[:2],  # celery-once-task returns no result for a duplicate.
    "first duplicate": PEERS[:2],
    "accepted": PEERS,
    "bulk": PEERS,
    "identical burst": ("recipe",),
    "changing burst": ("recipe",),
}


def show(title, rows, headers=()):
    print(f"\n{title}\n\n{tabulate(rows, headers, 'github', floatfmt='.2f')}", flush=True)


def speed_up(work, times):
    return min(times[rival] for rival in RIVALS[work]) / times[US]


def report_callers(server, directory, scale, chart_path):
    settings = dict(callers.measure(server, directory, scale))
    names = ["plain", *PEERS, "recipe", US]
    for setting in ("usual", "result backend"):
        rows = [
            [work, *(round(times[name]) if name in times else None for name in names)]
            for work, times in settings[setting].items()
        ]
        show(f"Microseconds a call ({setting})", rows, ["Work", *names])
    rows = [
        [
            setting,
            *(speed_up(work, measured[work]) if work in measured else None for work in RIVALS),
            measured["accepted"][US] / measured["accepted"]["plain"],
        ]
        for setting, measured in settings.items()
    ]
    show("Times as fast as the best rival", rows, ["Setting", *RIVALS, "accepted, cost over plain"])
    if chart_path:
        chart.draw(settings["usual"], US, chart_path)


def report_workers(server, directory, scale):
    rates = {
        name: workers.throughput(server, directory, results, rounds=21 * scale)
        for name, results in {"no results": False, "result backend": True}.items()
    }
    rows = [[name, *map(round, rate.values())] for name, rate in rates.items()]
    show("Empty tasks a second", rows, ["Worker", *rates["no results"]])
    hot, turns = workers.hot_key(server, directory), workers.turns(server, directory)
    rows = [
        ["20,000 changing calls: the last is late by, s", hot["late"]],
        ["20,000 changing calls: the worker grows by, MB", hot["growth"]],
        ["1,000 calls in turn: time over the ideal", turns["ratio"]],
        ["1,000 calls in turn: messages a call", turns["messages"]],
        ["8 processes, identical calls: messages", workers.contention(server, False)["messages"]],
        ["8 processes, changing: conflicts a call", workers.contention(server, True)["conflicts"]],
    ]
    show("One hot key", rows, ["Measure", "Value"])


def report_store(server, directory, scale):
    rows = [[f"bytes for a {name} key", n] for name, n in callers.bytes_per_key(server).items()]
    with RedisServer(directory) as full:
        cost = callers.cost_by_keys_held(server, full, rounds=100 * scale)
    rows.append(["cost with a million keys over a thousand", cost[1_000_000] / cost[1000]])
    show("The store", rows, ["Measure", "Value"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["callers", "workers", "store"])
    parser.add_argument("--scale", type=int, default=1, help="multiply the number of rounds")
    parser.add_argument("--chart", type=Path, help="write the chart to this SVG file")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, RedisServer(directory := Path(name)) as server:
        libraries = ", ".join(f"{p} {version(p)}" for p in ("celery", "kombu", "redis", *PEERS))
        print(f"Python {platform.python_version()}, {psutil.cpu_count()} cores; {libraries}")
        print(f"Redis {server.client.info('server')['redis_version']}")
        if options.only in (None, "callers"):
            report_callers(server, directory, options.scale, options.chart)
        if options.only in (None, "workers"):
            report_workers(server, directory, options.scale)
        if options.only in (None, "store"):
            report_store(server, directory, options.scale)


if __name__ == "__main__":
    main()
