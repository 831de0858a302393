"""Bounds what is kept in Redis: one budget in bytes, and the number of results and of sentinels."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import IntEnum
from functools import partial
from itertools import islice, repeat
from typing import Any

from msgspec.msgpack import encode

from cacheguard.conf import Project
from cacheguard.core.client.link import Call, Link
from cacheguard.core.clock import monotonic
from cacheguard.core.slots import scripts
from cacheguard.core.slots.budget import budget_for, memory_of
from cacheguard.core.slots.scripts import BATCH
from cacheguard.core.slots.source import SENTINEL, UNCACHEABLE, Source, milliseconds
from cacheguard.core.threads import Workers


class Quota(IntEnum):
    ROWS = 1
    RESULTS = 2
    MISSING = 3


QUOTA_PREFIX = "quota:"
_NAMES = [f"{QUOTA_PREFIX}{{all}}:{quota.name.lower()}" for quota in Quota]
# Beside a value, Redis needs about this many bytes for its slot, one holder and its place in a quota,
# and this many for each generation that it is stamped with. The allocator rounds the value's own size up.
OVERHEAD, GENERATION_OVERHEAD, ROUNDING = 800, 16, 1.2
# A value that is read again makes way for a new one only after this long without a read.
HEAD_START = 3600.0
# Each value's reads are reported once in this time. At most so many are remembered, and sent at once.
REPORT_AFTER, MAX_REPORTED, MAX_UNREPORTED = 600.0, 50_000, 2000
# A process with traffic asks Redis for its memory after this many seconds, or after storing this many bytes.
MEASURE_AFTER, MEASURE_AFTER_BYTES = 10.0, 256 * 1024


def _quota_of(source: Source) -> Quota:
    return Quota.RESULTS if source.is_result else Quota.ROWS


class Quotas:
    def __init__(
        self, link: Link, project: Project, workers: Workers, drop: Callable[[Sequence[str]], object]
    ) -> None:
        """`drop` empties slots as a writer would, which is the only way to be rid of their holders."""
        self._link = link
        self._limits = (0, project.max_results, project.max_missing)
        self._most_bytes = project.redis_bytes
        self._workers = workers
        self._drop = drop
        self.budget = budget_for([], 0, self._most_bytes)
        self._read_again: set[tuple[Source, str]] = set()
        self._reported: set[int] = set()
        self._reported_since = monotonic()
        self._measure_at = 0.0
        self._stored_bytes = 0
        self._has_filled = False

    def enrolment(self, stored: Iterable[tuple[Source, Mapping[str, bytes]]]) -> Call | None:
        """Return the call that counts these payloads of each source. Its reply is for `evict`."""
        values: list[tuple[Quota, str, int]] = []
        life, self._has_filled = 0.0, True
        for source, payloads in stored:
            policy, own = source.policy, _quota_of(source)
            # Reads keep a value alive, but only until its refresh, which enrols it again.
            expiries = policy.expiry + policy.expiry_jitter, policy.missing_expiry + policy.missing_jitter
            life = max(life, policy.refresh_after + max(expiries))
            overhead = OVERHEAD + GENERATION_OVERHEAD * len(source.generations)
            for key, payload in payloads.items():
                if payload:
                    is_missing = not source.is_result and payload.startswith((SENTINEL, UNCACHEABLE))
                    member = f"{source.variant} {source.slot(key)}"
                    size = overhead + 2 * len(member) + int(ROUNDING * len(payload))
                    values.append((Quota.MISSING if is_missing else own, member, size))
                    self._stored_bytes += size
        # If the quotas' shard is away, the other shards' rows are still worth storing.
        return self._call(values, life) if values and self._link.is_up(_NAMES[0]) else None

    def _call(self, values: Sequence[tuple[object, ...]], life: float = 1) -> Call:
        options = (self.budget, self._limits, milliseconds(life), milliseconds(HEAD_START), values)
        return scripts.ENROL, _NAMES, [encode(options)]

    def evict(self, reply: Sequence[Any]) -> None:
        """Remove what an enrolment displaced. Only idle workers take it over, so no backlog builds up."""
        if evicted := reply[1]:
            job = partial(self._evict, evicted)
            if not (self._workers.is_idle and self._workers.submit(job)):
                job()

    def _evict(self, evicted: Sequence[tuple[int, bytes]]) -> None:
        link, calls = self._link, []
        size = 1 if link.sharded else BATCH
        for at in range(0, len(evicted), size):
            names, what = [], []
            for quota, member in evicted[at : at + size]:
                variant, _, name = member.decode().partition(" ")
                names.append(name)
                what.append((variant, quota == Quota.MISSING))
            calls.append((scripts.EVICT, names, [encode(what)]))
        if held := [key.decode().removeprefix(link.prefix) for keys in link.run_all(calls) for key in keys]:
            self._drop(list(dict.fromkeys(held)))

    def note_hits(self, source: Source, keys: Iterable[str]) -> None:
        self.note_reads(zip(repeat(source), keys))

    def note_reads(self, values: Iterable[tuple[Source, str]]) -> None:
        """Hear that these stored values were read, which puts them behind those that never were."""
        if (room := MAX_UNREPORTED - len(self._read_again)) > 0:
            reported = self._reported
            self._read_again.update(islice((each for each in values if hash(each) not in reported), room))

    def keep_up(self, has_traffic: bool) -> None:
        """In the background: report the reads, and follow the room that Redis has."""
        now = monotonic()
        if now - self._reported_since > REPORT_AFTER or len(self._reported) > MAX_REPORTED:
            self._reported, self._reported_since = set(), now
        read, self._read_again = self._read_again, set()
        if values := list(read):
            members = [(_quota_of(source), f"{source.variant} {source.slot(key)}") for source, key in values]
            calls = [self._call(members[at : at + BATCH]) for at in range(0, len(members), BATCH)]
            for reply in self._link.run_all(calls):
                self.evict(reply)
            self._reported.update(map(hash, values))
        is_due = now >= self._measure_at and (has_traffic or self._has_filled)
        if is_due or self._stored_bytes >= MEASURE_AFTER_BYTES:
            self._measure_at, self._stored_bytes, self._has_filled = now + MEASURE_AFTER, 0, False
            self._measure()

    def _measure(self) -> None:
        counted, evicted = self._link.run(*self._call([]))
        if evicted:
            self._evict(evicted)
        self.budget = budget_for(memory_of(self._link), counted, self._most_bytes)
        if evicted or counted >= self.budget:  # the next beat goes on evicting, or finds that there is room
            self._measure_at = 0.0
