"""Hot reads from a coroutine."""

from collections.abc import Awaitable, Callable

from bench.models import Product
from bench.workloads.data import HOT
from bench.workloads.timing import awaited


async def _iterate() -> list[Product]:
    return [product async for product in Product.objects.filter(category=1).order_by("pk")[:20]]


READS: dict[str, Callable[[], Awaitable[object]]] = {
    "aget": lambda: Product.objects.aget(pk=HOT),
    "async for, 20 rows": _iterate,
    "acount": lambda: Product.objects.filter(category=1).acount(),
    "aexists": lambda: Product.objects.filter(category=1).aexists(),
    "afirst": lambda: Product.objects.filter(category=1).afirst(),
}


def time_reads() -> dict[str, float]:
    return {name: awaited(read) for name, read in READS.items()}
