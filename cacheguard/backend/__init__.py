"""Django's cache API on Redis: django-redis's backend, with the core's guards."""

from cacheguard.backend import checks  # noqa: F401
from cacheguard.backend.arguments import UnkeyableArgument
from cacheguard.backend.cache import GuardedCache
from cacheguard.backend.decorator import cached
from cacheguard.backend.store import RedisUnavailable

__all__ = ["GuardedCache", "RedisUnavailable", "UnkeyableArgument", "cached"]
