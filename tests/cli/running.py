"""Run `celery unique` in this process, where that is as good as a process of its own."""

import contextlib
import json
import os
import pty
import subprocess

from celery.bin.celery import celery
from click.testing import CliRunner

from tests.support.processes import wait_until

SHOP = "tests.cli.apps.shop"
BRIEFLY = ("--timeout", "0.2")


def unique(deployment, *arguments, code=0):
    arguments = ["-A", deployment.module_name, "unique", *map(str, arguments)]
    done = CliRunner().invoke(celery, arguments, catch_exceptions=False)
    assert code is None or done.exit_code == code, done.output
    return done


def unique_json(deployment, *arguments, code=0):
    return json.loads(unique(deployment, *arguments, "--json", code=code).stdout)


def refusal(deployment, *arguments, code=2):
    """The one line that a command fails with."""
    done = unique(deployment, *arguments, code=code)
    assert done.stdout == ""
    [line] = done.stderr.splitlines()
    return line


def eventually(ask, is_right):
    """On a busy machine a worker may answer too late, so ask until it has."""
    answers = []
    wait_until(lambda: answers.append(ask()) or is_right(answers[-1]), 30, lambda: str(answers[-1]))
    return answers[-1]


def shown(deployment, verdict, task, *args, answered=True):
    """What `show` says of a call, once it comes to this verdict."""
    arguments = ("show", task.name, "--args", json.dumps(args), *BRIEFLY)
    return eventually(
        lambda: unique_json(deployment, *arguments),
        lambda facts: facts["verdict"] == verdict and not (answered and facts["unchecked"]),
    )


class Terminal:
    """`celery unique` in its own process, with a terminal for its input and its errors."""

    def __init__(self, deployment, *arguments):
        self._ours, theirs = pty.openpty()
        self.process = subprocess.Popen(
            deployment.command("unique", *arguments),
            env={**os.environ, **deployment.env},
            stdin=theirs,
            stderr=theirs,
            stdout=subprocess.PIPE,
            text=True,
        )
        os.close(theirs)
        self.screen = ""

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.process.kill()
        self.process.communicate()
        os.close(self._ours)

    def wait_for(self, text):
        with contextlib.suppress(OSError):  # The process has ended.
            while text not in self.screen and (chunk := os.read(self._ours, 4096)):
                self.screen += chunk.decode()
        assert text in self.screen

    def answer(self, line):
        os.write(self._ours, f"{line}\n".encode())
        return self.process.communicate(timeout=60)[0]
