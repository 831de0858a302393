"""Each cache, set up as its own documentation recommends."""

from importlib.util import find_spec

PLAIN, GUARD, CACHEOPS, CACHALOT = "plain", "cacheguard", "cacheops", "cachalot"
CACHEX, CACHEX_LOCAL = "cachex", "cachex, local tier"
# These are backends of the cache API, and leave the ORM alone.
GUARD_LOCAL, DJANGO_REDIS, BUILT_IN = "cacheguard, LOCAL", "django-redis", "Django's RedisCache"
# These reuse output: whole pages, and with FRAGMENTS some parts of templates too.
PAGES, FRAGMENTS, CACHE_PAGE, CACHED_VIEW_AS = "pages", "fragments", "cache_page", "cached_view_as"
GUARDED = GUARD, PAGES, FRAGMENTS

DAY = 86400


def peers() -> list[str]:
    return [CACHEOPS, CACHALOT, *([CACHEX, CACHEX_LOCAL] if find_spec("django_cachex") else [])]


def settings_for(name: str, redis_url: str) -> dict[str, object]:
    def cache(backend: str, **options: object) -> dict[str, object]:
        return {"default": {"BACKEND": backend, "LOCATION": redis_url, "TIMEOUT": DAY, "OPTIONS": options}}

    if name == GUARD:
        return {
            "INSTALLED_APPS": ["cacheguard", "bench"],
            "CACHES": cache("cacheguard.backend.GuardedCache"),
            "CACHEGUARD": {"MODELS": {"bench.*": {"queries": True}}},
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
    if name == GUARD_LOCAL:
        return {"CACHES": cache("cacheguard.backend.GuardedCache", LOCAL=True)}
    if name == DJANGO_REDIS:
        return {"CACHES": cache("django_redis.cache.RedisCache")}
    if name == BUILT_IN:
        return {"CACHES": cache("django.core.cache.backends.redis.RedisCache")}
    return {}
