"""The read-through algorithm: memory, then Redis, then the loader under the fill token."""

import math
import threading
from collections.abc import Collection, Hashable, Mapping, Sequence

from cacheguard.core.audit import Audit
from cacheguard.core.clock import monotonic
from cacheguard.core.errors import Bypass
from cacheguard.core.local.sizes import size_of, unshared
from cacheguard.core.local.tier import LocalEntry, Part
from cacheguard.core.read.fill import Fill
from cacheguard.core.read.read_slots import Kept, ask
from cacheguard.core.read.redis_read import RedisRead, Want
from cacheguard.core.read.replicas import read_replica
from cacheguard.core.read.validation import ReadValidation, Step
from cacheguard.core.runtime import Runtime
from cacheguard.core.slots.commands import NO_VALUES, REFRESH_DUE, Mode, SlotRead
from cacheguard.core.slots.source import Loader, Source, Value
from cacheguard.reasons import Reason

MEMORY, REDIS, DATABASE = range(3)


class ReadThrough:
    """One call's reads. It may take several steps, and `confirm` shows that they held at one moment."""

    # Whether a replica may answer. `began` then moves back to when its rows were last known to be current.
    may_lag = False
    # Whether the call reads just one slot, and neither confirms nor remembers anything.
    is_one_slot = False
    _has_lagged = False
    _skipped: ReadValidation | None = None
    _rejected: Mapping[Source, list[bytes]] = {}
    # The fill whose loader is running, and in which thread; then the last one that ended, and its step.
    _loading: tuple[Fill, int] | None = None
    _loaded: tuple[Fill, Step] | None = None

    def __init__(
        self,
        runtime: Runtime,
        audit: Audit,
        written: Collection[str] | None = None,
        timeout: float | None = None,
    ) -> None:
        """`written` is the slots that the caller's transaction changed; with it, nothing is filled."""
        self.runtime = runtime
        self.written = written
        self.timeout = timeout
        self.began = monotonic()
        self.tier = MEMORY
        self._audit = audit
        self._validation = ReadValidation()

    def get(self, source: Source, keys: Sequence[str], load: Loader) -> dict[str, Value]:
        """Return the values of those keys that exist."""
        return self.get_many([(source, keys, load)])[0]

    def get_many(self, reads: Sequence[tuple[Source, Sequence[str], Loader]]) -> list[dict[str, Value]]:
        """As `get` for several sources, in one round trip that also confirms the earlier steps."""
        results, wants = [], []
        if (receipts := self.runtime.receipts).waiting:
            needed = (reads[0][0], *reads[0][1]) if self.is_one_slot else None
            if needed is None or receipts.is_waiting_for(needed):
                receipts.collect()
        for source, keys, load in reads:
            found: dict[str, Value] = {}
            results.append(found)
            if self.written:
                self._refuse_written([*source.generations, *(source.slot(key) for key in keys)])
            self._validation.parts += len(keys)
            missed = self._from_prefill(source, keys, found) if self._loaded else keys
            missed = self._from_memory(source, missed, found)
            if missed and source.fleet_name:
                self.runtime.heat.note(source, missed)
                if self.may_lag:
                    missed = self._from_replica(source, missed, found)
            if missed:
                wants.append(Want(source, missed, load, found, list(self._rejected.get(source, ()))))
        if wants:
            self._from_redis(wants)
        return results

    def prefill(self, source: Source, values: Mapping[str, Value], checked: bool = False) -> None:
        """In a loader, hand over other values of its SELECT, to be stored where no write overtook them.

        `checked` says that every reader checks these values by itself, so an outdated one does no harm.
        """
        loading = self._loading
        if loading and loading[1] == threading.get_ident():
            loading[0].prefill(source, values, checked)

    def holds(self, source: Source, key: str) -> bool:
        """Return whether a slot's value is in memory, so that there is no use in prefilling it."""
        entry = self.runtime.local.entries.get((source, key))
        return entry is not None and entry.expires > self.began

    def skip_validation(self) -> None:
        """The caller checks what was read so far by itself, so `confirm` need not."""
        self._skipped, self._validation = self._validation, ReadValidation()

    def reject(self, source: Source, keys: Sequence[str]) -> None:
        """Begin again, and take the values that were read for these keys as misses."""
        fills = self._validation.fills(source, keys)
        if self._skipped:
            fills += self._skipped.fills(source, keys)
        for key in keys:
            self.runtime.local.drop((source, key))
        self._rejected, self._loaded = {source: fills}, None
        self.skip_validation()

    def fill(self, source: Source, keys: Sequence[str], load: Loader, mode: Mode = "fill") -> int:
        """Fill the slots that nobody else is filling or writing. Returns how many are cached."""
        runtime = self.runtime
        (answer,) = ask(runtime, self._audit, [SlotRead(source, keys, mode, cap=NO_VALUES)])
        values = answer.reply.values
        cached = sum(
            type(state) is bytes and hold != REFRESH_DUE
            for state, hold in zip(values[::3], values[2::3], strict=True)
        )
        fill = Fill(runtime, self._audit, answer, answer.granted(), self.timeout)
        if fill.keys:
            self._run(fill, load, store_all=True)
            if (
                mode == "refresh" and not source.policy.triggers
            ):  # only this tells holders of an outside write
                names = [source.slot(key) for key in fill.keys]
                runtime.log.post(names, {})
                runtime.local.revoke(names)
        return cached + fill.count

    def confirm(self) -> None:
        """Raise unless all the values were current together."""
        if self._validation.parts > 1:
            self._validation.confirm(self.runtime, self._audit)

    def remember(self, key: Hashable, kept: Kept) -> None:
        """After `confirm`, keep what was made of the values for `LocalTier.recall`, if all are held."""
        steps = self._validation.steps
        if not steps or self._has_lagged:
            return
        until = math.inf
        slots: list[str] = []
        parts: list[Part] = []
        for step in steps:
            until = min(until, step.held_until)
            slots += step.slots
            parts += [(step.source, each) for each in step.fills]
        if until > self.began:
            entry = LocalEntry(kept, size_of(kept.values), frozenset(slots), until, self._audit, parts)
            held = filter(None, map(self.runtime.local.entries.get, parts))
            entry.asked = min([each.asked for each in held], default=entry.asked)
            self.runtime.local.keep(key, entry, min([step.version for step in steps]))

    def _refuse_written(self, names: Collection[str]) -> None:
        if self.written and any(name in self.written for name in names):
            raise Bypass(Reason.WRITTEN)

    def _from_prefill(self, source: Source, keys: Sequence[str], found: dict[str, Value]) -> Sequence[str]:
        assert self._loaded is not None
        fill, loaded = self._loaded
        values = fill.prefilled[source].values if source in fill.prefilled else {}
        if not (prefilled := [key for key in keys if key in values]):
            return keys
        found.update((key, unshared(values[key])) for key in prefilled)
        if source.fleet_name:
            self.runtime.heat.note(source, prefilled)
        step, validation = fill.step(source, prefilled), self._validation
        step.current_at = loaded
        if not validation.steps:  # the step of the SELECT was skipped, and this one stands for it
            validation.add(step, True, self.began)
            self._loaded = fill, step
        else:
            validation.steps.append(step)
        return [key for key in keys if key not in values]

    def _from_memory(self, source: Source, keys: Sequence[str], found: dict[str, Value]) -> Sequence[str]:
        local, validation = self.runtime.local, self._validation
        missed: list[str] = []
        step = None
        for key in keys:
            version = local.version
            if (source, key) not in local.entries or not (
                entry := local.recall((source, key)) or self.runtime.lease.recall((source, key))
            ):
                missed.append(key)
                continue
            if values := entry.value.unshared():
                found[key] = values[0]
            else:
                self._note_sentinel(source)
            if step is None:
                validation.steps.append(step := Step(source, {}, [], math.inf, version))
            step.fills[key] = entry.fill
            step.slots += entry.slots
            step.held_until = min(step.held_until, entry.expires)
            if entry.created > validation.instant_after:
                validation.instant = None
        return missed

    def _note_sentinel(self, source: Source) -> None:
        self._refuse_written(source.absence)
        self.runtime.stats.counts[source.label, "sentinel"] += 1

    def _from_replica(self, source: Source, keys: Sequence[str], found: dict[str, Value]) -> Sequence[str]:
        rows, as_of = read_replica(self.runtime, self._audit, source, keys)
        self.began, self.tier, self._has_lagged = min(self.began, as_of), self.tier or REDIS, True
        found.update(rows)
        return [key for key in keys if key not in rows]

    def _from_redis(self, wants: list[Want]) -> None:
        self.tier = self.tier or REDIS
        may_fill = self.written is None
        read = RedisRead(
            self.runtime,
            self._audit,
            self._validation,
            may_fill,
            self.timeout,
            self._load,
            self._note_sentinel,
        )
        if wants := [want for want in wants if want.source.policy.copies == 1 or not read.from_copy(want)]:
            read.run(wants)

    def _run(self, fill: Fill, load: Loader, store_all: bool = False) -> None:
        outer, self._loading = self._loading, (fill, threading.get_ident())
        try:
            fill.run(load, store_all)
        finally:
            self._loading = outer

    def _load(self, want: Want, fill: Fill) -> None:
        began, fill.is_awaited = monotonic(), not self.is_one_slot
        self._run(fill, want.load)
        self.tier = DATABASE
        if fill.refused:
            raise Bypass(Reason.UNCACHEABLE_VALUE)
        want.found.update(fill.values)
        step = fill.step(fill.source, fill.keys)
        self._validation.add(step, True, began)
        if fill.prefilled:
            self._loaded = (fill, step)
