"""Celery's signals and the task's own hooks, where the body runs."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from celery import signals, states
from celery.exceptions import Ignore, Reject, Retry

from celery_unique import clock
from celery_unique.record import IGNORED
from celery_unique.rules import Ending
from celery_unique.worker.arrival import PROPERTY
from celery_unique.worker.delivery import Delivery, current_delivery, requeued


def before_start(task: Any, hook: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    """Enforce the verdict, then call the task's own `before_start`."""
    delivery, request = _delivery_of(task), task.request
    if delivery and not delivery.enforced:
        delivery.enforced = True
        delivery.enforce()
    if task._announces_start and not request.is_eager and _stores_result(task, delivery):
        # Celery would do this before the verdict, letting a copy overwrite a final result.
        meta = {"pid": os.getpid(), "hostname": request.hostname}
        task.backend.store_result(request.id, meta, states.STARTED, request=request)
    try:
        hook(*args, **kwargs)
    except Exception as error:
        _end_before_result(delivery, error)
        raise


def call(task: Any, body: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run the body. Celery stores the result before its signals, so the key is freed here too."""
    delivery = _delivery_of(task)
    if delivery is None or delivery.entered:
        return body(*args, **kwargs)
    delivery.entered = True
    try:
        value = (body if task._has_own_call else task.run)(*args, **kwargs)
    except Exception as error:
        _end_before_result(delivery, error)
        raise
    _end_before_result(delivery, None)
    return value


def end_before_replacement(task: Any) -> None:
    """The replacement may store this call's result before this run has unwound."""
    if delivery := _delivery_of(task):
        delivery.end(Ending(unsaved=True, linger=delivery.guard.policy.lease))


def _end_before_result(delivery: Delivery | None, error: Exception | None) -> None:
    if delivery is None or isinstance(error, (Retry, Ignore, Reject)):
        return
    task, request = delivery.guard.task, delivery.request
    continues = request.chain or request.chord or request.callbacks or request.errbacks
    if continues or task._has_ending_hooks or _stores_result(task, delivery, error):
        ending = _failure(task) if error else Ending(succeeded=True)
        delivery.end(ending._replace(unsaved=True))


def _stores_result(task: Any, delivery: Delivery | None, error: Exception | None = None) -> bool:
    ignored = delivery.call.flags & IGNORED if delivery else task.ignore_result
    wanted = not ignored or (error is not None and task.store_errors_even_if_ignored)
    return bool(wanted and task.unique_guard.has_results)


def _failure(task: Any) -> Ending:
    # A failure that is not acknowledged may be delivered again, and must then run.
    acknowledged = getattr(task, "acks_on_failure", task.acks_on_failure_or_timeout)
    return Ending(final=acknowledged or not task.acks_late)


def _delivery_of(task: Any) -> Delivery | None:
    """A task that is called directly or eagerly from a body has another request."""
    delivery = current_delivery.get()
    return delivery if delivery and delivery.request is task.request else None


def _on_prerun(task: Any, **_: Any) -> None:
    request = task.request
    arrival = request.properties and request.properties.get(PROPERTY)
    if arrival and hasattr(task, "unique_guard"):
        delivery = Delivery(task.unique_guard, request, arrival)
        current_delivery.set(delivery)
        delivery.start()


def _on_success(sender: Any, **_: Any) -> None:
    if delivery := _delivery_of(sender):
        delivery.end(Ending(succeeded=True))


def _on_failure(sender: Any, **_: Any) -> None:
    # Celery sends this only when no retry is left.
    if delivery := _delivery_of(sender):
        delivery.end(_failure(sender))


def _on_postrun(task: Any, state: str | None, retval: Any, **_: Any) -> None:
    delivery = _delivery_of(task)
    if delivery is None:
        return
    current_delivery.set(None)
    rejected = state == states.REJECTED
    # With no state the process is being stopped, and the main process has the last word.
    if task.acks_late and (state is None or (rejected and retval.requeue)):
        delivery.end(requeued(delivery.call, clock.now()))
    else:  # A dead-letter queue may send a rejected message back.
        delivery.end(Ending(final=state is not None and not rejected))


signals.task_prerun.connect(_on_prerun, weak=False)
signals.task_success.connect(_on_success, weak=False)
signals.task_failure.connect(_on_failure, weak=False)
signals.task_postrun.connect(_on_postrun, weak=False)
