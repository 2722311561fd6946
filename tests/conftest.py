"""Fixtures for real servers and workers. `tests.support.deployment` shows how to use them."""

import contextlib
import uuid
from types import SimpleNamespace

import pytest
from pytest_celery import CeleryTestBackend, CeleryTestBroker, CeleryTestWorker

from tests.support.deployment import Deployment, contained_apps
from tests.support.redis_server import RedisServer

_open_deployments = []


@pytest.fixture(autouse=True)
def _contain_apps():
    with contained_apps():
        yield


@pytest.fixture
def redis_server(tmp_path):
    with RedisServer(tmp_path) as server:
        yield server


def _deployer(tmp_path_factory):
    with contextlib.ExitStack() as stack:

        def deploy(module_name, **settings):
            directory = tmp_path_factory.mktemp("deployment")
            deployment = stack.enter_context(Deployment(module_name, directory, **settings))
            _open_deployments.append(deployment)
            stack.callback(_open_deployments.remove, deployment)
            return deployment

        yield deploy


@pytest.fixture
def deploy(tmp_path_factory):
    """`deploy(module_name, **settings)` makes a deployment that ends with the test."""
    yield from _deployer(tmp_path_factory)


@pytest.fixture(scope="module")
def deploy_for_module(tmp_path_factory):
    """As `deploy`, for a module's `shared_deployment` fixture."""
    yield from _deployer(tmp_path_factory)


@pytest.fixture
def deployment(shared_deployment):
    """The module's `shared_deployment`, with an empty journal."""
    shared_deployment.activate()
    shared_deployment.journal.clear()
    yield shared_deployment
    shared_deployment.open_all_gates()


@pytest.fixture
def tasks(deployment):
    return deployment.tasks


@pytest.fixture
def journal(deployment):
    return deployment.journal


@pytest.fixture
def item():
    """An argument that no other test uses, so its key is free."""
    return uuid.uuid4().hex


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.failed:
        report.sections += [(each.module_name, each.report()) for each in _open_deployments]
    return report


# pytest-celery's `celery_setup`, on the shared deployment's processes in place of containers.


def _redis_container(server):
    return SimpleNamespace(
        name="redis",
        ready=lambda: server.running,
        logs=server.logs,
        celeryconfig={"url": server.url, "host_url": server.url},
    )


@pytest.fixture
def celery_broker(deployment):
    return CeleryTestBroker(_redis_container(deployment.redis))


@pytest.fixture
def celery_backend(deployment):
    return CeleryTestBackend(_redis_container(deployment.redis))


@pytest.fixture
def celery_setup_app(deployment):
    return deployment.app


@pytest.fixture
def celery_worker(deployment, celery_setup_app):
    return CeleryTestWorker(deployment.workers[0], celery_setup_app)
