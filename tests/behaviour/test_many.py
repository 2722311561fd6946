"""`apply_async_many` follows the rules of a single call, a chunk at a time."""

from contextvars import ContextVar

import pytest
from celery.exceptions import SoftTimeLimitExceeded
from celery.signals import before_task_publish
from kombu.exceptions import EncodeError

from celery_unique import (
    ConfigurationError,
    DuplicateTaskError,
    PartialDispatchError,
    UnstableKeyError,
)
from celery_unique.stores import MemoryStore
from tests.support.processes import TIMEOUT

MODES = {
    "finished": {"unique_id": "item"},
    "processing": {"unique_id": "item", "unique_until": "processing"},
    "debounce": {"debounce_id": "item", "debounce_for": 60},
}
holding_modes = pytest.mark.parametrize("options", MODES.values(), ids=MODES)


@holding_modes
def test_each_call_gets_its_result_in_order(define, queued, options):
    sync = define(**options)

    results = sync.apply_async_many([(1,), {"item": 2, "note": "b"}, (3, "c")], queue="bulk")

    assert [message.id for message in queued("bulk")] == [result.id for result in results]
    assert [sync.get_lock(item).task_id for item in (1, 2, 3)] == [result.id for result in results]
    assert [result.duplicate for result in results] == [False] * 3


def test_no_calls_give_no_results(define):
    assert define().apply_async_many([]) == []


@holding_modes
def test_equal_calls_collapse_within_the_batch_and_onto_earlier_holders(define, queued, options):
    sync = define(**options)
    earlier = sync.delay(1)

    one, two, two_again = sync.apply_async_many([(1,), (2,), {"item": 2}])

    assert (one.id, two_again.id) == (earlier.id, two.id)
    assert [result.duplicate for result in (one, two, two_again)] == [True, False, True]
    assert [message.id for message in queued()] == [earlier.id, two.id]


def test_skips_in_a_batch_are_signalled(define, skips):
    first, *_ = define().apply_async_many([(1,), (1,), (1,)])

    assert [skip.holder_id for skip in skips] == [first.id] * 2


def test_the_last_debounced_call_of_a_batch_wins(define, queued, replacements):
    save = define(**MODES["debounce"])
    earlier = save.delay(1, "earlier")

    *replaced, last = save.apply_async_many([(1, "a"), (1, "b"), (1, "c")])

    assert save.get_lock(1).task_id == last.id
    assert [message.args for message in queued() if message.id == last.id] == [[1, "c"]]
    assert [result.state for result in (earlier, *replaced)] == ["REVOKED"] * 3
    assert len(replacements) == 3


def test_waiting_calls_are_all_sent(define, queued):
    results = define(duplicates="wait").apply_async_many([(1,)] * 3)

    assert [message.id for message in queued()] == [result.id for result in results]
    assert len({result.id for result in results}) == 3


def test_a_generator_is_sent_as_it_is_read(define, server):
    sent_while_reading = []

    def calls():
        yield from ((number,) for number in range(2500))
        sent_while_reading.append(server.client.llen("celery"))
        yield (0,)

    results = define(ignore_result=True).apply_async_many(calls())

    assert sent_while_reading[0] > 0
    assert (len(results), server.client.llen("celery")) == (2501, 2500)
    assert results[-1].id == results[0].id


def test_a_generator_may_reuse_what_it_has_yielded(define, queued):
    def calls():
        ids, keywords = [], {}
        for number in range(3):
            ids[:] = [number, {"of": [number]}]
            yield (ids,)
            keywords["item"] = number
            yield keywords

    sync = define()
    results = sync.apply_async_many(calls())

    assert [m.args for m in queued()[::2]] == [[[n, {"of": [n]}]] for n in range(3)]
    assert [m.kwargs for m in queued()[1::2]] == [{"item": n} for n in range(3)]
    assert [sync.get_lock(n).task_id for n in range(3)] == [r.id for r in results[1::2]]


def test_a_generator_may_change_the_tenant_for_each_call(new_app, define, queued):
    tenant = ContextVar("tenant")

    def calls():
        for name in ("acme", "globex"):
            tenant.set(name)
            yield (7,)

    def send_tenant(headers, **_):
        headers["tenant"] = tenant.get()

    before_task_publish.connect(send_tenant)
    try:
        define(on=new_app(unique_context=tenant.get)).apply_async_many(calls())
    finally:
        before_task_publish.disconnect(send_tenant)

    assert [message.headers["tenant"] for message in queued()] == ["acme", "globex"]


class Interrupting(MemoryStore):
    """A time limit strikes after the last of three swaps has landed, and before its reply."""

    swaps = 0

    def swap(self, *swap):
        held = super().swap(*swap)
        self.swaps += 1
        if self.swaps == 3:
            raise SoftTimeLimitExceeded
        return held


@holding_modes
@pytest.mark.parametrize("together", [True, False], ids=["many", "loop"])
def test_a_time_limit_during_a_swap_strands_no_lock(new_app, define, queued, options, together):
    sync = define(on=new_app(unique_backend=Interrupting()), **options)

    with pytest.raises(SoftTimeLimitExceeded):
        sync.apply_async_many([(0,), (1,), (2,)]) if together else [*map(sync.delay, range(3))]

    held = {lock.task_id for item in range(3) if (lock := sync.get_lock(item))}
    assert held == {message.id for message in queued()}


def test_a_time_limit_midway_is_raised_as_it_is(define):
    def calls():
        yield (0,)
        raise SoftTimeLimitExceeded

    with pytest.raises(SoftTimeLimitExceeded):
        define().apply_async_many(calls())


def then_raise(calls):
    yield from calls
    raise OSError("the cursor closed")


@holding_modes
@pytest.mark.parametrize(
    ("calls", "cause"),
    [
        (lambda: [(0,), (1,), (2, object()), (3,)], EncodeError),
        (lambda: [(0,), (1,), (object(),), (3,)], UnstableKeyError),
        (lambda: [(0,), (1,), (2, "too", "many"), (3,)], TypeError),
        (lambda: then_raise([(0,), (1,)]), OSError),
    ],
    ids=["unserialisable", "no key", "wrong arguments", "broken generator"],
)
def test_a_failure_midway_says_what_went_out_and_strands_no_lock(
    define, queued, options, calls, cause
):
    sync = define(**options)

    with pytest.raises(PartialDispatchError) as caught:
        sync.apply_async_many(calls())

    assert isinstance(caught.value.__cause__, cause)
    reported = {item: result.id for item, result in enumerate(caught.value.results) if result}
    assert reported == {message.args[0]: message.id for message in queued()}
    assert reported == {item: lock.task_id for item in range(4) if (lock := sync.get_lock(item))}


def test_a_failure_before_anything_went_out_is_raised_as_it_is(define):
    sync = define(unique_id="item")

    with pytest.raises(EncodeError):
        sync.apply_async_many([(1, object()), (2,)])

    assert [sync.get_lock(1), sync.get_lock(2)] == [None, None]


def test_a_duplicate_of_a_call_that_failed_to_go_out_is_not_reported_as_sent(define, queued):
    with pytest.raises(PartialDispatchError) as caught:
        define(unique_id="item").apply_async_many([(0,), (1, object()), (1, "fine")])

    assert {result.id for result in caught.value.results if result} == {m.id for m in queued()}


def test_a_broker_that_fails_strands_no_lock(new_app, define, server, redis_server):
    options = {"broker_transport_options": {"max_retries": 0}, "unique_backend": server.url}
    sync = define(on=new_app(broker_url=redis_server.url, **options))
    holder = sync.delay(0)
    redis_server.kill()

    with pytest.raises(PartialDispatchError) as caught:
        sync.apply_async_many([(0,), (1,), (2,)], retry=False)

    assert [result and result.id for result in caught.value.results] == [holder.id, None, None]
    assert [sync.get_lock(1), sync.get_lock(2)] == [None, None]


def test_raising_on_a_duplicate_stops_the_batch(define, queued):
    sync = define(duplicates="raise")
    holder = sync.delay(1)

    with pytest.raises(PartialDispatchError) as caught:
        sync.apply_async_many([(0,), (1,), (2,)])

    assert isinstance(caught.value.__cause__, DuplicateTaskError)
    sent = {result.id for result in caught.value.results if result} | {holder.id}
    assert sent == {message.id for message in queued()}
    assert sent == {lock.task_id for item in range(3) if (lock := sync.get_lock(item))}


@pytest.mark.parametrize("call", [7, "ab"])
def test_a_call_that_is_neither_tuple_nor_dict_is_refused(define, server, call):
    with pytest.raises(TypeError, match="tuple"):
        define().apply_async_many([call])

    assert server.client.keys() == []


def test_one_task_id_for_many_calls_is_refused(define, server):
    with pytest.raises(ConfigurationError, match="task_id"):
        define().apply_async_many([(1,), (2,)], task_id="one")

    assert server.client.keys() == []


def test_eager_mode_runs_every_call(new_app, define):
    sync = define(on=new_app(task_always_eager=True))

    assert [result.get() for result in sync.apply_async_many([(1, "a"), (1, "a")])] == ["a", "a"]


def test_a_worker_runs_batches_of_every_mode_and_frees_their_keys(deploy):
    deployment = deploy("tests.behaviour.tasks")
    tasks = deployment.tasks
    batches = {
        task: task.apply_async_many((number, number) for number in range(10))
        for task in (tasks.finished, tasks.processing, tasks.wait, tasks.debounce)
    }

    deployment.start_worker()

    for task, results in batches.items():
        assert [result.get(TIMEOUT) for result in results] == list(range(10))
        assert [task.get_lock(number) for number in range(10)] == [None] * 10
    assert len(deployment.journal.entries("start")) == 40
