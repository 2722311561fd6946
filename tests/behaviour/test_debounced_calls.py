"""What a debounced call does before any worker sees it."""

import copy
import time
import uuid
from datetime import datetime, timedelta, timezone
from http import HTTPStatus

import pytest
from kombu.exceptions import EncodeError

from celery_unique import ConfigurationError
from tests.support.processes import wait_until


def seconds_until_due(task, item):
    return task.get_lock(item).due.timestamp() - time.time()


def test_a_call_is_sent_with_a_countdown(define, queued, replacements):
    before = time.time()
    result = define(debounce_for=60).delay(7)

    [message] = queued()
    assert before + 59.99 <= datetime.fromisoformat(message.headers["eta"]).timestamp()
    assert (message.id, result.duplicate, replacements) == (result.id, False, [])


def test_each_new_call_replaces_the_last(define, replacements):
    save = define(debounce_for=60, debounce_id="item")

    a, b, c = (save.delay(7, text) for text in "abc")

    assert [result.state for result in (a, b, c)] == ["REVOKED", "REVOKED", "PENDING"]
    assert save.get_lock(7).task_id == c.id
    assert [(e.sender.name, e.key, e.task_id, e.successor_id) for e in replacements] == [
        ("sync", save.lock_key(7), a.id, b.id),
        ("sync", save.lock_key(7), b.id, c.id),
    ]


def test_identical_calls_share_one_message_and_result(define, queued, replacements, skips):
    save = define(debounce_for=60)

    results = [save.delay(7) for _ in range(50)]

    assert {result.id for result in results} == {message.id for message in queued()}
    assert [result.duplicate for result in results] == [False] + [True] * 49
    assert results[0].state == "PENDING"
    assert (len(queued()), len(replacements), skips) == (1, 49, [])


@pytest.mark.parametrize("count", [2, 10_000])
@pytest.mark.parametrize("sample", ["text", 1, 1.5, uuid.UUID(int=7), HTTPStatus.OK])
def test_arguments_outside_the_id_are_compared_at_any_size(define, sample, count):
    save = define(debounce_for=60, debounce_id="item")

    def rows(last):
        return [*({"n": n, "value": copy.deepcopy(sample)} for n in range(count)), {"value": last}]

    results = [save.delay(7, rows(last)) for last in (1, 1, True, 1.0, "1", "1")]

    assert [result.duplicate for result in results] == [False, True, False, False, False, True]


def test_a_dict_in_another_order_is_identical(define):
    save = define(debounce_for=60, debounce_id="item")
    save.delay(7, {"a": [1], "b": 2})

    assert save.delay(7, note={"b": 2, "a": (1,)}).duplicate


def test_a_call_with_other_options_is_not_identical(define, queued):
    save = define(debounce_for=60)
    first = save.delay(7)

    second = save.apply_async((7,), queue="other")

    assert [message.id for message in queued("other")] == [second.id]
    assert first.state == "REVOKED"


def test_reusing_a_task_id_does_not_revoke_the_new_call(define):
    save = define(debounce_for=60, debounce_id="item")
    save.apply_async((7, "a"), task_id="save-7")

    assert save.apply_async((7, "b"), task_id="save-7").state == "PENDING"


def test_each_id_has_its_own_timer(define):
    save = define(debounce_for=60, debounce_id="item")

    first, _ = save.delay(7), save.apply_async((8,), countdown=300)

    assert first.state == "PENDING"
    assert seconds_until_due(save, 7) < 100 < seconds_until_due(save, 8)


def test_an_empty_id_gives_the_task_one_timer(define):
    save = define(debounce_for=60, debounce_id=())

    first, second = save.delay(7), save.delay(8)

    assert (first.state, save.get_lock(7).task_id) == ("REVOKED", second.id)


@pytest.mark.parametrize("delay", [10, 300])
@pytest.mark.parametrize("option", ["countdown", "eta"])
def test_a_calls_own_timing_replaces_the_quiet_time(define, option, delay):
    save = define(debounce_for=60, debounce_id="item")
    first, due = save.delay(7, "a"), time.time() + delay
    timing = {"countdown": delay, "eta": datetime.fromtimestamp(due, timezone.utc)}

    save.apply_async((7, "b"), **{option: timing[option]})

    assert save.get_lock(7).due.timestamp() == pytest.approx(due, abs=5)
    assert first.state == "REVOKED"


@pytest.mark.parametrize("note", ["first", "changed"])
def test_max_wait_is_a_deadline_from_the_first_call(define, note):
    save = define(debounce_for=60, max_wait=60.1, debounce_id="item")
    save.delay(7, "first")
    called = time.time()
    wait_until(lambda: time.time() > called + 0.3)

    save.delay(7, note)

    assert save.get_lock(7).due.timestamp() <= called + 60.11


def test_max_wait_counts_afresh_once_the_pending_call_is_withdrawn(define):
    save = define(debounce_for=60, max_wait=60, debounce_id="item")
    save.delay(7, "a").revoke()
    withdrawn = time.time()
    wait_until(lambda: time.time() > withdrawn + 0.3)

    save.delay(7, "b")

    assert save.get_lock(7).due.timestamp() >= withdrawn + 60.29


def test_revoking_a_replaced_call_spares_its_successor(define):
    save = define(debounce_for=60, debounce_id="item")
    first, second = save.delay(7, "a"), save.delay(7, "b")

    first.revoke()

    assert save.get_lock(7).task_id == second.id


def test_a_failed_replacement_spares_the_pending_call(define, replacements):
    save = define(debounce_for=60, debounce_id="item")
    pending = save.delay(7, "a")

    with pytest.raises(EncodeError):
        save.delay(7, object())

    assert (save.get_lock(7).task_id, pending.state, replacements) == (pending.id, "PENDING", [])


def test_a_long_quiet_time_is_sent_as_short_countdowns(define, queued):
    save = define(debounce_for=24 * 3600)

    save.delay(7)

    assert datetime.fromisoformat(queued()[0].headers["eta"]).timestamp() <= time.time() + 600
    assert seconds_until_due(save, 7) > 23 * 3600


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"expires": 30}, ConfigurationError),
        ({"expires": 100, "countdown": 200}, ConfigurationError),
        ({"expires": timedelta(hours=1)}, TypeError),
        ({"eta": 1_800_000_000}, TypeError),
        ({"countdown": timedelta(seconds=5)}, TypeError),
        ({"countdown": "5"}, TypeError),
    ],
)
def test_wrong_timing_is_refused_by_name_and_spares_the_pending_call(define, options, error):
    save = define(debounce_for=60, debounce_id="item")
    pending = save.delay(7, "pending")

    with pytest.raises(error, match=next(iter(options))):
        save.apply_async((7, "wrong"), **options)

    assert (save.get_lock(7).task_id, pending.state) == (pending.id, "PENDING")
