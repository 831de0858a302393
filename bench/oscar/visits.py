"""What a system's process runs: the journey, in blocks, so that the systems can take turns."""

import cProfile
import re
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from pathlib import Path

from bench.counting import round_trips
from bench.oscar.journey import Journey, Step
from bench.oscar.misses import MissLog
from bench.oscar.results import CPU, MIXED, REQUESTS, WALL, Block

VOLATILE = re.compile(r'csrfmiddlewaretoken" value="\w+|<meta name="created"[^>]*')
BLOCK = 50

misses = MissLog()


class Visits:
    def begin(self, requests: int, warm_pages: bool, profile: Path | None, list_misses: bool) -> None:
        self._cleanup = ExitStack()
        self._watcher: AbstractContextManager[object] = nullcontext()
        if list_misses:
            self._cleanup.enter_context(misses.remembering())
            self._watcher = misses
        elif profile:
            self._watcher = profiler = cProfile.Profile()
            self._cleanup.callback(profiler.dump_stats, profile)
        journey = Journey()
        journey.warm_up()
        self._blocks = self._measure_all(journey, requests, warm_pages)

    def next_block(self) -> Block | None:
        return next(self._blocks, None)

    def _measure_all(self, journey: Journey, requests: int, warm_pages: bool) -> Iterator[Block]:
        with self._cleanup:
            for name, call in [*journey.pages()] * 2 if warm_pages else ():
                call()
                call()
                yield _measure(name, [(name, call)] * 4, nullcontext())
            steps = journey.mixed(requests)
            for start in range(0, len(steps), BLOCK):
                yield _measure(MIXED, steps[start : start + BLOCK], self._watcher)


def _measure(phase: str, steps: list[Step], watcher: AbstractContextManager[object]) -> Block:
    pages = []
    with round_trips() as counts:
        cpu, wall = time.process_time(), time.perf_counter()
        for name, call in steps:
            with watcher:
                pages.append((name, call()))
        cpu, wall = time.process_time() - cpu, time.perf_counter() - wall
    totals = {**counts, REQUESTS: len(steps), CPU: 1000 * cpu, WALL: 1000 * wall}
    return Block(phase, totals, [(name, VOLATILE.sub("", page)) for name, page in pages])


visits = Visits()
