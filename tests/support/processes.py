"""Real processes for tests: free ports, waiting, and a process that can be killed or frozen.

with Process([require_program("memcached"), "-p", free_port()], tmp_path / "log") as server:
    server.wait_until(lambda: ...)  # fails at once, with the log, if the process exits
    server.freeze(); server.thaw(); server.kill(); server.start()
"""

import contextlib
import os
import random
import shutil
import signal
import socket
import subprocess
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[2]
TIMEOUT = 60  # Generous, for a loaded machine: only a failing test waits this long.

_random = random.SystemRandom()
_ports_given = set()


def free_port():
    """Return an unused loopback port.

    It lies below the range that outgoing connections draw from, so it stays free while its server
    restarts.
    """
    while True:
        port = _random.randrange(10_000, 32_000)
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            if port not in _ports_given:
                _ports_given.add(port)
                return port


def accepts_connections(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def wait_until(condition, timeout=TIMEOUT, message=None, interval=0.02):
    """Return the first true value of `condition()`. `message` is a text, or a function for one."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            detail = message() if callable(message) else message or "the condition never held"
            raise AssertionError(f"After {timeout} s: {detail}")
        time.sleep(interval)
    return value


def require_program(name, *directories):
    """Return a program's path. Without it the test skips, but under CI it fails."""
    import pytest  # Workers import this module too, and start faster without pytest.

    search = [*map(str, directories), os.environ.get("PATH", ""), "/usr/sbin"]
    if path := shutil.which(name, path=os.pathsep.join(search)):
        return path
    give_up = pytest.fail if os.environ.get("CI") else pytest.skip
    give_up(f"{name} is not installed")


def _has_halted(pid):
    try:
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return True


class Process:
    """A command with its output in a log file. Signals reach its children too."""

    def __init__(self, command, log_path, *, env=None, **popen_options):
        self.command = [str(part) for part in command]
        self.log_path = Path(log_path)
        self.env = env or {}
        self._popen_options = popen_options
        self._popen = None

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.kill()
            raise

    def __exit__(self, *exc_info):
        self.kill()

    @property
    def pid(self):
        return self._popen.pid

    @property
    def running(self):
        return self._popen is not None and self._popen.poll() is None

    def start(self):
        assert not self.running, f"{self.command[0]} is already running"
        self.log_path.parent.mkdir(parents=True, exist_ok=True)
        with self.log_path.open("ab") as log:
            self._popen = subprocess.Popen(
                self.command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                env={**os.environ, **self.env},
                start_new_session=True,
                **self._popen_options,
            )
        return self

    def logs(self):
        return self.log_path.read_text(errors="replace") if self.log_path.exists() else ""

    def wait_until(self, condition, timeout=TIMEOUT):
        """Wait for a condition that needs this process alive."""

        def holds():
            value = condition()
            assert value or self.running, f"{self.command[0]} exited:\n{self.logs()}"
            return value

        return wait_until(holds, timeout, message=self.logs)

    def wait_for_log(self, text, timeout=TIMEOUT):
        self.wait_until(lambda: text in self.logs(), timeout)

    def wait(self, timeout=TIMEOUT):
        """Wait for the exit, and return its code."""
        return self._popen.wait(timeout)

    def children(self):
        """Return the pids of all descendants."""
        try:
            return [child.pid for child in psutil.Process(self.pid).children(recursive=True)]
        except psutil.NoSuchProcess:
            return []

    def send_signal(self, number):
        """Signal the main process alone."""
        self._popen.send_signal(number)

    def stop(self, timeout=TIMEOUT):
        """Ask for a clean exit and wait for it."""
        if self.running:
            self.thaw()
            self.send_signal(signal.SIGTERM)
            try:
                self.wait(timeout)
            finally:
                self.kill()

    def kill(self):
        if self._popen is not None:
            self._signal_all(signal.SIGKILL)
            self._popen.wait()

    def kill_child(self, pid):
        assert pid in self.children(), f"{pid} is not a child of {self.command[0]}"
        os.kill(pid, signal.SIGKILL)

    def freeze(self, *, children=True):
        """Return once it has stopped: until the signal is taken, other threads still answer."""
        pids = [self.pid, *(self.children() if children else ())]
        (self._signal_all if children else self.send_signal)(signal.SIGSTOP)
        wait_until(lambda: all(map(_has_halted, pids)), interval=0.001)

    def thaw(self):
        self._signal_all(signal.SIGCONT)

    def _signal_all(self, number):
        if self._popen.returncode is not None and psutil.pid_exists(self.pid):
            return  # The pid is another process's by now.
        children = self.children()  # Some leave the process group.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, number)
        for pid in children:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)
