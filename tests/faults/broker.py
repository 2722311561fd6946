"""What a Redis broker does to messages, done on demand."""

import json

from tests.support.processes import wait_until


def queued(deployment, queue="celery"):
    """The raw messages in a queue, oldest first."""
    return deployment.redis.client.lrange(queue, 0, -1)[::-1]


def take(deployment, queue):
    """Remove the oldest message of a queue that no worker reads, and return it."""
    return wait_until(lambda: deployment.redis.client.rpop(queue))


def deliver(deployment, message, queue="celery", exchange=""):
    """Queue a message as if it had been sent there, so that it also comes back there."""
    fields = json.loads(message)
    fields["properties"]["delivery_info"].update(exchange=exchange, routing_key=queue)
    deployment.redis.client.lpush(queue, json.dumps(fields))


def pass_visibility_timeout(deployment):
    """Have kombu restore every unacknowledged message; a worker looks only every 100 seconds."""
    options = {"visibility_timeout": 0.001, "unacked_mutex_expire": 1}
    with deployment.app.connection_for_write(transport_options=options) as connection:
        deployment.redis.client.delete("unacked_mutex")
        connection.default_channel.qos.restore_visible(num=1000, interval=1)


def freeze_between_messages(deployment, worker):
    """Kombu pops a message and then lists it as unacknowledged. A fault in between loses it."""

    def frozen():
        worker.thaw()
        worker.wait_until(lambda: not _in_transit(deployment))
        worker.freeze()
        return not _in_transit(deployment)

    wait_until(frozen)


def _in_transit(deployment):
    counts = deployment.redis.command_counts()
    return counts["lpush"] - counts["hset"]
