"""Where records are kept. A driver is imported only when its store is opened."""

from celery_unique.stores.base import Store, Swap
from celery_unique.stores.defaults import broker_namespace, default_store, result_key_prefix
from celery_unique.stores.memory import MemoryStore
from celery_unique.stores.schemes import open_store

__all__ = [
    "MemoryStore",
    "Store",
    "Swap",
    "broker_namespace",
    "default_store",
    "open_store",
    "result_key_prefix",
]
