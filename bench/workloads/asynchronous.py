"""Hot reads from a coroutine."""

import asyncio
from collections.abc import Awaitable, Callable
from time import monotonic
from unittest import mock

from asgiref.sync import SyncToAsync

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


def hops_to_a_thread() -> dict[str, float]:
    """Return the hops in 1,000 calls of each read, which goes on for several leases."""

    async def count(read: Callable[[], Awaitable[object]]) -> float:
        for _ in range(5):
            await read()
        end, calls = monotonic() + 0.5, 0
        with mock.patch.object(
            SyncToAsync, "__call__", autospec=True, side_effect=SyncToAsync.__call__
        ) as hop:
            while monotonic() < end:
                await read()
                calls += 1
        return 1000 * hop.call_count / calls

    return {name: asyncio.run(count(read)) for name, read in READS.items()}
