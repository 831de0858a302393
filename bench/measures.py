"""The measurements. Contenders take turns, round by round, so that noise falls on all alike."""

import multiprocessing
import os
import signal
from collections import Counter
from contextlib import ExitStack
from statistics import median
from time import monotonic, sleep
from typing import NamedTuple

from bench.contenders import GUARD
from bench.workers import Arena
from tools.servers import wait_until


class Timing(NamedTuple):
    microseconds: float
    tiers: Counter[str]


def timings(arena: Arena, work: str, contenders: list[str], rounds: int) -> dict[str, Timing]:
    results = [
        {name: arena.worker(name).call("one_round", work) for name in contenders} for _ in range(rounds)
    ]
    return {
        name: Timing(
            median(each[name][0] for each in results), sum((each[name][1] for each in results), Counter())
        )
        for name in contenders
    }


def zipf(arena: Arena, name: str, seconds: float) -> tuple[float, float]:
    """Reads a second in two processes, and SELECTs in 1,000 reads."""
    with ExitStack() as cleanup:
        workers = [arena.worker(name), arena.another(name, cleanup)]
        for worker in workers:
            worker.call("read_all")
        start = monotonic() + 1
        runs = [worker.start("zipf", seed, start, seconds) for seed, worker in enumerate(workers)]
        reads, selects = map(sum, zip(*(run.result() for run in runs), strict=True))
    return reads / seconds, selects / reads * 1000


def commands_for_hot_row(arena: Arena, seconds: float) -> tuple[float, float, float]:
    """Each second: reads, the commands that one process sends, and those that its scripts run."""
    worker = arena.worker(GUARD)
    sleep(7)  # until every other process has gone quiet
    worker.call("hold", 2, 0)
    redis = arena.redis(GUARD)
    with redis.client() as client, redis.client() as watcher:
        client.ping()  # so that its handshake is not counted
        with watcher.monitor() as monitor:
            reads = worker.call("hold", seconds, 0)
            client.echo("end")
            senders: Counter[bool] = Counter()
            while (command := monitor.next_command())["command"] != "ECHO end":
                senders[command["client_type"] == "lua"] += 1
    return reads / seconds, senders[False] / seconds, senders[True] / seconds


def _lease_holders(arena: Arena) -> int:
    with arena.redis(GUARD).client() as client:
        (key,) = client.keys("*:bench_product:row:7") or ["none"]
        return sum(field.startswith(b"l") for field in client.hkeys(key))


def writes_to_hot_row(arena: Arena, crowds: list[int], writes: int) -> dict[str, tuple[float, float]]:
    """The median and the worst time of an update, in milliseconds, by who holds leases on the row."""
    writer, figures = arena.worker(GUARD), {}

    def write_when_held(holders: int) -> float:
        wait_until(lambda: _lease_holders(arena) >= holders, f"{holders} lease holders")
        return float(writer.call("sell_hot")) / 1000

    with multiprocessing.Manager() as shared, ExitStack() as cleanup:
        done, pids = shared.Event(), list[int]()
        for crowd in crowds:
            while len(pids) < crowd:
                holder = arena.another(GUARD, cleanup)
                cleanup.callback(done.set)
                pids.append(holder.call("pid"))
                holder.start("hold", 600, 0.02, done)
            times = [write_when_held(crowd) for _ in range(writes)]
            figures[f"{crowd} holders"] = median(times), max(times)
        times = []
        for _ in range(3):
            wait_until(lambda: _lease_holders(arena) >= len(pids), "all lease holders")
            os.kill(pids.pop(), signal.SIGKILL)
            times.append(write_when_held(0))
        figures["a dead holder"] = median(times), max(times)
    return figures
