"""The time of single calls. Contenders take turns, round by round, so that noise falls on all alike."""

from collections.abc import Mapping
from statistics import median
from time import monotonic

from bench import chart
from bench.contenders import BUILT_IN, CACHEOPS, DJANGO_REDIS, GUARD, GUARD_LOCAL, PLAIN, peers
from bench.report import table
from bench.run import Run
from bench.workers import Worker

ROUNDS = 3
CHARTED = ("hot get", "Redis hit", "in_bulk of 50", "page", "miss", "save")
ZIPF_SECONDS = 4


def _timings(workers: Mapping[str, Worker], function: str, *args: object) -> dict[str, dict[str, float]]:
    """Return the median microseconds, by work and contender, of a function that times several works."""
    rounds = [{name: each.call(function, *args) for name, each in workers.items()} for _ in range(ROUNDS)]
    return {
        work: {name: median(each[name][work] for each in rounds) for name in workers}
        for work in rounds[0][GUARD]
    }


def _show(title: str, timings: Mapping[str, Mapping[str, float]]) -> None:
    table([title, *next(iter(timings.values()))], ([work, *row.values()] for work, row in timings.items()))


def each_call(run: Run) -> None:
    with run.arena.sites([PLAIN, GUARD, *peers()]) as sites:
        for filled in [site.worker().start("calls:fill", ROUNDS) for site in sites.values()]:
            filled.result()
        timings = _timings({name: site.worker() for name, site in sites.items()}, "calls:time_each")
    _show("µs for each call", timings)
    if run.chart:
        chart.draw({work: timings[work] for work in CHARTED}, run.chart)
    for work, rivals, target in (
        ("hot get", [CACHEOPS], 25),
        ("hot filter().get(), with JSON", [CACHEOPS], 15),
        ("page", peers(), 6),
    ):
        row = timings[work]
        rival = min(rivals, key=row.__getitem__)
        run.verdicts.at_least(f"{work}: times as fast as {rival}", row[rival] / row[GUARD], target)
    for work, most in (("save", 2), ("miss", 1.8)):
        run.verdicts.at_most(f"{work}: times plain's time", timings[work][GUARD] / timings[work][PLAIN], most)


def async_reads(run: Run) -> None:
    with run.arena.sites([PLAIN, GUARD, CACHEOPS]) as sites:
        workers = {name: site.worker() for name, site in sites.items()}
        timings = _timings(workers, "asynchronous:time_reads")
    _show("µs for a hot async read", timings)


def cache_api(run: Run) -> None:
    with run.arena.sites([GUARD, GUARD_LOCAL, DJANGO_REDIS, BUILT_IN]) as sites:
        workers = {name: site.worker() for name, site in sites.items()}
        _show("µs for a call of the cache API", _timings(workers, "cache_api:time_each"))


def zipf(run: Run) -> None:
    rates, selects = {}, {}
    with run.arena.sites([PLAIN, GUARD, *peers()]) as sites:
        for name, site in sites.items():
            workers = [site.worker(), site.worker()]
            for ready in [worker.start("calls:read_all") for worker in workers]:
                ready.result()
            start = monotonic() + 0.5
            runs = [each.start("calls:zipf", seed, start, ZIPF_SECONDS) for seed, each in enumerate(workers)]
            reads, sent = map(sum, zip(*(each.result() for each in runs), strict=True))
            rates[name], selects[name] = reads / ZIPF_SECONDS, 1000 * sent / reads
    _show("Zipf, with 1% writes", {"reads a second": rates, "SELECTs in 1,000 reads": selects})
    run.verdicts.at_least("Zipf: times cacheops's reads", rates[GUARD] / rates[CACHEOPS], 10)
