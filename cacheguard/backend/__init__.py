from django_redis.cache import RedisCache


class GuardedCache(RedisCache):  # type: ignore[misc]
    pass
