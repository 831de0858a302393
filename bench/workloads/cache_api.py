"""Django's cache API, with a value like a session."""

from django.core.cache import cache

from bench.workloads.timing import awaited, repeated

VALUE = {"user": 7, "hash": "a" * 64, "basket": list(range(10))}
KEYS = [f"key{number}" for number in range(10)]


def time_each() -> dict[str, float]:
    cache.set_many(dict.fromkeys(KEYS, VALUE) | {"count": 0})
    return {
        "get": repeated(cache.get, KEYS[0]),
        "set": repeated(lambda key: cache.set(key, VALUE), KEYS[0]),
        "get_many of 10": repeated(cache.get_many, KEYS),
        "incr": repeated(cache.incr, "count"),
        "aget": awaited(lambda: cache.aget(KEYS[0])),
        "aset": awaited(lambda: cache.aset(KEYS[0], VALUE)),
    }
