import pytest

MODES = ["finished", "processing", "wait", "debounce"]


@pytest.fixture(scope="module")
def shared_deployment(deploy_for_module):
    deployment = deploy_for_module("tests.faults.tasks")
    deployment.start_worker(concurrency=3)
    return deployment


@pytest.fixture(params=MODES)
def mode(request):
    """The name of a task in each mode. With "late_" before it, one that acknowledges late."""
    return request.param


@pytest.fixture(params=[mode for mode in MODES if mode != "wait"])
def merging_mode(request):
    """The modes in which one message can stand for several calls."""
    return request.param
