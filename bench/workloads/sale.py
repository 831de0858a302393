"""Sellers and readers of one product."""

from collections.abc import Callable
from time import monotonic, sleep

from bench.workloads import data


def get_ready() -> None:
    data.get(data.HOT)


def _repeat(work: Callable[[int], object], pause: float, start: float, seconds: float) -> int:
    sleep(max(0, start - monotonic()))
    done = 0
    while monotonic() < start + seconds:
        work(data.HOT)
        done += 1
        sleep(pause)
    return done


def sell(start: float, seconds: float) -> int:
    return _repeat(data.sell, 0, start, seconds)


def watch(start: float, seconds: float) -> int:
    return _repeat(data.get, 0.001, start, seconds)
