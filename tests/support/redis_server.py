"""A real Redis on a free loopback port. The `redis_server` fixture gives a test its own.

with RedisServer(tmp_path, "--maxmemory", "10mb") as server:
    server.url; server.client.keys()
    server.stop(); server.start()    # an outage that keeps the data
    server.kill(); server.start()    # an outage that loses it
    server.restart(keep_data=False)
    server.freeze(); server.thaw()
"""

from pathlib import Path

import redis

from tests.support.processes import Process, free_port, require_program


class RedisServer(Process):
    def __init__(self, directory, *extra_args, port=None, password=None):
        self.port = port or free_port()
        self.directory = Path(directory) / f"redis-{self.port}"
        self.directory.mkdir(parents=True, exist_ok=True)
        self.address = f"redis://{f':{password}@' if password else ''}127.0.0.1:{self.port}"
        self.url = f"{self.address}/0"
        self.client = redis.Redis.from_url(self.url, socket_timeout=30)
        command = [require_program("redis-server"), "--bind", "127.0.0.1", "--port", self.port]
        # A save point too far off to be reached: it only makes a clean stop write the data.
        command += ["--dir", self.directory, "--save", "86400 1000000"]
        if password:
            command += ["--requirepass", password]
        super().__init__([*command, *extra_args], self.directory / "redis.log")

    def start(self):
        super().start()
        self.wait_until(self._answers)
        # What was loaded must not come back after a later `kill`.
        (self.directory / "dump.rdb").unlink(missing_ok=True)
        return self

    def restart(self, *, keep_data=True):
        if keep_data:
            self.stop()
        else:
            self.kill()
        return self.start()

    def command_counts(self):
        """Return how often each command was run, those inside scripts included."""
        stats = self.client.info("commandstats")
        return {name.removeprefix("cmdstat_"): stat["calls"] for name, stat in stats.items()}

    def _answers(self):
        try:
            return self.client.ping()
        except redis.ConnectionError:
            return False
