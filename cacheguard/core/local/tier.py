"""The local tier: values in this process's memory, each good until its read lease ends."""

import threading
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from copy import deepcopy
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from itertools import islice
from sys import getsizeof
from time import monotonic
from typing import Any
from uuid import UUID

from cacheguard.core.slots.source import Source, Value

# A generation's copy is shared by all sources, and has None for one.
Key = tuple[Source | None, Hashable]

# A lease is counted from before it was asked for, and only this share is used: clocks drift.
LEASE_USED = 0.92
# One caller renews a copy at this share of its life, while the others go on reading it.
RENEW_AT = 0.9
# A copy's own structures: the object, its key and its places in the indexes.
OVERHEAD = 900
# How long a dead copy and the time of a revocation are kept. No reply that grants a lease is useful later.
LINGER = 2.0

_IMMUTABLE = frozenset(
    {type(None), bool, int, float, str, bytes, memoryview, Decimal, UUID, date, datetime, time, timedelta}
)
_FLAT = _IMMUTABLE - {memoryview}


def is_immutable(value: Value) -> bool:
    return _IMMUTABLE.issuperset(map(type, value))


def unshared(value: Value) -> Value:
    """The value, such that nothing a caller does to it reaches another caller."""
    if is_immutable(value):
        return value
    return tuple(part if type(part) in _IMMUTABLE else deepcopy(part) for part in value)


def _size(value: object) -> int:
    if type(value) is tuple and _FLAT.issuperset(map(type, value)):
        return getsizeof(value) + sum(map(getsizeof, value))
    if isinstance(value, dict):
        return getsizeof(value) + sum(map(_size, value.items()))
    if isinstance(value, tuple | list):
        return getsizeof(value) + sum(map(_size, value))
    return value.nbytes if isinstance(value, memoryview) else getsizeof(value)


class LocalEntry:
    __slots__ = ("expires", "fill", "hits", "lasting", "plain", "renew_at", "since", "size", "slots", "value")

    def __init__(self, value: Any, fill: bytes, slots: Sequence[str], lasting: bool = False) -> None:
        self.value = value
        self.fill = fill
        # The slots whose revocation ends this copy. The first is the one that it is leased from.
        self.slots = slots
        # Kept past its end, as a last known value.
        self.lasting = lasting
        # Whether the value is one that callers can use as it is.
        self.plain = type(value) is tuple and is_immutable(value)
        self.size = OVERHEAD + _size(value)
        self.since = monotonic()
        self.expires = self.renew_at = 0.0
        self.hits = 0


class LocalTier:
    """Readers use `copies` without the lock. A copy is ended by zeroing its times, before it is unlisted."""

    def __init__(self, max_entries: int, max_bytes: int) -> None:
        self.copies: dict[Key, LocalEntry] = {}
        self.bytes = 0
        self._max_entries = max_entries
        self._max_bytes = max_bytes
        self._by_slot: dict[str, set[Key]] = defaultdict(set)
        self._revoked_at: dict[str, float] = {}
        self._hits: dict[Key, int] = defaultdict(int)
        self._lock = threading.Lock()

    def get(self, key: Key, now: float) -> LocalEntry | None:
        """The live copy, except for the one caller whose turn it is to renew it."""
        copy = self.copies.get(key)
        if copy is None:
            return None
        if now >= copy.renew_at:
            with self._lock:
                if now >= copy.renew_at:
                    copy.renew_at = copy.expires
                    return None
        copy.hits += 1
        return copy

    def claim_renewal(self, key: Key) -> bool:
        """Whether a live copy is due for renewal, and that is now up to the caller. It stays readable."""
        copy, now = self.copies.get(key), monotonic()
        return copy is not None and copy.renew_at <= now < copy.expires and self.get(key, now) is None

    def keep(
        self, key: Key, copy: LocalEntry, asked: float, expires: float, hot: bool = False
    ) -> LocalEntry | None:
        """Keep a copy that was asked for at `asked`, unless a revocation overtook it or there is no room."""
        with self._lock:
            if any(self._revoked_at.get(slot, 0.0) >= asked for slot in copy.slots):
                return None
            old = self.copies.get(key)
            if old is not None and copy.fill and (old.fill, old.slots) == (copy.fill, copy.slots):
                copy = old  # a renewal: readers that hold the old one may go on trusting it
            else:
                if old is not None:
                    self._remove(key)
                if not self._make_room(copy, hot):
                    return None
                self._add(key, copy)
            if expires > copy.expires:
                copy.expires = expires
                copy.renew_at = asked + (expires - asked) * RENEW_AT
            return copy

    def revoke(self, slots: Iterable[str]) -> None:
        with self._lock:
            for slot in slots:
                self._revoke(slot)

    def _revoke(self, slot: str) -> None:
        for key in tuple(self._by_slot.get(slot, ())):
            self._remove(key)
        # Timed last: until here a reader could pick up a generation's copy, and read other slots under it.
        self._revoked_at[slot] = monotonic()

    def drop(self, key: Key) -> None:
        with self._lock:
            if key in self.copies:
                self._remove(key)

    def clear(self) -> list[str]:
        """End every copy, and return the slots on which this process may still hold a lease."""
        with self._lock:
            now = monotonic()
            leased = [copy.slots[0] for copy in self.copies.values() if copy.slots and copy.expires + 1 > now]
            for slot in list(self._by_slot):
                self._revoke(slot)
            for key in list(self.copies):
                self._remove(key)
            return leased

    def sweep(self) -> dict[Key, int]:
        """Forget what is dead, and return each copy's hits since the last sweep."""
        with self._lock:
            long_ago = monotonic() - LINGER
            self._revoked_at = {slot: at for slot, at in self._revoked_at.items() if at > long_ago}
            for key, copy in list(self.copies.items()):
                if copy.hits:
                    self._hits[key] += copy.hits
                    copy.hits = 0
                elif copy.expires < long_ago and not copy.lasting:
                    self._remove(key)
            hits, self._hits = self._hits, defaultdict(int)
            return hits

    def _fits(self, copy: LocalEntry) -> bool:
        return len(self.copies) < self._max_entries and self.bytes + copy.size <= self._max_bytes

    def _make_room(self, copy: LocalEntry, hot: bool) -> bool:
        """A dead copy yields to any value, a live one only to a hot row, and nothing to a sentinel."""
        if self._fits(copy) or type(copy.value) is bytes:
            return self._fits(copy)
        now = monotonic()
        for key, other in list(islice(self.copies.items(), 16)):
            if other.expires < now or (hot and key[0] is not None and not other.hits):
                self._remove(key)
                if self._fits(copy):
                    return True
            else:
                self.copies[key] = self.copies.pop(key)
        return False

    def _add(self, key: Key, copy: LocalEntry) -> None:
        self.copies[key] = copy
        self.bytes += copy.size
        for slot in copy.slots:
            self._by_slot[slot].add(key)

    def _remove(self, key: Key) -> None:
        copy = self.copies[key]
        copy.renew_at = copy.expires = 0.0
        del self.copies[key]
        self.bytes -= copy.size
        if copy.hits:
            self._hits[key] += copy.hits
        for slot in copy.slots:
            self._by_slot[slot].discard(key)
            if not self._by_slot[slot]:
                del self._by_slot[slot]
