"""The same call makes the same key everywhere, and different calls never share one."""

import dataclasses
import enum
import json
import os
import subprocess
import sys
from contextvars import ContextVar
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from uuid import UUID

import pydantic
import pytest
from celery import Celery
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from celery_unique import UniqueTask, UnstableKeyError


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


@dataclasses.dataclass
class Point:
    x: int
    y: int


class Order(pydantic.BaseModel):
    number: int
    lines: list[str] = []


def key_function():
    app = Celery(broker="memory://", set_as_current=False)

    @app.task(name="sync", base=UniqueTask, shared=False)
    def sync(item): ...

    return sync.lock_key


key_of = key_function()


@pytest.mark.parametrize("bind", [False, True])
def test_every_spelling_of_a_call_makes_one_key(app, bind):
    def unbound(a, b=2, *, c=3): ...

    def bound(self, a, b=2, *, c=3): ...

    key = app.task(bound if bind else unbound, base=UniqueTask, bind=bind).lock_key

    assert len({key(1), key(a=1), key(1, 2), key(1, b=2), key(c=3, b=2, a=1)}) == 1
    assert len({key(1), key(2), key(1, 3), key(1, c=2), key(1, 3, c=2), key(1, 2.0)}) == 6


def test_variadic_arguments_are_part_of_the_key(app):
    @app.task(base=UniqueTask)
    def sync(*items, **flags): ...

    key = sync.lock_key
    assert key(1, a=1, b=2) == key(1, b=2, a=1)
    assert len({key(), key(1), key(1, 2), key(2, 1), key([1, 2]), key(a=1), key(items=[1])}) == 7


def test_adding_a_parameter_with_a_default_changes_no_key(new_app):
    @new_app().task(base=UniqueTask, name="sync", shared=False)
    def before(item): ...

    @new_app().task(base=UniqueTask, name="sync", shared=False)
    def after(item, force=False): ...

    assert before.lock_key(7) == after.lock_key(7) != after.lock_key(7, True)


def test_look_alike_values_stay_apart():
    values = [1, "1", True, 1.0, b"1", [1], ["1"], {"1": 1}, None, "None", "null", "", [], {}, 0]
    values += [False, "a", "A", "a ", "é", "e\u0301", "\ud800", ["a", "b"], ["a,b"], [["a"], "b"]]
    values += [2**64, 2**64 + 1, float("inf"), float("nan")]

    assert len(set(map(key_of, values))) == len(values)


@pytest.mark.parametrize(
    "make",
    [
        lambda n: UUID(int=n),
        lambda n: datetime(2026, 1, n, tzinfo=timezone.utc),
        lambda n: datetime(2026, 1, 1, microsecond=n),
        lambda n: date(2026, 1, n),
        lambda n: time(n),
        lambda n: Decimal(n) / 10,
        lambda n: bytes([255, n]),
        lambda n: list(Colour)[n - 1],
        lambda n: {"a", "b", n},
        lambda n: frozenset({n}),
        lambda n: Point(0, n),
        lambda n: Order(number=n),
        lambda n: {"nested": [Point(n, 0), {UUID(int=1)}]},
        lambda n: {n: "a", "mixed": "keys"},
    ],
)
def test_rich_values_make_stable_keys(make):
    assert key_of(make(1)) == key_of(make(1)) != key_of(make(2))


def test_keys_do_not_depend_on_the_process():
    code = (
        "from celery import Celery; from celery_unique import UniqueTask\n"
        "@Celery(broker='memory://').task(name='sync', base=UniqueTask)\n"
        "def sync(item): ...\n"
        "print(sync.lock_key({'tags': set('abcdefgh')}))"
    )
    for seed in "12":
        env = {**os.environ, "PYTHONHASHSEED": seed}
        printed = subprocess.check_output([sys.executable, "-c", code], env=env, text=True)
        assert printed.strip() == key_of({"tags": set("hgfedcba")})


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=8,
)
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)


def respelled(value):
    if isinstance(value, dict):
        return {name: respelled(value[name]) for name in reversed(value)}
    return tuple(map(respelled, value)) if isinstance(value, list) else value


@seeded
@given(json_values)
def test_a_key_survives_serialisation_dict_order_and_tuples(value):
    assert key_of(value) == key_of(json.loads(json.dumps(value))) == key_of(respelled(value))


@seeded
@given(json_values, json_values)
@example([[], []], [[[]]])
@example({"a": {"b": 1}}, {"a": ["b", 1]})
def test_keys_are_equal_only_for_equal_values(one, other):
    same = json.dumps(one, sort_keys=True) == json.dumps(other, sort_keys=True)
    assert (key_of(one) == key_of(other)) == same


def test_a_key_is_prefix_scope_and_a_short_digest(new_app, define):
    sync = define(on=new_app(unique_prefix="shop"), unique_scope="search")

    prefix, scope, digest = sync.lock_key("private " * 100_000).split(":")

    assert (prefix, scope) == ("shop", "search")
    assert len(digest) <= 64
    assert "private" not in digest


def nested(depth):
    value = 1
    for _ in range(depth):
        value = [value]
    return value


def circular():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize(
    "make", [object, lambda: {"a": [object()]}, lambda: iter([1]), lambda: nested(101), circular]
)
def test_a_value_with_no_stable_key_is_refused_before_anything_happens(define, server, make):
    with pytest.raises(UnstableKeyError, match=r"(?s)sync.*unique_id"):
        define(serializer="pickle").delay(make())

    assert server.client.keys() == []


def test_nesting_within_the_limit_makes_a_key():
    assert key_of(nested(90)) != key_of(nested(91))


def test_eager_mode_still_refuses_an_unstable_key(new_app, define):
    with pytest.raises(UnstableKeyError):
        define(on=new_app(task_always_eager=True), serializer="pickle").delay(object())


@pytest.mark.parametrize(
    "unique_id", ["item", ["item"], ("item",), lambda item, note=None: item], ids=type
)
def test_only_the_unique_id_decides(define, unique_id):
    sync = define(unique_id=unique_id)
    now = datetime.now(timezone.utc)

    first = sync.delay(7, note=now)

    assert sync.delay(item=7, note=now + timedelta(seconds=1)).id == first.id
    assert not sync.delay(8, note=now).duplicate


def test_an_id_function_takes_the_arguments_without_the_task(app):
    class PerCustomer(UniqueTask):
        @staticmethod
        def unique_id(order):
            return order["customer"]

    @app.task(base=PerCustomer, bind=True)
    def bill(self, order): ...

    @app.task(base=UniqueTask, bind=True, unique_id=lambda order: order["customer"])
    def remind(self, order): ...

    for key in (bill.lock_key, remind.lock_key):
        assert key({"customer": 1, "n": 1}) == key({"customer": 1, "n": 2}) != key({"customer": 2})


def test_an_empty_unique_id_makes_one_key_for_the_task(define):
    sync = define(unique_id=())

    assert sync.delay(7).id == sync.delay(8, "other").id


def test_the_context_joins_every_key(new_app, define):
    tenant = ContextVar("tenant")
    sync = define(on=new_app(unique_context=tenant.get))

    def call_as(name):
        tenant.set(name)
        return sync.delay(7).duplicate

    assert [call_as(name) for name in "abab"] == [False, False, True, True]


class Row(dict):
    """A subclass is walked on its own, not with the rows beside it."""


cells = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=2) | st.uuids() | st.binary(),
    lambda inner: st.lists(inner, max_size=10) | st.dictionaries(st.text(max_size=1), inner),
    max_leaves=12,
)
rows = st.dictionaries(st.sampled_from(["a", "b", "\0"]), cells, max_size=2)


@settings(
    derandomize=True, max_examples=60, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
@given(st.lists(rows, min_size=9, max_size=12))
def test_a_table_has_the_key_of_its_rows_taken_one_by_one(table):
    assert key_of(table) == key_of([Row(row) for row in table])
    lists = [list(row.values()) for row in table]
    assert key_of(lists) == key_of([type("Cells", (list,), {})(row) for row in lists])
    assert key_of(table) != key_of([*table[:-1], {**table[-1], "c": 1}])


def test_long_texts_differ_from_each_other_and_from_their_bytes():
    text = "x" * 10_000
    assert key_of(text) == key_of(item="x" * 10_000)
    assert len({key_of(text), key_of(text + "\ud800"), key_of(text.encode())}) == 3


def test_a_table_that_contains_itself_is_refused():
    table = []
    table += [table] * 10
    with pytest.raises(UnstableKeyError):
        key_of(table)


def test_keys_are_those_that_earlier_releases_stored():
    """A changed digest would leave every held key behind at an upgrade."""
    moment = datetime(2026, 12, 1, tzinfo=timezone.utc)
    arguments = [7, "é", "x" * 5000, {"a": [1.5, None], 2: {b"x"}}, (UUID(int=1), moment)]
    arguments += [Decimal("1.50"), Colour.RED, Point(1, 2), Order(number=1)]
    assert [key_of(value).rpartition(":")[2] for value in arguments] == [
        "9h0Peu4rPJPHwO_fJoYG7a",
        "HyxcAznZKGPw6EFLHjZ0sJ",
        "o9YDbEPETAuZ0ntqHZod2N",
        "Doh8l7ylqcexUEH8IkAV4k",
        "jxhRjDXYrraDaJu4l4TB1W",
        "GpugTiYEA6WHeBg7Xqnc6c",
        "12GYjySBy_CWx4CbsD0aTZ",
        "ZPZXI9PENLdAN0YV8_9jEg",
        "A-j7_yC1WmOtY08vXvnyTA",
    ]
