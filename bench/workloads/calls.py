"""Single reads and writes, and a mix of them."""

import itertools
import random
from time import monotonic, sleep

from django.shortcuts import get_object_or_404

from bench.counting import BACKGROUND, SELECTS, round_trips
from bench.models import Archived, Product, Specified
from bench.workloads.data import ARCHIVED, HOT, PRODUCTS, get, page, save, sell
from bench.workloads.timing import repeated, timed

HITS, BATCHES, BATCH, MISSES, WRITES = 500, 20, 50, 300, 200

# Another process has read the first of these, and nobody the second.
_cached = itertools.count(1)
_unread = itertools.count(ARCHIVED, -1)
_written = itertools.count(HOT + 1)


def _get_archived(pk: int) -> Archived:
    return Archived.objects.get(pk=pk)


def fill(rounds: int) -> None:
    for pk in range(1, rounds * (HITS + BATCHES * BATCH) + 1):
        _get_archived(pk)


def time_each() -> dict[str, float]:
    take = itertools.islice
    return {
        "hot get": repeated(get, HOT),
        "hot get_object_or_404": repeated(lambda pk: get_object_or_404(Product, pk=pk), HOT),
        "hot filter().get(), with JSON": repeated(lambda pk: Specified.objects.filter(pk=pk).get(), HOT),
        "page": repeated(page, HOT),
        "Redis hit": timed(_get_archived, take(_cached, HITS)),
        "in_bulk of 50": timed(Archived.objects.in_bulk, ([*take(_cached, BATCH)] for _ in range(BATCHES))),
        "miss": timed(_get_archived, take(_unread, MISSES)),
        "save": timed(save, map(get, take(_written, WRITES))),
        "update": timed(sell, (get(pk).pk for pk in take(_written, WRITES))),
    }


def read_all() -> None:
    for pk in range(1, PRODUCTS + 1):
        get(pk)


def zipf(seed: int, start: float, seconds: float) -> tuple[int, int]:
    """Return the reads and the SELECTs. Every hundredth row that is read is also saved."""
    weights = [1 / rank**1.1 for rank in range(1, PRODUCTS + 1)]
    pks = itertools.cycle(random.Random(seed).choices(range(1, PRODUCTS + 1), weights, k=300_000))
    sleep(max(0, start - monotonic()))
    reads = 0
    with round_trips() as counts:
        while monotonic() < start + seconds:
            for pk in itertools.islice(pks, 99):
                get(pk)
            save(get(next(pks)))
            reads += 100
    return reads, counts[SELECTS] + counts[BACKGROUND + SELECTS]
