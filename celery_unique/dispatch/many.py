"""Many calls: the steps of one call, with the swaps pipelined and the publishes batched."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from celery.exceptions import SoftTimeLimitExceeded

from celery_unique import results, rules, signals
from celery_unique.canonical import SCALARS
from celery_unique.dispatch import one
from celery_unique.dispatch.order import Order, prepare
from celery_unique.errors import ConfigurationError, PartialDispatchError, StoreError
from celery_unique.guard import Guard
from celery_unique.record import TURN, Call
from celery_unique.results import UniqueResult
from celery_unique.rules import Action, Verdict

CHUNK = 200


@dataclass(slots=True)
class _Item:
    order: Order
    verdict: Verdict | None = None
    published: Any = None
    result: UniqueResult[Any] | None = None
    error: BaseException | None = None


def send_many(
    guard: Guard, calls: Iterable[Any], options: dict[str, Any], one_by_one: bool
) -> list[Any]:
    if options.get("task_id"):
        raise ConfigurationError(
            f"{guard.task.name}: many calls cannot share a task_id; remove it."
        )
    lazy = not isinstance(calls, (list, tuple))
    done: list[UniqueResult[Any] | None] = []
    try:
        # A generator may change the tenant for each call, and publish handlers must see that one.
        if one_by_one or (lazy and guard.settings.context):
            for call in calls:
                done.append(None)
                done[-1] = guard.task.apply_async(*_split(call), **options)
            return done
        # It may also go on to change what it has yielded, while that waits in its chunk.
        for chunk in _chunks(guard, map(_snapshot, calls) if lazy else calls, options):
            try:
                _send_chunk(guard, chunk)
            finally:
                done += (item.result for item in chunk)
            for item in chunk:
                if item.error:
                    raise item.error
    except Exception as error:
        handled = sum(result is not None for result in done)
        if not handled or isinstance(error, SoftTimeLimitExceeded):
            raise
        raise PartialDispatchError(
            f"{guard.task.name}: stopped by {type(error).__name__} after {handled} calls; "
            "`results` has None for each call that was read but did not go out.",
            done,
        ) from error
    return done


def _split(call: Any) -> tuple[Any, Any]:
    """A call's arguments and keywords."""
    if isinstance(call, (tuple, list)):
        return call, None
    if isinstance(call, Mapping):
        return None, call
    raise TypeError(
        f"each call is a tuple of arguments or a dict of keywords, not a {type(call).__name__}; "
        "write (value,) for a single argument"
    )


def _snapshot(value: Any) -> Any:
    """As `deepcopy`, which is too slow for the plain data that most calls are."""
    kind = type(value)
    if kind in SCALARS:
        return value
    if kind is dict:
        return {name: _snapshot(part) for name, part in value.items()}
    return kind(map(_snapshot, value)) if kind in (list, tuple) else deepcopy(value)


def _chunks(guard: Guard, calls: Iterable[Any], options: dict[str, Any]) -> Iterator[list[_Item]]:
    chunk: list[_Item] = []
    try:
        for call in calls:
            chunk.append(_Item(prepare(guard, *_split(call), dict(options))))
            if len(chunk) == CHUNK:
                yield chunk
                chunk = []
    except Exception:
        yield chunk  # The calls before the bad one go out, as they would in a loop.
        raise
    yield chunk


def _send_chunk(guard: Guard, chunk: list[_Item]) -> None:
    # Of the debounced calls on one key, only the last that changed anything needs a message.
    last: dict[str, _Item] = {}
    for item in chunk:
        key, fingerprint = item.order.key, item.order.call.fingerprint
        if fingerprint and last.setdefault(key, item).order.call.fingerprint != fingerprint:
            last[key] = item
    live = [item for item in chunk if last.get(item.order.key, item) is item]
    _decide(guard, live)
    sending = [item for item in live if item.verdict and item.verdict.call]
    try:
        _publish(guard, sending)
    except BaseException as error:
        for item in sending:
            item.error = item.error or error
        if not isinstance(error, Exception):
            raise
    finally:
        failed = {item.order.call.token: item.error for item in sending if item.error}
        for item in sending:
            if item.error and item.verdict:
                one.abandon(item.order, item.verdict, item.error)
    for item in live:
        _conclude(item, failed)
    for item in chunk:
        if (survivor := last.get(item.order.key, item)) is not item and survivor.result:
            item.result = _collapse(item.order, survivor)


def _decide(guard: Guard, items: list[_Item]) -> None:
    asking = []
    for item in items:
        if item.order.call.flags & TURN:
            item.verdict = Verdict(Action.SEND, item.order.call)
        else:
            asking.append(item)
    events = [(item.order.key, one.event(item.order)) for item in asking]
    try:
        answers = guard.locks.apply_many(guard.policy, rules.call, events)
    except BaseException as error:
        for item in asking:
            one.interrupt(item.order, error)
        raise
    for item, answer in zip(asking, answers, strict=True):
        if not isinstance(answer, StoreError):
            item.verdict, item.order.seen = answer
            continue
        try:
            item.verdict = one.without_store(item.order, answer)
        except StoreError as error:
            item.error = error


def _publish(guard: Guard, items: list[_Item]) -> None:
    """If this raises, none of the messages is known to have gone out."""
    if not items:
        return
    with guard.app.producer_or_acquire(items[0].order.producer) as producer:
        batching = getattr(producer, "supports_batch_publish", False)
        # Large enough for the whole chunk to leave in one piece, at the end.
        with producer.batch(max_size=100 * CHUNK) if batching else nullcontext():
            error, shared = None, {"producer": producer, "connection": None}
            for item in items:
                own = item.order.options
                item.order.options = {**own, **shared}
                try:
                    if error is None and item.verdict and item.verdict.call:
                        item.published = one.publish(item.order, item.verdict.call)
                except Exception as failure:
                    error = failure  # Raising here would discard the messages before it.
                item.error = error
                item.order.options = own
                if batching:  # Connected by now, and a publish that is only buffered cannot fail.
                    shared["retry"] = False


def _conclude(item: _Item, failed: Mapping[str, BaseException | None]) -> None:
    verdict = item.verdict
    if verdict and verdict.holder:
        item.error = failed.get(verdict.holder.token)
    if verdict is None or item.error:
        return
    try:
        if verdict.call:
            item.result = one.follow_through(item.order, verdict, item.published)
        else:
            item.result = one.give_way(item.order, verdict)
    except Exception as error:
        item.error = error


def _collapse(order: Order, survivor: _Item) -> UniqueResult[Any]:
    """End a debounced call that a later one in its chunk made needless."""
    guard, key, call = order.guard, order.key, order.call
    assert survivor.verdict
    holder: Call = survivor.verdict.holder or survivor.verdict.call or survivor.order.call
    if call.fingerprint == survivor.order.call.fingerprint:
        one.report_skip(order, holder, survivor.order.seen)
        return results.shared(guard, key, holder)
    results.settle(guard, call, f"debounced: replaced by {holder.id}", producer=order.producer)
    signals.task_debounced.send(guard.task, key=key, task_id=call.id, successor_id=holder.id)
    result: UniqueResult[Any] = guard.task.AsyncResult(call.id)
    result.ignored = survivor.result.ignored if survivor.result else False
    return result
