"""The local tier: values in this process's memory, which are served only under its process lease.

Eviction follows S3-FIFO (Yang and others, 2023). A new entry waits in a small queue, and moves to the main
one only if it is read there. So any number of values that are read once displace nothing that is in use.
"""

import threading
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import Any

from cacheguard.core.audit import Trust
from cacheguard.core.clock import monotonic
from cacheguard.core.local.missed import MissedWrites
from cacheguard.core.slots.source import Source

# One slot that a value was read from.
Part = tuple[Source, str]

# An entry's own structures, and its place in the index for each slot that it depends on.
OVERHEAD, SLOT_OVERHEAD = 700, 100
# The share of the tier that entries may take before their second read.
NEW_SHARE = 0.1
# How many times an entry that was much read is passed over before it is evicted.
MAX_CREDIT = 3
# How many revoked slots are remembered. A read that more have overtaken keeps nothing.
MAX_REVOKED = 20_000
PURGE_EVERY = 30.0

_UNTRUSTED = Trust()


class LocalEntry:
    __slots__ = (
        "asked",
        "created",
        "credit",
        "expires",
        "fill",
        "hits",
        "parts",
        "reads",
        "size",
        "slots",
        "trust",
        "value",
    )

    def __init__(
        self,
        value: Any,
        size: int,
        slots: frozenset[str],
        expires: float,
        trust: Trust,
        parts: Sequence[Part] = (),
        fill: bytes = b"",
    ) -> None:
        self.value = value
        self.size = size + OVERHEAD + SLOT_OVERHEAD * len(slots)
        # A write to any of these slots ends the entry. Each of them lists this process until `expires`.
        self.slots = slots
        self.expires = expires
        self.trust = trust
        # The slots that a hit counts as a read of.
        self.parts = parts
        self.fill = fill
        # Redis gave the value at some time between these two.
        self.asked = self.created = monotonic()
        # Its hits since they were last counted and before that, and how often eviction is to pass it over.
        self.hits = self.reads = self.credit = 0


class LocalTier:
    """Readers take no lock. An entry is ended by zeroing `expires`, before the lease is extended."""

    def __init__(self, max_entries: int, max_bytes: int) -> None:
        self.entries: dict[Hashable, LocalEntry] = {}
        self.bytes = 0
        self._max_entries = max_entries
        self._max_bytes = max_bytes
        self._new: OrderedDict[Hashable, LocalEntry] = OrderedDict()
        self._new_bytes = 0
        self._main: OrderedDict[Hashable, LocalEntry] = OrderedDict()
        # The hashes of the keys that were lately read once and not kept. They return to the main queue.
        self._ghosts: set[int] = set()
        # By the hash of its key, the hits of an entry that a write has ended.
        self._last_reads: dict[int, int] = {}
        self._by_slot: dict[str, set[Hashable]] = defaultdict(set)
        # Counts revocations. A reader notes it before it asks Redis, to learn whether one overtook the reply.
        self.version = 0
        self._revoked_in: dict[str, int] = {}
        self._forgotten = 0
        self.missed = MissedWrites()
        self._read: list[LocalEntry] = []
        self._hits: dict[Part, int] = defaultdict(int)
        self._purged = monotonic()
        self._lock = threading.Lock()
        # The process lease sets these three. The first hit after `renew_at` calls `renew_ahead`.
        self.leased_until = self.renew_at = 0.0
        self.renew_ahead: Callable[[], object] = lambda: None
        # The lease is not renewed before this time. The listener sets it, if writers have had to wait.
        self.rests_until = 0.0

    def recall(self, key: Hashable, now: float = 0.0) -> LocalEntry | None:
        """Return the entry if it can be served with no I/O. `now` may be any moment of the caller's call."""
        entry = self.entries.get(key)
        if entry is None:
            return None
        now = now or monotonic()
        if now >= self.renew_at:
            if now >= self.leased_until:
                return None
            self.renew_ahead()
        trust = entry.trust
        if now >= entry.expires or now >= trust.trusted_until:
            return None
        trust.used = now
        hits = entry.hits
        entry.hits = hits + 1
        if not hits:
            self._read.append(entry)
        return entry

    def is_unchanged(self, slots: Iterable[str], version: int) -> bool:
        """Return whether none of the slots was revoked since the tier had that version."""
        if version == self.version:
            return True
        revoked_in = self._revoked_in
        return all(revoked_in.get(slot, 0) <= version for slot in slots) and version >= self._forgotten

    def keep(self, key: Hashable, entry: LocalEntry, version: int) -> bool:
        """Keep a value that was asked for at that version, unless a revocation overtook it."""
        with self._lock:
            if entry.size > self._max_bytes or (entry.slots and not self.is_unchanged(entry.slots, version)):
                return False
            is_proven = key in self._main or hash(key) in self._ghosts
            if (old := self.entries.get(key)) is not None:
                is_proven = is_proven or bool(old.hits or old.credit)
                self._remove(key)
            while len(self.entries) >= self._max_entries or self.bytes + entry.size > self._max_bytes:
                self._evict_one()
            self.entries[key] = entry
            self.bytes += entry.size
            if is_proven:
                self._main[key] = entry
            else:
                self._new[key] = entry
                self._new_bytes += entry.size
            for slot in entry.slots:
                self._by_slot[slot].add(key)
            return True

    def come_again(self, keys: Iterable[Hashable]) -> bool:
        """Return whether half of these keys have lately been asked for, and remember them if not."""
        hashes = set(map(hash, keys))
        if 2 * len(hashes & self._ghosts) >= len(hashes):
            return True
        self._add_ghosts(hashes)
        return False

    def take_last_reads(self, key: Hashable) -> int:
        """Return, once, how many hits a slot's last entry had before a write ended it."""
        return self._last_reads.pop(hash(key), 0)

    def keep_stale(self, key: Hashable, value: object, size: int, until: float) -> None:
        """Keep a value that no write ends, for a policy that allows an old one. `recall` never gives it."""
        self.keep(key, LocalEntry(value, size, frozenset(), until, _UNTRUSTED), self.version)

    def stale(self, key: Hashable) -> Any:
        """Return the value from `keep_stale` until its time is up, or None."""
        entry = self.entries.get(key)
        return self.last_known(key) if entry is not None and monotonic() < entry.expires else None

    def last_known(self, key: Hashable) -> Any:
        """Return the value from `keep_stale`, however old it is, or None."""
        entry = self.entries.get(key)
        if entry is None:
            return None
        entry.credit = entry.credit or 1
        return entry.value

    def revoke(self, slots: Collection[str]) -> None:
        """End every entry that depends on one of these slots."""
        if not slots:
            return
        with self._lock:
            version = self.version + 1
            if len(self._revoked_in) > MAX_REVOKED:
                self._forgotten = (self._forgotten + version) // 2
                self._revoked_in = {slot: at for slot, at in self._revoked_in.items() if at > self._forgotten}
            if len(self._last_reads) > MAX_REVOKED:
                self._last_reads = {}
            for slot in slots:
                self._revoked_in[slot] = version
                if slot in self._by_slot:
                    for key in tuple(self._by_slot[slot]):
                        entry = self._remove(key)
                        if entry.fill:
                            self._last_reads[hash(key)] = entry.reads + entry.hits
            # Last, since until here a reader could pick up a generation, and read other slots under it.
            self.version = version

    def note_missed(
        self, request: str, slots: Iterable[str], written: float, lease: tuple[float, float]
    ) -> None:
        """Note which of a write's slots have an entry that may be older than the write."""
        with self._lock:
            self.missed.add(request, [each for each in slots if self._held_since(each) < written], lease)

    def _held_since(self, slot: str) -> float:
        since = [self.entries[key].asked for key in self._by_slot.get(slot, ())]
        return min([*since, self.missed.gone_since(slot)])

    def revoke_all(self) -> None:
        with self._lock:
            for key in [key for key, entry in self.entries.items() if entry.slots]:
                self._remove(key)
            self._forgotten = self.version + 1
            self.version += 1

    def drop(self, key: Hashable) -> None:
        with self._lock:
            if key in self.entries:
                self._remove(key)

    def clear(self) -> None:
        """End every entry, also those from `keep_stale`."""
        self.revoke_all()
        with self._lock:
            for key in list(self.entries):
                self._remove(key)

    def sweep(self) -> dict[Part, int]:
        """Return each slot's hits since the last sweep, and now and then free what has expired."""
        with self._lock:
            read, self._read = self._read, []
            for entry in read:
                self._count(entry)
            if (now := monotonic()) - self._purged > PURGE_EVERY:
                self._purged = now
                for key in [key for key, each in self.entries.items() if each.expires < now and each.slots]:
                    self._remove(key)
            hits, self._hits = self._hits, defaultdict(int)
            return hits

    def _count(self, entry: LocalEntry) -> None:
        hits, entry.hits = entry.hits, 0
        if hits:
            entry.reads += hits
            entry.credit = min(entry.credit + hits, MAX_CREDIT)
            for part in entry.parts:
                self._hits[part] += hits

    def _evict_one(self) -> None:
        """Look at the oldest entry of one queue, and evict it unless it has been read."""
        is_new = (
            len(self._new) >= self._max_entries * NEW_SHARE
            or self._new_bytes >= self._max_bytes * NEW_SHARE
            or not self._main
        )
        key, entry = next(iter((self._new if is_new else self._main).items()))
        self._count(entry)
        if not entry.credit:
            self._remove(key)
            if is_new:
                self._add_ghosts([hash(key)])
        elif is_new:
            self._main[key] = self._new.pop(key)
            self._new_bytes -= entry.size
        else:
            entry.credit -= 1
            self._main.move_to_end(key)

    def _add_ghosts(self, hashes: Iterable[int]) -> None:
        if len(self._ghosts) >= self._max_entries:
            self._ghosts = set()
        self._ghosts.update(hashes)

    def _remove(self, key: Hashable) -> LocalEntry:
        entry = self.entries.pop(key)
        entry.expires = 0.0
        if entry.hits or entry.reads:
            self.missed.note_gone(entry.slots, entry.asked)
        self.bytes -= entry.size
        if self._main.pop(key, None) is None:
            del self._new[key]
            self._new_bytes -= entry.size
        for slot in entry.slots:
            keys = self._by_slot[slot]
            keys.discard(key)
            if not keys:
                del self._by_slot[slot]
        return entry
