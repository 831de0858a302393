"""Spreads a hot row over keys on different shards.

A copy is a holder of the row's own slot, and lives no longer than it is listed there. So a writer learns
of the copies from the slot that it locks anyway, whatever its own policy says.
"""

from dataclasses import replace

from cacheguard.core.client.link import Link
from cacheguard.core.rng import choice
from cacheguard.core.slots.commands import SlotRead, Slots
from cacheguard.core.slots.log import copy_prefix
from cacheguard.core.slots.source import Source

CANDIDATES = 48
LIFE_MILLISECONDS = 1000


def pick(link: Link, source: Source, key: str) -> tuple[int, Source]:
    """One of the row's copies, at random: its number, and the source to read it by."""
    number = choice(_spread(link, source.slot(key), source.policy.copies))
    if number not in source.copies:
        source.copies[number] = replace(source, prefix=copy_prefix(number) + source.prefix)
    return number, source.copies[number]


def _spread(link: Link, name: str, count: int) -> list[int]:
    """The first numbers whose keys lie on different shards, and then any others."""
    with link.guarded():
        shards = min(count, len(link.topology.primaries()))
        by_shard: dict[object, int] = {}
        for number in range(CANDIDATES):
            by_shard.setdefault(link.topology.node_for(link.key(copy_prefix(number) + name)), number)
            if len(by_shard) == shards:
                break
    return list(dict.fromkeys([*by_shard.values(), *range(count)]))[:count]


def seed(slots: Slots, source: Source, key: str, number: int, token: str, known: dict[str, str]) -> None:
    """Fill a copy, whose token the caller holds, from the row's own slot. `known` has its generations."""
    request = SlotRead(source, [key], hold=LIFE_MILLISECONDS, known=known, holder=f"#{number}")
    _, payload, length = slots.read([request], token)[0].values
    stamp = [known[name] for name in source.generations]
    # The copy's life is counted from its token's grant, which came before it was listed.
    life = length / 1000 * 0.95
    slots.store(source.copies[number], {key: payload if life >= 0.001 else b""}, token, stamp, life=life)
