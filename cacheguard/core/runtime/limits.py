"""Holds back the queries that a cold or absent cache sends to the database."""

import threading
from collections.abc import Callable
from time import sleep
from typing import TypeVar

from cacheguard.core.clock import monotonic
from cacheguard.core.errors import Overloaded
from cacheguard.reasons import Reason

T = TypeVar("T")


class Limits:
    """For one process, so that they hold while Redis is away."""

    def __init__(self, concurrent: int, rate: float | None, note_time: Callable[[float], object]) -> None:
        """`note_time` hears how many seconds each query took."""
        self._note_time = note_time
        self._places = threading.Semaphore(concurrent)
        self._interval = 1 / rate if rate else 0.0
        # A second's worth of queries may start at once.
        self._burst = max(0.0, 1 - self._interval)
        self._next_start = 0.0
        self._lock = threading.Lock()
        self._thread = threading.local()

    def run(self, query: Callable[[], T], shed: bool, timeout: float | None) -> T:
        """A caller that may hold database locks gives a `timeout`, after which it goes ahead anyway."""
        if getattr(self._thread, "is_inside", False):
            return query()  # a second place might never come free while we hold the first
        if self._interval:
            self._pace(shed)
        placed = self._places.acquire(blocking=False) if shed else self._places.acquire(timeout=timeout)
        if shed and not placed:
            raise Overloaded(Reason.REBUILD_LIMIT)
        try:
            self._thread.is_inside = True
            began = monotonic()
            result = query()
            self._note_time(monotonic() - began)
            return result
        finally:
            self._thread.is_inside = False
            if placed:
                self._places.release()

    def _pace(self, shed: bool) -> None:
        with self._lock:
            now = monotonic()
            start = max(self._next_start, now - self._burst)
            if shed and start > now:
                raise Overloaded(Reason.REBUILD_RATE)
            self._next_start = start + self._interval
        if start > now:
            sleep(start - now)
