"""Decides which failed calls of the cache API raise, and has the keys of the others deleted later."""

from collections.abc import Iterable
from contextlib import suppress

import redis
from django.core.exceptions import ImproperlyConfigured
from django_redis.exceptions import ConnectionInterrupted

from cacheguard.backend.clients import GuardedClient
from cacheguard.backend.keyspace import Keyspace, keyspace_of

# How the keys start under which Django keeps copies of what it can render, or read from the database, again.
COPIES = ("views.decorators.cache.", "template.cache.", "django.contrib.sessions.cached_db")
# What django-redis's client raises, or lets through.
ERRORS = (ConnectionInterrupted, redis.RedisError)
# After these a key may still hold what a write was meant to replace. Other errors are the command's fault.
LOST_WRITE = (redis.ConnectionError, redis.TimeoutError, redis.exceptions.OutOfMemoryError)


def cause_of(error: BaseException) -> BaseException:
    while isinstance(error, ConnectionInterrupted) and error.__cause__:
        error = error.__cause__
    return error


def is_copy(key: object) -> bool:
    return str(key).startswith(COPIES)


class LostWrites:
    """Queues deletes for one backend. When a queue is full, a wider delete takes the place of a key's."""

    def __init__(self, client: GuardedClient, version: int, may_clear: bool) -> None:
        """`may_clear` says that every value of the alias can be done without."""
        self._client = client
        self._version = version
        self._may_clear = may_clear

    def forget_keys(self, keys: Iterable[str], version: int | None, prefix: str | None = None) -> bool:
        """Say whether all of the keys will be deleted."""
        outcomes = [self._forget_key(key, self._client.make_key(key, version, prefix)) for key in keys]
        return all(outcomes)

    def forget_keyspace(self, keyspace: Keyspace) -> bool:
        """Say whether the keyspace will be deleted."""
        stores = [server.store for server in self._client.servers()]
        outcomes = [store.delete_later(keyspace) for store in stores]
        if all(outcomes):
            return True
        everything = self._keyspace("")
        return everything is not None and all(store.delete_later(everything, force=True) for store in stores)

    def _forget_key(self, key: str, name: str) -> bool:
        store = self._client.server_for(name).store
        if store.delete_later(name.encode()):
            return True
        starts = [start for start in COPIES if str(key).startswith(start)] + [""] * self._may_clear
        for keyspace in filter(None, map(self._keyspace, starts)):
            if keyspace.shape.fullmatch(name.encode()):
                return store.delete_later(keyspace, force=True)
        return False

    def _keyspace(self, start: str) -> Keyspace | None:
        """Return the alias's keys that start so, unless its key function hides which those are."""
        with suppress(ImproperlyConfigured):
            keyspace = keyspace_of(
                lambda key, version: self._client.make_key(start + key, version), self._version
            )
            if start in keyspace.pattern:
                return keyspace
        return None
