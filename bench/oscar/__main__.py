"""Runs the Oscar journey alone, on private servers."""

import argparse
import json
import pstats
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path

from bench.contenders import GUARD, GUARDED, PLAIN
from bench.counting import SELECTS
from bench.journeys import tables
from bench.journeys.results import Result
from bench.journeys.site import take_turns
from bench.network import Network
from bench.oscar.misses import show_outcomes
from bench.oscar.shop import KINDS_OF_PAGE, ORM_SYSTEMS, PAGE_SYSTEMS, Shop, Tour
from bench.report import table
from bench.workers import Worker

SYSTEMS = *ORM_SYSTEMS, *PAGE_SYSTEMS
# What cachalot runs for a member's warm page.
MEMBER_SELECTS = 3


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.oscar", description=__doc__)
    add = parser.add_argument
    add("systems", nargs="*", metavar="SYSTEM", help=f"of {', '.join(SYSTEMS)} (default: the first two)")
    add("--requests", type=int, default=1000, help="in the mixed phase, in hundreds (default: 1000)")
    add("--keep", type=Path, metavar="FILE", help="load the seeded database from this dump, or write it")
    add("--round-trip", type=float, default=0, metavar="MS", help="add this to each trip to a server")
    add("--options", type=json.loads, metavar="JSON", help="to add to the CACHEGUARD setting")
    add("--together", action="store_true", help="run the systems at once, which spoils the times")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--profile", type=Path, metavar="FILE", help="write a cProfile of one system's mixed phase")
    add("--misses", action="store_true", help="list the mixed phase's reads that reached the database")
    add("--check", action="store_true", help="fail if a page is wrong, or a warm one runs too many SELECTs")
    options = parser.parse_args()
    options.systems = options.systems or ([GUARD] if options.profile or options.misses else [PLAIN, GUARD])
    if not set(options.systems) <= set(SYSTEMS):
        parser.error(f"The systems are {', '.join(SYSTEMS)}.")
    if options.requests < 1:
        parser.error("--requests has to be positive.")
    if options.profile and len(options.systems) > 1:
        parser.error("--profile takes one system.")
    if not {GUARD, PLAIN if options.check else GUARD} <= set(options.systems) and (
        options.check or options.misses
    ):
        parser.error("--misses needs cacheguard among the systems, and --check needs plain too.")
    return options


def list_misses(worker: Worker) -> None:
    reads, selects = worker.call("visits:misses.reads"), worker.call("visits:misses.selects")
    table(["reads", "reason", "model", "SQL"], ([count, *read] for read, count in reads.most_common()))
    table(["SELECTs", "outcome", "SQL"], ([count, *select] for select, count in selects.most_common()))
    print(f"{show_outcomes(selects):.0f}% of the reloads found an unchanged answer.\n")


def problems(results: Mapping[str, Result]) -> Iterator[str]:
    for system in results.keys() & GUARDED:
        yield from (f"{system}: {each}" for each in results[system].differences(results[PLAIN]))
    for page in results[GUARD].warm_pages:
        selects = results[GUARD].per_page(SELECTS, page)
        if selects > (MEMBER_SELECTS if page.startswith("member") else 0):
            yield f"The warm page '{page}' ran {selects:g} SELECTs."


def main() -> None:
    options = parse()
    network = Network(options.round_trip / 2000, options.round_trip / 2000)
    with Shop.open(options.keep, options.options) as shop, ExitStack() as cleanup:
        workers = shop.workers(options.systems, network, cleanup)
        tour = Tour(options.requests, KINDS_OF_PAGE, profile=options.profile, list_misses=options.misses)
        results = take_turns(workers, tour, together=options.together or options.check)
        if options.misses:
            list_misses(workers[GUARD])
    if options.profile:
        pstats.Stats(str(options.profile)).sort_stats("tottime").print_stats(40)
    tables.show_warm(results)
    tables.show_mixed("a page of mixed traffic", results)
    if {PLAIN, GUARD} <= results.keys() and (found := list(problems(results))):
        print(*found[:12], sep="\n", file=sys.stderr)
        sys.exit(options.check)


if __name__ == "__main__":
    main()
