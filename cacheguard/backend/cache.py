"""django-redis's backend, with the core's guards."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from asgiref.sync import sync_to_async
from django.conf import settings
from django.core.cache.backends.base import DEFAULT_TIMEOUT
from django.core.exceptions import ImproperlyConfigured
from django_redis.cache import RedisCache
from django_redis.client import ShardClient
from django_redis.exceptions import ConnectionInterrupted
from django_redis.util import CacheKey
from redis import RedisError

from cacheguard.backend import transport
from cacheguard.backend.clients import guarded_client, raw_client
from cacheguard.backend.commands import Commands
from cacheguard.backend.computing import MISSING, Computation, lookup
from cacheguard.backend.keyspace import Keyspace, keyspace_of
from cacheguard.backend.locks import MARK, Lock
from cacheguard.backend.transport import RedisUnavailable
from cacheguard.core.rng import random

DEFAULT_JITTER = 0.1
# Seconds between two warnings of writes that were ignored.
WARN_EVERY = 60


def _given(**arguments: Any) -> dict[str, Any]:
    """django-redis's ShardClient objects even to `client=None`."""
    return {name: value for name, value in arguments.items() if value is not None}


class GuardedCache(RedisCache):  # type: ignore[misc]
    """docs/cache-api.md says what it promises."""

    def __init__(self, server: str | list[str], params: Mapping[str, Any]) -> None:
        super().__init__(server, {**params, "LOCATION": server})
        self._default_scan_itersize = getattr(settings, "DJANGO_REDIS_SCAN_ITERSIZE", None)
        self._jitter = params.get("OPTIONS", {}).get("JITTER", DEFAULT_JITTER)
        if not isinstance(self._jitter, int | float) or not 0 <= self._jitter < 1:
            raise ImproperlyConfigured(f"JITTER must be at least 0 and below 1, not {self._jitter!r}.")

    @cached_property
    def client(self) -> Any:
        """django-redis's client on redis-py's connections. `get_redis_connection` uses it."""
        Commands(self._params)  # refuses a bad URL without quoting it
        return raw_client(self._client_cls, self._params, self)

    @cached_property
    def _guarded(self) -> Any:
        client = guarded_client(self._client_cls, self._params, self)
        client.servers()  # bad settings must not pass for a miss
        return client

    def close(self, **kwargs: Any) -> None:
        if "client" in vars(self):
            self.client.close()

    def get(self, key: str, default: Any = None, version: int | None = None, client: Any = None) -> Any:
        self._check(key, version)
        with self._reading():
            return self._guarded.get(key, default=default, version=version, **_given(client=client))
        return default

    def get_many(self, keys: Iterable[str], version: int | None = None, client: Any = None) -> Any:
        keys = self._check_all(keys, version)
        with self._reading():
            return self._guarded.get_many(keys, version=version, **_given(client=client))
        return {}

    def has_key(self, key: str, version: int | None = None, client: Any = None) -> bool:
        self._check(key, version)
        with self._reading():
            return bool(self._guarded.has_key(key, version=version, **_given(client=client)))
        return False

    def get_or_set(
        self, key: str, default: Any, timeout: Any = DEFAULT_TIMEOUT, version: int | None = None
    ) -> Any:
        value, computation = self._look(key, timeout, version)
        return computation.run(default) if computation else value

    async def aget_or_set(
        self,
        key: str,
        default: Any,
        timeout: Any = DEFAULT_TIMEOUT,  # noqa: ASYNC109
        version: int | None = None,
    ) -> Any:
        """`default` may be a coroutine function."""
        value, computation = await sync_to_async(self._look)(key, timeout, version)
        return await computation.arun(default) if computation else value

    def _look(self, key: str, timeout: Any, version: int | None) -> tuple[Any, Computation | None]:
        self._check(key, version)
        with self._reading():
            if (value := lookup(self._guarded, key, version)) is not MISSING:
                return value, None
        name = self._guarded.make_key(key, version=version)
        return None, Computation(self._guarded, name, self._shortened(timeout))

    def set(
        self,
        key: str,
        value: Any,
        timeout: Any = DEFAULT_TIMEOUT,
        version: int | None = None,
        client: Any = None,
        nx: bool = False,
        xx: bool = False,
    ) -> Any:
        options = _given(client=client, nx=nx or None, xx=xx or None)
        return self._write("set", key, version, value, self._exact(timeout), **options)

    def add(
        self,
        key: str,
        value: Any,
        timeout: Any = DEFAULT_TIMEOUT,
        version: int | None = None,
        client: Any = None,
    ) -> Any:
        return self._write("add", key, version, value, self._exact(timeout), **_given(client=client))

    def touch(
        self, key: str, timeout: Any = DEFAULT_TIMEOUT, version: int | None = None, client: Any = None
    ) -> Any:
        return self._write("touch", key, version, self._exact(timeout), **_given(client=client))

    def incr(self, key: str, delta: Any = 1, version: int | None = None, *more: Any, **options: Any) -> Any:
        self._check(key, version)
        return self._call("incr", key, delta, version, *more, **options)

    def decr(self, key: str, delta: Any = 1, version: int | None = None, client: Any = None) -> Any:
        return self._write("decr", key, version, delta, **_given(client=client))

    def delete(
        self, key: str, version: int | None = None, prefix: str | None = None, client: Any = None
    ) -> bool:
        return bool(self._write("delete", key, version, **_given(prefix=prefix, client=client)))

    def set_many(
        self,
        data: Mapping[str, Any],
        timeout: Any = DEFAULT_TIMEOUT,
        version: int | None = None,
        client: Any = None,
    ) -> list[str]:
        """Each key draws its own expiry. Returns the keys that may not have been stored."""
        keys = self._check_all(data, version)
        with self._writing():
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

    def delete_many(self, keys: Iterable[str], version: int | None = None, client: Any = None) -> Any:
        keys = self._check_all(keys, version)
        return self._call("delete_many", keys, version=version, **_given(client=client)) if keys else None

    def delete_pattern(
        self,
        pattern: str,
        version: int | None = None,
        prefix: str | None = None,
        client: Any = None,
        itersize: int | None = None,
    ) -> Any:
        options = _given(prefix=prefix, client=client, itersize=itersize or self._default_scan_itersize)
        with self._writing():
            for server in self._guarded.servers():
                server.revoke_fills(self._guarded.make_pattern(pattern, version=version, prefix=prefix))
            return self._guarded.delete_pattern(pattern, version=version, **options)
        return None

    def incr_version(self, key: str, delta: int = 1, version: int | None = None, client: Any = None) -> Any:
        """Moves the stored bytes with their expiry, so it works for None too."""
        version = self.version if version is None else version
        plain = key.original_key() if isinstance(key, CacheKey) else key
        old, new = self._guarded.make_key(key, version), self._guarded.make_key(plain, version + delta)
        source, target = (client or self._guarded.server_for(name) for name in (old, new))
        with self._writing():
            payload, left = source.pipeline().get(old).pttl(old).execute()
            if payload is None or left in (0, -2):
                raise ValueError(f"Key {key!r} not found")
            if new != old:
                target.set(new, payload, px=left if left > 0 else None)
                source.delete(old)
            return version + delta
        return None

    def clear(self) -> None:
        """Slots come first: once their fill tokens are revoked, no older result can be stored."""
        keyspace = keyspace_of(self._guarded.make_key, self.version)
        with self._writing():
            for server in self._guarded.servers():
                transport.survey(server.runtime.link)
                with transport.guarded(server.runtime.link):
                    server.runtime.clear()
                _delete_values(server, keyspace)

    def lock(
        self,
        key: str,
        version: int | None = None,
        timeout: float | None = None,
        sleep: float = 0.1,
        blocking: bool = True,
        blocking_timeout: float | None = None,
        client: Any = None,
        thread_local: bool = True,
        *,
        expire: float | None = None,
        auto_renewal: bool = True,
    ) -> Lock:
        """`expire` is python-redis-lock's name for `timeout`. A lock is always on the alias's own Redis."""
        name = self._guarded.make_key(key, version=version)
        return Lock(
            self._guarded.server_for(name),
            name,
            timeout=expire or timeout,
            sleep=sleep,
            blocking=blocking,
            blocking_timeout=blocking_timeout,
            thread_local=thread_local,
            auto_renewal=auto_renewal,
        )

    def iter_keys(self, *args: Any, **options: Any) -> Iterator[str]:
        with self._writing():
            yield from self._guarded.iter_keys(*args, **options)

    def _check(self, key: str, version: int | None) -> None:
        self.validate_key(self._guarded.make_key(key, version=version))

    def _check_all(self, keys: Iterable[str], version: int | None) -> list[str]:
        keys = list(keys)
        for key in keys:
            self._check(key, version)
        return keys

    def _exact(self, timeout: Any) -> Any:
        return self._shortened(timeout) if timeout is DEFAULT_TIMEOUT else timeout

    def _shortened(self, timeout: Any) -> Any:
        timeout = self.default_timeout if timeout is DEFAULT_TIMEOUT else timeout
        return None if timeout is None else float(timeout) * (1 - self._jitter * random())

    def _write(self, name: str, key: str, version: int | None, *args: Any, **options: Any) -> Any:
        self._check(key, version)
        return self._call(name, key, *args, version=version, **options)

    def _call(self, method: str, /, *args: Any, **options: Any) -> Any:
        with self._writing():
            return getattr(self._guarded, method)(*args, **options)
        return None

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (ConnectionInterrupted, RedisError) as error:
            if not isinstance(cause := _cause(error), RedisUnavailable):
                self._raise_unless_ignored(cause)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (ConnectionInterrupted, RedisError) as error:
            self._raise_unless_ignored(_cause(error))
            self._guarded.servers()[0].runtime.warn(
                "IGNORE_EXCEPTIONS hid a failed cache call. A value that was to be replaced or deleted "
                "may be served again.",
                WARN_EVERY,
            )

    def _raise_unless_ignored(self, error: BaseException) -> None:
        if not self._ignore_exceptions:
            raise error from None
        if self._log_ignored_exceptions:
            self.logger.error("Exception ignored", exc_info=error)


def _cause(error: BaseException) -> BaseException:
    while isinstance(error, ConnectionInterrupted) and error.__cause__:
        error = error.__cause__
    return error


def _delete_values(server: Commands, keyspace: Keyspace) -> None:
    """Locks that are held stay."""
    mark, ours = MARK.encode(), server.runtime.link.key("")
    for batch in server.scan_batches(keyspace.pattern):
        keys = [key for key in batch if keyspace.shape.fullmatch(key) and not key.startswith(ours)]
        starts = server.execute_all([(("GETRANGE", key, 0, len(mark) - 1), {}) for key in keys], False)
        server.delete(*(key for key, start in zip(keys, starts, strict=True) if start != mark))


def _passed_on(name: str) -> Callable[..., Any]:
    def method(self: GuardedCache, *args: Any, **options: Any) -> Any:
        return self._call(name, *args, **options)

    method.__name__ = name
    return method


def _in_one_step(name: str) -> Callable[..., Any]:
    async def method(self: GuardedCache, *args: Any, **options: Any) -> Any:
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
