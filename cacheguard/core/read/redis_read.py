"""The part of a read that memory could not answer: ask Redis, then fill the slots or wait for who does."""

import math
from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import repeat

from msgspec import Struct

from cacheguard.core.audit import Audit
from cacheguard.core.clock import monotonic
from cacheguard.core.errors import Bypass, Contended
from cacheguard.core.hotkeys import copies
from cacheguard.core.local.sizes import unshared
from cacheguard.core.read.fill import MAX_READ_BYTES, Fill
from cacheguard.core.read.read_slots import StampedReply, ask, end_of_hold, hold_length, keep
from cacheguard.core.read.validation import ReadValidation, Step
from cacheguard.core.runtime import Runtime
from cacheguard.core.slots.commands import NO_VALUES, REFRESH_DUE, Mode, SlotRead, State
from cacheguard.core.slots.source import SENTINEL, UNCACHEABLE, CodecError, Loader, Source, Value
from cacheguard.reasons import Reason

# A waiter stops queueing for the fill token once this many fills have stored nothing.
FUTILE_FILLS = 2
# A slot is read again at once if its value was too large to send unasked, or does not decode.
MAX_ASKS = 3
# Holding more rows than this costs more than another round trip would, so it waits for their second read.
HELD_AT_ONCE = 10

_REASONS: dict[int, Reason] = {
    State.LOCKED: Reason.WRITE_LOCK,
    State.OVERRUN: Reason.SLOW_REBUILD,
    State.FULL: Reason.REDIS_FULL,
}


class Want(Struct):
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


class RedisRead:
    def __init__(
        self,
        runtime: Runtime,
        audit: Audit,
        validation: ReadValidation,
        may_fill: bool,
        timeout: float | None,
        load: Callable[[Want, Fill], None],
        note_sentinel: Callable[[Source], None],
    ) -> None:
        """`load` runs a fill that the caller has to wait for. `note_sentinel` may refuse one by raising."""
        self._runtime = runtime
        self._audit = audit
        self._validation = validation
        self._may_fill = may_fill
        self._timeout = timeout
        self._load = load
        self._note_sentinel = note_sentinel
        self._bytes = 0

    def from_copy(self, want: Want) -> bool:
        """Try one of a hot row's copies, and return whether it answered."""
        runtime, source, key = self._runtime, want.source, want.keys[0]
        if len(want.keys) > 1 or not runtime.heat.is_hot(source, key):
            return False
        number, copy = copies.pick(runtime.link, source, key)
        hold = hold_length(runtime, source, monotonic())
        (answer,) = ask(runtime, self._audit, [SlotRead(copy, [key], "fill", hold)])
        if answer.granted():
            known = {name: value for name, (value, _) in answer.generations.items()}
            copies.seed(runtime.slots, source, key, number, answer.token, known)
            return False
        return not self._take(want, answer, ())

    def run(self, wants: list[Want]) -> None:
        """Read until each slot is a hit or this caller has filled it."""
        runtime, first = self._runtime, wants[0].source
        for _ in runtime.fill_notifier.turns(first.policy.wait):
            for _ in range(MAX_ASKS):
                self._attempt(wants)
                if not (wants := [want for want in wants if want.keys]):
                    return
                if all(want.is_waiting for want in wants):
                    break
            else:
                raise Contended(Reason.CONCURRENT_WRITE)
            if any(len(want.awaited) > FUTILE_FILLS for want in wants):
                break
            runtime.stats.counts[wants[0].source.label, "fill_wait"] += 1
        raise Contended(Reason.SLOW_REBUILD)

    def _attempt(self, wants: list[Want]) -> None:
        """Make one round trip, and fill the slots whose tokens it brought."""
        runtime, validation = self._runtime, self._validation
        mode: Mode = "fill" if self._may_fill else "peek"
        count = sum([len(want.keys) for want in wants])
        cap = MAX_READ_BYTES // count if count > 1 else 0
        requests = [
            SlotRead(
                want.source,
                want.keys,
                mode,
                self._hold_length(want),
                0 if want.is_measured else cap,
                want.ignored,
                earned=runtime.local.take_last_reads((want.source, want.keys[0])) if count == 1 else 0,
            )
            for want in wants
        ]
        checks = self._checks(requests) if validation.steps or len(wants) > 1 else []
        answers = ask(runtime, self._audit, requests + checks)
        fills = {
            at: Fill(runtime, self._audit, answer, granted, self._timeout)
            for at, answer in enumerate(answers[: len(wants)])
            if (granted := answer.granted())
        }
        try:
            due = (
                [at for at, fill in fills.items() if self._is_background(fill, answers[at])] if fills else ()
            )
            for at, (want, answer) in enumerate(zip(wants, answers, strict=False)):
                reloaded = set(fills[at].keys) if at in fills and at not in due else ()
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

    def _hold_length(self, want: Want) -> int:
        runtime, source = self._runtime, want.source
        # Rows that an earlier step has led to, such as a cached result's, have been read before.
        is_batch = len(want.keys) > HELD_AT_ONCE and not self._validation.steps
        if is_batch and not runtime.local.come_again(zip(repeat(source), want.keys)):
            return 0
        return hold_length(runtime, source, monotonic())

    def _is_background(self, fill: Fill, answer: StampedReply) -> bool:
        """Return whether all that was granted is the refresh of values that can be served meanwhile."""
        values, source = answer.reply.values, fill.source
        if not source.background or State.FILL in values[::3]:
            return False
        for key, payload, hold in zip(answer.request.keys, values[1::3], values[2::3], strict=True):
            if hold == REFRESH_DUE and not payload.startswith(SENTINEL):
                try:
                    source.unpack(key, payload)
                except CodecError:
                    return False
        return True

    def _checks(self, requests: list[SlotRead]) -> list[SlotRead]:
        """Return the requests that, run after these, would show that the last was read at a common moment."""
        local = self._runtime.local
        if not self._runtime.slots.is_in_order(requests):
            return []
        is_leased = monotonic() < local.leased_until
        unheld = [request for request in requests[:-1] if not (request.hold and is_leased)]
        checks = [step.check() for step in self._validation.unheld(local)]
        checks += [SlotRead(request.source, request.keys, cap=NO_VALUES) for request in unheld]
        return checks if self._runtime.slots.is_in_order(checks) else []

    def _note_checks(self, checks: list[StampedReply], last: StampedReply) -> None:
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
        self, want: Want, answer: StampedReply, reloaded: Collection[str]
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
                    value = source.unpack(key, payload)
                except CodecError:
                    others[key] = (State.ABSENT if payload == UNCACHEABLE else 0, fill)
                    continue
            fills[key] = fill
            names = {source.slot(key), origin.slot(key)}
            slots += names
            expires = min(end_of_hold(asked, hold), answer.held_until(generations)) if hold > 0 else 0.0
            held_until = min(held_until, expires)
            if expires:
                depends = (*names, *generations)
                keep(self._runtime, self._audit, source, key, value, fill, depends, expires, answer)
            if value is not None:
                want.found[key] = unshared(value) if expires else value
        if fills:
            step = Step(origin, fills, slots, held_until, answer.version, tuple(answer.request.known))
            self._validation.add(step, answer.reply.is_atomic, asked)
            self._runtime.quotas.note_hits(source, fills)
        return others

    def _sort_out(self, want: Want, others: dict[str, tuple[int, bytes | int]]) -> None:
        """Raise if some key can't be answered, and otherwise leave in `want` those to ask for again."""
        want.keys, want.is_waiting = list(others), True
        large, filling = 0, b""
        for state, detail in others.values():
            if state in _REASONS:
                raise Contended(_REASONS[state])
            if state == State.DORMANT:
                raise Bypass(Reason.DORMANT)
            if state == State.ABSENT:
                raise Bypass(Reason.UNCACHEABLE_VALUE if self._may_fill else Reason.HAS_WRITTEN)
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
            raise Bypass(Reason.TOO_MANY_BYTES)
