"""The app that the CLI is tried on, and that the troubleshooting page shows."""

import os
import time

from celery_unique import UniqueTask
from tests.support.app import make_app, recorded_run, wait_at

app = make_app("shop", unique_lease=600)

# What a host with its own environment, or its own clock, would have.
for setting in ("unique_backend", "unique_prefix"):
    if value := os.environ.get(f"SHOP_{setting.upper()}"):
        app.conf[setting] = value
if skew := float(os.environ.get("SHOP_SKEW", 0)):
    true_time = time.time
    time.time = lambda: true_time() + skew


def define(name, **options):
    if os.environ.get("SHOP_PLAIN") == name:  # As on a worker that has yet to be deployed.
        return app.task(name=f"shop.{name}")
    return app.task(base=UniqueTask, name=f"shop.{name}", **options)


@define("report")
def report(number, gate=None):
    with recorded_run():
        wait_at(number)
        return number


@define("sync", unique_id="item", unique_until="processing")
def sync(item):
    with recorded_run():
        wait_at(item)


@define("charge", unique_id="order", bind=True)
def charge(self, order):
    raise self.retry(countdown=0 if self.request.retries < 2 else 3000)


@define("invoice", unique_id="customer")
def invoice(customer, month):
    with recorded_run():
        wait_at(month)


@define("export", unique_id=lambda customer, month, style="pdf": f"{customer}/{style}")
def export(customer, month, style="pdf"):
    pass


@define("mail", unique_id="to", unique_cooldown=3600)
def mail(to):
    pass


@define("save", debounce_id="doc", debounce_for=300)
def save(doc, text):
    pass


@app.task(name="shop.plain")
def plain():
    pass
