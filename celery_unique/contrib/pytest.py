"""The pytest plugin. Every pytest run imports this, so the rest loads only for the fixture."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from celery_unique.contrib.testing import UniqueTasks


@pytest.fixture
def unique_tasks() -> Iterator[UniqueTasks]:
    """Keep Celery's calls in memory, and run them by the real rules on a clock that you move."""
    from celery_unique.contrib.testing import UniqueTasks

    with UniqueTasks() as tasks:
        yield tasks
