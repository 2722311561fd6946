"""Tasks whose classes combine `UniqueTask` with an application's own."""

from celery import Task
from flask import Flask, current_app

from celery_unique import UniqueTask
from tests.support.app import make_app, record, recorded_run, wait_at

flask_app = Flask("storefront")


class FlaskTask(Task):
    def __call__(self, *args, **kwargs):
        with flask_app.app_context():
            return self.run(*args, **kwargs)


class UniqueFirst(UniqueTask, FlaskTask):
    pass


class FlaskFirst(FlaskTask, UniqueTask):
    pass


class Forgetful(UniqueTask):
    """Overrides every hook, and calls `super` in none."""

    def before_start(self, task_id, args, kwargs):
        record("before_start", task_id=task_id)

    def __call__(self, *args, **kwargs):
        with flask_app.app_context():
            return self.run(*args, **kwargs)

    def on_success(self, retval, task_id, args, kwargs):
        record("on_success", task_id=task_id)

    def on_failure(self, exc, task_id, args, kwargs, einfo):
        record("on_failure", task_id=task_id)

    def after_return(self, *args):
        pass


app = make_app(task_cls=UniqueFirst)


def body(item, fail=False):
    with recorded_run():
        wait_at(item)
        if fail:
            raise LookupError(item)
        return current_app.name


app.task(name="unique_first", base=UniqueFirst)(body)
app.task(name="flask_first", base=FlaskFirst)(body)
app.task(name="app_wide")(body)
app.task(name="forgetful", base=Forgetful)(body)
