"""Every store keeps the contract, and the suite notices one that does not."""

import time

import pytest

from celery_unique.stores import MemoryStore
from celery_unique.stores.testing import StoreContract
from tests.support.store_servers import KINDS


class TestEveryStore(StoreContract):
    @pytest.fixture(params=[*KINDS, "redis-tls", "redis-socket", "redis-acl"])
    def store(self, request, connect):
        self.shared_between_processes = request.param != "memory"
        return connect(request.param)


class ReadsThenWrites(MemoryStore):
    def swap(self, key, expected, new, ttl):
        held = self.get(key)
        time.sleep(0.1)
        if held == expected:
            super().swap(key, self.get(key), new, ttl)
        return held


def test_the_suite_fails_a_swap_that_is_not_atomic():
    with pytest.raises(AssertionError, match="the racers found"):
        StoreContract().test_one_of_many_racing_threads_wins(ReadsThenWrites(), "key", "absent")


def test_the_suite_fails_a_store_that_processes_do_not_share():
    with pytest.raises(AssertionError, match="the racers found"):
        StoreContract().test_a_parent_and_its_forks_race_on_one_store(MemoryStore(), "key")
