from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class Memo(Generic[T]):
    """A bounded cache that threads can share without a lock, and whose hit is one dictionary lookup.

    New and reused entries go into the young half. When that is full, the old half is forgotten.
    """

    def __init__(self, limit: int) -> None:
        """`limit` is for the sum of the values' weights."""
        self._half = limit // 2
        self._weight = 0
        self._young: dict[Hashable, tuple[T, int]] = {}
        self._old: dict[Hashable, tuple[T, int]] = {}

    def get(self, key: Hashable) -> T | None:
        if entry := self._young.get(key):
            return entry[0]
        return self.put(key, *entry) if (entry := self._old.get(key)) else None

    def put(self, key: Hashable, value: T, weight: int = 1) -> T:
        if self._weight >= self._half:
            self._old, self._young, self._weight = self._young, {}, 0
        if key not in self._young:
            self._weight += weight
        self._young[key] = value, weight
        return value

    def clear(self) -> None:
        self._young, self._old, self._weight = {}, {}, 0
