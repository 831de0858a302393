"""How many bytes cached values may take in Redis, without crowding out the site's own values."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from cacheguard.core.client.link import Link
from cacheguard.core.errors import RedisAway

# The budget where Redis has no `maxmemory`, or won't tell it.
DEFAULT_BYTES = 512 * 1024 * 1024
# Shares of `maxmemory`: the most that is taken, and how full Redis may be with that.
MOST, FULL = 0.25, 0.9
# A Redis that evicts is often full by design. This share is taken even then.
LEAST_IF_EVICTING = 0.1


class Memory(NamedTuple):
    used: int
    # Its `maxmemory`, or 0 for none.
    limit: int
    evicts: bool


def memory_of(link: Link) -> list[Memory]:
    """Return the figures of each primary that tells them."""
    with link.guarded():
        nodes = link.topology.primaries()
    found = []
    for node in nodes:
        with suppress(RedisAway), link.guarded(node):
            (reply,) = node.pipeline([("INFO", "memory")])
            if isinstance(reply, bytes):
                info = dict(line.partition(b":")[::2] for line in reply.splitlines())
                evicts = info.get(b"maxmemory_policy", b"noeviction") != b"noeviction"
                found.append(Memory(int(info.get(b"used_memory", 0)), int(info.get(b"maxmemory", 0)), evicts))
    return found


def budget_for(servers: Sequence[Memory], counted: int, most: int | None) -> int:
    """`counted` is what our values take now. They spread evenly, so the fullest shard decides."""
    budgets = [] if most is None else [float(most)]
    for used, limit, evicts in servers:
        if limit:
            room = counted + (FULL * limit - used) * len(servers)
            whole = limit * len(servers)
            budgets.append(max(room, LEAST_IF_EVICTING * whole if evicts else 0))
            budgets += [MOST * whole] if most is None else []
    return int(min(budgets, default=DEFAULT_BYTES))
