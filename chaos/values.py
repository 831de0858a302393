"""Plain values of the cache API. Each key has one writer, which stores ever higher numbers."""

import random
from collections.abc import Iterator
from time import monotonic, monotonic_ns

from django.core.cache import cache

from chaos import tiers
from chaos.history import ValueRead, ValueSet

# The last is written by a client of Redis that is not Django's.
KEYS = ["0-0", "0-1", "1-0", "1-1", "outside"]


def store(key: str) -> ValueSet:
    number = monotonic_ns()
    if random.random() < 0.5:
        cache.set(key, number)
    else:
        cache.set_many({key: number})
    return ValueSet(key, number, monotonic())


def read_some() -> Iterator[ValueRead]:
    for keys in (random.sample(KEYS, 1), random.sample(KEYS, 3)):
        tier, began = tiers.begin(), monotonic()
        found = cache.get_many(keys) if len(keys) > 1 else {keys[0]: cache.get(keys[0])}
        yield from (ValueRead(key, found.get(key) or 0, began, tier[0]) for key in keys)
