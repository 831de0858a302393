"""Reads that a cache can't help with."""

import itertools
import re
from pathlib import Path
from statistics import mean, median
from time import monotonic

from django.db import connection

from bench.models import Archived, Document
from bench.workloads import data, holding
from bench.workloads.timing import timed
from tools.servers import wait_until


def _peak_megabytes() -> float:
    """Not getrusage(), by which a spawned process inherits its parent's peak."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def browse(seconds: float) -> tuple[float, float]:
    """Return the milliseconds of the first page, and the mean of those in the seconds after it."""
    connection.ensure_connection()
    firsts = itertools.cycle(range(1, data.ARCHIVED - 300, 31))
    first, rest = timed(data.long_page, [next(firsts)]), []
    end = monotonic() + seconds
    while monotonic() < end:
        rest.append(timed(data.long_page, [next(firsts)]))
    return first / 1000, mean(rest) / 1000


def read_titles() -> dict[str, float]:
    data.page(data.HOT)  # to connect
    times = [timed(list, [Document.objects.only("title").order_by("pk")]) / 1000 for _ in range(10)]
    return {"first read, ms": times[0], "later reads, ms": median(times[1:]), "peak, MB": _peak_megabytes()}


def scan(rows: int) -> dict[str, float]:
    """For cacheguard: read many rows once, with some hot rows in memory that are not read meanwhile."""
    data.add_rows("bench_archived", data.ARCHIVED + 1, rows)
    hot = range(1, 1001)
    wait_until(lambda: all(holding.is_in_memory(hot)), "the rows to be in memory")
    before = _peak_megabytes()
    for first in range(1, rows, 100):
        Archived.objects.in_bulk(range(first, first + 100))
    return {
        "the process grew by, MB": _peak_megabytes() - before,
        "hot rows still in memory, %": 100.0 * mean(holding.is_in_memory(hot)),
    }
