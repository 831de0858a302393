"""One read of slots together with their generations, under the audit's trust."""

import math
from collections.abc import Sequence

from msgspec import Struct

from cacheguard.core.audit import Audit
from cacheguard.core.clock import monotonic
from cacheguard.core.local.sizes import is_immutable, size_of, unshared
from cacheguard.core.local.tier import LocalEntry, LocalTier
from cacheguard.core.runtime import Runtime
from cacheguard.core.slots.commands import REFRESH_DUE, Reply, SlotRead, State
from cacheguard.core.slots.source import Source, Value

# A hold is counted from before it was asked for, and only this share is used: clocks drift.
HOLD_USED = 0.95
# A held generation stamps other reads for this long, and is then read with them again. That extends its
# hold, which bounds theirs, and brings the processes back to one value if Redis has evicted it.
GENERATION_REUSE = 10.0
# The reuse also ends after this share of a hold. Otherwise all that a young process reads, whose holds are
# short but growing, would leave its memory together with the generation's first hold.
REUSED_SHARE = 0.01


class StampedReply(Struct):
    request: SlotRead
    reply: Reply
    token: str
    asked: float
    # The local tier's version before the read.
    version: int
    # The value of each generation, and until when this process holds it.
    generations: dict[str, tuple[str, float]]

    def stamp(self, source: Source) -> list[str]:
        return [self.generations[name][0] for name in source.generations]

    def sentinel(self, key: str) -> bytes:
        """Return the missing-row marker, stamped with this read's generations, or b"" if one was locked."""
        absence, generations = self.request.source.absence, self.generations
        if any(name not in generations for name in absence):
            return b""
        return self.request.source.sentinel(key, " ".join(generations[name][0] for name in absence))

    def held_until(self, generations: Sequence[str]) -> float:
        return min([self.generations[name][1] for name in generations], default=math.inf)

    def granted(self) -> list[str]:
        """Return the keys whose fill token the caller now holds."""
        values = self.reply.values
        if State.FILL not in values and REFRESH_DUE not in values:
            return []
        return [
            key
            for key, state, hold in zip(self.request.keys, values[::3], values[2::3], strict=True)
            if hold == REFRESH_DUE or (type(state) is int and state == State.FILL)
        ]


class Kept(Struct):
    """An answer in the local tier. That of one slot is its value, or nothing for its sentinel."""

    values: Sequence[Value]
    # Whether no part of them can be changed, so that callers may share them.
    is_immutable: bool = True
    # What else the caller has to know to use them.
    conditions: Value = ()

    def unshared(self) -> Sequence[Value]:
        return self.values if self.is_immutable else list(map(unshared, self.values))


def hold_length(runtime: Runtime, source: Source, now: float) -> int:
    """Return for how many milliseconds to ask to hold a source's values."""
    return runtime.lease.hold_length(now) if source.policy.local and runtime.may_hold() else 0


def end_of_hold(asked: float, length: int) -> float:
    return asked + length * (HOLD_USED / 1000) if length > 0 else 0.0


def ask(runtime: Runtime, audit: Audit, requests: Sequence[SlotRead]) -> list[StampedReply]:
    """Read slots. A request that asks to hold them leaves out the generations that this process holds."""
    audit.used = asked = monotonic()
    if asked >= audit.trusted_until:
        runtime.heartbeat.require(audit, asked)
        asked = monotonic()
    local, token = runtime.local, runtime.slots.new_token()
    version = local.version
    held = [_offer_generations(local, request, asked) if request.hold else {} for request in requests]
    answers = []
    for request, own, reply in zip(requests, held, runtime.slots.read(requests, token), strict=True):
        generations = {name: own[name] for name in request.known}
        for name, (value, length) in reply.generations.items():
            if name in request.known:
                continue
            if request.unconfirmed.get(name) == value:
                generations[name] = own[name]
                continue
            generations[name] = (value, expires := end_of_hold(asked, length))
            if expires:
                entry = LocalEntry(value, 0, frozenset((name,)), expires, audit)
                entry.asked = asked
                local.keep((None, name), entry, version)
        answers.append(StampedReply(request, reply, token, asked, version, generations))
    return answers


def _offer_generations(local: LocalTier, request: SlotRead, now: float) -> dict[str, tuple[str, float]]:
    """Add the generations that this process holds to the request. Return each one's value and expiry."""
    held, read_after = {}, now - min(GENERATION_REUSE, request.hold * (REUSED_SHARE / 1000))
    for name in request.generations:
        entry = local.entries.get((None, name))
        if entry is not None and entry.created > read_after and now < (expires := entry.expires):
            held[name] = (entry.value, expires)
            offered = request.known if local.recall((None, name), now) is entry else request.unconfirmed
            offered[name] = entry.value
    return held


def keep(
    runtime: Runtime,
    audit: Audit,
    source: Source,
    key: str,
    value: Value | None,
    fill: bytes,
    slots: Sequence[str],
    expires: float,
    answer: StampedReply,
    created: float = 0.0,
) -> None:
    """Keep one slot's value in memory, or None for its sentinel. `created` is when it was stored."""
    part = (source, key)
    kept = Kept(()) if value is None else Kept((value,), is_immutable(value))
    entry = LocalEntry(kept, size_of(value), frozenset(slots), expires, audit, (part,), fill)
    entry.asked, entry.created = created or answer.asked, created or entry.created
    runtime.local.keep(part, entry, answer.version)
