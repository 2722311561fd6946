"""One module of tasks with its own settings, shared by the test, real workers, the CLI and beat.

Write the module as `tests.support.app` shows. Then, for a deployment of the test's own:

    def test_something(deploy):
        deployment = deploy("tests.behaviour.apps.basic", unique_lease=2)
        worker = deployment.start_worker(concurrency=2)
        gate = deployment.gate()
        result = deployment.tasks.sync.delay(gate)
        [run] = deployment.journal.wait_for("start", task_id=result.id)
        worker.kill_child(run.pid)    # or kill(), stop(), restart(), freeze(), thaw()
        deployment.open(gate)
        deployment.celery("unique", "list", "--json").stdout

Starting a worker is the main cost of a test, so share one where the tests leave it unharmed:

    @pytest.fixture(scope="module")
    def shared_deployment(deploy_for_module):
        deployment = deploy_for_module("tests.behaviour.apps.basic")
        deployment.start_worker()
        return deployment

    def test_something(deployment):    # the shared one, with an empty journal
        ...                            # keys outlive a test: use `deployment.gate()` or a uuid

Unless `broker_url` is given, a deployment starts its own Redis (`deployment.redis`) as broker and
result backend. Settings are Python literals; put functions in the module's `make_app(...)`.
A failed test's report shows the journal and each process's log.
"""

import contextlib
import importlib
import os
import subprocess
import sys
import uuid
from pathlib import Path

from celery import _state

from tests.support.app import DIRECTORY_VARIABLE, GATE_PREFIX
from tests.support.journal import Journal
from tests.support.processes import ROOT, TIMEOUT, Process
from tests.support.redis_server import RedisServer


@contextlib.contextmanager
def contained_apps():
    """Undo what defining apps and tasks does to the process.

    Celery copies each task into every app that is made later, and keeps the newest app current.
    """
    finalizers, current = set(_state._on_app_finalizers), _state._tls.current_app
    try:
        yield
    finally:
        _state._on_app_finalizers.intersection_update(finalizers)
        _state._tls.current_app = current


def close_app(app):
    """Close an app whose Redis is about to stop."""
    # Otherwise a result that is collected later unsubscribes from a server that is gone, and
    # Celery spends many seconds reconnecting.
    with contextlib.suppress(Exception):
        consumer = app.backend.result_consumer
        consumer.stop()
        consumer._pubsub = None
    app.close()


class Worker(Process):
    """`celery worker`. `stop` is a warm shutdown; `kill` takes the children too."""

    def __init__(self, deployment, name, arguments, env):
        self.name = name
        self.hostname = f"{name}@test"
        self._directory = deployment.directory
        super().__init__(
            deployment.command("worker", "--hostname", self.hostname, *arguments),
            deployment.directory / f"{name}.log",
            env={**deployment.env, **env},
            cwd=deployment.directory,
        )

    def ready(self):
        return self.running and (self._directory / f"ready-{self.pid}").exists()

    def wait_until_ready(self):
        self.wait_until(self.ready, timeout=2 * TIMEOUT)
        return self

    def restart(self):
        self.stop()
        return self.start().wait_until_ready()


class Deployment:
    def __init__(self, module_name, directory, *, redis_args=(), **settings):
        self.module_name = module_name
        self.directory = Path(directory)
        self.journal = Journal(self.directory / "journal.jsonl")
        self.workers = []
        self.processes = []
        self.redis = None
        self.env = {
            DIRECTORY_VARIABLE: str(self.directory),
            "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
            "PYTHONUNBUFFERED": "1",
            "PYTHONDONTWRITEBYTECODE": "",  # Compiling Celery anew triples a worker's start-up.
            "C_FORCE_ROOT": "1",  # Containers run as root, where Celery refuses pickle.
        }
        self._redis_args = redis_args
        self._settings = settings

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            defaults = {"broker_connection_retry_on_startup": True}
            if "broker_url" not in self._settings:
                self.redis = stack.enter_context(RedisServer(self.directory, *self._redis_args))
                defaults |= {"broker_url": self.redis.url, "result_backend": self.redis.url}
            (self.directory / "settings.txt").write_text(repr(defaults | self._settings))
            stack.callback(_set_directory, os.environ.get(DIRECTORY_VARIABLE))
            stack.enter_context(contained_apps())
            _set_directory(self.directory)
            with contained_apps(), _other_apps_hidden():
                _forget_modules_with_an_app(self.module_name)
                self.tasks = importlib.import_module(self.module_name)
                self.app = self.tasks.app
                self.app.finalize()
            stack.callback(self._close)
            self.activate()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exc_info):
        self._stack.close()

    def activate(self):
        """Make this the deployment whose app is current and whose journal this process writes."""
        _set_directory(self.directory)
        sys.modules[self.module_name] = self.tasks
        self.app.set_current()

    def start_worker(
        self, *extra_args, pool="prefork", concurrency=2, queues=None, env=None, wait=True
    ):
        """Start a worker. To start several side by side, use `start_workers`."""
        arguments = ["--pool", pool, "--concurrency", concurrency, "--loglevel", "INFO"]
        arguments += ["--without-mingle", "--without-gossip", "--without-heartbeat"]
        if queues:
            arguments += ["--queues", queues if isinstance(queues, str) else ",".join(queues)]
        name = f"worker{len(self.workers) + 1}"
        worker = Worker(self, name, [*arguments, *extra_args], env or {})
        self.workers.append(worker)
        self.processes.append(worker.start())
        return worker.wait_until_ready() if wait else worker

    def start_workers(self, count, *extra_args, **options):
        workers = [self.start_worker(*extra_args, wait=False, **options) for _ in range(count)]
        return [worker.wait_until_ready() for worker in workers]

    def consume(self, queue):
        """Have the workers also read this queue, where a test has kept messages back."""
        self.app.control.add_consumer(queue)

    def start_beat(self, *extra_args):
        return self.start_process(self.command("beat", "--loglevel", "INFO", *extra_args))

    def start_python(self, code, *arguments):
        """Run code in a process of its own, with the module imported as `tasks`."""
        source = f"import {self.module_name} as tasks\n{code}"
        return self.start_process([sys.executable, "-c", source, *arguments])

    def start_process(self, command):
        log_path = self.directory / f"process{len(self.processes) + 1}.log"
        process = Process(command, log_path, env=self.env, cwd=self.directory)
        self.processes.append(process)
        return process.start()

    def command(self, *arguments):
        return [sys.executable, "-m", "celery", "-A", self.module_name, *map(str, arguments)]

    def celery(self, *arguments, check=True, input=""):
        """Run the `celery` command to its end, and return the `CompletedProcess`."""
        done = subprocess.run(
            self.command(*arguments),
            env={**os.environ, **self.env},
            cwd=self.directory,
            input=input,
            capture_output=True,
            text=True,
            timeout=2 * TIMEOUT,
        )
        assert not (check and done.returncode), done.stdout + done.stderr
        return done

    def gate(self):
        """Return the name of a new, closed gate. Being unique, it also serves as a fresh key."""
        name = f"{GATE_PREFIX}{uuid.uuid4().hex[:12]}"
        (self.directory / name).touch()
        return name

    def open(self, *gates):
        for gate in gates:
            (self.directory / gate).unlink(missing_ok=True)

    def open_all_gates(self):
        self.open(*(path.name for path in self.directory.glob(f"{GATE_PREFIX}*")))

    def report(self):
        sections = {"journal": str(self.journal)}
        sections |= {process.log_path.name: process.logs()[-6000:] for process in self.processes}
        return "\n".join(f"--- {title}\n{text}" for title, text in sections.items())

    def _close(self):
        for process in self.processes:
            process.kill()
        close_app(self.app)


@contextlib.contextmanager
def _other_apps_hidden():
    """Keep `shared_task` from defining this deployment's tasks in other tests' apps."""
    others = set(_state._apps)
    _state._apps.clear()
    try:
        yield
    finally:
        _state._apps.update(others)


def _forget_modules_with_an_app(module_name):
    """Have them imported afresh, since they may be serving other settings elsewhere."""
    for name in (module_name, "tests.support.modes"):
        sys.modules.pop(name, None)


def _set_directory(directory):
    if directory is None:
        os.environ.pop(DIRECTORY_VARIABLE, None)
    else:
        os.environ[DIRECTORY_VARIABLE] = str(directory)
