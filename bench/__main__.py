"""Runs the benchmarks on private servers, and prints Markdown tables."""

import argparse
import os
import platform
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path

from bench import chart, measures, shop_load
from bench.contenders import CACHALOT, CACHEOPS, GUARD, GUARD_AWAY, GUARD_QUERIES, PLAIN, peers
from bench.measures import Timing
from bench.workers import Arena
from tools.servers import PostgreSQL

ARCHIVED = 10_000
ROUNDS = 5
CHARTED = ("hot get", "Redis hit", "in_bulk of 50", "page", "miss", "save")
# Whom to compare with (None: the fastest peer), and the least speed-up that meets the target.
TARGETS: dict[str, tuple[str | None, float] | None] = {
    "hot get": (CACHEOPS, 40),
    "Redis hit": (CACHEOPS, 4),
    "hot get_object_or_404": (CACHEOPS, 4),
    "hot filter().get()": (CACHEOPS, 4),
    "hot aget": None,
    "in_bulk of 50": (PLAIN, 1.5),
    "page": (None, 2),
    "miss": (PLAIN, 1 / 2),
    "save": (PLAIN, 1 / 3),
    "update": None,
}


def table(heading: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    heading = list(heading)
    for row in (heading, ["---"] * len(heading), *rows):
        print("|", " | ".join(map(str, row)), "|", flush=True)
    print()


class Run:
    def __init__(self, arena: Arena, chart_path: Path | None) -> None:
        self.arena = arena
        self.chart_path = chart_path
        self.everyone = [GUARD, PLAIN, *peers()]
        self.verdicts: list[tuple[str, str, str, str]] = []

    def judge(self, work: str, target: str, measured: str, met: bool) -> None:
        self.verdicts.append((work, target, measured, "met" if met else "**missed**"))

    def calls(self) -> None:
        for name in self.everyone:
            self.arena.worker(name).call("read_all")
        timings = {}
        for work in TARGETS:
            names = [GUARD_QUERIES, *self.everyone[1:]] if work == "page" else self.everyone
            timings[work] = measures.timings(self.arena, work, names, ROUNDS)
            self._judge_timing(work, timings[work])
        rows = (
            [work, *(f"{t.microseconds:,.{t.microseconds < 100:d}f}" for t in row.values()), _shares(row)]
            for work, row in timings.items()
        )
        table(["µs for each call", *self.everyone, "cacheguard's tiers"], rows)
        from_db, round_trip = self.arena.worker(PLAIN).call("floors", self.arena.redis(PLAIN).url)
        print(f"Floors: one from_db, {from_db:.1f} µs; one bare Redis round trip, {round_trip:.1f} µs.\n")
        if self.chart_path:
            chart.draw({work: timings[work] for work in CHARTED}, self.chart_path)

    def _judge_timing(self, work: str, row: dict[str, Timing]) -> None:
        ours = next(iter(row.values()))
        if work == "hot aget":
            hops, calls = ours.tiers["hops"], ours.tiers["calls"]
            self.judge(work, "no hop to a thread", f"{hops} hops in {calls:,} calls", not hops)
        if target := TARGETS[work]:
            rival = target[0] or min(peers(), key=lambda name: row[name].microseconds)
            ratio, least = row[rival].microseconds / ours.microseconds, target[1]
            if least > 1:
                self.judge(work, f"{least} times as fast as {rival}", f"{ratio:.1f} times", ratio >= least)
            else:
                self.judge(
                    work,
                    f"at most {1 / least:.0f} times the {rival}",
                    f"{1 / ratio:.2f} times",
                    ratio >= least,
                )

    def variants(self) -> None:
        rows = []
        for work, name in (("save", GUARD_QUERIES), ("update", GUARD_QUERIES), ("hot get", GUARD_AWAY)):
            beside = GUARD if name == GUARD_QUERIES else PLAIN
            row = measures.timings(self.arena, work, [name, beside], ROUNDS)
            rows.append(
                [work.removeprefix("hot "), *(f"{each}: {row[each].microseconds:.0f} µs" for each in row)]
            )
        table(["work", "variant", "beside"], rows)

    def mixed(self) -> None:
        zipf = {name: measures.zipf(self.arena, name, 6) for name in self.everyone}
        names = [GUARD_QUERIES, *self.everyone[1:]]
        pages = [self.arena.worker(name).call("pages_with_orders", 3000) for name in names]
        table(
            ["", *self.everyone],
            [
                ["Zipf: reads a second", *(f"{rate:,.0f}" for rate, _ in zipf.values())],
                ["Zipf: SELECTs in 1,000 reads", *(f"{selects:.1f}" for _, selects in zipf.values())],
                ["pages with orders: SELECTs in 1,000 views", *(f"{selects:,.1f}" for selects in pages)],
            ],
        )
        ratio, selects = zipf[GUARD][0] / zipf[CACHEOPS][0], zipf[GUARD][1]
        self.judge("Zipf, reads a second", "4 times cacheops's", f"{ratio:.1f} times", ratio >= 4)
        self.judge("Zipf, SELECTs in 1,000 reads", "at most 15", f"{selects:.1f}", selects <= 15)
        share = pages[0] / pages[names.index(CACHALOT)]
        self.judge("pages with orders, SELECTs", "at most 10% of cachalot's", f"{share:.1%}", share <= 0.1)

    def leases(self) -> None:
        reads, sent, scripted = measures.commands_for_hot_row(self.arena, 10)
        measured = f"{sent:.1f} (which run {scripted:.0f} inside Redis) at {reads:,.0f} reads"
        self.judge("one hot row, Redis commands a second", "at most 5", measured, sent <= 5)
        writes = measures.writes_to_hot_row(self.arena, [0, 2, 8, 32], 30)
        rows = ([who, f"{usual:.1f}", f"{worst:.1f}"] for who, (usual, worst) in writes.items())
        table(["update of a hot row", "median, ms", "worst, ms"], rows)

    def scan(self) -> None:
        self.arena.worker(GUARD).call("archive", ARCHIVED + 1, 1_000_000)
        with ExitStack() as cleanup:
            seen = self.arena.another(GUARD, cleanup).call("scan", ARCHIVED + 1, 1_000_000)
        measured = f"process grew {seen['growth']:.0f} MB, tier peaked at {seen['tier']:.0f} MB"
        self.judge("a million rows, memory", "within 64 MB", measured, seen["growth"] <= 64)
        measured = f"last tenth took {seen['slowdown']:.2f} times the first"
        self.judge("a million rows, speed", "no slower, within 10%", measured, seen["slowdown"] <= 1.1)

    def shop(self) -> None:
        figures = sorted(shop_load.measure(self.arena, 8).items())
        rows = (
            [page, "on" if on else "off", f"{rate:,.0f}", f"{p99:.1f}"] for (page, on), (rate, p99) in figures
        )
        table(["the shop", "cache", "requests a second", "p99, ms"], rows)


PARTS: dict[str, Callable[[Run], None]] = {
    part.__name__: part for part in (Run.calls, Run.variants, Run.mixed, Run.leases, Run.shop, Run.scan)
}


def _shares(row: dict[str, Timing]) -> str:
    tiers = next(iter(row.values())).tiers
    shares = {
        tier: count / tiers.total() for tier, count in tiers.most_common() if tier not in ("calls", "hops")
    }
    return ", ".join(f"{tier} {share:.0%}" for tier, share in shares.items() if share >= 0.005)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--only", action="append", choices=list(PARTS), help="a part to run (default: all)")
    parser.add_argument("--chart", type=Path, help="where to write the chart, as SVG")
    options = parser.parse_args()
    with PostgreSQL(fsync=True) as postgres, ExitStack() as cleanup:
        arena = Arena(postgres, cleanup, ARCHIVED)
        packages = {"django", *(f"django-{name.partition(',')[0]}" for name in peers())}
        versions = ", ".join(f"{package} {version(package)}" for package in sorted(packages))
        print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()},", end=" ")
        print(f"Redis {arena.redis(GUARD).info()['redis_version']}, {versions}\n", flush=True)
        run = Run(arena, options.chart)
        for name in options.only or PARTS:
            PARTS[name](run)
        table(["work", "target", "measured", ""], run.verdicts)


if __name__ == "__main__":
    main()
