"""Works out what became of an answer since it was last read, without storing the answer.

For a sampled read, Redis keeps only a checksum of each generation that the answer depends on. If they are
all the same at the next read, the cache had the answer, or would have had it. If not, the generations that
differ say which write dropped it.
"""

from collections.abc import Collection, Mapping, Sequence
from hashlib import blake2b
from typing import NamedTuple

from cacheguard.core.client.node import Command
from cacheguard.core.runtime import Runtime
from cacheguard.profiling.samples import Need

# Answers that are followed at once. A newcomer takes the place of the one that it collides with.
PLACES = 2**16
LIFE = 3600
_MARK = 3  # bytes


class Footprint(NamedTuple):
    """Where an answer is cached, or would be."""

    # Any text that tells this answer from all others, such as its slot's name.
    name: str
    # The slots whose locking drops it: its generations, and the slots of rows that it names by key.
    depends_on: Sequence[str]
    # Their values, if the read has them already, as a miss does.
    stamp: Sequence[str] | None = None


class Forecast(NamedTuple):
    """What would have to change for a read to be cached, and where it would be then."""

    needs: Collection[Need]
    footprint: Footprint


def changes_since_last_read(runtime: Runtime, footprints: Sequence[Footprint]) -> list[list[str] | None]:
    """For each read, return the slots written since its answer's last read, or None if there was none."""
    asked = list({name: None for each in footprints if each.stamp is None for name in each.depends_on})
    versions = dict(zip(asked, runtime.slots.versions(asked), strict=True)) if asked else {}
    key, entries = (
        runtime.link.key(f"{runtime.fleet}:shadow"),
        [_entry(each, versions) for each in footprints],
    )
    commands: list[Command] = []
    for entry in entries:
        place = int.from_bytes(entry[0]) % PLACES
        commands += [("HGET", key, place), ("HSET", key, place, b"".join(entry))]
    replies = runtime.link.pipeline(runtime.fleet, [*commands, ("EXPIRE", key, LIFE)])
    return list(map(_changes, footprints, entries, replies[::2]))


def _entry(footprint: Footprint, versions: Mapping[str, bytes]) -> list[bytes]:
    """Return a checksum of the answer's name, and one for each slot that it depends on."""
    name, depends_on, stamp = footprint
    values = [versions[slot] for slot in depends_on] if stamp is None else [each.encode() for each in stamp]
    identity = blake2b(f"{stamp is None} {name}".encode(errors="replace"), digest_size=8).digest()
    return [identity, *(blake2b(value, digest_size=_MARK).digest() for value in values)]


def _changes(footprint: Footprint, entry: list[bytes], before: object) -> list[str] | None:
    identity, *marks = entry
    if not isinstance(before, bytes) or not before.startswith(identity):
        return None
    old = before.removeprefix(identity)
    return [slot for at, slot in enumerate(footprint.depends_on) if not old.startswith(marks[at], _MARK * at)]
