"""Stage each classic cause for real, and compare the command's output with the page's."""

import re
import shlex
from datetime import datetime, timedelta, timezone

from tests.cli.running import BRIEFLY, SHOP, eventually, unique
from tests.support.processes import ROOT, wait_until
from tests.support.redis_server import RedisServer

PAGE = ROOT / "docs" / "pages" / "troubleshooting.md"
BLOCK = re.compile(r"```console\n\$ celery -A shop unique (.*)\n((?s:.*?))```")
VARYING = re.compile(
    r"[\da-f]{8}-[\da-f-]{27}|\d{4}-\d\d-\d\d \d\d:\d\d:\d\d|127.0.0.1:\d+"
    r"|\b\d+[dhms]\b( \d+[hms])?"
)


def steady(text):
    return re.sub(" +", " ", VARYING.sub("_", text))


def check(deployment, command, printed):
    """A line of three dots on the page stands for any lines."""
    arguments = shlex.split(command)
    if arguments[0] in ("show", "release", "doctor"):
        arguments += BRIEFLY
    pattern = "(?s:.*)".join(map(re.escape, steady(printed).split("...\n")))
    eventually(
        lambda: unique(deployment, *arguments, code=None).stdout,
        lambda output: re.fullmatch(pattern, steady(output)),
    )


def test_one_command_names_each_classic_cause_as_the_page_shows(deploy, tmp_path):
    deployment = deploy(SHOP)
    tasks, blocks = deployment.tasks, BLOCK.findall(PAGE.read_text())

    def check_next(expected):
        command, printed = blocks.pop(0)
        check(deployment, command, printed)
        assert expected in printed

    tasks.report.delay(42)
    deployment.app.control.purge()
    deployment.start_worker()
    check_next("Orphaned")
    check_next("Released 1.")

    tasks.report.apply_async((43,), queue="reports")
    check_next("nobody consumes that queue")

    tasks.charge.delay(1001)
    wait_until(lambda: tasks.charge.get_lock(1001).retries == 3)
    check_next("In retry 3")

    tasks.report.apply_async((7,), eta=datetime.now(timezone.utc) + timedelta(days=1))
    check_next("Scheduled")

    tasks.invoice.delay("acme", deployment.gate())
    assert tasks.invoice.delay("acme", "june").duplicate
    check_next("The key ignores month")

    with RedisServer(tmp_path) as its_own:
        deployment.start_worker(queues="other", env={"SHOP_UNIQUE_BACKEND": its_own.url})
        check_next("cannot see what this host wrote")

    check_next("4 held")
    check_next("retrying")
    assert not blocks
