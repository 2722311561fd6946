"""Call tasks without pause while killing the processes that run them."""

import contextlib
import os
import random
import signal
import time

from celery import states

from tests.chaos.history import History
from tests.support.deployment import Deployment
from tests.support.processes import wait_until

LEASE = 3  # Celery may take 5 seconds to notice a dead child, and two leases must cover that.
VISIBILITY_TIMEOUT = 15  # Long enough that keys have to recover without the broker's help.
WORKERS, CHILDREN = 3, 3
ITEMS = ("a", "b")
CALLS_PER_SECOND = 16


def run(directory, seconds, kills, seed):
    """Return the history of a storm, and of the calm after it."""
    options = {"visibility_timeout": VISIBILITY_TIMEOUT}
    with Deployment(
        "tests.chaos.tasks", directory, unique_lease=LEASE, broker_transport_options=options
    ) as deployment:
        deployment.start_workers(WORKERS, concurrency=CHILDREN)
        storm = Storm(deployment, random.Random(seed))
        storm.rage(seconds, kills)
        storm.probe()
        storm.drain()
        return History(deployment.journal.entries(), LEASE)


class Storm:
    def __init__(self, deployment, chance):
        self.deployment, self.journal, self.chance = deployment, deployment.journal, chance
        self.keys = [(name, item) for name in deployment.tasks.NAMES for item in ITEMS]
        self.result_ids = set()
        self.calls = 0
        self.read = 0
        self.busy, self.dead = set(), set()

    def rage(self, seconds, kills):
        began, killed, redelivered = time.monotonic(), 0, 0
        while True:
            elapsed = time.monotonic() - began
            # On a busy machine a run may end before its kill arrives, so go on until one has not.
            owed = killed < kills or not self.has_cut_a_run()
            if elapsed >= seconds and not owed:
                return
            self.call(*self.chance.choice(self.keys))
            if owed and elapsed > (killed + 0.5) * seconds / kills:
                killed += self.kill(whole=killed % 3 == 1)
            if elapsed > redelivered + 1:
                redelivered = elapsed
                self.redeliver()
            time.sleep(self.chance.expovariate(CALLS_PER_SECOND))

    def probe(self):
        """Two leases after the last kill, one call must be enough to get each key running."""
        for worker in self.deployment.workers:
            worker.wait_until_ready()
        time.sleep(2 * LEASE)
        probes = {key: self.call(*key, probe=True) for key in self.keys}
        with contextlib.suppress(AssertionError):  # The checks say which key it was.
            wait_until(lambda: all(map(self.is_settled, probes.values())), interval=0.2)
        self.journal.record("probed")

    def drain(self):
        """Let the broker hand back what dead workers had taken, and see how every result ends."""
        client = self.deployment.redis.client

        def drained():
            self.redeliver(visibility_timeout=LEASE)
            with client.pipeline() as together:
                return not any(together.llen("celery").hlen("unacked").execute())

        # Twice, since a message that is being put off is for a moment in neither place.
        for _ in range(2):
            time.sleep(0.5)
            wait_until(lambda: drained() and not self.running_children(), 120, interval=0.5)
        for worker in self.deployment.workers:
            worker.send_signal(signal.SIGTERM)
        for worker in self.deployment.workers:
            worker.wait()
        for task_id in self.result_ids:
            state = self.deployment.app.backend.get_state(task_id)
            self.journal.record("result", task_id=task_id, state=state)

    def call(self, name, item, probe=False):
        chance = self.chance
        self.calls += 1
        outlasts_a_lease = not probe and chance.random() < 0.01
        seconds = 1.5 * LEASE if outlasts_a_lease else chance.uniform(0.02, 0.4)
        attempts = 2 if chance.random() < 0.1 else 1
        began = time.time()
        result = self.deployment.app.tasks[name].delay(item, self.calls, seconds, attempts)
        fields = {"task": name, "item": item, "number": self.calls, "began": began, "probe": probe}
        self.journal.record("call", task_id=result.id, duplicate=result.duplicate, **fields)
        self.result_ids.add(result.id)
        return result.id

    def kill(self, whole):
        """Kill a child that is running a task, or its whole worker. Return whether one was."""
        children = [(w, pid) for w in self.deployment.workers for pid in w.children()]
        busy = self.running_children()
        victims = [(worker, pid) for worker, pid in children if pid in busy]
        if not victims:
            return False
        worker, child = self.chance.choice(victims)
        pids = [worker.pid, *worker.children()] if whole else [child]
        self.journal.record("kill", pids=pids, whole=whole)
        self.dead.update(pids)
        if whole:
            worker.kill()
            worker.start()
        else:
            os.kill(child, signal.SIGKILL)
        return True

    def has_cut_a_run(self):
        self.running_children()
        return bool(self.busy & self.dead)

    def running_children(self):
        entries = self.journal.entries()
        for entry in entries[self.read :]:
            if entry.event == "start":
                self.busy.add(entry.pid)
            elif entry.event == "end":
                self.busy.discard(entry.pid)
        self.read = len(entries)
        return self.busy - self.dead

    def redeliver(self, **options):
        """Kombu's own restoring of old messages, which a worker does only every 100 seconds."""
        with self.deployment.app.connection_for_write(transport_options=options) as connection:
            connection.default_channel.qos.restore_visible(num=1000, interval=1)

    def is_settled(self, task_id):
        return self.deployment.app.backend.get_state(task_id) in states.READY_STATES
