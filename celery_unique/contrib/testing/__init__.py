"""What the `unique_tasks` fixture gives a test. It needs no pytest: `with UniqueTasks() as t`."""

from celery_unique.contrib.testing.tasks import UniqueTasks

__all__ = ["UniqueTasks"]
