"""The alias's django-redis client class, on two kinds of connection."""

import os
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from typing import Any

import redis
from django.conf import settings
from django_redis.client import ShardClient
from django_redis.exceptions import ConnectionInterrupted
from django_redis.pool import ConnectionFactory
from redis.backoff import NoBackoff
from redis.cluster import ClusterNode
from redis.connection import parse_url
from redis.exceptions import ResponseError
from redis.retry import Retry

from cacheguard.backend.commands import Commands

_ADD, _SWAP = ((files("cacheguard.backend") / "lua" / name).read_text() for name in ("add.lua", "swap.lua"))
# How Redis says that a value, or a sum, is no 64-bit integer.
_NOT_A_COUNTER = ("not an integer", "would overflow")

# For each process and set of options, the pools by URL. django-redis shares them by URL alone.
_pools: dict[tuple[int, str], dict[str, Any]] = {}


class _Guarded:
    """Behind the cache API. Every command goes to a primary, so a `get` sees the `set` before it."""

    _server: list[str]
    _params: dict[str, Any]
    _options: dict[str, Any]

    def connect(self, index: int = 0) -> Any:
        if isinstance(self, ShardClient):
            return {url: Commands({**self._params, "LOCATION": url}) for url in self._server}
        return Commands(self._params)

    def server_for(self: Any, key: str) -> Any:
        return self.get_server(key) if isinstance(self, ShardClient) else self.get_client()

    def servers(self: Any) -> list[Commands]:
        return list(self._serverdict.values()) if isinstance(self, ShardClient) else [self.get_client()]

    def decode(self, value: Any) -> Any:
        as_text = self._options.get("CONNECTION_POOL_KWARGS", {}).get("decode_responses")
        return super().decode(value.decode() if as_text and isinstance(value, bytes) else value)  # type: ignore[misc]

    def _incr(
        self: Any,
        key: str,
        delta: Any = 1,
        version: int | None = None,
        client: Any = None,
        ignore_key_check: bool = False,
    ) -> Any:
        """Atomic for any number, where django-redis gets and sets all but 64-bit integers."""
        name = self.make_key(key, version=version)
        server = self.server_for(name) if client is None else client
        try:
            total = self._add(server, name, delta, ignore_key_check)
        except redis.RedisError as error:
            raise ConnectionInterrupted(server) from error
        if total is None:
            raise ValueError(f"Key {name!r} not found")
        return total

    def _add(self: Any, server: Commands, name: str, delta: Any, create: bool) -> Any:
        try:
            total = server.eval(_ADD, 1, name, str(delta), int(create))
        except ResponseError as error:
            if not any(words in str(error) for words in _NOT_A_COUNTER):
                raise
        else:
            return None if total is None else int(total)
        if create:
            server.set(name, 0, nx=True)
        while (payload := server.get(name)) is not None:
            total = self.decode(payload) + delta
            if server.eval(_SWAP, 1, name, payload, self.encode(total)):
                return total
        return None


class _Raw:
    """Behind `cache.client` and `get_redis_connection`: redis-py's own clients, with their own timeouts."""

    connection_factory: Any
    _options: dict[str, Any]

    def connect(self, index: int = 0) -> Any:
        self.connection_factory._pools = _pools.setdefault((os.getpid(), repr(self._options)), {})
        return super().connect(index)  # type: ignore[misc]


class _RawCluster(_Raw):
    _server: list[str]

    def connect(self, index: int = 0) -> Any:
        """Making a client reads the Cluster's layout, so a process makes one only."""
        clients = _pools.setdefault((os.getpid(), repr(self._options)), {})
        if (location := ",".join(self._server)) not in clients:
            clients.setdefault(location, self._cluster())
        return clients[location]

    def disconnect(self, index: int = 0, client: Any = None) -> None:
        """Other threads are using the same client."""

    def _cluster(self) -> redis.RedisCluster:
        urls = [url.strip() for url in self._server]
        given = ConnectionFactory(self._options).make_connection_params(urls[0])
        del given["parser_class"]
        seeds = [parse_url(url) for url in urls[1:]]  # type: ignore[no-untyped-call]
        nodes = [ClusterNode(seed["host"], seed.get("port", 6379)) for seed in seeds]  # type: ignore[no-untyped-call]
        return redis.RedisCluster(
            startup_nodes=nodes,
            **{"retry": Retry(NoBackoff(), 0), **given, **self._options.get("CONNECTION_POOL_KWARGS", {})},
        )


@cache
def _combined(mixin: type, client_class: type) -> type:
    return type(client_class.__name__, (mixin, client_class), {})


def _make(mixin: type, client_class: type, params: Mapping[str, Any], backend: Any, **options: Any) -> Any:
    # A copy, also because django-redis's factories write to the options.
    own = {**params, "OPTIONS": {**params.get("OPTIONS", {}), **options}}
    return _combined(mixin, client_class)(params["LOCATION"], own, backend)


def guarded_client(client_class: type, params: Mapping[str, Any], backend: Any) -> Any:
    # Without REPLICA_READ_ONLY, django-redis would send a failed SET again.
    unused = "django_redis.pool.ConnectionFactory"
    return _make(_Guarded, client_class, params, backend, CONNECTION_FACTORY=unused, REPLICA_READ_ONLY=True)


def raw_client(client_class: type, params: Mapping[str, Any], backend: Any) -> Any:
    options = params.get("OPTIONS", {})
    has_factory = "CONNECTION_FACTORY" in options or hasattr(settings, "DJANGO_REDIS_CONNECTION_FACTORY")
    if options.get("SENTINELS") and not has_factory:
        factory = "django_redis.pool.SentinelConnectionFactory"
        return _make(_Raw, client_class, params, backend, CONNECTION_FACTORY=factory)
    return _make(_RawCluster if options.get("CLUSTER") else _Raw, client_class, params, backend)
