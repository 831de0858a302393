"""The read-through algorithm: memory, then Redis, then the loader under the fill token."""

import math
import threading
from collections.abc import Collection, Hashable, Mapping, Sequence
from functools import partial
from time import monotonic

from msgspec import Struct

from cacheguard.core.audit import Audit
from cacheguard.core.errors import Bypass, Contended, CoreReason
from cacheguard.core.hotkeys import copies
from cacheguard.core.local.sizes import unshared
from cacheguard.core.local.tier import LocalEntry
from cacheguard.core.read.fill import MAX_READ_BYTES, Fill
from cacheguard.core.read.read_slots import Answer, ask, end_of_hold, hold_length, keep
from cacheguard.core.read.replicas import read_replica
from cacheguard.core.read.validation import ReadValidation, Step
from cacheguard.core.runtime import Runtime
from cacheguard.core.slots.commands import NO_VALUES, REFRESH_DUE, Mode, Request, State
from cacheguard.core.slots.source import SENTINEL, UNCACHEABLE, CodecError, Loader, Source, Value

MEMORY, REDIS, DATABASE = range(3)

# A waiter stops queueing for the fill token once this many fills have stored nothing.
FUTILE_FILLS = 2
# A slot is read again at once if its value was too large to send unasked, or does not decode.
MAX_ASKS = 3

_REASONS: dict[int, CoreReason] = {
    State.LOCKED: CoreReason.WRITE_LOCK,
    State.OVERRUN: CoreReason.SLOW_REBUILD,
    State.FULL: CoreReason.REDIS_FULL,
}


class _Want(Struct):
    """The keys of one source that are yet to be answered."""

    source: Source
    keys: Sequence[str]
    load: Loader
    found: dict[str, Value]
    ignored: list[bytes]
    # The fills of others that were waited for, and whether that is all that the keys lack.
    awaited: set[bytes] = set()
    is_waiting: bool = False
    # Whether the values' sizes are known to fit the read's limit.
    is_measured: bool = False


class ReadThrough:
    """One call's reads. It may take several steps, and `confirm` shows that they held at one moment."""

    # Whether a replica may answer. `began` then moves back to when its rows were last known to be current.
    may_lag = False
    _has_lagged = False
    _bytes = 0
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
        for source, keys, load in reads:
            found: dict[str, Value] = {}
            results.append(found)
            if self.written:
                self._refuse_written([*source.generations, *(source.prefix + key for key in keys)])
            self._validation.parts += len(keys)
            missed = self._from_offer(source, keys, found) if self._loaded else keys
            missed = self._from_memory(source, missed, found)
            if missed and source.fleet_name:
                self.runtime.heat.note(source, missed)
                if self.may_lag:
                    missed = self._from_replica(source, missed, found)
            if missed:
                self.tier = self.tier or REDIS
                want = _Want(source, missed, load, found, list(self._rejected.get(source, ())))
                if not (source.policy.copies > 1 and self._from_copy(want)):
                    wants.append(want)
        if wants:
            self._from_redis(wants)
        return results

    def offer(self, source: Source, values: Mapping[str, Value], checked: bool = False) -> None:
        """In a loader: hand over other values that its SELECT read, to be stored where no write overtook them.

        `checked` says that every reader checks these values by itself, so an outdated one does no harm.
        """
        loading = self._loading
        if loading and loading[1] == threading.get_ident():
            loading[0].offer(source, values, checked)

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
        (answer,) = ask(runtime, self._audit, [Request(source, keys, mode, cap=NO_VALUES)])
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
                names = [source.prefix + key for key in fill.keys]
                runtime.log.post(names, {})
                runtime.local.revoke(names)
        return cached + fill.count

    def confirm(self) -> None:
        """Raise unless all the values were current together."""
        if self._validation.parts > 1:
            self._validation.confirm(self.runtime, self._audit)

    def remember(self, key: Hashable, value: object, size: int, until: float = math.inf) -> None:
        """After `confirm`, keep what was made of the values for `LocalTier.recall`, if all of them are held."""
        steps = self._validation.steps
        if not steps or self._has_lagged:
            return
        expires = min(until, *(step.held_until for step in steps))
        if expires > self.began:
            slots = frozenset(slot for step in steps for slot in step.slots)
            counted = [step for step in steps if step.source.fleet_name or step.source.is_result]
            parts = [(step.source, each) for step in counted for each in step.fills]
            entry = LocalEntry(value, size, slots, expires, self._audit, parts)
            self.runtime.local.keep(key, entry, min(step.version for step in steps))

    def _refuse_written(self, names: Collection[str]) -> None:
        if self.written and any(name in self.written for name in names):
            raise Bypass(CoreReason.WRITTEN)

    def _from_offer(self, source: Source, keys: Sequence[str], found: dict[str, Value]) -> Sequence[str]:
        assert self._loaded is not None
        fill, loaded = self._loaded
        values = fill.offered[source].values if source in fill.offered else {}
        if not (offered := [key for key in keys if key in values]):
            return keys
        found.update((key, unshared(values[key])) for key in offered)
        if source.fleet_name:
            self.runtime.heat.note(source, offered)
        step, validation = fill.step(source, offered), self._validation
        step.current_at = loaded
        if not validation.steps:  # the step of the SELECT was skipped, and this one stands for it
            validation.add(step, True, self.began)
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
            if entry.value is None:
                self._note_sentinel(source)
            else:
                found[key] = unshared(entry.value)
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

    def _from_copy(self, want: _Want) -> bool:
        runtime, source, key = self.runtime, want.source, want.keys[0]
        if len(want.keys) > 1 or not runtime.heat.is_hot(source, key):
            return False
        number, copy = copies.pick(runtime.link, source, key)
        hold = hold_length(runtime, source, self.began)
        (answer,) = ask(runtime, self._audit, [Request(copy, [key], "fill", hold)])
        if answer.granted():
            known = {name: value for name, (value, _) in answer.generations.items()}
            copies.seed(runtime.slots, source, key, number, answer.token, known)
            return False
        return not self._take(want, answer, ())

    def _from_redis(self, wants: list[_Want]) -> None:
        """Read until each slot is a hit or this caller has filled it."""
        runtime, first = self.runtime, wants[0].source
        for _ in runtime.fill_notifier.turns(first.policy.wait):
            for _ in range(MAX_ASKS):
                self._attempt(wants)
                wants = [want for want in wants if want.keys]
                if all(want.is_waiting for want in wants):
                    break
            else:
                raise Contended(CoreReason.CONCURRENT_WRITE)
            if not wants:
                return
            if any(len(want.awaited) > FUTILE_FILLS for want in wants):
                break
            runtime.stats.counts[wants[0].source.label, "fill_wait"] += 1
        raise Contended(CoreReason.SLOW_REBUILD)

    def _attempt(self, wants: list[_Want]) -> None:
        """Make one round trip, and fill the slots whose tokens it brought."""
        runtime, validation = self.runtime, self._validation
        mode: Mode = "fill" if self.written is None else "peek"
        count = sum(len(want.keys) for want in wants)
        cap = MAX_READ_BYTES // count if count > 1 else 0
        requests = [
            Request(
                want.source,
                want.keys,
                mode,
                hold_length(runtime, want.source, self.began),
                0 if want.is_measured else cap,
                want.ignored,
            )
            for want in wants
        ]
        checks = self._checks(requests) if validation.steps or len(wants) > 1 else []
        answers = ask(runtime, self._audit, requests + checks)
        fills = {
            at: Fill(runtime, self._audit, answer, granted, self.timeout)
            for at, answer in enumerate(answers[: len(wants)])
            if (granted := answer.granted())
        }
        try:
            due = {at for at, fill in fills.items() if self._is_background(fill, answers[at])}
            for at, (want, answer) in enumerate(zip(wants, answers, strict=False)):
                reloaded = fills[at].keys if at in fills and at not in due else ()
                self._sort_out(want, self._take(want, answer, reloaded))
            if checks:
                self._note_checks(answers[len(wants) :], answers[len(wants) - 1])
            for at, fill in list(fills.items()):
                if at not in due:
                    self._load(wants[at], fill)
                elif runtime.workers.submit(partial(fill.run, wants[at].load)):
                    del fills[at]
        finally:
            for fill in fills.values():
                fill.end()

    def _is_background(self, fill: Fill, answer: Answer) -> bool:
        """Return whether all that was granted is the refresh of values that can be served meanwhile."""
        values, source = answer.reply.values, fill.source
        if not source.background or State.FILL in values[::3]:
            return False
        for payload, hold in zip(values[1::3], values[2::3], strict=True):
            if hold == REFRESH_DUE and not payload.startswith(SENTINEL):
                try:
                    source.decode(payload)
                except CodecError:
                    return False
        return True

    def _checks(self, requests: list[Request]) -> list[Request]:
        """Return the requests that, run after these, would show that the last was read at a common moment."""
        local = self.runtime.local
        if not self.runtime.slots.is_in_order(requests):
            return []
        is_leased = monotonic() < local.leased_until
        unheld = [request for request in requests[:-1] if not (request.hold and is_leased)]
        checks = [step.check() for step in self._validation.unheld(local)]
        checks += [Request(request.source, request.keys, cap=NO_VALUES) for request in unheld]
        return checks if self.runtime.slots.is_in_order(checks) else []

    def _note_checks(self, checks: list[Answer], last: Answer) -> None:
        validation = self._validation
        instant = validation.instant
        if (
            instant is None
            or instant.source is not last.request.source
            or validation.instant_after != last.asked
        ):
            return
        seen = {
            (check.request.source, key): fill
            for check in checks
            for key, fill in zip(check.request.keys, check.reply.values[::3], strict=True)
        }
        for step in validation.steps:
            if all(seen.get((step.source, key)) == fill for key, fill in step.fills.items()):
                step.current_at = instant

    def _take(
        self, want: _Want, answer: Answer, reloaded: Collection[str]
    ) -> dict[str, tuple[int, bytes | int]]:
        """Put the hits in `want.found`. Returns the state of each other key, with its detail."""
        source, origin, asked = want.source, answer.request.source, answer.asked
        others: dict[str, tuple[int, bytes | int]] = {}
        fills: dict[str, bytes] = {}
        slots, held_until = list(source.generations), math.inf
        parts = iter(answer.reply.values)
        for key, fill, payload, hold in zip(want.keys, parts, parts, parts, strict=False):
            if key in reloaded:
                continue
            if type(fill) is int:
                others[key] = (fill, payload)
                continue
            self._bytes += len(payload)
            value, generations = None, source.generations
            if payload.startswith(SENTINEL):
                self._note_sentinel(source)
                generations += source.absence
                slots += source.absence
            else:
                try:
                    value = source.decode(payload)
                except CodecError:
                    others[key] = (State.ABSENT if payload == UNCACHEABLE else 0, fill)
                    continue
            fills[key] = fill
            names = {source.prefix + key, origin.prefix + key}
            slots += names
            expires = min(end_of_hold(asked, hold), answer.held_until(generations)) if hold > 0 else 0.0
            held_until = min(held_until, expires)
            if expires:
                depends = (*names, *generations)
                keep(self.runtime, self._audit, source, key, value, fill, depends, expires, answer.version)
            if value is not None:
                want.found[key] = unshared(value) if expires else value
        if fills:
            step = Step(origin, fills, slots, held_until, answer.version, tuple(answer.request.known))
            self._validation.add(step, answer.reply.is_atomic, asked)
            if source.is_result:
                self.runtime.heat.note(source, fills)
        return others

    def _sort_out(self, want: _Want, others: dict[str, tuple[int, bytes | int]]) -> None:
        """Raise if some key can't be answered, and otherwise leave in `want` those to ask for again."""
        want.keys, want.is_waiting = list(others), True
        large, filling = 0, b""
        for state, detail in others.values():
            if state in _REASONS:
                raise Contended(_REASONS[state])
            if state == State.ABSENT:
                raise Bypass(CoreReason.UNCACHEABLE_VALUE if self.written is None else CoreReason.HAS_WRITTEN)
            if isinstance(detail, int):
                large += detail
                want.is_waiting, want.is_measured = False, True
            elif state == State.FILLING:
                filling = filling or detail
            else:
                want.ignored.append(detail)
                want.is_waiting = False
        if filling:
            want.awaited.add(filling)
        if large and self._bytes + large > MAX_READ_BYTES:
            raise Bypass(CoreReason.TOO_MANY_BYTES)

    def _run(self, fill: Fill, load: Loader, store_all: bool = False) -> None:
        outer, self._loading = self._loading, (fill, threading.get_ident())
        try:
            fill.run(load, store_all)
        finally:
            self._loading = outer

    def _load(self, want: _Want, fill: Fill) -> None:
        began = monotonic()
        self._run(fill, want.load)
        self.tier = DATABASE
        if fill.refused:
            raise Bypass(CoreReason.UNCACHEABLE_VALUE)
        want.found.update(fill.values)
        step = fill.step(fill.source, fill.keys)
        self._validation.add(step, True, began)
        if fill.offered:
            self._loaded = (fill, step)
