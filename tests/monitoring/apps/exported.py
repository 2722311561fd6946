"""A task in every mode, counted by Prometheus in whichever process it happens."""

from celery_unique.contrib import prometheus
from tests.support.modes import app, finished

stop = prometheus.install()

__all__ = ["app", "finished", "stop"]
