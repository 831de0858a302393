"""Each cache, set up as its own documentation recommends."""

from importlib.util import find_spec
from typing import Any

PLAIN, GUARD, CACHEOPS, CACHALOT = "plain ORM", "cacheguard", "cacheops", "cachalot"
CACHEX, CACHEX_LOCAL = "cachex", "cachex, local tier"
# cacheguard with queries=True, and with no Redis to reach.
GUARD_QUERIES, GUARD_AWAY = "cacheguard, queries=True", "cacheguard, Redis away"

DAY = 86400


def peers() -> list[str]:
    return [CACHEOPS, CACHALOT, *([CACHEX, CACHEX_LOCAL] if find_spec("django_cachex") else [])]


def settings_for(name: str, redis_url: str) -> dict[str, Any]:
    def cache(backend: str, **options: object) -> dict[str, Any]:
        return {"default": {"BACKEND": backend, "LOCATION": redis_url, "TIMEOUT": DAY, "OPTIONS": options}}

    if name.startswith(GUARD):
        policy = {"queries": True} if name == GUARD_QUERIES else {}
        return {
            "INSTALLED_APPS": ["cacheguard", "bench"],
            "CACHES": cache("cacheguard.backend.GuardedCache"),
            "BENCH_POLICY": policy,
        }
    if name == CACHEOPS:
        return {
            "INSTALLED_APPS": ["cacheops", "bench"],
            "CACHEOPS_REDIS": redis_url,
            "CACHEOPS": {"bench.*": {"ops": "all", "timeout": DAY}},
        }
    if name == CACHALOT:
        return {"INSTALLED_APPS": ["cachalot", "bench"], "CACHES": cache("django_redis.cache.RedisCache")}
    if name in (CACHEX, CACHEX_LOCAL):
        backend = cache("django_cachex.cache.RedisCache", tracking=name == CACHEX_LOCAL)
        return {"INSTALLED_APPS": ["django_cachex.orm", "bench"], "CACHES": backend}
    return {"INSTALLED_APPS": ["bench"]}
