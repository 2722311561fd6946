"""Type-checked with celery-types, never run. Under `--strict` a needless `ignore` is an error."""

from datetime import timedelta
from typing import Any

from celery import Celery, shared_task
from sqlalchemy.orm import Session
from typing_extensions import assert_type

from celery_unique import DuplicateTaskError, Lock, UniqueResult, UniqueTask, task_skipped
from celery_unique.contrib.sqlalchemy import delay_on_commit
from celery_unique.contrib.testing import UniqueTasks

app = Celery()


@app.task(base=UniqueTask, unique_until="processing")
def reindex(product_id: int) -> None: ...


@shared_task(base=UniqueTask, debounce_for=30)
def save(text: str) -> None: ...


@app.task(base=UniqueTask, bind=True)
def poll(self: UniqueTask[Any, Any], job: int) -> None:
    assert_type(self.get_lock(job), Lock | None)


assert_type(reindex.delay(7).duplicate, bool)
assert_type(save.apply_async(["text"], duplicates="wait").duplicate, bool)
assert_type(poll.delay(1).duplicate, bool)
assert_type(reindex.apply_async_many([(1,), {"product_id": 2}])[0].duplicate, bool)
assert_type(reindex.lock_key(7), str)
assert_type(reindex.release_lock(7), bool)
reindex.delay_on_commit(7)
reindex.delay(7).duplicat  # type: ignore[attr-defined]  # noqa: B018


# With the parameters spelled out, arguments and the result are checked too.
@app.task(base=UniqueTask[[str], bytes])
def build_report(month: str) -> bytes:
    return month.encode()


assert_type(build_report.delay("2026-12"), UniqueResult[bytes])
assert_type(build_report.delay("2026-12").get(), bytes)
build_report.delay(12)  # type: ignore[arg-type]
build_report.get_lock(12)  # type: ignore[arg-type]
delay_on_commit(Session(), build_report, "2026-12")
delay_on_commit(Session(), build_report, 12)  # type: ignore[arg-type]


class Debounced(UniqueTask[..., None]):
    debounce_for = timedelta(seconds=30)
    debounce_id = "doc_id"
    max_wait = "soon"  # type: ignore[assignment]


@app.task(base=Debounced)
def autosave(doc_id: int) -> None: ...


try:
    autosave.delay(doc_id=1)
except DuplicateTaskError as error:
    assert_type(error.task_id, str)


def count_skip(**fields: Any) -> None: ...


task_skipped.connect(count_skip)


def with_the_fixture(unique_tasks: UniqueTasks) -> None:
    with unique_tasks.hold(reindex, 7) as lock:
        assert_type(lock.task_id, str)
        unique_tasks.advance(timedelta(minutes=1))
    assert unique_tasks.ran == [reindex.s(7)]
