"""A kombu transport that, like SQS, cannot broadcast. Nor can it count a queue."""

from functools import cached_property
from queue import Empty

import redis
from kombu.transport import virtual
from kombu.utils import json


class Channel(virtual.Channel):
    @cached_property
    def _lists(self):
        return redis.Redis.from_url(self.connection.client.transport_options["lists"])

    def _put(self, queue, message, **_):
        self._lists.lpush(queue, json.dumps(message))

    def _get(self, queue, timeout=None):
        if message := self._lists.rpop(queue):
            return json.loads(message)
        raise Empty

    def _purge(self, queue):
        return self._lists.pipeline().llen(queue).delete(queue).execute()[0]


class Transport(virtual.Transport):
    Channel = Channel
    driver_type = driver_name = "bare"
    polling_interval = 0.02
