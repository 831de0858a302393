"""The writes that this process learned of from the log alone, though it held their slots under a live lease.

That happens when Redis has evicted a slot with its holders. The writer then waits for nobody, and the old
value is served from memory until the lease is renewed.
"""

import threading
from collections.abc import Collection, Iterable, Mapping

# More are forgotten, the oldest first.
MAX_MISSED = 4096
# Stands for every slot, where the log had a gap.
ANY_SLOT = ""


class MissedWrites:
    def __init__(self) -> None:
        # By a writer's request and a slot: the span of the lease under which the old value was served.
        self._spans: dict[tuple[str, str], tuple[float, float]] = {}
        # For a slot that this process has written: the time of its oldest entry, until the log names it.
        self.held_since: dict[str, float] = {}
        self._lock = threading.Lock()

    def hold(self, since: Mapping[str, float]) -> None:
        if len(self.held_since) < MAX_MISSED:
            self.held_since.update(since)

    def settle(self, slots: Iterable[str]) -> None:
        for slot in slots if self.held_since else ():
            self.held_since.pop(slot, None)

    def add(self, request: str, slots: Iterable[str], lease: tuple[float, float]) -> None:
        with self._lock:
            self._spans.update(((request, slot), lease) for slot in slots)
            while len(self._spans) > MAX_MISSED:
                del self._spans[next(iter(self._spans))]

    def add_gap(self, lease: tuple[float, float]) -> None:
        self.add(str(lease), [ANY_SLOT], lease)
        self.held_since.clear()

    def cancel(self, request: str, slots: Collection[str]) -> None:
        """The writer did wait. Its message may still have been on its way when the log was read."""
        self.settle(slots)
        with self._lock:
            for slot in slots:
                self._spans.pop((request, slot), None)

    def any_at(self, slots: Collection[str], moment: float) -> bool:
        """Return whether one of the slots may have been out of date in memory at that moment."""
        with self._lock:
            return any(
                start <= moment <= end and (slot in slots or slot == ANY_SLOT)
                for (_, slot), (start, end) in self._spans.items()
            )
