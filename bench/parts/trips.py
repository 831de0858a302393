"""The round trips that a caller waits for, which is what counts over a network."""

from bench.contenders import GUARD, PLAIN
from bench.report import table
from bench.run import Run

WRITE_TARGETS = {"save": 4, "create": 4, "update": 4, "delete": 4, "a transaction of 10 saves": 14}


def each_call(run: Run) -> None:
    with run.arena.sites([PLAIN, GUARD]) as sites:
        first, second = sites[GUARD].worker(), sites[GUARD].worker()
        misses, hits = first.call("trips:of_reads"), second.call("trips:of_reads")
        plain, ours = sites[PLAIN].worker().call("trips:of_writes"), first.call("trips:of_writes")
    rows = ([read, misses[read].total, misses[read].selects, hits[read].total] for read in misses)
    table(["round trips of a read", "a miss", "its SELECTs", "a hit in Redis"], rows)
    table(["round trips of a write", PLAIN, GUARD], ([w, plain[w].total, ours[w].total] for w in ours))
    run.verdicts.at_most("a hit in Redis: round trips", max(each.total for each in hits.values()), 2)
    run.verdicts.at_most("a miss: round trips", max(each.total for each in misses.values()), 3)
    run.verdicts.at_most("a miss: SELECTs", max(each.selects for each in misses.values()), 1)
    for write, target in WRITE_TARGETS.items():
        run.verdicts.at_most(f"{write}: round trips", ours[write].total, target)


def quiet_page(run: Run) -> None:
    with run.arena.sites([PLAIN, GUARD]) as sites:
        started = [site.worker().start("trips:of_a_quiet_page") for site in sites.values()]
        plain, ours = (each.result() for each in started)
    table(
        ["round trips of a warm page of 30 reads", *sites], ([when, plain[when], ours[when]] for when in ours)
    )
    for (when, trips), target in zip(ours.items(), (3, 4), strict=True):
        run.verdicts.at_most(f"a warm page, {when}: round trips", trips, target)
