"""These fail when Celery or kombu changes something undocumented that we rely on."""

from types import SimpleNamespace

import pytest
from celery import Celery
from celery.worker import control, state

from celery_unique import internals
from tests.support.deployment import contained_apps


class FakeRequest:
    id = "request-id"
    name = "task-name"


@pytest.fixture
def app():
    with contained_apps():
        yield Celery(broker="memory://", backend="cache+memory://")


def test_celery_checks_arguments_without_running_the_task(app):
    @app.task
    def add(a, b):
        raise AssertionError("the body ran")

    assert internals.check_arguments(add, (1,), {"b": 2})
    with pytest.raises(TypeError, match="missing 1 required positional argument: 'b'"):
        internals.check_arguments(add, (1,), {})


def test_the_revoke_command_is_seen(app):
    assert not internals.is_revoked("to-revoke")
    control.revoke(SimpleNamespace(app=app), "to-revoke")
    try:
        assert internals.is_revoked("to-revoke")
    finally:
        state.revoked.discard("to-revoke")


def test_a_request_is_active_from_its_acceptance_until_it_is_forgotten():
    request = FakeRequest()
    state.task_reserved(request)
    assert not internals.is_active(request)
    state.task_accepted(request)
    assert internals.is_active(request)
    internals.forget(request)
    assert not internals.is_active(request)
    assert request.id not in state.requests


@pytest.mark.parametrize("prefix", ["", "shop:"])
def test_a_message_on_redis_is_queued_then_unacknowledged_then_gone(redis_server, prefix):
    with contained_apps(), Celery(broker=redis_server.url) as app:
        app.conf.broker_transport_options = {"global_keyprefix": prefix}
        task_id = app.send_task("any", priority=6).id
        with app.connection_for_read() as broker:
            channel = broker.default_channel

            def seen():
                length = internals.redis_queue_length(channel, "celery")
                return length, internals.redis_unacknowledged(channel)

            assert seen() == (1, set())
            message = channel.basic_get("celery")
            assert seen() == (0, {task_id})
            message.ack()
            assert seen() == (0, set())
