"""Spreads a hot row over keys on different shards.

A copy holds a read lease on the row's own slot and lives no longer than that lease. So a writer learns
of the copies from the slot that it locks anyway, whatever its own policy says.
"""

from dataclasses import replace

from cacheguard.core.rng import choice
from cacheguard.core.runtime import Runtime
from cacheguard.core.slots.commands import copy_prefix
from cacheguard.core.slots.source import Source

CANDIDATES = 48


def pick(runtime: Runtime, source: Source, key: str) -> tuple[int, Source]:
    """One of the row's copies, at random: its number, and the source to read it by."""
    number = choice(_spread(runtime, source.prefix + key, source.policy.copies))
    if number not in source.copies:
        source.copies[number] = replace(source, prefix=copy_prefix(number) + source.prefix)
    return number, source.copies[number]


def _spread(runtime: Runtime, name: str, count: int) -> list[int]:
    """The first numbers whose keys lie on different shards, and then any others."""
    link = runtime.link
    with link.guarded():
        shards = min(count, len(link.topology.primaries()))
        by_shard: dict[object, int] = {}
        for number in range(CANDIDATES):
            by_shard.setdefault(link.topology.node_for(link.key(copy_prefix(number) + name)), number)
            if len(by_shard) == shards:
                break
    return list(dict.fromkeys([*by_shard.values(), *range(count)]))[:count]


def seed(runtime: Runtime, source: Source, key: str, number: int, token: str, stamp: str) -> None:
    """Fill a copy, whose token the caller holds, from the row's own slot."""
    _, payload, lease = runtime.slots.read(source, [source.prefix + key], ["V"], token, "peek", stamp, number)
    # The copy's life is counted from its token's grant, which came before the lease's.
    runtime.slots.store(
        source.copies[number], {key: payload if lease else b""}, token, stamp, lease / 1000 * 0.95
    )
