"""Flask's documented task class, and other subclasses, keep the guarantees."""

import warnings

import pytest
from celery import Celery, Task

from celery_unique import UniqueTask

every_class = pytest.mark.parametrize(
    "name", ["unique_first", "flask_first", "app_wide", "forgetful"]
)


@pytest.fixture(scope="module")
def shared_deployment(deploy_for_module):
    with pytest.warns(UserWarning, match="leaves out"):  # The other bases are not its `task_cls`.
        deployment = deploy_for_module("tests.frameworks.apps.task_classes")
    deployment.start_worker()
    return deployment


@every_class
def test_the_body_has_its_context_and_the_key_is_held_then_freed(deployment, journal, name):
    task, gate = deployment.app.tasks[name], deployment.gate()
    first = task.delay(gate)
    journal.wait_for("start", task_id=first.id)

    assert task.delay(gate).id == first.id
    by_name = deployment.app.send_task(name, [gate])
    journal.wait_for("postrun", task_id=by_name.id)
    assert by_name.state == "REVOKED"

    deployment.open(gate)
    assert first.get(timeout=50) == "storefront"
    assert task.get_lock(gate) is None
    assert len(journal.entries("start")) == 1


@every_class
def test_a_failure_frees_the_key(deployment, item, name):
    task = deployment.app.tasks[name]
    with pytest.raises(LookupError):
        task.delay(item, fail=True).get(timeout=50)

    assert task.get_lock(item, fail=True) is None


@every_class
def test_a_direct_call_has_the_context_too(deployment, item, name):
    assert deployment.app.tasks[name].apply([item]).get() == "storefront"


def test_overridden_hooks_run_once_and_only_for_calls_that_run(deployment, journal, item):
    task, gate = deployment.app.tasks["forgetful"], deployment.gate()
    good = task.delay(gate)
    journal.wait_for("start", task_id=good.id)
    dropped = deployment.app.send_task("forgetful", [gate])
    bad = task.delay(item, fail=True)
    journal.wait_for("postrun", task_id=dropped.id)
    deployment.open(gate)
    journal.wait_for("postrun", count=3)

    def hooks(result):
        events = [entry.event for entry in journal.entries(task_id=result.id)]
        return [event for event in events if event.startswith(("before_", "on_"))]

    assert hooks(good) == ["before_start", "on_success"]
    assert hooks(bad) == ["before_start", "on_failure"]
    assert hooks(dropped) == []


class FlaskTask(Task):
    def __call__(self, *args, **kwargs):
        return super().__call__(*args, **kwargs)


class UniqueFlaskTask(UniqueTask, FlaskTask):
    pass


def warnings_from_defining(app, base):
    def body():
        pass

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for name in ("one", "two"):
            app.task(base=base, name=name, shared=False)(body)
        app.finalize()
    return [str(warning.message) for warning in caught]


@pytest.mark.parametrize("given_as", ["task_cls", "app.Task"])
def test_dropping_the_apps_own_class_warns_once_with_the_class_to_write(given_as):
    app = Celery(task_cls=FlaskTask if given_as == "task_cls" else None)
    if given_as == "app.Task":
        app.Task = FlaskTask

    [warning] = warnings_from_defining(app, UniqueTask)

    assert "class UniqueFlaskTask(UniqueTask, FlaskTask): pass" in warning


def test_the_class_that_the_warning_suggests_silences_it():
    assert warnings_from_defining(Celery(task_cls=FlaskTask), UniqueFlaskTask) == []


def test_a_class_derived_from_the_apps_own_works_as_in_older_flask_recipes(unique_tasks, app):
    class ContextTask(app.Task):
        def __call__(self, *args, **kwargs):
            return ["in context", super().__call__(*args, **kwargs)]

    app.Task = ContextTask

    class UniqueContextTask(UniqueTask, ContextTask):
        pass

    @app.task(base=UniqueContextTask, bind=True)
    def own_id(self):
        return self.request.id

    first, second = own_id.delay(), own_id.delay()
    unique_tasks.run_due()

    assert second.get() == ["in context", first.id]


def test_celerys_own_tasks_stay_plain_under_an_app_wide_class(unique_tasks):
    class Debounced(UniqueTask):
        debounce_for = 30

    app = Celery(task_cls=Debounced)
    results = [app.tasks["celery.accumulate"].delay(1) for _ in range(2)]
    unique_tasks.run_due()

    assert results[0].id != results[1].id
    assert [result.state for result in results] == ["SUCCESS"] * 2
