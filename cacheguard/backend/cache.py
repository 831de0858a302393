"""django-redis's backend, with the core's guards."""

import inspect
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from asgiref.sync import sync_to_async
from django.conf import settings
from django.core.cache.backends.base import DEFAULT_TIMEOUT, MEMCACHE_MAX_KEY_LENGTH, BaseCache
from django_redis.cache import RedisCache
from django_redis.client import DefaultClient, ShardClient
from django_redis.util import CacheKey
from redis import Redis

from cacheguard.backend.clients import GuardedClient, Number, guarded_client, raw_client
from cacheguard.backend.computing import MISSING, Computation, lookup
from cacheguard.backend.failures import ERRORS, LOST_WRITE, LostWrites, cause_of, is_copy
from cacheguard.backend.keyspace import Keyspace, keyspace_matching, keyspace_of
from cacheguard.backend.locks import Lock
from cacheguard.backend.rows import clear_rows
from cacheguard.backend.store import RedisUnavailable
from cacheguard.core.client.options import (
    BadOption,
    Options,
    has_own_classes,
    normalize,
    read_flag,
    unknown_arguments,
)
from cacheguard.core.rng import random

DEFAULT_JITTER = 0.1

# Those of django-redis's further methods that write, and the names that they give to the keys they change.
_WRITES = frozenset(
    "persist expire expire_at pexpire pexpire_at sadd srem spop smove sdiffstore sinterstore sunionstore "
    "hset hdel zadd zrem zincrby zpopmax zpopmin zremrangebyscore".split()
)
_WRITTEN_KEYS = ("key", "name", "dest", "source", "destination")


def _given(**arguments: object) -> dict[str, object]:
    """django-redis's ShardClient objects even to `client=None`."""
    return {name: value for name, value in arguments.items() if value is not None}


class GuardedCache(RedisCache):  # type: ignore[misc]
    """docs/cache-api.md says what it promises."""

    def __init__(self, server: str | list[str], params: Options) -> None:
        """Bad settings raise at first use, not here, where they would keep Django's checks from running."""
        options = params.get("OPTIONS", {})
        super().__init__(server, {**params, "OPTIONS": options if isinstance(options, Mapping) else {}})
        self._entry = {**params, "LOCATION": server}
        self._default_scan_itersize = getattr(settings, "DJANGO_REDIS_SCAN_ITERSIZE", None)

    @cached_property
    def _settings(self) -> Options:
        params = normalize(self._entry)
        if not has_own_classes(params) and (unknown := sorted(unknown_arguments(params))):
            raise BadOption(" ".join(unknown))
        self._ignore_exceptions: bool = read_flag("IGNORE_EXCEPTIONS", self._ignore_exceptions)
        return params

    @cached_property
    def client(self) -> DefaultClient:
        """django-redis's client on redis-py's connections. `get_redis_connection` uses it."""
        return raw_client(self._client_cls, self._settings, self)

    @cached_property
    def _guarded(self) -> GuardedClient:
        return guarded_client(self._client_cls, self._settings, self)

    def close(self, **kwargs: object) -> None:
        if "client" in vars(self):
            self.client.close()

    def get(
        self, key: str, default: object = None, version: int | None = None, client: Redis | None = None
    ) -> Any:
        name = self._check(key, version)
        try:
            return self._guarded.get(name, default=default, version=version, **_given(client=client))
        except ERRORS as error:
            self._failed_to_read(error)
        return default

    def get_many(
        self, keys: Iterable[str], version: int | None = None, client: Redis | None = None
    ) -> dict[str, Any]:
        by_name = {self._check(key, version): key for key in keys}
        try:
            found = self._guarded.get_many(list(by_name), version=version, **_given(client=client))
            return {by_name[name]: value for name, value in found.items()}
        except ERRORS as error:
            self._failed_to_read(error)
        return {}

    def has_key(self, key: str, version: int | None = None, client: Redis | None = None) -> bool:
        self._check(key, version)
        try:
            return bool(self._guarded.has_key(key, version=version, **_given(client=client)))
        except ERRORS as error:
            self._failed_to_read(error)
        return False

    def get_or_set(
        self, key: str, default: object, timeout: float | None = DEFAULT_TIMEOUT, version: int | None = None
    ) -> Any:
        value, computation = self._look(key, timeout, version)
        return computation.run(default) if computation else value

    async def aget_or_set(
        self,
        key: str,
        default: object,
        timeout: float | None = DEFAULT_TIMEOUT,  # noqa: ASYNC109
        version: int | None = None,
    ) -> Any:
        """`default` may be a coroutine function."""
        value, computation = await sync_to_async(self._look)(key, timeout, version)
        return await computation.arun(default) if computation else value

    def _look(
        self, key: str, timeout: float | None, version: int | None
    ) -> tuple[object, Computation | None]:
        self._check(key, version)
        try:
            if (value := lookup(self._guarded, key, version)) is not MISSING:
                return value, None
        except ERRORS as error:
            self._failed_to_read(error)
        name = self._guarded.make_key(key, version=version)
        return None, Computation(self._guarded, name, self._shortened(timeout))

    def set(
        self,
        key: str,
        value: object,
        timeout: float | None = DEFAULT_TIMEOUT,
        version: int | None = None,
        client: Redis | None = None,
        nx: bool = False,
        xx: bool = False,
    ) -> bool | None:
        self._check(key, version)
        options = _given(client=client, nx=nx or None, xx=xx or None)
        with self._writing([] if nx else [key], version):
            return bool(self._guarded.set(key, value, self._exact(timeout), version=version, **options))
        return None

    def add(
        self,
        key: str,
        value: object,
        timeout: float | None = DEFAULT_TIMEOUT,
        version: int | None = None,
        client: Redis | None = None,
    ) -> bool | None:
        """A failed `add` leaves nothing outdated, and its key may be another caller's lock, so that stays."""
        self._check(key, version)
        with self._writing():
            return bool(self._guarded.add(key, value, self._exact(timeout), version, **_given(client=client)))
        return None

    def touch(
        self,
        key: str,
        timeout: float | None = DEFAULT_TIMEOUT,
        version: int | None = None,
        client: Redis | None = None,
    ) -> bool | None:
        self._check(key, version)
        with self._writing([key], version):
            return bool(self._guarded.touch(key, self._exact(timeout), version, **_given(client=client)))
        return None

    def incr(
        self, key: str, delta: Number = 1, version: int | None = None, *more: object, **options: object
    ) -> Any:
        self._check(key, version)
        with self._writing([key], version):
            return self._guarded.incr(key, delta, version, *more, **options)
        return None

    def decr(
        self, key: str, delta: Number = 1, version: int | None = None, client: Redis | None = None
    ) -> Any:
        self._check(key, version)
        with self._writing([key], version):
            return self._guarded.decr(key, delta, version, **_given(client=client))
        return None

    def delete(
        self, key: str, version: int | None = None, prefix: str | None = None, client: Redis | None = None
    ) -> bool:
        self._check(key, version)
        with self._writing([key], version, prefix):
            return bool(self._guarded.delete(key, version=version, **_given(prefix=prefix, client=client)))
        return False

    def set_many(
        self,
        data: Mapping[str, object],
        timeout: float | None = DEFAULT_TIMEOUT,
        version: int | None = None,
        client: Redis | None = None,
    ) -> list[str]:
        """Each key draws its own expiry. Returns the keys that may not have been stored."""
        keys = self._check_all(data, version)
        with self._writing(keys, version):
            sharded = isinstance(self._guarded, ShardClient)
            batch = None if sharded else (client or self._guarded.get_client()).pipeline()
            for key, value in data.items():
                self._guarded.set(
                    key, value, self._shortened(timeout), version=version, **_given(client=batch)
                )
            if batch is not None:
                batch.execute()
            return []
        return keys

    def delete_many(
        self, keys: Iterable[str], version: int | None = None, client: Redis | None = None
    ) -> int | None:
        if keys := self._check_all(keys, version):
            with self._writing(keys, version):
                return int(self._guarded.delete_many(keys, version=version, **_given(client=client)) or 0)
        return None

    def delete_pattern(
        self,
        pattern: str,
        version: int | None = None,
        prefix: str | None = None,
        client: Redis | None = None,
        itersize: int | None = None,
    ) -> int | None:
        options = _given(prefix=prefix, client=client, itersize=itersize or self._default_scan_itersize)
        glob = self._guarded.make_pattern(pattern, version=version, prefix=prefix)
        with self._writing(keyspace=keyspace_matching(glob)):
            for server in self._guarded.servers():
                with server.store.raising():
                    server.store.revoke_fills(glob)
            return int(self._guarded.delete_pattern(pattern, version=version, **options))
        return None

    def incr_version(
        self, key: str, delta: int = 1, version: int | None = None, client: Redis | None = None
    ) -> int | None:
        """Move the stored bytes with their expiry, so that it works for None too."""
        version = self.version if version is None else version
        plain = key.original_key() if isinstance(key, CacheKey) else key
        old, new = self._guarded.make_key(key, version), self._guarded.make_key(plain, version + delta)
        source, target = (client or self._guarded.server_for(name) for name in (old, new))
        with self._writing([old, new]):
            batch = source.pipeline()
            batch.get(old)
            batch.pttl(old)
            payload, left = batch.execute()
            if payload is None or left in (0, -2):
                raise ValueError(f"Key {key!r} not found")
            if new != old:
                target.set(new, payload, px=left if left > 0 else None)
                source.delete(old)
            return version + delta
        return None

    def clear(self) -> None:
        """Delete this alias's values in all versions, and its cached rows."""
        keyspace = keyspace_of(self._guarded.make_key, self.version)
        with self._writing(keyspace=keyspace):
            for server in self._guarded.servers():
                with server.store.raising():
                    server.store.delete_keyspace(keyspace)
                clear_rows(server.params)

    def lock(
        self,
        key: str,
        version: int | None = None,
        timeout: float | None = None,
        sleep: float = 0.1,
        blocking: bool = True,
        blocking_timeout: float | None = None,
        client: Redis | None = None,
        thread_local: bool = True,
        *,
        expire: float | None = None,
        auto_renewal: bool = True,
    ) -> Lock:
        """`expire` is python-redis-lock's name for `timeout`. A lock is always on the alias's own Redis."""
        name = self._guarded.make_key(key, version=version)
        return Lock(
            self._guarded.server_for(name).without_memory(),
            name,
            timeout=expire or timeout,
            sleep=sleep,
            blocking=blocking,
            blocking_timeout=blocking_timeout,
            thread_local=thread_local,
            auto_renewal=auto_renewal,
        )

    def iter_keys(self, *args: object, **options: object) -> Iterator[str]:
        with self._writing():
            yield from self._guarded.iter_keys(*args, **options)

    def _check(self, key: str, version: int | None) -> str:
        """Warn of a key as Django does, and return its name in Redis."""
        name: str = self._guarded.make_key(key, version=version)
        is_stock = type(self).validate_key is BaseCache.validate_key
        if not is_stock or len(name) > MEMCACHE_MAX_KEY_LENGTH or " " in name or not name.isprintable():
            self.validate_key(name)
        return name

    def _check_all(self, keys: Iterable[str], version: int | None) -> list[str]:
        keys = list(keys)
        for key in keys:
            self._check(key, version)
        return keys

    def _exact(self, timeout: float | None) -> float | None:
        return self._shortened(timeout) if timeout is DEFAULT_TIMEOUT else timeout

    def _shortened(self, timeout: float | None) -> float | None:
        timeout = self.default_timeout if timeout is DEFAULT_TIMEOUT else timeout
        jitter: float = self._settings["OPTIONS"].get("JITTER", DEFAULT_JITTER)
        return None if timeout is None else float(timeout) * (1 - jitter * random())

    def _failed_to_read(self, error: Exception) -> None:
        """Raise, unless the read is to count as a miss."""
        if not isinstance(cause := cause_of(error), RedisUnavailable):
            if not self._ignore_exceptions:
                raise cause from None
            self._log_ignored(cause)

    @contextmanager
    def _writing(
        self,
        keys: Sequence[str] = (),
        version: int | None = None,
        prefix: str | None = None,
        keyspace: Keyspace | None = None,
    ) -> Iterator[None]:
        """Hide a failure only if what the call was to change will be deleted when Redis returns."""
        try:
            yield
        except ERRORS as error:
            cause, ignores = cause_of(error), self._ignore_exceptions
            is_lost = isinstance(cause, LOST_WRITE)
            if not (ignores or (is_lost and keys and all(map(is_copy, keys)))):
                raise cause from None
            lost = LostWrites(self._guarded, self.version, may_clear=ignores)
            if is_lost and not (
                lost.forget_keyspace(keyspace) if keyspace else lost.forget_keys(keys, version, prefix)
            ):
                raise cause from None
            self._log_ignored(cause)
            self._guarded.servers()[0].store.warn(
                f"{'IGNORE_EXCEPTIONS hid a failed cache call' if ignores else 'A copy could not be cached'} "
                f"({type(cause).__name__}). Keys that missed a write are deleted as soon as Redis allows."
            )

    def _log_ignored(self, error: BaseException) -> None:
        if self._log_ignored_exceptions:
            self.logger.error("Exception ignored", exc_info=error)


def stock_client(cache: BaseCache) -> GuardedClient | None:
    """Return the cache's client if equal bytes in Redis are sure to give equal values."""
    client = cache._guarded if type(cache) is GuardedCache else None
    return client if client is not None and client.has_stock_pickles else None


def _passed_on(name: str) -> Callable[..., object]:
    signature = inspect.signature(getattr(DefaultClient, name)) if name in _WRITES else None

    def method(self: GuardedCache, *args: object, **options: object) -> object:
        given = signature.bind_partial(self, *args, **options).arguments if signature else {}
        keys = [given[each] for each in _WRITTEN_KEYS if each in given]
        with self._writing(keys, given.get("version_dest", given.get("version"))):
            return getattr(self._guarded, name)(*args, **options)
        return None

    method.__name__ = name
    return method


def _in_one_step(name: str) -> Callable[..., Awaitable[object]]:
    async def method(self: GuardedCache, *args: object, **options: object) -> object:
        return await sync_to_async(getattr(self, name))(*args, **options)

    method.__name__ = f"a{name}"
    return method


# The rest of django-redis's methods (ttl, keys, sets, hashes, sorted sets) only need the guarded client.
for _name in vars(RedisCache).keys() - vars(GuardedCache).keys():
    if not _name.startswith("_"):
        setattr(GuardedCache, _name, _passed_on(_name))

# Django builds these from `aget` and `aset`, which loses updates and expiry, and takes a trip for each key.
for _name in ("incr", "decr", "incr_version", "has_key", "get_many", "set_many", "delete_many"):
    setattr(GuardedCache, f"a{_name}", _in_one_step(_name))
