"""What the workers run. Nothing here depends on which cache is installed, unless it says so."""

import asyncio
import itertools
import os
import random
import resource
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from time import monotonic, perf_counter, sleep
from typing import Any
from unittest import mock

import redis
from asgiref.sync import SyncToAsync
from django.apps import apps
from django.core.management import call_command
from django.db import connection
from django.db.models import F
from django.shortcuts import get_object_or_404

from bench.models import Archived, Product
from cacheguard.orm import process

PRODUCTS = 5000
HOT = 7
TIERS = ("memory", "redis", "miss")

_unread = itertools.count(1)
_last_round = [0.0]
_random = random.Random(1)


def seed(archived: int) -> None:
    call_command("migrate", run_syncdb=True, verbosity=0)
    with connection.cursor() as cursor:
        cursor.execute("INSERT INTO bench_category SELECT n, 'Category ' || n FROM generate_series(1, 20) n")
    add_rows("bench_product", 1, PRODUCTS)
    add_rows("bench_archived", 1, archived)


def add_rows(table: str, first: int, last: int) -> None:
    with connection.cursor() as cursor:
        cursor.execute(
            f"""
            INSERT INTO {table} (
                id, category_id, name, slug, description, price, stock, weight, active, brand,
                created, updated
            )
            SELECT n, n %% 20 + 1, 'Product ' || md5(n::text), 'product-' || n, repeat('A fine thing. ', 12),
                n %% 500 + 0.99, 1000000, n / 7.0, true, 'Brand ' || n %% 50, now(), now()
            FROM generate_series(%s, %s) n
            """,
            [first, last],
        )
        cursor.execute(f"VACUUM ANALYZE {table}")


def tiers() -> Counter[str]:
    """cacheguard's own count of which tier answered."""
    runtime = process.current().runtime if apps.is_installed("cacheguard") else None
    counted: Counter[str] = Counter()
    for (_, event), count in runtime.stats.counts.copy().items() if runtime else ():
        if event in TIERS or event.startswith("bypass"):
            counted[event] += count
    return counted


@contextmanager
def counting_selects() -> Iterator[list[int]]:
    count = [0]

    def note(execute: Callable[..., Any], sql: str, *rest: object) -> Any:
        count[0] += sql.startswith("SELECT")
        return execute(sql, *rest)

    with connection.execute_wrapper(note):
        yield count


def timed(work: Callable[[Any], object], inputs: Iterable[Any]) -> tuple[float, Counter[str]]:
    """Microseconds for each input, and the tiers that answered."""
    inputs, before = list(inputs), tiers()
    start = perf_counter()
    for each in inputs:
        work(each)
    return (perf_counter() - start) / len(inputs) * 1e6, tiers() - before


def repeated(work: Callable[[Any], object], argument: object = HOT) -> tuple[float, Counter[str]]:
    """One call over and over: a third of a second to warm up, and as long again to measure."""
    start, calls = monotonic(), 0
    while monotonic() - start < 0.35:
        work(argument)
        calls += 1
    return timed(work, [argument] * calls)


def get(pk: int) -> Product:
    product: Product = Product.objects.get(pk=pk)
    return product


def page(visit: tuple[int, int]) -> object:
    pk, number = visit
    listed = Product.objects.filter(active=True).select_related("category").order_by("name", "id")
    product = get_object_or_404(Product.objects.select_related("category"), slug=f"product-{pk}", active=True)
    return product, listed.count(), list(listed[number * 20 : number * 20 + 20])


def sell(pk: int) -> None:
    Product.objects.filter(pk=pk, stock__gt=0).update(stock=F("stock") - 1)


def read_all() -> None:
    for pk in range(1, PRODUCTS + 1):
        get(pk)


def _shuffled(count: int) -> list[int]:
    """Rows that are cached, but not read often enough for any process to keep them."""
    sleep(max(0, _last_round[0] + 1.3 - monotonic()))
    get(HOT)
    return _random.sample(range(HOT + 1, PRODUCTS + 1), count)


def _batches() -> list[list[int]]:
    pks = _shuffled(4500)
    return [pks[start : start + 50] for start in range(0, len(pks), 50)]


def _saves() -> tuple[float, Counter[str]]:
    return timed(Product.save, [get(pk) for pk in _shuffled(300)])


def _hot_aget() -> tuple[float, Counter[str]]:
    async def read(seconds: float) -> int:
        start, calls = monotonic(), 0
        while monotonic() - start < seconds:
            for _ in range(20):
                await Product.objects.aget(pk=HOT)
            calls += 20
        return calls

    async def measure() -> tuple[float, Counter[str]]:
        await read(0.35)
        with mock.patch.object(
            SyncToAsync, "__call__", autospec=True, side_effect=SyncToAsync.__call__
        ) as hop:
            calls = await read(1.1)  # longer than a lease
        start = perf_counter()
        timed_calls = await read(0.35)
        return (perf_counter() - start) / timed_calls * 1e6, Counter(calls=calls, hops=hop.call_count)

    return asyncio.run(measure())


ROUNDS: dict[str, Callable[[], tuple[float, Counter[str]]]] = {
    "hot get": partial(repeated, get),
    "Redis hit": lambda: timed(get, _shuffled(2000)),
    "hot get_object_or_404": partial(repeated, lambda pk: get_object_or_404(Product, pk=pk)),
    "hot filter().get()": partial(repeated, lambda pk: Product.objects.filter(pk=pk).get()),
    "hot aget": _hot_aget,
    "in_bulk of 50": lambda: timed(Product.objects.in_bulk, _batches()),
    "miss": lambda: timed(lambda pk: Archived.objects.get(pk=pk), itertools.islice(_unread, 500)),
    "save": _saves,
    "update": lambda: timed(sell, _shuffled(300)),
    "page": partial(repeated, page, (HOT, 0)),
}


def one_round(name: str) -> tuple[float, Counter[str]]:
    result = ROUNDS[name]()
    _last_round[0] = monotonic()
    return result


def floors(url: str) -> tuple[float, float]:
    """Microseconds for one from_db, and for one GET on a held connection."""
    names = [field.attname for field in Product._meta.concrete_fields]
    row = Product.objects.values_list(*names).get(pk=HOT)
    wire: Any = redis.ConnectionPool.from_url(url).get_connection()
    packed = wire.pack_command("GET", "nothing")

    def round_trip(_: object) -> None:
        wire.send_packed_command(packed, check_health=False)
        wire.read_response()

    return repeated(lambda _: Product.from_db("default", names, row))[0], repeated(round_trip)[0]


def pages_with_orders(views: int) -> float:
    """SELECTs in 1,000 page views, with one order in 100."""
    draw = random.Random(2)
    for pk in range(1, 201):
        page((pk, pk % 10))
    with counting_selects() as selects:
        for view in range(views):
            page((draw.randint(1, 200), draw.randrange(10)))
            if view % 100 == 99:
                sell(draw.randint(1, 200))
    return selects[0] / views * 1000


def zipf(seed_: int, start: float, seconds: float) -> tuple[int, int]:
    """Reads and SELECTs. Every hundredth row that is read is also saved."""
    weights = [1 / rank**1.1 for rank in range(1, PRODUCTS + 1)]
    pks = itertools.cycle(random.Random(seed_).choices(range(1, PRODUCTS + 1), weights, k=500_000))
    sleep(max(0, start - monotonic()))
    reads = 0
    with counting_selects() as selects:
        while monotonic() < start + seconds:
            for pk in itertools.islice(pks, 99):
                get(pk)
            product = get(next(pks))
            product.stock -= 1
            product.save()
            reads += 100
    return reads, selects[0]


def hold(seconds: float, pause: float, until: Any = None) -> int:
    """Read the hot row for so long, or until an event is set. Returns the reads."""
    start, reads = monotonic(), 0
    while monotonic() - start < seconds and not (until and reads % 20 == 0 and until.is_set()):
        get(HOT)
        reads += 1
        if pause:
            sleep(pause)
    return reads


def pid() -> int:
    return os.getpid()


def sell_hot() -> float:
    return timed(sell, [HOT])[0]


def archive(first: int, count: int) -> None:
    """For cacheguard: more rows, all in Redis."""
    add_rows("bench_archived", first, first + count - 1)
    Archived.objects.filter(pk__gte=first).warm()


def _resident_bytes() -> int:
    """Not getrusage(): a spawned process inherits its parent's peak."""
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def scan(first: int, count: int) -> dict[str, float]:
    """For a new cacheguard process: read distinct rows, every 20th often enough to earn a lease."""
    Archived.objects.get(pk=first)
    runtime = process.current().runtime
    assert runtime is not None
    before, tier_peak = _resident_bytes(), 0
    tenths, resident = [], []
    for tenth in range(first, first + count, count // 10):
        start = perf_counter()
        for pk in range(tenth, tenth + count // 10):
            for _ in range(1 if pk % 20 else 9):
                Archived.objects.get(pk=pk)
            tier_peak = max(tier_peak, runtime.local.bytes)
        tenths.append(perf_counter() - start)
        resident.append(_resident_bytes())
    return {
        "growth": (max(resident) - before) / 2**20,
        "tier": tier_peak / 2**20,
        "slowdown": tenths[-1] / tenths[0],
    }
