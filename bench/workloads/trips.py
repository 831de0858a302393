"""Counts the round trips of reads and writes. Each figure is the median of calls on different rows."""

from collections.abc import Callable, Iterable
from statistics import median_high
from time import sleep
from typing import TypeVar

from django.db import transaction

from bench.counting import KINDS, SELECTS, Trips, round_trips
from bench.models import Archived, Product
from bench.workloads.data import get, long_page, save, sell

T = TypeVar("T")

CALLS = 11
EVERY, LONG_PAUSE = 2, 10


def _count(work: Callable[[T], object], argument: T) -> Trips:
    with round_trips() as counts:
        work(argument)
    return Trips(sum(counts[kind] for kind in KINDS), counts[SELECTS])


def _usual(work: Callable[[T], object], inputs: Iterable[T]) -> Trips:
    counted = [_count(work, each) for each in list(inputs)]
    return Trips(*map(median_high, zip(*counted, strict=True)))


def _listing(first: int) -> object:
    return list(Archived.objects.filter(pk__gte=first).select_related("category").order_by("pk")[:20])


def of_reads() -> dict[str, Trips]:
    reads: dict[str, Callable[[int], object]] = {
        "by primary key": lambda pk: Archived.objects.get(pk=pk),
        "by slug": lambda pk: Archived.objects.get(slug=f"product-{pk}"),
        "with select_related": lambda pk: Archived.objects.select_related("category").get(pk=pk),
        "a listing of 20": _listing,
        "a count": lambda pk: Archived.objects.filter(pk__lt=pk).count(),
    }
    # A step of 21 comes to another category each time.
    return {
        name: _usual(read, range(1000 * number, 1000 * number + 21 * CALLS, 21))
        for number, (name, read) in enumerate(reads.items(), start=1)
    }


@transaction.atomic
def _save_all(products: list[Product]) -> None:
    for product in products:
        save(product)


def _create(like: Product) -> None:
    values = {field.attname: getattr(like, field.attname) for field in Product._meta.concrete_fields}
    Product.objects.create(**values | {"id": None, "slug": f"new-{like.pk}"})


def of_writes() -> dict[str, Trips]:
    def products(first: int, count: int = CALLS) -> list[Product]:
        return [get(pk) for pk in range(first, first + count)]

    return {
        "save": _usual(save, products(100)),
        "create": _usual(_create, products(200)),
        "update": _usual(sell, (each.pk for each in products(300))),
        "delete": _usual(Product.delete, products(400)),
        "a transaction of 10 saves": _usual(_save_all, (products(500 + 10 * n, 10) for n in range(CALLS))),
    }


def of_a_quiet_page() -> dict[str, int]:
    def visit(pause: float) -> int:
        sleep(pause)
        with round_trips() as counts:
            long_page(1)
        return counts.total()  # other threads' too, since the page may wait for an audit

    steady = [visit(EVERY) for _ in range(9)][-3:]
    return {f"asked for every {EVERY} s": max(steady), f"after a pause of {LONG_PAUSE} s": visit(LONG_PAUSE)}
