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


def hops_to_a_thread() -> int:
    """Count them for longer than any lease or audit lasts."""

    async def read_for(seconds: float) -> None:
        end = monotonic() + seconds
        while monotonic() < end:
            for read in READS.values():
                await read()

    async def count() -> int:
        await read_for(0.5)
        with mock.patch.object(
            SyncToAsync, "__call__", autospec=True, side_effect=SyncToAsync.__call__
        ) as hop:
            await read_for(1.5)
        return hop.call_count

    return asyncio.run(count())
