"""What needs real workers, or callers in several processes."""

import contextlib
import json
import multiprocessing
import random
import statistics
import sys
import time

import psutil

from tests.benchmarks.peers.tasks import CONFIG_VARIABLE, build
from tests.support.processes import ROOT, Process, wait_until


@contextlib.contextmanager
def worker(server, directory, results=False, concurrency=2, quiet=2):
    server.client.flushall()
    config = {"broker": server.url, "store": server.url, "results": results, "quiet": quiet}
    command = [sys.executable, "-m", "celery", "-A", "tests.benchmarks.peers.tasks:app", "worker"]
    command += ["-c", concurrency, "--without-mingle", "--without-gossip", "--without-heartbeat"]
    env = {CONFIG_VARIABLE: json.dumps(config)}
    with Process(command, directory / "worker.log", env=env, cwd=ROOT) as process:
        tasks = build(**config)
        tasks.unique["plain"].delay(0, "mark")
        marks(server, 1)
        yield tasks, process


def marks(server, count):
    """Wait for so many bodies to have noted their time, and return the times."""
    wait_until(lambda: server.client.llen("marks") >= count, timeout=300, interval=0.1)
    times = [float(mark) for mark in server.client.lrange("marks", 0, -1)]
    server.client.delete("marks")
    return times


def throughput(server, directory, results, rounds, count=600):
    """Empty tasks a second, from a queue that was filled while the worker was held still."""
    rates = {}
    with worker(server, directory, results) as (tasks, process):
        for round_ in range(rounds):
            for name, task in random.sample(list(tasks.unique.items()), len(tasks.unique)):
                process.freeze()
                for n in range(count):
                    task.delay(f"{round_}-{n}", "mark" if n in (50, count - 1) else None)
                process.thaw()
                first, last = marks(server, 2)
                rates.setdefault(name, []).append((count - 51) / (last - first))
        wait_until(lambda: not server.client.keys("unique:*"), message="a plain run left a key")
    return {name: statistics.median(rates[name]) for name in tasks.unique}


def hot_key(server, directory, count=20_000, quiet=30):
    """How late the last of many changing calls runs, and how much the worker grows."""
    with worker(server, directory, quiet=quiet) as (tasks, process):
        memory = psutil.Process(process.pid).memory_info
        before = peak = memory().rss
        for n in range(count):
            tasks.debounced.delay("hot", n)
            if n % 200 == 0:
                peak = max(peak, memory().rss)
        due = time.time() + quiet
        tasks.debounced.delay("hot", "mark")
        [ran] = marks(server, 1)
        return {"late": ran - due, "growth": (max(peak, memory().rss) - before) / 2**20}


def turns(server, directory, count=1000, run_time=0.02):
    """Calls that wait their turn on one key: time over the ideal, and messages a call."""
    with worker(server, directory, concurrency=4) as (tasks, _):
        pushed = server.command_counts()["lpush"]
        started = time.time()
        for n in range(count):
            tasks.in_turn.delay(n, "work")
        ended = max(marks(server, count))
        messages = server.command_counts()["lpush"] - pushed
    return {"ratio": (ended - started) / (count * run_time), "messages": messages / count}


def _burst(url, barrier, number, count, changing):
    task = build(url, url, False).debounced
    barrier.wait()
    for n in range(count):
        task.delay("hot", [number, n] if changing else None)


def contention(server, changing, processes=8, count=1000):
    """Messages, and swap conflicts a call, when several processes debounce one key."""
    server.client.flushall()
    before = server.command_counts().get("get", 0)
    barrier = multiprocessing.Barrier(processes)
    callers = [
        multiprocessing.Process(target=_burst, args=(server.url, barrier, n, count, changing))
        for n in range(processes)
    ]
    for caller in callers:
        caller.start()
    for caller in callers:
        caller.join()
        assert caller.exitcode == 0
    trips = (server.command_counts()["get"] - before) / (processes * count)
    # With no conflict, a changing call reads once and records itself once.
    return {"messages": server.client.llen("celery"), "conflicts": trips - 1 - changing}
