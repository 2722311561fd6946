"""What finished calls leave in the store is gone after the retention, which takes a day to pass."""

from datetime import timedelta

from celery_unique import UniqueTask


def body(item):
    pass


def test_ten_thousand_finished_keys_leave_nothing_once_the_retention_is_over(unique_tasks, app):
    modes = [
        ({}, {}),
        ({}, {"countdown": 5}),
        ({"unique_cooldown": 3600}, {}),
        ({"duplicates": "wait"}, {}),
        ({"debounce_for": 5}, {}),
    ]
    for number, (options, call_options) in enumerate(modes):
        task = app.task(base=UniqueTask, name=f"mode{number}", **options)(body)
        task.apply_async_many([(item,) for item in range(2000)], **call_options)
    store = task.unique_guard.locks.store

    unique_tasks.advance(60)
    assert len(unique_tasks.ran) == 10_000
    assert list(store.scan(""))

    unique_tasks.advance(timedelta(days=1, hours=2))
    assert list(store.scan("")) == []
