"""Measures requests in blocks, in a system's own process, so that the systems can take turns."""

import re
import time
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import count, takewhile

from bench.counting import round_trips
from bench.journeys.results import CPU, REQUESTS, WALL, Block

WARM_SECONDS = 0.4

# A name, and a callable that makes one request and returns the page.
Step = tuple[str, partial[str]]


def measure(
    phase: str,
    steps: Iterable[Step],
    volatile: re.Pattern[str],
    watcher: AbstractContextManager[object] | None = None,
) -> Block:
    """`volatile` matches what differs between two renderings of one page."""
    pages = []
    with round_trips() as counts:
        cpu, wall = time.process_time(), time.perf_counter()
        for name, call in steps:
            with watcher or nullcontext():
                pages.append((name, call()))
        cpu, wall = time.process_time() - cpu, time.perf_counter() - wall
    totals = {**counts, REQUESTS: len(pages), CPU: 1000 * cpu, WALL: 1000 * wall}
    return Block(phase, totals, [(name, volatile.sub("", page)) for name, page in pages])


def measure_warm(step: Step, volatile: re.Pattern[str]) -> Block:
    """A fast page is asked for more often, so that its mean includes whatever a cache does now and then."""
    name, call = step
    for _ in range(5):
        call()
    end = time.monotonic() + WARM_SECONDS
    numbers = takewhile(lambda number: number < 3 or time.monotonic() < end, count())
    block = measure(name, (step for _ in numbers), volatile)
    return block._replace(pages=[(name, "".join(sorted({page for _, page in block.pages})))])
