"""Tells, after the event, whether a value may have been out of date when it was served.

A writer normally locks a slot before its COMMIT, and nobody is then served the old value. There are three
other cases. The slot was invalidated only after the COMMIT, as by an audit. Or Redis had lost the slot's list
of holders, so that the writer waited for nobody. Or the write has not been noticed at all yet.
"""

from collections.abc import Collection, Iterable
from zlib import crc32

from msgspec.msgpack import encode

from cacheguard.core.client.link import Link
from cacheguard.core.clock import monotonic
from cacheguard.core.slots import scripts
from cacheguard.core.slots.log import LOG

# Slots share this many times in Redis. A shared time can only cast doubt on a value that was good.
BUCKETS = 8192
# In seconds: how finely Redis times a slot's writes.
TICK = 0.002
# A slow reply leaves it open when Redis answered, so the question is put up to this often.
ATTEMPTS = 3


class LateWrites:
    """Each method raises `RedisAway`. Times are this process's monotonic ones."""

    def __init__(self, link: Link) -> None:
        self._link = link

    def note(self, names: Iterable[str]) -> None:
        """Call this once no process serves the slots' old values any more."""
        self._run(True, names)

    def any_since(self, names: Collection[str], moment: float) -> bool:
        """Return whether one of the slots may have been invalidated late, after that moment."""
        for _ in range(ATTEMPTS):
            asked = monotonic()
            age = self._run(False, names) / 1e6
            if monotonic() - age < moment:
                return False
            if asked - age >= moment:
                break
        return True

    def is_unwritten_since(self, names: Iterable[str], moment: float) -> bool:
        """Return whether it is certain that no writer has locked these slots since that moment."""
        ages = self._ages(names)
        return bool(monotonic() - min(ages) / 1000 + TICK < moment)

    def are_locked(self, names: Iterable[str]) -> bool:
        """Return whether each of the slots has a writer's lock now, or had one within this millisecond."""
        return not any(self._ages(names))

    def _ages(self, names: Iterable[str]) -> list[int]:
        """Return at least how many milliseconds ago each slot's last write ended."""
        return self._link.run_all([(scripts.WRITTEN, [name], []) for name in names])

    def _run(self, must_note: bool, names: Iterable[str]) -> int:
        buckets = list({crc32(name.encode()) % BUCKETS for name in names})
        return int(self._link.run(scripts.LATE, [LOG], [encode((must_note, buckets))]))
