"""The cases in which a cache can make a site slower than it is without one."""

from bench.contenders import GUARD, PLAIN
from bench.network import Network
from bench.report import table
from bench.run import Run

SCANNED = 1_000_000


def slow_redis(run: Run) -> None:
    with run.arena.sites([PLAIN, GUARD], Network(redis=0.05)) as sites:
        workers = {name: site.worker() for name, site in sites.items()}
        figures = {
            "plain Django": workers[PLAIN].call("harm:browse", 2),
            "Redis answers in 100 ms": workers[GUARD].call("harm:browse", 10),
        }
    with run.arena.sites([GUARD]) as sites:
        sites[GUARD].redis.kill()
        figures["Redis is dead"] = sites[GUARD].worker().call("harm:browse", 2)
    rows = ([name, *each] for name, each in figures.items())
    table(["a page of 30 reads that are not in memory", "the first, ms", "mean of the rest, ms"], rows)
    ratio = figures["Redis answers in 100 ms"][1] / figures["plain Django"][1]
    run.verdicts.at_most("a page with Redis at 100 ms: times plain's time", ratio, 3)


def large_rows(run: Run) -> None:
    figures = {}
    with run.arena.sites([PLAIN, GUARD]) as sites, sites[GUARD].redis.client() as client:
        client.config_set("slowlog-log-slower-than", 100)
        client.config_set("slowlog-max-len", 10_000)
        for name, site in sites.items():
            site.worker().call("data:add_documents")
            figures[name] = site.worker().call("harm:read_titles")
        longest = max((entry["duration"] for entry in client.slowlog_get(10_000)), default=0) / 1000
    ours, plain = figures[GUARD], figures[PLAIN]
    table(
        ['only("title") of 1,000 rows of 100 KB', *sites], ([name, plain[name], ours[name]] for name in ours)
    )
    for name in ours:
        run.verdicts.at_most(f"only() on large rows, {name}: times plain's", ours[name] / plain[name], 2)
    run.verdicts.at_most("only() on large rows: longest call in Redis, ms", longest, 5)


def scan(run: Run) -> None:
    with run.arena.sites([GUARD]) as sites:
        figures = sites[GUARD].worker().call("harm:scan", SCANNED)
    table([f"after {SCANNED:,} rows were read once", GUARD], figures.items())
    growth, kept = figures.values()
    run.verdicts.at_most("a scan: the process's growth, MB", growth, 64)
    run.verdicts.at_least("a scan: hot rows still in memory, %", kept, 100)
