from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class Memo(Generic[T]):
    """A bounded cache that threads can share without a lock, and whose hit is one dictionary lookup.

    New and reused entries go into the young half. When that is full, the old half is forgotten.
    """

    def __init__(self, limit: int, weigh: Callable[[T], int] = lambda _: 1) -> None:
        """`limit` is for the sum of the values' weights."""
        self._half = limit // 2
        self._weigh = weigh
        self._weight = 0
        self._young: dict[Hashable, T] = {}
        self._old: dict[Hashable, T] = {}

    def get(self, key: Hashable) -> T | None:
        value = self._young.get(key)
        if value is None and (value := self._old.get(key)) is not None:
            self.put(key, value)
        return value

    def put(self, key: Hashable, value: T) -> T:
        if self._weight >= self._half:
            self._old, self._young, self._weight = self._young, {}, 0
        if key not in self._young:
            self._weight += self._weigh(value)
        self._young[key] = value
        return value

    def clear(self) -> None:
        self._young, self._old, self._weight = {}, {}, 0
