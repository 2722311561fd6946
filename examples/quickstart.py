"""Watch a real Celery worker skip and debounce calls: `python examples/quickstart.py [REDIS_URL]`.

Without a URL, the broker lives in this process and no server is needed.
"""

import argparse
import sys
import threading
import time

try:
    from celery import Celery
    from celery.contrib.testing.worker import start_worker
    from kombu.exceptions import OperationalError

    from celery_unique import UniqueTask
except ImportError:
    from bootstrap import rerun_in_venv

    rerun_in_venv()

app = Celery("quickstart")
reindex_started = threading.Event()


@app.task(base=UniqueTask)
def build_report(month):
    say("run", f"build_report({month!r})")
    time.sleep(1)
    return f"report for {month}"


@app.task(base=UniqueTask, unique_until="processing")
def reindex(product_id):
    say("run", f"reindex({product_id})")
    reindex_started.set()
    time.sleep(1)


@app.task(base=UniqueTask, debounce_for=1, debounce_id="doc_id")
def save(doc_id, text):
    say("run", f"save({doc_id}, {text!r})")


def unique_until_finished():
    print("\nUnique until finished: three equal calls share one run.")
    results = [call(build_report, "2026-12") for _ in range(3)]
    say("results", [result.get(timeout=30) for result in results])


def unique_until_processing():
    print("\nUnique until processing: three calls during a run get one more run, after it.")
    results = [call(reindex, 7)]
    reindex_started.wait(timeout=30)
    results += [call(reindex, 7) for _ in range(3)]
    for result in results:
        result.get(timeout=30)


def debounce():
    print("\nDebounce: of four calls in a burst, only the last runs.")
    results = []
    for text in ("H", "He", "Hel", "Hello"):
        results.append(call(save, 1, text))
        time.sleep(0.1)
    results[-1].get(timeout=30)
    say("states", [result.state for result in results])


def call(task, *args):
    result = task.delay(*args)
    say("skipped" if result.duplicate else "called", f"{task.__name__}({repr(list(args))[1:-1]})")
    return result


def say(event, detail):
    print(f"  {event:<8} {detail}\n", end="", flush=True)  # One write, as threads share the line.


def configure(redis_url):
    app.conf.update(
        broker_url=redis_url or "memory://",
        result_backend=redis_url or "cache+memory://",
        task_default_queue="celery-unique-quickstart",  # Never a real application's queue.
        result_expires=60,
        worker_prefetch_multiplier=0,
    )
    if not redis_url:
        app.conf.broker_transport_options = {"polling_interval": 0.05}
    try:
        with app.connection_for_write() as connection:
            connection.ensure_connection(max_retries=0)
    except (OperationalError, ValueError) as error:
        sys.exit(f"Cannot use that Redis: {error}\nStart it, or leave the URL out.")


def redis_url(text):
    if not text.strip().startswith(("redis://", "rediss://")):
        raise argparse.ArgumentTypeError("write it like redis://localhost:6379/0")
    return text.strip()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("redis_url", nargs="?", type=redis_url)
    configure(parser.parse_args().redis_url)
    with start_worker(app, pool="threads", concurrency=4, perform_ping_check=False):
        unique_until_finished()
        unique_until_processing()
        debounce()
