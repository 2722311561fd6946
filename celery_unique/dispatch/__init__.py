"""The caller's side: from `apply_async` to a message, or to the holder's result."""

from celery_unique.dispatch.many import send_many
from celery_unique.dispatch.one import send

__all__ = ["send", "send_many"]
