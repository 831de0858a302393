"""Works out what became of an answer since it was last read, without storing the answer.

For a sampled read, Redis keeps only a checksum of each generation that the answer depends on. If they are
all the same at the next read, the cache had the answer, or would have had it. If not, the generations that
differ say which write dropped it.
"""

from collections.abc import Sequence
from hashlib import blake2b
from typing import NamedTuple

from cacheguard.core.runtime import Runtime

# Answers that are followed at once. A newcomer takes the place of the one that it collides with.
PLACES = 2**16
LIFE = 3600


class Footprint(NamedTuple):
    """Where an answer is cached, or would be."""

    # Any text that tells this answer from all others, such as its slot's name.
    name: str
    # The slots whose locking drops it: its generations, and the slots of rows that it names by key.
    depends_on: Sequence[str]


def changed_since_last_read(runtime: Runtime, footprint: Footprint) -> list[str] | None:
    """Return the slots that were written since the answer was last read, or None for its first read."""
    names = footprint.depends_on
    identity = blake2b(footprint.name.encode(errors="replace"), digest_size=8).digest()
    marks = [blake2b(version, digest_size=3).digest() for version in runtime.slots.versions(names)]
    key, place = runtime.link.key(f"{runtime.fleet}:shadow"), int.from_bytes(identity) % PLACES
    commands = [("HGET", key, place), ("HSET", key, place, identity + b"".join(marks)), ("EXPIRE", key, LIFE)]
    before = runtime.link.pipeline(runtime.fleet, commands)[0]
    if not isinstance(before, bytes) or not before.startswith(identity):
        return None
    before = before.removeprefix(identity)
    return [name for at, name in enumerate(names) if before[3 * at : 3 * at + 3] != marks[at]]
