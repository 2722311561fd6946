"""Records and tickets as they are stored and sent."""

import contextlib
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from celery_unique.errors import NewerFormatError
from celery_unique.record import (
    COPIES,
    EMPTY,
    FORMAT,
    SECOND,
    Call,
    Ended,
    Record,
    Run,
    decode,
    decode_ticket,
    encode,
    encode_ticket,
)

seeded = settings(max_examples=100, derandomize=True, database=None, deadline=None)

numbers = st.just(0) | st.integers(0, 2**57)
texts = st.text(max_size=8)
calls = st.tuples(
    *(texts if isinstance(field, str) else numbers for field in Call("", "", 0, 0, 0))
).map(Call._make)
runs = st.tuples(texts, calls, texts, st.booleans(), numbers, numbers, numbers, st.booleans())
records = st.tuples(
    st.none() | calls,
    st.lists(runs.map(Run._make), max_size=2).map(tuple),
    st.none() | calls,
    st.none() | calls,
    st.lists(st.tuples(texts, numbers, st.booleans()).map(Ended._make), max_size=2).map(tuple),
    st.none() | st.tuples(numbers, texts),
    numbers,
    numbers,
    numbers,
).map(Record._make)

NOW = 1_800_000_000 * SECOND
PLAIN = Call("id-1", "token-1", NOW, NOW, NOW)
FULL = Call(
    id="id-2",
    token="token-2",
    stamp=NOW,
    due=NOW + 30,
    wake=NOW + 20,
    flags=COPIES,
    label="café",
    deadline=NOW + 1,
    fingerprint="print",
    expires=NOW + 2,
    until=NOW + 3,
    attempt=4,
    queue="slow",
    task="app.save",
    reply_to="client",
    looked=NOW + 5,
    resent=6,
)
FULL_RECORD = Record(
    waiting=FULL,
    running=(Run("run-1", PLAIN, "worker@a", True, started=7, lease=8, noticed=9, closing=False),),
    owed=PLAIN,
    cooling=PLAIN,
    ended=(Ended(token="token-0", attempt=2, ranked=True),),
    floor=(NOW, "token-2"),
    remember=10,
    next_turn=11,
    mean_run=12,
)

# Stores and queues outlive a release. Add to these; never change them.
PLAIN_1 = '["id-1","token-1",1800000000000000,0,0]'
FULL_1 = (
    '["id-2","token-2",1800000000000000,30,-10,1,"caf\\u00e9",1800000000000001,"print",'
    '1800000000000002,1800000000000003,4,"slow","app.save","client",1800000000000005,6]'
)
FULL_RECORD_1 = (
    f'{{"v":1,"w":{FULL_1},"r":[["run-1",{PLAIN_1},"worker@a",true,7,8,9,false]],'
    f'"o":{PLAIN_1},"c":{PLAIN_1},"e":[["token-0",2,true]],'
    '"f":[1800000000000000,"token-2"],"t":[10,11,12]}'
)
FULL_TICKET_1 = f'[1,"unique:save:7",{FULL_1}]'


@seeded
@given(records)
def test_a_record_survives_the_store(record):
    assert decode(encode(record)) == record


@seeded
@given(texts, calls)
def test_a_ticket_survives_the_broker(key, call):
    header = encode_ticket(key, call)
    assert header.isascii()
    assert decode_ticket(header) == (key, call)


@pytest.mark.parametrize(
    ("text", "record"),
    [
        ('{"v":1}', EMPTY),
        (f'{{"v":1,"w":{PLAIN_1}}}', Record(PLAIN)),
        (FULL_RECORD_1, FULL_RECORD),
    ],
    ids=["empty", "plain", "full"],
)
def test_records_of_the_first_format_still_open(text, record):
    assert decode(text.encode()) == record


@pytest.mark.parametrize(
    ("text", "call"), [(PLAIN_1, PLAIN), (FULL_1, FULL)], ids=["plain", "full"]
)
def test_tickets_of_the_first_format_still_open(text, call):
    assert decode_ticket(f'[1,"unique:save:7",{text}]') == ("unique:save:7", call)


def test_what_is_written_changes_only_with_the_format():
    assert (FORMAT, encode(FULL_RECORD).decode()) == (1, FULL_RECORD_1)
    assert encode_ticket("unique:save:7", FULL) == FULL_TICKET_1


def test_a_newer_format_is_not_taken_for_junk():
    with pytest.raises(NewerFormatError, match="upgrade"):
        decode(json.dumps({"v": FORMAT + 1, "w": "anything"}).encode())
    with pytest.raises(NewerFormatError, match="upgrade"):
        decode_ticket(json.dumps([FORMAT + 1, {"any": "thing"}]))


def test_the_usual_record_is_under_100_bytes():
    assert len(encode(Record(PLAIN._replace(id="i" * 36, token="t" * 16)))) < 100


JUNK = ["", "1", "null", "[]", "{}", '"v"', '{"v":0}', '{"v":"1"}', "[1]", "\0", "[" * 5000]


@pytest.mark.parametrize("raw", [*map(str.encode, JUNK), b"\xff\xfe"], ids=lambda raw: raw[:9])
def test_junk_is_no_record(raw):
    with pytest.raises(ValueError, match="not a lock record"):
        decode(raw)


@pytest.mark.parametrize(
    "header",
    [
        *JUNK,
        None,
        7,
        FULL_TICKET_1.encode(),
        json.loads(FULL_TICKET_1),
        encode_ticket("k" * 10_000, PLAIN),
        encode_ticket("key", PLAIN._replace(due=10**30)),
        encode_ticket("key", PLAIN._replace(attempt=-1)),
    ],
    ids=lambda header: repr(header)[:12],
)
def test_junk_is_no_ticket(header):
    with pytest.raises(ValueError, match="not a ticket"):
        decode_ticket(header)


def damaged(value):
    """`value`, with each part in turn missing, doubled or of another kind."""
    yield from (None, True, -1, 0.5, float("nan"), "", "text", [], [[]], {}, {"a": 1})
    if isinstance(value, dict):
        for name, part in value.items():
            yield {other: value[other] for other in value if other != name}
            yield from ({**value, name: broken} for broken in damaged(part))
    elif isinstance(value, list):
        for index, part in enumerate(value):
            yield value[:index]
            yield value[: index + 1] + value[index:]
            yield from ([*value[:index], broken, *value[index + 1 :]] for broken in damaged(part))


def test_a_damaged_record_is_refused_or_whole():
    for data in damaged(json.loads(FULL_RECORD_1)):
        try:
            record = decode(json.dumps(data).encode())
        except ValueError:
            continue
        assert decode(encode(record)) == record
        held = [record.waiting, record.owed, record.cooling, *(r.call for r in record.running)]
        assert all([*map(type, call)] == [*map(type, FULL)] for call in held if call)


def test_a_damaged_ticket_is_refused_or_whole():
    for data in damaged(json.loads(FULL_TICKET_1)):
        try:
            key, call = decode_ticket(json.dumps(data))
        except ValueError:
            continue
        assert [*map(type, (key, *call))] == [str, *map(type, FULL)]


@seeded
@given(st.data(), st.binary(max_size=3))
def test_garbled_bytes_raise_only_the_stated_errors(data, noise):
    for text, read in (
        (FULL_RECORD_1, decode),
        (FULL_TICKET_1, lambda raw: decode_ticket(raw.decode("latin-1"))),
    ):
        at = data.draw(st.integers(0, len(text)))
        with contextlib.suppress(ValueError, NewerFormatError):
            assert isinstance(read(text[:at].encode() + noise + text[at + 1 :].encode()), tuple)
