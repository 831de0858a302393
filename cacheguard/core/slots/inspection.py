"""Slots as they stand, for an operator. Nothing here creates a key or extends its life."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from msgspec import DecodeError, msgpack

from cacheguard.core.client.link import Link
from cacheguard.core.slots.commands import SlotRead, Slots
from cacheguard.core.slots.source import SENTINEL, CodecError, Source


class ServedValue(NamedTuple):
    payload: bytes
    fill: bytes
    # Seconds until its logical expiry.
    refresh_in: float


class SlotState(NamedTuple):
    """Times are the seconds that are left."""

    # The variant's value, whether or not it would be served.
    payload: bytes | None
    ttl: float | None
    write_locks: list[float]
    holders: list[float]
    has_fill_token: bool
    variants: int


def served(slots: Slots, source: Source, keys: Sequence[str]) -> dict[str, ServedValue]:
    """Return the values and sentinels that a read would be answered with."""
    if not keys:
        return {}
    (reply,) = slots.read([SlotRead(source, keys, "look")], "")
    found, parts = {}, iter(reply.values)
    for key, fill, payload, left in zip(keys, parts, parts, parts, strict=False):
        with suppress(CodecError):
            if type(fill) is bytes:
                if not payload.startswith(SENTINEL):
                    source.unpack(key, payload)
                found[key] = ServedValue(payload, fill, left / 1000)
    return found


def describe(link: Link, name: str, variant: str) -> SlotState:
    key = link.key(name)
    clock, flat, ttl = link.pipeline(name, [("TIME",), ("HGETALL", key), ("PTTL", key)])
    now = int(clock[0]) * 1000 + int(clock[1]) // 1000
    # A key of another type counts as empty.
    fields: dict[bytes, bytes] = (
        dict(zip(flat[::2], flat[1::2], strict=True)) if isinstance(flat, list) else {}
    )
    locks: dict[str, float] = {}
    with suppress(DecodeError):
        locks = msgpack.decode(fields.get(b"w", b""), type=dict[str, float])

    def left(deadlines: Iterable[float]) -> list[float]:
        return sorted((deadline - now) / 1000 for deadline in deadlines if deadline > now)

    return SlotState(
        payload=fields.get(b"v" + variant.encode()),
        ttl=ttl / 1000 if ttl >= 0 else None,
        write_locks=left(locks.values()),
        holders=left(int(value) for field, value in fields.items() if field[:1] == b"h" and value.isdigit()),
        has_fill_token=b"t" + variant.encode() in fields,
        variants=sum(field.startswith(b"v") for field in fields),
    )
