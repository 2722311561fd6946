"""What a call to a unique task does before any worker sees it."""

import pickle
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta, timezone

import pytest
import redis
from kombu.exceptions import EncodeError, OperationalError

from celery_unique import DuplicateTaskError, UniqueTask
from celery_unique.stores import MemoryStore
from tests.support.processes import wait_until

both_variants = pytest.mark.parametrize("until", ["finished", "processing"])


@both_variants
def test_a_free_key_is_taken_and_one_message_is_sent(define, queued, skips, until):
    sync = define(unique_until=until)
    assert sync.get_lock(7) is None

    result = sync.delay(7)

    assert result.duplicate is False
    assert [(message.id, message.args) for message in queued()] == [(result.id, [7])]
    lock = sync.get_lock(7)
    assert (lock.key, lock.task, lock.task_id) == (sync.lock_key(7), "sync", result.id)
    assert skips == []


@both_variants
def test_a_duplicate_gets_the_holders_result_and_changes_nothing(define, queued, server, until):
    sync = define(unique_until=until, unique_id="item")
    first = sync.delay(7, "first")
    record = server.client.get(sync.lock_key(7))

    second = sync.delay(7, "second")

    assert (second.id, second.duplicate) == (first.id, True)
    assert first.duplicate is False
    assert [message.args for message in queued()] == [[7, "first"]]
    assert server.client.get(sync.lock_key(7)) == record is not None


def test_each_skip_is_signalled_once_and_describes_the_skipped_call(define, skips):
    sync = define(unique_id="item")
    holder = sync.delay(7)

    for note in "abc":
        sync.delay(7, note=note)

    assert [(list(skip.args), skip.kwargs) for skip in skips] == [([7], {"note": n}) for n in "abc"]
    assert {(skip.sender.name, skip.key, skip.holder_id) for skip in skips} == {
        ("sync", sync.lock_key(7), holder.id)
    }


def test_raising_on_duplicates_names_the_holder_and_sends_nothing(define, queued):
    sync = define(duplicates="raise")
    holder = sync.delay(7)

    with pytest.raises(DuplicateTaskError, match=holder.id) as caught:
        sync.delay(7)

    assert len(queued()) == 1
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert (error.task_name, error.key, error.task_id) == ("sync", sync.lock_key(7), holder.id)


def test_one_call_can_ask_to_raise(define):
    sync = define()
    sync.delay(7)

    with pytest.raises(DuplicateTaskError):
        sync.apply_async((7,), duplicates="raise")
    assert sync.delay(7).duplicate


def test_one_call_can_use_another_scope(define, queued):
    sync = define()
    sync.delay(7)

    urgent = sync.apply_async((7,), unique_scope="urgent")
    again = sync.apply_async((7,), unique_scope="urgent")

    assert (urgent.duplicate, again.duplicate, again.id) == (False, True, urgent.id)
    assert len(queued()) == 2


def test_our_call_options_stay_out_of_the_message(define, queued):
    headers = {"tenant": "a"}

    define().apply_async((7,), duplicates="raise", unique_scope="urgent", headers=headers)

    [message] = queued()
    assert not {"duplicates", "unique_scope"} & set(message.properties)
    assert message.headers["tenant"] == "a"
    assert headers == {"tenant": "a"}


@pytest.mark.parametrize("options", [{"queue": "other"}, {"countdown": 60}, {"priority": 3}])
def test_other_routing_or_timing_is_still_a_duplicate(define, queued, options):
    sync = define()
    sync.delay(7)

    assert sync.apply_async((7,), **options).duplicate
    assert (len(queued()), queued("other")) == (1, [])


def test_a_call_scheduled_for_tomorrow_holds_the_key_today(define, server):
    report = define()
    tomorrow = datetime.now(timezone.utc) + timedelta(days=1)
    scheduled = report.apply_async((7,), eta=tomorrow)

    assert report.delay(7).id == scheduled.id
    assert report.get_lock(7).due.timestamp() == pytest.approx(tomorrow.timestamp(), abs=1)
    assert server.client.ttl(report.lock_key(7)) > 24 * 3600


def test_signatures_follow_the_rules_and_can_be_sent_again(define, queued):
    signature = define().s(7).set(headers={"tenant": "a"})

    first, second = signature.delay(), signature.apply_async()

    assert (second.id, second.duplicate) == (first.id, True)
    assert len(queued()) == 1


def test_a_skipped_calls_own_id_ends_revoked(app, define):
    sync = define()
    holder = sync.delay(7)

    sync.apply_async((7,), task_id="chosen")

    assert app.AsyncResult("chosen").state == "REVOKED"
    assert holder.state == "PENDING"


def test_repeating_the_holders_own_id_does_not_revoke_it(define, queued):
    sync = define()
    holder = sync.apply_async((7,), task_id="chosen")

    assert sync.apply_async((7,), task_id="chosen").duplicate
    assert holder.state == "PENDING"
    assert len(queued()) == 1


def test_a_duplicate_of_a_task_that_ignores_results_does_not_hang(define):
    sync = define(ignore_result=True)
    sync.delay(7)

    assert sync.delay(7).get(timeout=5) is None


def test_tasks_share_keys_only_within_a_scope(define):
    define("a").delay(7)
    assert not define("b").delay(7).duplicate

    holder = define("c", unique_scope="shared").delay(7)
    assert define("d", unique_scope="shared").delay(7).id == holder.id


def test_wrong_arguments_raise_celerys_error_and_take_no_lock(define, server):
    sync = define()

    for args, kwargs in [((), {}), ((1, 2, 3), {}), ((1,), {"other": 2}), ((1,), {"item": 1})]:
        with pytest.raises(TypeError, match="argument"):
            sync.apply_async(args, kwargs)

    assert server.client.keys() == []


def test_an_unserialisable_call_frees_the_key(define):
    sync = define(unique_id="item")

    with pytest.raises(EncodeError):
        sync.delay(7, object())

    assert sync.get_lock(7) is None
    assert not sync.delay(7).duplicate


def test_a_failed_publish_frees_the_key_and_fails_its_result(new_app, define, server, redis_server):
    app = new_app(
        broker_url=redis_server.url,
        unique_backend=server.url,
        broker_transport_options={"max_retries": 0},
    )
    sync = define(on=app)
    redis_server.kill()

    with pytest.raises((OperationalError, redis.ConnectionError)):
        sync.apply_async((7,), task_id="unsent", retry=False)

    assert sync.get_lock(7) is None
    assert app.AsyncResult("unsent").state == "FAILURE"


def test_a_waiting_hold_ends_when_its_message_expires(define):
    sync = define()
    sync.apply_async((7,), expires=0.5)
    assert sync.get_lock(7)

    wait_until(lambda: sync.get_lock(7) is None, timeout=10)
    assert not sync.delay(7).duplicate


def test_a_holder_that_can_expire_does_not_absorb_a_call_that_cannot(define):
    sync = define()
    sync.apply_async((7,), expires=60)

    assert not sync.delay(7).duplicate


def test_revoking_our_result_frees_the_key_at_once(define):
    sync = define()

    sync.apply_async((7,), countdown=600).revoke()

    assert not sync.delay(7).duplicate


def test_unique_for_counts_from_when_the_call_is_due(define):
    sync = define(unique_for=0.5)
    began = time.time()
    sync.apply_async((7,), countdown=0.7)

    wait_until(lambda: not sync.delay(7).duplicate, timeout=10)

    assert time.time() - began >= 1.19


def test_releasing_a_lock_frees_that_key_alone(define):
    sync = define()
    sync.delay(7), sync.delay(8)

    sync.release_lock(7)

    assert [sync.delay(7).duplicate, sync.delay(8).duplicate] == [False, True]


@pytest.mark.parametrize("options", [{}, {"unique_until": "processing"}, {"debounce_for": 5}])
def test_every_record_expires(define, server, options):
    sync = define(**options)

    sync.delay(7)

    assert server.client.ttl(sync.lock_key(7)) > 0


@pytest.mark.parametrize("form", ["url", "store", "function"])
@pytest.mark.parametrize(
    ("option", "mode"), [("unique_via", {}), ("debounce_via", {"debounce_for": 5})]
)
def test_a_tasks_own_store_is_the_only_one_used(define, server, form, option, mode):
    store = MemoryStore()
    via = {"url": f"{server.address}/1", "store": store, "function": lambda: store}[form]
    sync = define(**{option: via}, **mode)
    key = sync.lock_key(7)

    result = sync.delay(7)

    assert sync.get_lock(7).task_id == result.id
    with redis.Redis.from_url(f"{server.address}/1") as other_database:
        assert (other_database if form == "url" else store).get(key)
    assert not server.client.exists(key)


def test_racing_threads_send_one_message_a_key(define, queued):
    sync = define()

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(sync.delay, [key for key in range(20) for _ in range(8)]))

    assert sorted(message.args for message in queued()) == [[key] for key in range(20)]
    assert {result.id for result in results} == {message.id for message in queued()}
    assert sum(not result.duplicate for result in results) == 20


def test_inline_calls_run_while_the_key_is_held(define):
    sync = define(unique_id="item")
    holder = sync.delay(7)

    assert sync(7, "direct") == "direct"
    assert sync.apply((7, "applied")).get() == "applied"
    assert sync.get_lock(7).task_id == holder.id


def test_an_eager_task_retries_with_new_arguments_and_holds_no_key(new_app):
    app = new_app(task_always_eager=True)

    @app.task(base=UniqueTask, bind=True)
    def fetch(self, item, mirror="first"):
        if mirror == "first":
            raise self.retry(kwargs={"mirror": "second"}, countdown=0)
        return mirror

    results = [fetch.delay(7), fetch.delay(7)]

    assert [(result.get(), result.duplicate) for result in results] == [("second", False)] * 2
    assert fetch.get_lock(7) is None


def test_forgetting_a_duplicate_leaves_the_first_caller_its_result(app, new_app, define):
    sync = define()
    first, second = sync.delay(7), sync.delay(7)
    app.backend.store_result(first.id, "value", "SUCCESS")

    second.forget()

    assert new_app().AsyncResult(first.id).result == "value"


def test_an_id_that_was_skipped_and_then_forced_is_pending_again(define):
    sync = define()
    sync.delay(7)
    sync.apply_async((7,), task_id="mine")

    assert sync.apply_async((7,), task_id="mine", duplicates="wait").state == "PENDING"
