"""Writes that meet other processes."""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import count, islice
from statistics import median
from time import monotonic, sleep

from bench.arena import Site
from bench.contenders import GUARD, PLAIN
from bench.network import Network
from bench.parts.calls import ROUNDS
from bench.report import table
from bench.run import Run
from bench.workers import Worker

SAVES, HOLDERS, MISHAPS = 100, 8, 3
SELLERS, READERS, SALE_SECONDS = 8, 2, 5
# For cacheguard to notice that a table is not read.
SETTLING_SECONDS = 10


def _kill(holder: Worker, pid: int) -> None:
    os.kill(pid, signal.SIGKILL)


def _keep_busy(holder: Worker, pid: int) -> None:
    holder.start("holding:compute")
    sleep(0.01)


def _leave_idle(holder: Worker, pid: int) -> None:
    holder.call("holding:rest")
    sleep(0.5)


FATES: dict[str, Callable[[Worker, int], None]] = {
    "a holder that is idle": _leave_idle,
    "a holder that has just exited": lambda holder, _: holder.stop(),
    "a holder that was just killed": _kill,
    "a holder that is busy in C code": _keep_busy,
}


def _save_held(site: Site, writer: Worker, pks: list[int], holders: int) -> list[float]:
    with ExitStack() as cleanup:
        crowd = [site._replace(cleanup=cleanup).worker() for _ in range(holders)]
        for held in [holder.start("holding:hold", pks) for holder in crowd]:
            held.result()
        return list(writer.call("holding:save", pks))


def _save_after(fate: Callable[[Worker, int], None], site: Site, writer: Worker, pk: int) -> float:
    with site.worker() as holder:
        fate(holder, holder.call("holding:hold", [pk]))
        return float(writer.call("holding:save", [pk])[0])


def holders(run: Run) -> None:
    pks: Iterator[int] = count(100)  # a row is written once, since one that is written often has no holders
    with run.arena.sites([PLAIN, GUARD]) as sites:
        site, writer, plain = sites[GUARD], sites[GUARD].worker(), sites[PLAIN].worker()
        for each in (writer, plain):
            each.call("holding:save", [next(pks)])  # to connect
        times = {"plain Django": plain.call("holding:save", list(islice(pks, SAVES)))}
        for crowd in (0, 2, HOLDERS):
            times[f"{crowd} holders"] = _save_held(site, writer, list(islice(pks, SAVES)), crowd)
        for name, fate in FATES.items():
            times[name] = [_save_after(fate, site, writer, next(pks)) for _ in range(MISHAPS)]
    rows = ([name, median(each), max(each)] for name, each in times.items())
    table(["save() of a row that others hold in memory", "median, ms", "worst, ms"], rows)
    ratio = median(times[f"{HOLDERS} holders"]) / median(times["plain Django"])
    run.verdicts.at_most(f"save with {HOLDERS} holders: times plain's time", ratio, 2)
    worst = max(max(times[name]) for name in FATES)
    run.verdicts.at_most("a writer's wait for a dead, exited or busy holder, ms", worst, 200)


def _sell(workers: list[Worker]) -> tuple[float, float]:
    """Return the sales and the reads in a second."""
    start, roles = monotonic() + 0.2, ["sale:sell"] * SELLERS + ["sale:watch"] * READERS
    runs = [each.start(role, start, SALE_SECONDS) for each, role in zip(workers, roles, strict=True)]
    rates = [each.result() / SALE_SECONDS for each in runs]
    return sum(rates[:SELLERS]), sum(rates[SELLERS:])


def flash_sale(run: Run) -> None:
    with run.arena.sites([PLAIN, GUARD], Network(0.002, 0.002)) as sites:
        crowds = {name: [site.worker() for _ in range(SELLERS + READERS)] for name, site in sites.items()}
        for ready in [worker.start("sale:get_ready") for crowd in crowds.values() for worker in crowd]:
            ready.result()
        rounds = [{name: _sell(crowd) for name, crowd in crowds.items()} for _ in range(ROUNDS)]
    sales, reads = ({name: median(each[name][at] for each in rounds) for name in crowds} for at in (0, 1))
    rows = [["sales a second", *sales.values()], ["reads a second", *reads.values()]]
    table(["one product, with 2 ms each way", *sales], rows)
    run.verdicts.at_least("flash sale: % of plain's sales", 100 * sales[GUARD] / sales[PLAIN], 80)


def unread_inserts(run: Run) -> None:
    with run.arena.sites([PLAIN, GUARD]) as sites:
        workers = {name: site.worker() for name, site in sites.items()}
        for settled in [each.start("unread:insert_for", SETTLING_SECONDS) for each in workers.values()]:
            settled.result()
        rounds = [
            {name: each.call("unread:insert_for", 0.5) for name, each in workers.items()}
            for _ in range(ROUNDS)
        ]
    figures = {
        figure: {name: median(each[name][figure] for each in rounds) for name in workers}
        for figure in rounds[0][GUARD]
    }
    table(
        ["an insert into a table that nobody reads", *workers],
        ([name, *row.values()] for name, row in figures.items()),
    )
    cpu, waited_for, *_ = figures.values()
    run.verdicts.at_most("an unread insert: times plain's CPU", cpu[GUARD] / cpu[PLAIN], 1.2)
    run.verdicts.at_most("an unread insert: Redis calls that it waits for", waited_for[GUARD], 0)
