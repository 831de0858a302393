"""Callers in one process share a query that can't go through a slot."""

import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, TypeVar

from cacheguard.core.clock import monotonic

T = TypeVar("T")


@dataclass
class _Lane:
    changed: threading.Condition
    callers: int = 0
    running: int = 0
    last_start: float = 0.0
    failed: float = 0.0
    # The latest result, and when its query started.
    result: Any = None
    result_start: float = 0.0


class Flights:
    def __init__(self) -> None:
        self._lanes: dict[Hashable, _Lane] = {}
        self._lock = threading.Lock()

    def share(self, key: Hashable, began: float, query: Callable[[], T], timeout: float) -> tuple[T, bool]:
        """A result of `query` that started after `began`, and whether this caller ran it.

        An earlier one may have missed a commit that this caller is owed. One query runs at a time,
        unless it takes longer than `timeout`: it may be waiting for a database lock that we hold.
        """
        with self._lock:
            lane = self._lanes.get(key) or self._lanes.setdefault(key, _Lane(threading.Condition(self._lock)))
            lane.callers += 1
        try:
            return self._join(lane, began, query, timeout)
        finally:
            with self._lock:
                lane.callers -= 1
                if not lane.callers:
                    del self._lanes[key]

    def _join(self, lane: _Lane, began: float, query: Callable[[], T], timeout: float) -> tuple[T, bool]:
        with self._lock:
            # An error belongs to the connection that met it, so after one each waiter tries for itself.
            while lane.result_start <= began and lane.running and lane.failed <= began:
                left = lane.last_start + timeout - monotonic()
                if left <= 0:
                    break
                lane.changed.wait(left)
            if lane.result_start > began:
                return lane.result, False
            lane.running += 1
            started = lane.last_start = monotonic()
        try:
            result = query()
        except BaseException:
            with self._lock:
                lane.running -= 1
                lane.failed = monotonic()
                lane.changed.notify_all()
            raise
        with self._lock:
            lane.running -= 1
            if started > lane.result_start:
                lane.result, lane.result_start = result, started
            lane.changed.notify_all()
        return result, True
