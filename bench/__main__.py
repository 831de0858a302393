"""Runs the benchmarks on private servers, and prints Markdown tables."""

import argparse
import os
import platform
import sys
from collections.abc import Callable
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path
from time import monotonic

from bench.contenders import peers
from bench.parts import calls, harm, oscar, pages, trips, writes
from bench.run import Run
from tools.servers import Redis

PARTS: dict[str, Callable[[Run], None]] = {
    "oscar": oscar.on_loopback,
    "oscar-network": oscar.over_a_network,
    "oscar-gunicorn": oscar.under_gunicorn,
    "oscar-misses": oscar.misses,
    "pages": pages.on_loopback,
    "calls": calls.each_call,
    "async": calls.async_reads,
    "zipf": calls.zipf,
    "trips": trips.each_call,
    "quiet-page": trips.quiet_page,
    "holders": writes.holders,
    "flash-sale": writes.flash_sale,
    "unread-inserts": writes.unread_inserts,
    "cache-api": calls.cache_api,
    "slow-redis": harm.slow_redis,
    "large-rows": harm.large_rows,
    "scan": harm.scan,
}


def describe_machine() -> str:
    packages = {"django", "django-oscar", *(f"django-{name.partition(',')[0]}" for name in peers())}
    with Redis() as server:
        redis = server.info()["redis_version"]
    return (
        f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}, Redis {redis}, "
        + ", ".join(f"{package} {version(package)}" for package in sorted(packages))
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    add = parser.add_argument
    add("--only", action="extend", nargs="+", choices=PARTS, help="the parts to run (default: all)")
    add("--requests", type=int, default=1000, help="of Oscar's mixed traffic on loopback (default: 1000)")
    add("--keep", type=Path, metavar="FILE", help="load Oscar's seeded database from this dump, or write it")
    add("--chart", type=Path, metavar="FILE", help="where the part `calls` writes its chart, as SVG")
    options = parser.parse_args()
    if options.requests < 1:
        parser.error("--requests has to be positive.")
    print(describe_machine(), end="\n\n", flush=True)
    with ExitStack() as cleanup:
        run = Run(cleanup, options.requests, options.keep, options.chart)
        for name in options.only or PARTS:
            began = monotonic()
            PARTS[name](run)
            print(f"The part {name} took {monotonic() - began:.0f} s.\n", file=sys.stderr)
        run.verdicts.show()


if __name__ == "__main__":
    main()
