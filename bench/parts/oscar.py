"""Whole pages of a real application."""

import math
from collections.abc import Mapping
from contextlib import ExitStack

from bench.contenders import CACHALOT, CACHEOPS, GUARD, GUARDED, PLAIN
from bench.counting import REDIS, SELECTS
from bench.journeys import tables
from bench.journeys.results import Result
from bench.journeys.site import take_turns
from bench.network import LOOPBACK, ONE_MILLISECOND
from bench.oscar import gunicorn
from bench.oscar.misses import show_outcomes
from bench.oscar.shop import KINDS_OF_PAGE, ORM_SYSTEMS, Tour
from bench.report import table
from bench.run import Run


def on_loopback(run: Run) -> None:
    with ExitStack() as cleanup:
        workers = run.shop.workers(ORM_SYSTEMS, LOOPBACK, cleanup)
        results = take_turns(workers, Tour(run.requests, KINDS_OF_PAGE))
    tables.show_mixed("a page, on loopback", results)
    tables.show_warm(results)
    _judge(run, "Oscar", results)
    ours, verdicts = results[GUARD], run.verdicts
    share = ours.with_background(SELECTS) / results[CACHEOPS].with_background(SELECTS)
    verdicts.at_most("Oscar: SELECTs, as a share of cacheops's", share, 0.5)
    added = ours.with_background(REDIS) - results[PLAIN].with_background(REDIS)
    verdicts.at_most("Oscar: Redis calls for a page, beyond the site's own", added, 10)

    def most_selects(system: str, who: str) -> float:
        return max(results[system].per_page(SELECTS, page) for page in ours.warm_pages if who in page)

    verdicts.at_most("Oscar: SELECTs for a guest's warm page", most_selects(GUARD, "guest"), 0)
    allowed = most_selects(CACHALOT, "member")
    verdicts.at_most("Oscar: SELECTs for a member's warm page", most_selects(GUARD, "member"), allowed)


def over_a_network(run: Run) -> None:
    with ExitStack() as cleanup:
        workers = run.shop.workers([PLAIN, GUARD, CACHEOPS], ONE_MILLISECOND, cleanup)
        results = take_turns(workers, Tour(math.ceil(run.requests / 5)))
    tables.show_mixed("a page, with 1 ms to each server", results)
    _judge(run, "Oscar with 1 ms", results)


def _judge(run: Run, name: str, results: Mapping[str, Result]) -> None:
    ours, verdicts = results[GUARD], run.verdicts
    verdicts.at_most(f"{name}: wrong pages", len(list(ours.differences(results[PLAIN]))), 0)
    verdicts.at_least(f"{name}: times as fast as plain", tables.speed_up(ours, results[PLAIN]), 2.6)
    lead = min(tables.speed_up(ours, results[peer]) for peer in results.keys() - {PLAIN, GUARD})
    verdicts.at_least(f"{name}: times as fast as the fastest peer", lead, 2)


def under_gunicorn(run: Run) -> None:
    loads = {}
    for system in (PLAIN, *GUARDED):
        with ExitStack() as cleanup:
            loads[system] = gunicorn.load(
                run.shop.copy(system, LOOPBACK, cleanup), math.ceil(run.requests / 5)
            )
    wrong = [len(each.listings - loads[PLAIN].listings) for each in loads.values()]
    rows = [
        ["mixed traffic: pages a second", *(each.rate for each in loads.values())],
        ["its median, ms", *(each.median_ms for each in loads.values())],
        ["its 95th percentile, ms", *(each.slow_ms for each in loads.values())],
        ["warm listings a second", *(each.listing_rate for each in loads.values())],
        ["wrong listings", *wrong],
    ]
    table([f"{gunicorn.WORKERS} gunicorn workers", *loads], rows)
    ratio = loads[GUARD].rate / loads[PLAIN].rate
    run.verdicts.at_least("Oscar under gunicorn: times as fast as plain", ratio, 2.5)
    run.verdicts.at_most("Oscar under gunicorn: wrong listings", sum(wrong), 0)


def misses(run: Run) -> None:
    with ExitStack() as cleanup:
        workers = run.shop.workers([GUARD], LOOPBACK, cleanup)
        take_turns(workers, Tour(run.requests, list_misses=True))
        unchanged = show_outcomes(workers[GUARD].call("visits:misses.selects"))
    run.verdicts.at_most("Oscar: reloads that found an unchanged answer, %", unchanged, 25)
