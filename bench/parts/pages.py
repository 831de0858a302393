"""Oscar with its pages and fragments reused, beside other caches of pages."""

import math
import sys
from contextlib import ExitStack

from bench.contenders import CACHE_PAGE, CACHED_VIEW_AS, FRAGMENTS, GUARD, PAGES, PLAIN
from bench.journeys import tables
from bench.journeys.results import NEW_URL, WALL
from bench.journeys.site import take_turns
from bench.network import LOOPBACK
from bench.oscar.shop import PAGE_SYSTEMS, Tour
from bench.report import table
from bench.run import Run


def on_loopback(run: Run) -> None:
    with ExitStack() as cleanup:
        workers = run.shop.workers([PLAIN, GUARD, *PAGE_SYSTEMS], LOOPBACK, cleanup)
        # Mixed traffic is one turn: the minute for which output is kept would pass during the others'.
        tour = Tour(run.requests, ["category"], new_urls=math.ceil(run.requests / 10), turn=sys.maxsize)
        results = take_turns(workers, tour)
    plain, verdicts = results[PLAIN], run.verdicts
    times = {
        phase: {system: result.per_page(WALL, phase) for system, result in results.items()}
        for phase in (*plain.warm_pages, NEW_URL)
    }
    table(["ms for one page", *results], ([phase, *row.values()] for phase, row in times.items()))
    tables.show_mixed("a page of mixed traffic", results)

    for page in plain.warm_pages:
        row = times[page]
        verdicts.at_least(f"a warm {page}: times as fast as plain", row[PLAIN] / row[PAGES], 100)
        peer = min(row[CACHE_PAGE], row[CACHED_VIEW_AS])
        verdicts.at_most(f"a warm {page}: times the faster peer's time", row[PAGES] / peer, 1)
    for system, target in ((PAGES, 3.2), (FRAGMENTS, 6)):
        ours = results[system]
        verdicts.at_least(
            f"Oscar with {system}: times as fast as plain", tables.speed_up(ours, plain), target
        )
        verdicts.at_most(f"Oscar with {system}: wrong pages", len(list(ours.differences(plain))), 0)
    slower = times[NEW_URL][PAGES] / times[NEW_URL][GUARD] - 1
    verdicts.at_most("a page that is never reused: % slower with the middleware", 100 * slower, 5)
