"""Slots as they stand, taken with commands that only read. core/slots/lua/shared.lua describes the fields."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from msgspec import DecodeError, msgpack

from cacheguard.core.client.link import Link
from cacheguard.core.client.node import Node
from cacheguard.core.slots.source import SENTINEL, UNCACHEABLE, CodecError, Source


class Stored(NamedTuple):
    """A value of one variant. Times are milliseconds on Redis's clock."""

    payload: bytes
    fill: bytes
    refresh_at: int
    generations: bytes


class Snapshot(NamedTuple):
    fields: Mapping[bytes, bytes]
    now: int
    identity: bytes

    def stored(self, variant: str) -> Stored | None:
        """The variant's value, unless another server stored it or its deadline has passed."""
        payload, meta = (self.fields.get(kind + variant.encode()) for kind in (b"v", b"m"))
        try:
            fill, refresh_at, deadline, stamp = (meta or b"").split(b" ", 3)
            if payload is None or 0 < int(deadline) <= self.now or not stamp.startswith(self.identity):
                return None
            return Stored(payload, fill, int(refresh_at), stamp.removeprefix(self.identity))
        except ValueError:
            return None

    def write_locks(self) -> list[float]:
        """The seconds that each has left."""
        try:
            deadlines = msgpack.decode(self.fields.get(b"w", b""), type=dict[str, float])
        except DecodeError:
            return []
        return self._left(deadlines.values())

    def leases(self) -> list[float]:
        deadlines = (value.rpartition(b" ")[2] for name, value in self.fields.items() if name[:1] == b"l")
        return self._left(int(deadline) for deadline in deadlines if deadline.isdigit())

    def _left(self, deadlines: Iterable[float]) -> list[float]:
        return sorted((deadline - self.now) / 1000 for deadline in deadlines if deadline > self.now)


def milliseconds(time: Sequence[bytes]) -> int:
    """From a reply to TIME."""
    return int(time[0]) * 1000 + int(time[1]) // 1000


def hash_in(reply: object) -> dict[bytes, bytes]:
    """From a reply to HGETALL. A key of another type counts as empty."""
    return dict(zip(reply[::2], reply[1::2], strict=True)) if isinstance(reply, list) else {}


def take(link: Link, names: Iterable[str]) -> dict[str, Snapshot]:
    by_node: dict[Node, list[str]] = defaultdict(list)
    taken = {}
    with link.guarded():
        for name in dict.fromkeys(names):
            by_node[link.topology.node_for(link.key(name))].append(name)
        for node, held in by_node.items():
            time, *replies = node.pipeline([("TIME",), *(("HGETALL", link.key(name)) for name in held)])
            now, identity = milliseconds(time), node.identity.encode()
            for name, reply in zip(held, replies, strict=True):
                taken[name] = Snapshot(hash_in(reply), now, identity)
    return taken


def generations_in(taken: Mapping[str, Snapshot], names: Sequence[str]) -> list[bytes] | None:
    """None if one is missing or write-locked: then nothing that depends on it is served."""
    found = [stored.payload for name in names if (stored := taken[name].stored(""))]
    return found if len(found) == len(names) else None


def served(link: Link, source: Source, keys: Sequence[str]) -> dict[str, Stored]:
    """The values and sentinels that a read would be answered with."""
    taken = take(link, [*(source.prefix + key for key in keys), *source.generations, *source.absence])
    generations, absence = (generations_in(taken, each) for each in (source.generations, source.absence))
    if generations is None:
        return {}
    stamp, sentinel = b"".join(generations), None if absence is None else SENTINEL + b" ".join(absence)
    found = {}
    for key in keys:
        stored = taken[source.prefix + key].stored(source.variant)
        if (
            stored
            and stored.generations == stamp
            and (stored.payload == sentinel or _decodes(source, stored.payload))
        ):
            found[key] = stored
    return found


def _decodes(source: Source, payload: bytes) -> bool:
    if payload.startswith((SENTINEL, UNCACHEABLE)):
        return False
    try:
        source.decode(payload)
    except CodecError:
        return False
    return True
