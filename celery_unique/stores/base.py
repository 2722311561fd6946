"""The contract that every store keeps."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from celery_unique.errors import ScanUnsupportedError


class Swap(NamedTuple):
    """The arguments of one `Store.swap`."""

    key: str
    expected: bytes | None
    new: bytes | None
    ttl: float


class Store(ABC):
    """Expiring values with an atomic compare-and-swap, safe across threads and forks.

    An outage raises `StoreError`; wrong credentials or options raise `ConfigurationError`.
    """

    @abstractmethod
    def swap(self, key: str, expected: bytes | None, new: bytes | None, ttl: float) -> bytes | None:
        """Write `new` for `ttl` seconds if the key holds `expected`. Return what it held.

        `None` stands for an absent or expired key, so `new=None` deletes.
        """

    @abstractmethod
    def get(self, key: str) -> bytes | None:
        """Return the key's value."""

    def swap_many(self, swaps: Sequence[Swap]) -> list[bytes | None]:
        """Do each swap, those of one key in order. Override this to save round trips."""
        return [self.swap(*swap) for swap in swaps]

    def scan(self, prefix: str) -> Iterator[tuple[str, bytes]]:
        """Stream each key that starts with `prefix`, and its value."""
        raise ScanUnsupportedError(f"{self} cannot list its keys; look one up by task or by key.")

    def clock(self) -> float | None:
        """Return the server's time in seconds since the epoch, if it tells it."""
        return None

    def hazards(self) -> list[str]:
        """Name each server setting that can lose records, with its fix.

        Raise `ConfigurationError` if the server will not tell.
        """
        return []

    def close(self) -> None:  # noqa: B027
        """Drop open connections. The store reconnects if it is used again."""

    def __str__(self) -> str:
        """Say where the store is, without any password."""
        return type(self).__name__
