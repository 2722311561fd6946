"""What is skipped for speed changes nothing that a caller can see."""

import pytest
from kombu import Exchange, Queue

from celery_unique.locks import HOT_STREAK

ORDERS = Queue("orders", Exchange("events", "topic"), routing_key="orders.#")
BILLING = Queue("billing", Exchange("billing"), routing_key="invoice")
ROUTES = {
    "a plain queue": ({"sync": {"queue": "plain"}}, "plain"),
    "a topic exchange": ({"sync": {"queue": "orders", "routing_key": "orders.new"}}, "orders"),
    "a named exchange": (
        {"sync": {"queue": "billing", "exchange": "billing", "routing_key": "invoice"}},
        "billing",
    ),
    "a router function": ([lambda name, args, *_, **__: {"queue": "orders"}], "orders"),
}


@pytest.mark.parametrize("route", ROUTES)
def test_messages_reach_a_queue_that_no_worker_has_declared(new_app, define, queued, item, route):
    routes, queue = ROUTES[route]
    app = new_app(task_queues=[Queue("celery"), ORDERS, BILLING], task_routes=routes)
    # A pool of its own, since connections remember what they have declared.
    app.conf.broker_transport_options = {"client_name": item}
    task = define(on=app)
    sent = [task.delay(1), *task.apply_async_many([(2,), (3,)])]
    assert [message.id for message in queued(queue)] == [result.id for result in sent]


def test_a_hot_key_that_another_process_has_freed_accepts_the_next_call(define, server, queued):
    task = define()
    first = task.delay(1)
    assert {task.delay(1).id for _ in range(2 * HOT_STREAK)} == {first.id}
    server.client.delete(task.lock_key(1))
    second = task.delay(1)
    assert not second.duplicate
    assert [message.id for message in queued()] == [first.id, second.id]


def test_a_hot_key_that_another_process_has_taken_names_its_new_holder(new_app, define):
    here, there = define(), define(on=new_app())
    for _ in range(2 * HOT_STREAK):
        here.delay(1)
    there.release_lock(1)
    holder = there.delay(1)
    assert here.delay(1).id == holder.id


def test_a_remembered_key_is_not_given_to_a_value_that_only_compares_equal(define):
    task = define()
    assert len({task.lock_key(value) for value in (1, True, 1.0, "1", 1)}) == 4
