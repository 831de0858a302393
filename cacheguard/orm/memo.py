import threading
from collections.abc import Hashable
from contextlib import suppress
from typing import Generic, TypeVar

from cachetools import LRUCache

T = TypeVar("T")


class Memo(Generic[T]):
    """An LRU cache that threads can share, bounded by the sum of its entries' sizes."""

    def __init__(self, limit: int) -> None:
        self._entries: LRUCache[Hashable, tuple[T, int]] = LRUCache(limit, getsizeof=lambda entry: entry[1])
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> T | None:
        with self._lock:
            entry = self._entries.get(key)
        return entry[0] if entry else None

    def put(self, key: Hashable, value: T, size: int = 1) -> T:
        with self._lock, suppress(ValueError):  # too large to keep
            self._entries[key] = (value, size)
        return value

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
