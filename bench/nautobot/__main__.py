"""Runs the Nautobot journey on private servers, and prints Markdown tables."""

import argparse
import sys
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean

from bench.contenders import GUARD, PAGES, PLAIN
from bench.counting import REDIS
from bench.journeys import tables
from bench.journeys.results import WALL, Result
from bench.journeys.site import Site, take_turns
from bench.network import LOOPBACK
from bench.report import Verdicts


class Nautobot(Site):
    package = "bench.nautobot"

    def prepare(self, folder: Path) -> dict[str, str]:
        config = Path(__file__).with_name("settings.py")
        return {
            "BENCH_SETUP": "nautobot:setup",
            "NAUTOBOT_CONFIG": str(config),
            "NAUTOBOT_ROOT": str(folder),
        }


def warm_time(result: Result) -> float:
    return fmean(result.per_page(WALL, page) for page in result.warm_pages)


def judge(plain: Result, guarded: Result, pages: Result) -> Verdicts:
    verdicts = Verdicts()
    verdicts.at_least("Nautobot: times as fast as plain", tables.speed_up(guarded, plain), 1.5)
    share = guarded.with_background(REDIS) / plain.with_background(REDIS)
    verdicts.at_most("Nautobot: Redis calls, % of plain's", 100 * share, 10)
    verdicts.at_least("Nautobot with pages: times as fast as plain", tables.speed_up(pages, plain), 2)
    verdicts.at_least(
        "Nautobot with pages, warm: times as fast as plain", warm_time(plain) / warm_time(pages), 5
    )
    return verdicts


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.nautobot", description=__doc__)
    add = parser.add_argument
    add("--requests", type=int, default=300, help="in the mixed phase (default: 300)")
    add("--keep", type=Path, metavar="FILE", help="load the seeded database from this dump, or write it")
    options = parser.parse_args()
    if options.requests < 1:
        parser.error("--requests has to be positive.")
    with Nautobot.open(options.keep) as site, ExitStack() as cleanup:
        results = take_turns(site.workers([PLAIN, GUARD, PAGES], LOOPBACK, cleanup), options.requests)
    tables.show_warm(results)
    tables.show_mixed("a request of mixed traffic", results)
    judge(*results.values()).show()
    if wrong := [each for result in results.values() for each in result.differences(results[PLAIN])]:
        sys.exit("\n".join(wrong[:12]))


if __name__ == "__main__":
    main()
