"""What a system's process runs: the journey, in blocks, so that the systems can take turns."""

import cProfile
import re
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from bench.counting import round_trips
from bench.oscar.journey import Journey, Step
from bench.oscar.misses import MissLog
from bench.oscar.results import CPU, MIXED, REQUESTS, WALL, Block

VOLATILE = re.compile(r'csrfmiddlewaretoken" value="\w+|<meta name="created"[^>]*')
BLOCK = 50

Watcher = Callable[[], AbstractContextManager[object]]

_journey: list[Iterator[Block]] = []
misses = MissLog()


def begin(requests: int, profile: Path | None, list_misses: bool) -> None:
    _journey.append(_blocks(requests, profile, list_misses))


def next_block() -> Block | None:
    return next(_journey[0], None)


def _blocks(requests: int, profile: Path | None, list_misses: bool) -> Iterator[Block]:
    with misses.remembering() if list_misses else nullcontext():
        journey = Journey()
        journey.warm_up()
        for name, call in [*journey.pages()] * 2:
            call()
            call()
            yield _measure(name, [(name, call)] * 4, nullcontext)
        steps, profiler = journey.mixed(requests), cProfile.Profile()
        watcher: Watcher = misses.counting if list_misses else (lambda: profiler) if profile else nullcontext
        for start in range(0, len(steps), BLOCK):
            yield _measure(MIXED, steps[start : start + BLOCK], watcher)
    if profile:
        profiler.dump_stats(profile)


def _measure(phase: str, steps: list[Step], watcher: Watcher) -> Block:
    pages = []
    with round_trips() as counts:
        cpu, wall = time.process_time(), time.perf_counter()
        for name, call in steps:
            with watcher():
                pages.append((name, call()))
        cpu, wall = time.process_time() - cpu, time.perf_counter() - wall
    totals = {**counts, REQUESTS: len(steps), CPU: 1000 * cpu, WALL: 1000 * wall}
    return Block(phase, totals, [(name, VOLATILE.sub("", page)) for name, page in pages])
