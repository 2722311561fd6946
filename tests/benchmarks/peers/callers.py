"""What a call costs its caller. Contenders take turns in short batches; medians are compared."""

import itertools
import random
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from celery_unique import record
from celery_unique.stores import Swap
from tests.benchmarks.peers.tasks import build
from tests.support.processes import Process, accepts_connections, free_port

US = "celery_unique"
_keys = itertools.count()
_random = random.Random(7)


def text(size):
    return _random.randbytes(size // 2).hex()


def rows(size):
    return [{"id": n, "sku": text(12), "price": n / 7} for n in range(size // 60)]


def interleave(server, contenders, batch, rounds, threads=1):
    """Microseconds a call for each `contender(key, count)`, which makes `count` calls."""
    times = {name: [] for name in contenders}
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(rounds + 1):
            for name in _random.sample(list(contenders), len(contenders)):
                jobs = [contenders[name](batch) for _ in range(threads)]
                started = time.perf_counter()
                if threads == 1:
                    jobs[0]()
                else:
                    list(pool.map(lambda job: job(), jobs))
                times[name].append((time.perf_counter() - started) / batch / threads * 1e6)
            server.client.flushall()
    return {name: statistics.median(taken[1:]) for name, taken in times.items()}


def loop(call, calls):
    def job():
        for arguments in calls:
            call(*arguments)

    return job


def accepted(call, payload):
    return lambda count: loop(call, [(next(_keys), payload) for _ in range(count)])


def repeated(call, payload, changing=False):
    def prepare(count):
        key = next(_keys)
        call(key, payload)
        return loop(call, [(key, [n, payload] if changing else payload) for n in range(count)])

    return prepare


def each_once_more(call, payload):
    def prepare(count):
        job = accepted(call, payload)(count)
        job()
        return job

    return prepare


def in_bulk(task, payload):
    def prepare(count):
        calls = [(next(_keys), payload) for _ in range(count)]
        return lambda: task.apply_async_many(calls)

    return prepare


def compare(server, store, payload, *, results, batch, rounds, threads=1, signatures=False):
    tasks = build(server.url, store, results)
    senders = {
        name: (lambda *a, task=task: task.s(*a).delay()) if signatures else task.delay
        for name, task in tasks.unique.items()
    }
    bursts = {"recipe": tasks.recipe, US: tasks.debounced.delay}
    skippers = {name: call for name, call in senders.items() if name != "plain"}
    work = {
        "duplicate": {name: repeated(call, payload) for name, call in skippers.items()},
        "first duplicate": {name: each_once_more(call, payload) for name, call in skippers.items()},
        "accepted": {name: accepted(call, payload) for name, call in senders.items()},
    }
    if not signatures:
        work["bulk"] = {**work["accepted"], US: in_bulk(tasks.unique[US], payload)}
        work["identical burst"] = {name: repeated(call, payload) for name, call in bursts.items()}
        work["changing burst"] = {n: repeated(call, payload, True) for n, call in bursts.items()}
    return {name: interleave(server, c, batch, rounds, threads) for name, c in work.items()}


def measure(server, directory, scale):
    """Yield each setting's name, and its microseconds a call by kind of work and contender."""
    usual = {"results": False, "batch": 200, "rounds": 30 * scale}
    large = {**usual, "batch": 3, "rounds": 5 * scale}
    small = text(100)
    yield "usual", compare(server, server.url, small, **usual)
    yield "result backend", compare(server, server.url, small, **usual | {"results": True})
    yield "signatures", compare(server, server.url, small, **usual, signatures=True)
    yield "1 MB text", compare(server, server.url, text(1 << 20), **large)
    yield "1 MB of rows", compare(server, server.url, rows(1 << 20), **large)
    yield "64 threads", compare(server, server.url, small, **large | {"batch": 20}, threads=64)
    port = free_port()
    command = [sys.executable, Path(__file__).with_name("proxy.py"), port, server.port, 0.001]
    with Process(command, directory / "proxy.log") as proxy:
        proxy.wait_until(lambda: accepts_connections(port))
        far = f"redis://127.0.0.1:{port}/0"
        yield "store 1 ms away", compare(server, far, small, **large | {"batch": 50})


def bytes_per_key(server, count=20_000):
    tasks, sizes = build(server.url, server.url, False), {}
    for name, task in {"unique": tasks.unique[US], "debounced": tasks.debounced}.items():
        server.client.flushall()
        before = server.client.info("memory")["used_memory"]
        for payload in ("first", "second")[: 1 + (name == "debounced")]:
            task.apply_async_many((key, payload) for key in range(count))
        server.client.delete("celery")
        sizes[name] = round((server.client.info("memory")["used_memory"] - before) / count)
    server.client.flushall()
    return sizes


def cost_by_keys_held(few, many, rounds):
    """An accepted call and its duplicate, on a server with 1,000 keys and one with 1,000,000."""
    value = record.encode(record.Record(record.Call(text(36), text(12), 1, 1, 1)))
    tasks, times = {}, {}
    for held, server in {1000: few, 1_000_000: many}.items():
        task = tasks[held] = build(server.url, server.url, False).unique[US]
        for start in range(0, held, 1000):
            keys = (task.lock_key(-n) for n in range(start + 1, start + 1001))
            task.unique_guard.locks.store.swap_many([Swap(k, None, value, 3600) for k in keys])
    for _ in range(rounds):
        for held, server in {1000: few, 1_000_000: many}.items():
            keys = [next(_keys) for _ in range(50)]
            started = time.perf_counter()
            loop(tasks[held].delay, [(key,) for key in keys * 2])()
            times.setdefault(held, []).append((time.perf_counter() - started) / 100 * 1e6)
            server.client.delete("celery", *map(tasks[held].lock_key, keys))
    few.client.flushall()
    return {held: statistics.median(taken) for held, taken in times.items()}
