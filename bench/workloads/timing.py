"""Times a call, in microseconds."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from time import perf_counter
from typing import TypeVar

T = TypeVar("T")

SECONDS = 0.15


def timed(work: Callable[[T], object], inputs: Iterable[T]) -> float:
    inputs = list(inputs)
    start = perf_counter()
    for each in inputs:
        work(each)
    return (perf_counter() - start) / len(inputs) * 1e6


def repeated(work: Callable[[T], object], argument: T) -> float:
    """Make one call over and over: for a while to warm up, and as often again to measure."""
    start, calls = perf_counter(), 0
    while perf_counter() - start < SECONDS:
        work(argument)
        calls += 1
    return timed(work, [argument] * calls)


def awaited(work: Callable[[], Awaitable[object]]) -> float:
    async def repeat() -> float:
        start, calls = perf_counter(), 0
        while perf_counter() - start < SECONDS:
            await work()
            calls += 1
        return (perf_counter() - start) / calls * 1e6

    async def warm_up_and_repeat() -> float:
        await repeat()
        return await repeat()

    return asyncio.run(warm_up_and_repeat())
