"""Measure the CLI on a Redis full of keys, and what its entry point costs other commands.

python -m tests.benchmarks.cli [KEYS]
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
import uuid

from celery_unique import keys, record
from tests.support.deployment import Deployment

ENTRY_POINT = """
import importlib.metadata as metadata, time
metadata.entry_points = lambda **_: []
import celery.bin.celery
began = time.process_time()
import celery_unique.cli
print(time.process_time() - began)
"""


def fill(deployment, count):
    prefix = deployment.tasks.report.unique_guard.settings.prefix
    now = int(time.time() * record.SECOND)
    for start in range(0, count, 10_000):
        batch = {}
        for number in range(start, min(start + 10_000, count)):
            call = record.Call(str(uuid.uuid4()), keys.new_token(), now, now, now, 0, str(number))
            key = keys.make_key(prefix, "shop.invoice", [[number]], None)
            batch[key] = record.encode(record.Record(call))
        deployment.redis.client.mset(batch)


def measure(deployment, *arguments):
    began = time.monotonic()
    with subprocess.Popen(
        deployment.command(*arguments),
        env={**os.environ, **deployment.env, "PYTHONUNBUFFERED": ""},
        stdout=subprocess.PIPE,
    ) as process:
        lines = process.stdout.read1().count(b"\n")
        first = time.monotonic() - began
        while chunk := process.stdout.read(1 << 16):
            lines += chunk.count(b"\n")
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    took = time.monotonic() - began
    print(
        f"{' '.join(arguments):<20} first output {first:5.2f} s, all {took:5.1f} s,"
        f" CPU {usage.ru_utime + usage.ru_stime:5.1f} s, peak {usage.ru_maxrss / 1024:3.0f} MB,"
        f" {lines:,} lines",
        flush=True,
    )


def main(count=1_000_000):
    with (
        tempfile.TemporaryDirectory() as directory,
        Deployment("tests.cli.apps.shop", directory) as deployment,
    ):
        command, env = [sys.executable, "-c", ENTRY_POINT], {**os.environ, **deployment.env}
        costs = [float(subprocess.check_output(command, env=env)) for _ in range(9)]
        print(f"entry point: median {statistics.median(costs) * 1000:.1f} ms of CPU")
        fill(deployment, count)
        redis = deployment.redis.client
        redis.config_resetstat()
        measure(deployment, "report")  # Celery's own start-up, with the app.
        measure(deployment, "unique", "list")
        measure(deployment, "unique", "list", "--json")
        measure(deployment, "unique", "stats")
        times = redis.info("commandstats")
        for name in ("scan", "mget"):
            print(f"Redis {name}: mean {times[f'cmdstat_{name}']['usec_per_call'] / 1000:.1f} ms")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
