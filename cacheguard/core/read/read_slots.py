"""One read of slots together with their generations, under the audit's trust."""

from collections.abc import Collection, Sequence
from time import monotonic
from typing import Any

from msgspec import Struct

from cacheguard.core.audit import Audit
from cacheguard.core.errors import Contended
from cacheguard.core.local.tier import LEASE_USED, LocalEntry
from cacheguard.core.runtime import Runtime
from cacheguard.core.slots.commands import REASONS, Mode
from cacheguard.core.slots.source import SENTINEL, Source

# A leased generation is used to stamp other reads while it has this long to run.
GENERATION_MARGIN = 0.7


class Answer(Struct):
    # Empty if Redis was not asked.
    token: str
    asked: float
    # How often the fill_notifier had rung by then.
    rings: int
    stamp: Sequence[str]
    # Until when this process holds leases on all of the generations.
    leased_until: float
    # The copies that the generations were taken from, if Redis was not asked for them.
    held: Sequence[LocalEntry]
    # Three for each key: see lua/read.lua.
    replies: list[Any]


def ask(
    runtime: Runtime,
    audit: Audit,
    source: Source,
    generations: Sequence[str],
    keys: Sequence[str] = (),
    kinds: Sequence[str] = (),
    mode: Mode = "peek",
) -> Answer:
    """Read slots, and their generations in the same round trip unless this process holds them."""
    asked, rings = monotonic(), runtime.fill_notifier.rings
    held, stamp, leased_until = [], [], asked + 1
    for name in generations:
        copy = runtime.local.copies.get((None, name))
        if copy is None or (expires := copy.expires) < asked + GENERATION_MARGIN:
            break
        copy.hits += 1
        held.append(copy)
        stamp.append(copy.value)
        leased_until = min(leased_until, expires)
    all_held = len(held) == len(generations)
    if all_held and not keys:
        return Answer("", asked, rings, stamp, leased_until, held, [])
    audit.used = asked
    if asked >= audit.trusted_until:
        runtime.heartbeat.require(audit, asked)
    slots, token, prefix = runtime.slots, runtime.slots.new_token(), source.prefix
    names = [prefix + key for key in keys]
    if all_held:
        replies = slots.read(source, names, kinds, token, mode, "".join(stamp))
        return Answer(token, asked, rings, stamp, leased_until, held, replies)
    asking = _generation_kinds(runtime, source, generations, kinds)
    sharded = runtime.link.topology.sharded
    if sharded:
        replies = slots.read(source, generations, asking, token, mode)
    else:
        replies = slots.read(source, [*generations, *names], [*asking, *kinds], token, mode)
    stamp, leased_until = _take_generations(runtime, generations, replies, asked)
    if sharded and names:
        replies += slots.read(source, names, kinds, token, mode, "".join(stamp))
    return Answer(token, asked, rings, stamp, leased_until, (), replies[3 * len(generations) :])


def worth_leasing(runtime: Runtime, source: Source, keys: Sequence[str]) -> Collection[str]:
    """Count these reads, and return the keys to ask a lease for."""
    heat = runtime.heat
    often = {key for key in keys if heat.note((source, key)) or heat.is_hot(source, key)}
    return often if often and source.policy.local and monotonic() < runtime.listener.alive_until else ()


def sentinel_now(runtime: Runtime, audit: Audit, source: Source) -> bytes:
    """What says, at this moment, that a key does not exist."""
    if not source.absence:
        return SENTINEL
    return SENTINEL + " ".join(ask(runtime, audit, source, source.absence).stamp).encode()


def _generation_kinds(
    runtime: Runtime, source: Source, generations: Sequence[str], kinds: Sequence[str]
) -> list[str]:
    often = [runtime.heat.note((None, name)) for name in generations]
    wanted = all(often) or any(kind[0] == "V" for kind in kinds)
    leased = wanted and source.policy.local and monotonic() < runtime.listener.alive_until
    return ["G" if leased else "g"] * len(generations)


def _take_generations(
    runtime: Runtime, names: Sequence[str], replies: list[Any], asked: float
) -> tuple[list[str], float]:
    stamp, leased_until, parts = [], asked + 1, iter(replies)
    for name, fill, value, lease in zip(names, parts, parts, parts, strict=False):
        if type(fill) is int:
            raise Contended(REASONS[fill])
        stamp.append(value.decode())
        expires = asked + lease / 1000 * LEASE_USED if lease else 0.0
        if lease:
            runtime.local.keep((None, name), LocalEntry(stamp[-1], fill, (name,)), asked, expires, hot=True)
        leased_until = min(leased_until, expires)
    return stamp, leased_until
