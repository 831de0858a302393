"""The alias's django-redis client class, on two kinds of connection."""

import os
import pickle
from decimal import Decimal
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, Protocol

import redis
from django.conf import settings
from django.core.cache.backends.base import BaseCache
from django.utils.module_loading import import_string
from django_redis.client import DefaultClient, ShardClient
from django_redis.compressors.identity import IdentityCompressor
from django_redis.exceptions import ConnectionInterrupted
from django_redis.pool import ConnectionFactory
from django_redis.serializers.pickle import PickleSerializer
from redis.backoff import NoBackoff
from redis.cluster import ClusterNode
from redis.exceptions import ResponseError
from redis.retry import Retry

from cacheguard.backend import scripts
from cacheguard.backend.commands import Commands
from cacheguard.core.client.options import Options, parse

Number = int | float | Decimal

# How Redis says that a value, or a sum, is no 64-bit integer.
_NOT_A_COUNTER = ("not an integer", "would overflow")

# For each process and set of options, the pools by URL. django-redis shares them by URL alone.
_pools: dict[tuple[int, str], dict[str, redis.ConnectionPool]] = {}
_clusters: dict[tuple[int, str], redis.RedisCluster] = {}

if TYPE_CHECKING:
    from django_redis.client import DefaultClient as _Client
else:  # the mixins must come before whichever client class the alias names
    _Client = object


class _Serializer(Protocol):
    def dumps(self, value: object, /) -> object: ...
    def loads(self, payload: object, /) -> object: ...


class _Mixin(_Client):  # type: ignore[misc]
    """Honours `serializer`, the option of Django's own backend, whose class also decides how numbers look."""

    @cached_property
    def _django_serializer(self) -> _Serializer | None:
        named = self._options.get("serializer")
        named = import_string(named) if isinstance(named, str) else named
        serializer: _Serializer | None = named() if callable(named) else named
        return serializer

    def encode(self, value: object, **options: bool) -> object:
        serializer = self._django_serializer
        return serializer.dumps(value) if serializer else super().encode(value, **options)

    def decode(self, value: object) -> Any:
        serializer = self._django_serializer
        if serializer is None:
            return super().decode(value)
        return serializer.loads(b"%d" % value if isinstance(value, int) else value)


class GuardedClient(_Mixin):
    """Behind the cache API. Every command goes to a primary, so a `get` sees the `set` before it."""

    def connect(self, index: int = 0) -> Commands | dict[str, Commands]:
        if isinstance(self, ShardClient):
            return {url: Commands({**self._params, "LOCATION": [url]}) for url in self._server}
        return Commands(self._params)

    def server_for(self, key: str) -> Commands:
        server: Commands = self.get_server(key) if isinstance(self, ShardClient) else self.get_client()
        return server

    def servers(self) -> list[Commands]:
        return list(self._serverdict.values()) if isinstance(self, ShardClient) else [self.get_client()]

    @cached_property
    def has_stock_pickles(self) -> bool:
        """Whether its values are pickles or integers on one server, which no code of a project's reads."""
        return (
            type(self).__bases__[1] is DefaultClient
            and type(self._serializer) is PickleSerializer
            and type(self._compressor) is IdentityCompressor
            and self._django_serializer is None
            and not self._options.get("CONNECTION_POOL_KWARGS", {}).get("decode_responses")
        )

    def decode(self, value: object) -> Any:
        if self.has_stock_pickles and type(value) is bytes and value.startswith(pickle.PROTO):
            return self._serializer.loads(value)  # django-redis first tries int(), which is slow to fail
        as_text = self._options.get("CONNECTION_POOL_KWARGS", {}).get("decode_responses")
        return super().decode(value.decode() if as_text and isinstance(value, bytes) else value)

    def _incr(
        self,
        key: str,
        delta: Number = 1,
        version: int | None = None,
        client: Commands | None = None,
        ignore_key_check: bool = False,
    ) -> object:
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

    def _add(self, server: Commands, name: str, delta: Number, create: bool) -> object:
        try:
            total = server.eval(scripts.ADD, 1, name, str(delta), int(create))
        except ResponseError as error:
            if not any(words in str(error) for words in _NOT_A_COUNTER):
                raise
        else:
            return None if total is None else int(total)
        if create:
            server.set(name, 0, nx=True)
        while isinstance(payload := server.execute_command("GET", name), bytes | str):  # never from memory
            total = self.decode(payload) + delta
            if server.eval(scripts.SWAP, 1, name, payload, self.encode(total)):
                return total
        return None


class _RawClient(_Mixin):
    """Behind `cache.client` and `get_redis_connection`: redis-py's own clients, with their own timeouts."""

    def connect(self, index: int = 0) -> object:
        self.connection_factory._pools = _pools.setdefault((os.getpid(), repr(self._options)), {})
        return super().connect(index)


class _RawClusterClient(_Mixin):
    def connect(self, index: int = 0) -> redis.RedisCluster:
        """Making a client reads the Cluster's layout, so a process makes one only."""
        if (name := (os.getpid(), repr((self._server, self._options)))) not in _clusters:
            _clusters.setdefault(name, self._cluster())
        return _clusters[name]

    def disconnect(self, index: int = 0, client: object = None) -> None:
        """Other threads are using the same client."""

    def _cluster(self) -> redis.RedisCluster:
        first, *others = self._server
        given = ConnectionFactory(self._options).make_connection_params(first)
        del given["parser_class"]
        nodes = [ClusterNode(seed["host"], seed.get("port", 6379)) for seed in map(parse, others)]  # type: ignore[no-untyped-call]
        return redis.RedisCluster(
            startup_nodes=nodes,
            **{"retry": Retry(NoBackoff(), 0), **given, **self._options.get("CONNECTION_POOL_KWARGS", {})},
        )


@cache
def _combined(mixin: type, client_class: type) -> type[DefaultClient]:
    return type(client_class.__name__, (mixin, client_class), {})


def _make(
    mixin: type, client_class: type, params: Options, backend: BaseCache, **options: object
) -> DefaultClient:
    # A copy, also because django-redis's factories write to the options.
    own = {**params, "OPTIONS": {**params["OPTIONS"], **options}}
    return _combined(mixin, client_class)(params["LOCATION"], own, backend)


def guarded_client(client_class: type, params: Options, backend: BaseCache) -> GuardedClient:
    unused = "django_redis.pool.ConnectionFactory"
    # Without REPLICA_READ_ONLY, django-redis would send a failed SET again.
    client: GuardedClient = _make(
        GuardedClient, client_class, params, backend, CONNECTION_FACTORY=unused, REPLICA_READ_ONLY=True
    )
    return client


def raw_client(client_class: type, params: Options, backend: BaseCache) -> DefaultClient:
    options = params["OPTIONS"]
    has_factory = "CONNECTION_FACTORY" in options or hasattr(settings, "DJANGO_REDIS_CONNECTION_FACTORY")
    if options.get("SENTINELS") and not has_factory:
        factory = "django_redis.pool.SentinelConnectionFactory"
        return _make(_RawClient, client_class, params, backend, CONNECTION_FACTORY=factory)
    return _make(_RawClusterClient if options.get("CLUSTER") else _RawClient, client_class, params, backend)
