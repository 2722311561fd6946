"""One call: ask the rules, publish, and see to what follows."""

from __future__ import annotations

from functools import partial
from typing import Any

from celery_unique import outcomes, results, rules, signals
from celery_unique.calls import in_workflow, is_scheduled
from celery_unique.dispatch import healing
from celery_unique.dispatch.order import Order, prepare
from celery_unique.dispatch.retries import send_retry
from celery_unique.errors import ConfigurationError, DuplicateTaskError, StoreError
from celery_unique.guard import Guard
from celery_unique.publishing import publish_to_wake, with_ticket, without_declaring
from celery_unique.record import COPIES, NAMED, TURN, UNSEEN, Call, Record
from celery_unique.results import UniqueResult
from celery_unique.rules import Action, Verdict
from celery_unique.worker.delivery import current_delivery


def send(guard: Guard, args: Any, kwargs: Any, options: dict[str, Any]) -> UniqueResult[Any]:
    if "retries" in options and (result := send_retry(guard, args, kwargs, options)):
        return result
    return send_order(prepare(guard, args, kwargs, options))


def send_order(order: Order) -> UniqueResult[Any]:
    guard, call = order.guard, order.call
    if call.flags & TURN:
        verdict = Verdict(Action.SEND, call)
    else:
        try:
            outcome = guard.locks.apply(order.key, guard.policy, rules.call, *event(order))
            verdict, order.seen = outcome
        except StoreError as error:
            verdict = without_store(order, error)
        except BaseException as error:
            interrupt(order, error)
            raise
    if verdict.call is None:
        return give_way(order, verdict)
    try:
        result = publish(order, verdict.call)
    except BaseException as error:
        abandon(order, verdict, error)
        raise
    return follow_through(order, verdict, result)


def event(order: Order) -> tuple[Call, str]:
    """The arguments of `rules.call`."""
    delivery = current_delivery.get()
    follows = delivery and delivery.key == order.key and is_scheduled(order.options)
    return order.call, delivery.run_id if delivery and follows else ""


def without_store(order: Order, error: StoreError) -> Verdict:
    """Publish anyway, under the same token: the swap may have landed."""
    guard, call = order.guard, order.call
    if guard.settings.on_store_error == "raise" and not event(order)[1]:
        guard.withdraw(order.key, call)
        raise error
    if call.fingerprint:
        # Waking at once lets the worker record the call before the one that it replaces is due.
        call = call._replace(wake=call.stamp)
    return Verdict(Action.SEND, call.flagged(UNSEEN | COPIES))


def publish(order: Order, call: Call) -> Any:
    guard = order.guard
    if call.flags & NAMED and not in_workflow(order.options):
        results.reopen(guard, call)
    options = without_declaring(guard, with_ticket(order.options, order.key, call))
    if call.fingerprint:
        send = partial(guard.publish, order.args, order.kwargs)
        return publish_to_wake(send, options, call.wake)
    return guard.publish(order.args, order.kwargs, **options)


def abandon(order: Order, verdict: Verdict, error: BaseException) -> None:
    """The publish failed: free the key, and fail the calls that were skipped meanwhile."""
    if verdict.action is Action.SEND and not order.call.flags & TURN:
        order.guard.withdraw(order.key, order.call)
        results.settle(order.guard, order.call, error, producer=order.producer)


def interrupt(order: Order, error: BaseException) -> None:
    """A time limit or a signal ended the wait for the store, whose swap may have landed."""
    if not isinstance(error, ConfigurationError):
        verdict = order.guard.withdraw(order.key, order.call)
        if verdict and verdict.action is Action.DONE:
            results.settle(order.guard, order.call, error, producer=order.producer)


def follow_through(order: Order, verdict: Verdict, result: Any) -> UniqueResult[Any]:
    """The call's message is out."""
    guard, key, call = order.guard, order.key, verdict.call or order.call
    signals.task_sent.send(guard.task, key=key, task_id=call.id)
    if verdict.action is Action.SEND_FIRST:
        _replace_pending(order, call)
    if verdict.overdue:
        with results.best_effort(f"send {verdict.overdue.id} again"):
            healing.heal(order, verdict.overdue)
    return results.sent(guard, key, call, result)


def give_way(order: Order, verdict: Verdict) -> UniqueResult[Any]:
    """The call is a duplicate."""
    guard, key, holder = order.guard, order.key, verdict.holder
    assert holder
    if verdict.overdue and not healing.heal(order, verdict.overdue):
        return send_order(order)
    report_skip(order, holder, order.seen)
    if order.raises:
        raise DuplicateTaskError(guard.task.name, key, holder.id)
    return results.shared(guard, key, holder, ended=holder is order.seen.cooling)


def report_skip(order: Order, holder: Call, record: Record) -> None:
    delivery = current_delivery.get()
    from_holder = delivery is not None and delivery.call.token == holder.token
    given = order.args, order.kwargs, from_holder, order.producer
    outcomes.skipped(order.guard, order.key, order.call, holder, record, *given)


def _replace_pending(order: Order, call: Call) -> None:
    guard, key = order.guard, order.key
    try:
        verdict, _ = guard.locks.apply(key, guard.policy, rules.replace, call, guess=order.seen)
    except StoreError:
        return  # The worker records the call when its message wakes.
    for old in verdict.replaced:
        outcomes.replaced(guard, key, old, call, order.producer)
    if verdict.action is Action.SUPERSEDED:  # The worker settles it when it drops the message.
        successor = verdict.holder.id if verdict.holder else None
        signals.task_debounced.send(guard.task, key=key, task_id=call.id, successor_id=successor)
