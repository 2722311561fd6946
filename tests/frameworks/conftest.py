import pytest
from celery import Celery


@pytest.fixture
def app():
    """An app whose broker does not exist, for tests under the `unique_tasks` fixture."""
    return Celery("frameworks", broker="redis+socket:///nonexistent/redis.sock", fixups=[])
