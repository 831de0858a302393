"""A process that keeps rows in its memory, and one that writes them."""

import os
import threading
from collections.abc import Sequence

from bench.models import Product
from bench.workloads import data
from bench.workloads.timing import timed
from cacheguard import explain
from tools.servers import wait_until

_resting = threading.Event()


def is_in_memory(pks: Sequence[int]) -> list[bool]:
    """For cacheguard: read each row, and tell whether memory answered."""
    with explain() as reads:
        for pk in pks:
            data.get(pk)
    return [read.tier == "memory" for read in reads]


def hold(pks: Sequence[int]) -> int:
    """Take the rows into memory, go on reading another 50 times a second, and return the process's id."""

    def read_on() -> None:
        while not _resting.wait(0.02):
            data.get(data.HOT)

    wait_until(lambda: all(is_in_memory([*pks, data.HOT])), "the rows to be in memory")
    threading.Thread(target=read_on, daemon=True).start()
    return os.getpid()


def rest() -> None:
    _resting.set()


def compute() -> None:
    """No other thread of this process runs meanwhile, which is for about a second."""
    sum(range(60_000_000))


def save(pks: Sequence[int]) -> list[float]:
    """Return the milliseconds of each save. The rows are loaded by raw SQL, so the writer is no holder."""
    products = list(Product.objects.raw("SELECT * FROM bench_product WHERE id = ANY(%s)", [list(pks)]))
    return [timed(data.save, [product]) / 1000 for product in products]
