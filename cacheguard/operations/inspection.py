"""One row's slot, described without changing it and without its value."""

from dataclasses import dataclass

from cacheguard.core.slots.source import SENTINEL, UNCACHEABLE
from cacheguard.operations import snapshots
from cacheguard.operations.targets import Refused, parse_pk, select
from cacheguard.orm.maintenance import keys_of, reaching
from cacheguard.orm.reads.rows import CachedModel
from cacheguard.orm.types import ModelClass


@dataclass(frozen=True)
class Inspection:
    """Times are in seconds from now."""

    model: str
    pk: str
    key: str
    # The nearest tier that has the row. "memory" means that some process holds a lease on it.
    tier: str
    holds: str
    size: int | None
    refresh_in: float | None
    expires_in: float | None
    write_locks: list[float]
    table_locks: list[float]
    leases: list[float]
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
    name = source.prefix + key
    taken = snapshots.take(link, [name, *source.generations])
    slot, stored = taken[name], snapshots.served(link, source, [key]).get(key)
    (ttl,) = link.pipeline(name, [("PTTL", link.key(name))])
    return Inspection(
        model=cached.label,
        pk=key,
        key=link.key(name).decode(),
        tier="database" if not stored else "memory" if slot.leases() else "redis",
        holds=_holds(stored, slot.fields.get(b"v" + source.variant.encode())),
        size=len(stored.payload) if stored else None,
        refresh_in=(stored.refresh_at - slot.now) / 1000 if stored else None,
        expires_in=ttl / 1000 if stored and ttl >= 0 else None,
        write_locks=slot.write_locks(),
        table_locks=[left for each in source.generations for left in taken[each].write_locks()],
        leases=slot.leases(),
        has_fill_token=b"t" + source.variant.encode() in slot.fields,
        variants=sum(field.startswith(b"v") for field in slot.fields),
        pinned_by=[
            pin.by
            for pin in cached.runtime.pins.all()
            if (pin.database, pin.model, pin.pk) == (cached.alias, cached.label, key)
        ],
    )


def _holds(stored: snapshots.Stored | None, payload: bytes | None) -> str:
    if stored:
        return "sentinel" if stored.payload.startswith(SENTINEL) else "row"
    return "nothing" if payload is None else "uncacheable" if payload == UNCACHEABLE else "outdated"
