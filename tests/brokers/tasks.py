"""Every mode, on three queues of the type that the deployment asks for."""

from kombu import Exchange, Queue

from tests.support.modes import app, debounce, finished, plain, processing, wait

__all__ = ["app", "debounce", "finished", "plain", "processing", "wait"]

MAIN = app.conf.task_default_queue
SIDE = f"{MAIN}-side"

_exchange = Exchange(MAIN, app.conf.task_default_exchange_type)
_arguments = {"x-queue-type": app.conf.task_default_queue_type}
app.conf.task_queues = [
    Queue(name, _exchange, routing_key=name, queue_arguments=_arguments) for name in (MAIN, SIDE)
]

FEED = f"{MAIN}-feed"  # Bound by a pattern, on an exchange of its own.
app.conf.task_queues.append(
    Queue(FEED, Exchange(FEED, "topic"), routing_key=f"{FEED}.#", queue_arguments=_arguments)
)
