"""Three usual ways to carry a tenant, each of which changes a message on its way."""

from contextvars import ContextVar

from celery import signals

from celery_unique import UniqueTask
from tests.support.app import make_app, recorded_run, wait_at

app = make_app()
tenant = ContextVar("tenant", default=None)


@signals.before_task_publish.connect(sender="as_tenant")
def _send_tenant(headers, body, **_):
    headers["tenant"] = body[1]["schema"] = tenant.get()
    headers.setdefault("trace", {})["tenant"] = tenant.get()


@signals.task_prerun.connect
def _take_tenant(task, kwargs, **_):
    if task.name == "as_tenant":
        task.request.schema = kwargs.pop("schema")


@app.task(base=UniqueTask, name="as_tenant", bind=True, duplicates="wait")
def as_tenant(self, gate):
    with recorded_run():
        wait_at(gate)
    return [self.request.tenant, self.request.trace["tenant"], self.request.schema]
