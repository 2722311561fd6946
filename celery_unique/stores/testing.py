"""The store contract as pytest tests. Subclass `StoreContract`, and supply a `store` fixture."""

from __future__ import annotations

import multiprocessing
import os
import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pytest

from celery_unique.errors import ScanUnsupportedError
from celery_unique.stores.base import Store, Swap

MINUTE = 60.0
YEAR = 365 * 86400.0


class StoreContract:
    """Each test uses keys of its own, so the store need not be empty or new."""

    #: Turn this off for a store that lives in one process.
    shared_between_processes = True

    @pytest.fixture
    def key(self) -> str:
        return f"contract:{uuid.uuid4().hex}:"

    def test_an_absent_key_reads_as_none(self, store: Store, key: str) -> None:
        assert store.get(key) is None
        assert store.swap(key, None, None, 0) is None
        assert store.swap(key, b"old", None, 0) is None
        assert store.swap(key, b"old", b"new", MINUTE) is None
        assert store.get(key) is None

    def test_a_swap_writes_when_it_finds_what_it_expects(self, store: Store, key: str) -> None:
        assert store.swap(key, None, b"one", MINUTE) is None
        assert store.swap(key, b"one", b"two", MINUTE) == b"one"
        assert store.swap(key, b"two", b"two", MINUTE) == b"two"
        assert store.get(key) == b"two"
        assert store.swap(key, b"two", None, 0) == b"two"
        assert store.get(key) is None
        assert store.swap(key, None, b"three", MINUTE) is None
        assert store.get(key) == b"three"

    def test_a_swap_that_finds_something_else_changes_nothing(self, store: Store, key: str) -> None:
        store.swap(key, None, b"held", MINUTE)
        for expected in (None, b"", b"other", b"HELD", b"held ", b"hel"):
            assert store.swap(key, expected, b"new", 0.001) == b"held"
            assert store.swap(key, expected, None, 0) == b"held"
        assert store.get(key) == b"held"

    def test_values_come_back_as_the_same_bytes(self, store: Store, key: str) -> None:
        held = None
        for value in (b"", b"0", bytes(range(256)), b"\r\nEND\r\n", b"x" * 200_000):
            assert store.swap(key, held, value, MINUTE) == held
            held = store.swap(key, None, b"other", MINUTE)
            assert type(held) is type(store.get(key)) is bytes
            assert held == value

    def test_keys_that_look_alike_stay_apart(self, store: Store, key: str) -> None:
        long = "\N{SNOWMAN}" * 250
        endings = ["e", "E", "é", "e\u0301", "e ", "e  ", "ß", "ss", "a/b", "../a", "a_b", "a%b"]
        endings += ["{a}", "'\";--", "\N{CAT}", "\N{DOG}", long + "1", long + "2"]
        for ending in endings:
            assert store.swap(key + ending, None, ending.encode(), MINUTE) is None
        assert [store.get(key + ending) for ending in endings] == [e.encode() for e in endings]

    def test_an_expired_key_is_absent(self, store: Store, key: str) -> None:
        for ending in ("taken", "replaced", "deleted", "read"):
            store.swap(key + ending, None, b"old", 0.05)
        time.sleep(0.15)
        assert store.get(key + "read") is None
        assert store.swap(key + "replaced", b"old", b"new", MINUTE) is None
        assert store.swap(key + "deleted", b"old", None, 0) is None
        assert store.swap(key + "taken", None, b"new", MINUTE) is None
        assert store.get(key + "taken") == b"new"
        assert store.get(key + "replaced") is None

    def test_a_key_never_expires_early(self, store: Store, key: str) -> None:
        started = time.time()
        store.swap(key, None, b"held", 0.4)
        while store.get(key) is not None:
            assert time.time() < started + MINUTE
            time.sleep(0.01)
        assert time.time() >= started + 0.39

    def test_each_write_sets_a_new_expiry(self, store: Store, key: str) -> None:
        store.swap(key, None, b"held", YEAR)
        assert store.swap(key, b"held", b"held", 0.05) == b"held"
        time.sleep(0.15)
        assert store.get(key) is None

    def test_a_key_can_live_for_years(self, store: Store, key: str) -> None:
        for ttl in (29 * 86400, 31 * 86400, 3 * YEAR, 100 * YEAR):
            store.swap(f"{key}{ttl}", None, b"held", ttl)
            assert store.swap(f"{key}{ttl}", b"held", None, 0) == b"held"

    def test_many_swaps_act_in_order(self, store: Store, key: str) -> None:
        steps = [(None, b"1"), (None, b"2"), (b"1", b"3"), (b"3", None), (None, None)]
        swaps = [Swap(f"{key}{n}", old, new, MINUTE) for old, new in steps for n in range(4)]
        found = [held for held in (None, b"1", b"1", b"3", None) for _ in range(4)]
        assert store.swap_many(swaps) == found
        assert store.swap_many([]) == []

    def test_scan_lists_the_live_keys_of_a_prefix(self, store: Store, key: str) -> None:
        if type(store).scan is Store.scan:
            with pytest.raises(ScanUnsupportedError):
                list(store.scan(key))
            return
        prefixes = ["a", "A", "*", "?", "[a]", "\\", "%", "_", "é"]
        for prefix in prefixes:
            store.swap(key + prefix + "expired", None, b"old", 0.05)
            store.swap(key + prefix, None, b"0", MINUTE)
            store.swap(key + prefix + "\N{CAT}", None, b"1", MINUTE)
        time.sleep(0.15)
        for prefix in (key + prefix for prefix in prefixes):
            assert dict(store.scan(prefix)) == {prefix: b"0", prefix + "\N{CAT}": b"1"}

    def test_a_closed_store_reconnects(self, store: Store, key: str) -> None:
        store.swap(key, None, b"held", MINUTE)
        store.close()
        store.close()
        assert store.get(key) == b"held"

    def test_the_clock_is_in_seconds_since_the_epoch(self, store: Store) -> None:
        clock = store.clock()
        assert clock is None or abs(clock - time.time()) < MINUTE

    @pytest.mark.parametrize("start", ["absent", "expired", "held"])
    def test_one_of_many_racing_threads_wins(self, store: Store, key: str, start: str) -> None:
        keys = [f"{key}{n}" for n in range(5)]
        for each in keys if start != "absent" else ():
            store.swap(each, None, b"old", MINUTE if start == "held" else 0.01)
        time.sleep(0.05)
        expected = b"old" if start == "held" else None
        barrier = threading.Barrier(8, timeout=MINUTE)

        def race(racer: int) -> list[bytes | None]:
            return _race(store, keys, expected, racer, barrier.wait)

        with ThreadPoolExecutor(8) as threads:
            _assert_one_winner(store, keys, expected, list(threads.map(race, range(8))))

    def test_threads_taking_turns_never_overlap(self, store: Store, key: str) -> None:
        def count(racer: int) -> None:
            name = b"%d" % racer
            for _ in range(5):
                while store.swap(key + "lock", None, name, MINUTE) is not None:
                    time.sleep(0.002)
                total = store.get(key)
                assert store.swap(key, total, (total or b"") + b"+", MINUTE) == total
                assert store.swap(key + "lock", name, None, 0) == name

        with ThreadPoolExecutor(4) as threads:
            list(threads.map(count, range(4)))
        assert store.get(key) == b"+" * 20

    @pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
    def test_a_parent_and_its_forks_race_on_one_store(self, store: Store, key: str) -> None:
        keys = [f"{key}{n}" for n in range(10)]
        store.swap(key, None, b"parent", MINUTE)  # So the children inherit an open connection.
        context = multiprocessing.get_context("fork")
        barrier, answers = context.Barrier(4, timeout=MINUTE), context.Queue()

        def race(racer: int) -> None:
            answers.put((racer, _race(store, keys, None, racer, barrier.wait)))
            store.close()

        children = [context.Process(target=race, args=(n,), daemon=True) for n in (1, 2, 3)]
        for child in children:
            child.start()
        found = {0: _race(store, keys, None, 0, barrier.wait)}
        found.update(answers.get(timeout=MINUTE) for _ in children)
        for child in children:
            child.join()
        assert store.get(key) == b"parent"
        if self.shared_between_processes:
            _assert_one_winner(store, keys, None, [found[racer] for racer in range(4)])


def _race(
    store: Store, keys: list[str], expected: bytes | None, racer: int, wait: Callable[[], Any]
) -> list[bytes | None]:
    found = []
    for key in keys:
        wait()
        found.append(store.swap(key, expected, b"%d" % racer, MINUTE))
    return found


def _assert_one_winner(
    store: Store, keys: list[str], expected: bytes | None, found: list[list[bytes | None]]
) -> None:
    for key, seen in zip(keys, zip(*found, strict=True), strict=True):
        assert seen.count(expected) == 1, f"the racers found {seen}"
        winner = b"%d" % seen.index(expected)
        assert set(seen) == {expected, winner}, f"the racers found {seen}"
        assert store.get(key) == winner
