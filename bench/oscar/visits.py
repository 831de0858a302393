"""What a system's process runs: the journey, in blocks, so that the systems can take turns."""

import cProfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext

from bench.journeys.measuring import measure, measure_warm
from bench.journeys.results import MIXED, NEW_URL, Block
from bench.oscar.journey import VOLATILE, Journey
from bench.oscar.misses import MissLog
from bench.oscar.shop import Tour

NEW_URLS_IN_A_TURN = 5

misses = MissLog()


class Visits:
    def begin(self, tour: Tour) -> None:
        self._cleanup = ExitStack()
        self._watcher: AbstractContextManager[object] = nullcontext()
        if tour.list_misses:
            self._cleanup.enter_context(misses.remembering())
            self._watcher = misses
        elif tour.profile:
            self._watcher = profiler = cProfile.Profile()
            self._cleanup.callback(profiler.dump_stats, tour.profile)
        journey = Journey()
        journey.warm_up()
        self._blocks = self._measure_all(journey, tour)

    def next_block(self) -> Block | None:
        return next(self._blocks, None)

    def _measure_all(self, journey: Journey, tour: Tour) -> Iterator[Block]:
        with self._cleanup:
            for step in [*journey.pages(tour.warm_pages)] * 2:
                yield measure_warm(step, VOLATILE)
            for start in range(0, tour.new_urls, NEW_URLS_IN_A_TURN):
                yield measure(
                    NEW_URL, map(journey.new_url, range(start, start + NEW_URLS_IN_A_TURN)), VOLATILE
                )
            steps = journey.mixed(tour.requests)
            for start in range(0, len(steps), tour.turn):
                yield measure(MIXED, steps[start : start + tour.turn], VOLATILE, self._watcher)


visits = Visits()
