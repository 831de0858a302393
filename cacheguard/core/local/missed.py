"""The writes that this process learned of from the log alone, though it held their slots under a live lease.

That happens when Redis has evicted a slot with its holders. The writer then waits for nobody, and the old
value is served from memory until the lease is renewed.
"""

import math
import threading
from collections.abc import Collection, Iterable

# More are forgotten, the oldest first.
MAX_MISSED = 4096
# Stands for every slot, where the log had a gap.
ANY_SLOT = ""


class MissedWrites:
    def __init__(self) -> None:
        # By a writer's request and a slot: the span of the lease under which the old value was served.
        self._spans: dict[tuple[str, str], tuple[float, float]] = {}
        # The requests whose writers did wait for this process, the oldest first.
        self._waited: dict[str, None] = {}
        # For a slot whose entries have gone, though the log may name an earlier write: when the oldest was
        # read. They are needed for one more reading of the log, so there are those before and since the last.
        self._gone: tuple[dict[str, float], dict[str, float]] = {}, {}
        self._lock = threading.Lock()

    def note_gone(self, slots: Iterable[str], asked: float) -> None:
        latest = self._gone[1]
        for slot in slots if len(latest) < MAX_MISSED else ():
            latest[slot] = min(asked, latest.get(slot, asked))

    def gone_since(self, slot: str) -> float:
        return min(each.get(slot, math.inf) for each in self._gone)

    def settle(self, slots: Collection[str]) -> None:
        """The log has named these slots, so it can name no earlier write of them."""
        for gone in filter(None, self._gone):
            for slot in slots:
                gone.pop(slot, None)

    def log_was_read(self) -> None:
        self._gone = self._gone[1], {}

    def add(self, request: str, slots: Iterable[str], lease: tuple[float, float]) -> None:
        with self._lock:
            self._spans.update(((request, slot), lease) for slot in slots if request not in self._waited)
            while len(self._spans) > MAX_MISSED:
                del self._spans[next(iter(self._spans))]

    def add_gap(self, lease: tuple[float, float]) -> None:
        self.add(str(lease), [ANY_SLOT], lease)

    def cancel(self, request: str, slots: Collection[str]) -> None:
        """The writer did wait. Its message may still have been on its way when the log was read."""
        with self._lock:
            self._waited[request] = None
            if len(self._waited) > MAX_MISSED:
                del self._waited[next(iter(self._waited))]
            for slot in slots:
                self._spans.pop((request, slot), None)

    def any_at(self, slots: Collection[str], moment: float) -> bool:
        """Return whether one of the slots may have been out of date in memory at that moment."""
        with self._lock:
            return any(
                start <= moment <= end and (slot in slots or slot == ANY_SLOT)
                for (_, slot), (start, end) in self._spans.items()
            )
