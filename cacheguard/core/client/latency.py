"""Tells when Redis is so slow that the database would answer sooner."""

import math
from collections import deque
from collections.abc import Callable
from time import sleep

import redis

from cacheguard.core.client.node import Node
from cacheguard.core.clock import monotonic

# A round trip is slow if it takes this many times as long as the database's quickest recent answer,
TIMES_THE_DATABASE = 3
# within these shares of the timeout. With the default timeout they are 10 ms and 50 ms.
LEAST_SHARE, MOST_SHARE = 1 / 35, 1 / 7
# A server is suspect after this many slow trips in a row, if they span this many seconds.
SLOW_TRIPS, SLOW_SPAN = 3, 0.5


class SlowRedis(redis.TimeoutError):
    """Redis answers, but too slowly to be of use."""


def _own_delay() -> float:
    """Measure what other threads or greenlets add to a call now, since a busy process is no slow Redis."""
    began = monotonic()
    for _ in range(6):  # about as often as a call lets go of the interpreter
        sleep(1e-6)
    return monotonic() - began


class Latency:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        # When each of the database's latest answers was asked for, and how long it took.
        self._database: deque[tuple[float, float]] = deque(maxlen=16)
        # For each server whose last trip was slow: when its run of slow trips began, and their number.
        self.slow_runs: dict[Node, tuple[float, int]] = {}
        # Answers from before this time don't count.
        self._since = 0.0
        self.limit = timeout * MOST_SHARE

    def note_database(self, seconds: float) -> None:
        """Hear how long the database took to answer a query."""
        self._database.append((monotonic() - seconds, seconds))
        if TIMES_THE_DATABASE * seconds <= self._timeout * LEAST_SHARE:
            self.limit = self._timeout * LEAST_SHARE
        else:
            self._set_limit()

    def _set_limit(self) -> None:
        quickest = min((took for at, took in self._database.copy() if at >= self._since), default=math.inf)
        limit = TIMES_THE_DATABASE * quickest
        self.limit = min(max(limit, self._timeout * LEAST_SHARE), self._timeout * MOST_SHARE)

    def is_suspect(self, node: Node, began: float, ended: float) -> bool:
        """Hear of a round trip, and say whether the server is due a `check`. Large calls are slow too."""
        if ended - began <= self.limit:
            self.slow_runs.pop(node, None)
            return False
        since, trips = self.slow_runs.pop(node, (began, 0))
        if trips + 1 >= SLOW_TRIPS and ended - since >= SLOW_SPAN:
            # What has slowed Redis may have slowed the database too, so its earlier answers prove nothing.
            self._since = since
            self._set_limit()
            return True
        self.slow_runs[node] = since, trips + 1
        return False

    def check(self, trip: Callable[[], object], margin: float = 1.0) -> None:
        """Raise SlowRedis unless one of two trivial trips is prompt, and neither comes near the timeout."""
        for _ in range(2):
            began = monotonic()
            trip()
            took = monotonic() - began
            if took <= self.limit * margin or (took := took - _own_delay()) <= self.limit * margin:
                return
            if took > self._timeout / 2:
                break
        raise SlowRedis(
            f"A round trip takes {took * 1000:.0f} ms, and the limit is {self.limit * 1000:.0f} ms."
        )
