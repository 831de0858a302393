"""One row's slot, described without changing it and without its value."""

from dataclasses import dataclass

from cacheguard.core.slots.inspection import ServedValue, describe, served
from cacheguard.core.slots.source import SENTINEL, UNCACHEABLE
from cacheguard.operations.targets import Refused, parse_pk, select
from cacheguard.orm.maintenance import keys_of, reaching
from cacheguard.reads.rows import CachedModel
from cacheguard.schema.types import ModelClass


@dataclass(frozen=True)
class Inspection:
    """Times are in seconds from now."""

    model: str
    pk: str
    key: str
    # The nearest tier that has the row. "memory" means that some process is listed as holding it.
    tier: str
    holds: str
    size: int | None
    refresh_in: float | None
    expires_in: float | None
    write_locks: list[float]
    table_locks: list[float]
    holders: list[float]
    has_fill_token: bool
    variants: int
    pinned_by: list[str]


def inspect(model: ModelClass, pk: str, database: str | None = None) -> Inspection:
    value = parse_pk(model, pk)
    with reaching(select(model, database=database)) as cached:
        if not (keys := keys_of(cached, [value])):
            raise Refused(f"A row of {cached.label} with such a primary key is never cached.")
        return _describe(cached, keys[0])


def _describe(cached: CachedModel, key: str) -> Inspection:
    link, source = cached.runtime.link, cached.rows
    name = source.slot(key)
    slot, stored = describe(link, name, source.variant), served(cached.runtime.slots, source, [key]).get(key)
    return Inspection(
        model=cached.label,
        pk=key,
        key=link.key(name).decode(),
        tier="database" if not stored else "memory" if slot.holders else "redis",
        holds=_holds(stored, slot.payload),
        size=len(stored.payload) if stored else None,
        refresh_in=stored.refresh_in if stored else None,
        expires_in=slot.ttl if stored else None,
        write_locks=slot.write_locks,
        table_locks=[left for each in source.generations for left in describe(link, each, "").write_locks],
        holders=slot.holders,
        has_fill_token=slot.has_fill_token,
        variants=slot.variants,
        pinned_by=[
            pin.by
            for pin in cached.runtime.pins.all()
            if (pin.database, pin.model, pin.pk) == (cached.alias, cached.label, key)
        ],
    )


def _holds(stored: ServedValue | None, payload: bytes | None) -> str:
    if stored:
        return "sentinel" if stored.payload.startswith(SENTINEL) else "row"
    return "nothing" if payload is None else "uncacheable" if payload == UNCACHEABLE else "outdated"
