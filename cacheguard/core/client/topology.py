"""Which server holds a key: the only one, the primary that Redis Sentinel names, or a Cluster shard."""

import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from time import monotonic
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot
from redis.retry import Retry

from cacheguard.core.client.node import Node, Replica, Wire

Address = tuple[str, int]

_TIMEOUTS = ("socket_timeout", "socket_connect_timeout")
_CONNECTION_OPTIONS = ("host", "port", "path", "db", "username", "password", "credential_provider")
_CONNECTION_OPTION_FAMILIES = ("ssl_", "socket_keepalive", "connection_class", "client_name")


class Topology:
    """One primary."""

    sharded = False

    def __init__(self, options: Mapping[str, Any], replicas: Sequence[Mapping[str, Any]] = ()) -> None:
        self._options = options
        self.replicas = [Replica(each) for each in replicas]
        self._node = Node(options)

    def node_for(self, key: bytes) -> Node:
        return self._node

    def primaries(self) -> list[Node]:
        return [self.node_for(b"")]

    def discover(self) -> None:
        """Ask again where the primaries are."""

    def keep_up(self) -> None:
        """Do in the background what `node_for` would otherwise make a caller wait for."""

    def settle(self, node: Node, replaced: float) -> None:
        """Hear when the fleet first saw `node` in place of another server."""

    def disconnect(self) -> None:
        for node in (self._node, *self.replicas):
            node.disconnect()


class SentinelGroup(Topology):
    """A replaced primary goes on taking writes, so the Sentinels' word is good for a second only."""

    ANSWER_LIFE = 1.0
    # A new primary takes no fills for this long, by when every writer locks there.
    SETTLING = 3.0

    def __init__(self, options: Mapping[str, Any], sentinels: Sequence[Mapping[str, Any]]) -> None:
        super().__init__(options)
        self._service = options["host"]
        self._sentinels = [redis.Redis(**{**each, "retry": Retry(NoBackoff(), 0)}) for each in sentinels]
        self._address: Address | None = None
        self._asked = -self.ANSWER_LIFE
        self._lock = threading.Lock()

    def node_for(self, key: bytes) -> Node:
        if monotonic() - self._asked >= self.ANSWER_LIFE:
            self.discover()
        return self._node

    def discover(self) -> None:
        asked = monotonic()
        address = self._ask()
        with self._lock:
            if asked < self._asked:  # another thread has a later answer
                return
            if address != self._address:
                node = Node({**self._options, "host": address[0], "port": address[1]})
                node.serves_from = monotonic() + self.SETTLING if self._address else 0.0
                self._node, self._address = node, address
            self._asked = asked

    def keep_up(self) -> None:
        self.discover()

    def settle(self, node: Node, replaced: float) -> None:
        if node is self._node:  # otherwise the news may be of its successor
            node.serves_from = replaced + self.SETTLING

    def _ask(self) -> Address:
        """Gives up after about one timeout. Those that failed go to the back, for the next try."""
        cause, deadline = "none knows the service", monotonic() + self._options["socket_timeout"]
        sentinels = self._sentinels
        for tried, sentinel in enumerate(sentinels, start=1):
            try:
                found: Any = sentinel.sentinel_get_master_addr_by_name(self._service, return_responses=True)
            except redis.RedisError as error:
                found, cause = None, str(error)
            if found:
                return redis.utils.str_if_bytes(found[0]), int(found[1])
            self._sentinels = sentinels[tried:] + sentinels[:tried]
            if monotonic() >= deadline:
                break
        raise redis.ConnectionError(f"No Redis Sentinel named a primary for {self._service!r}: {cause}")


class Cluster(Topology):
    sharded = True

    def __init__(self, seeds: Sequence[Mapping[str, Any]]) -> None:
        super().__init__(seeds[0])
        self._seeds: list[Address] = [(seed["host"], seed.get("port", 6379)) for seed in seeds]
        self._known = self._seeds
        self._nodes: dict[Address, Node] = {}
        self._owners: list[Node] = []
        self._primaries: list[Node] = []

    def node_at(self, address: Address) -> Node:
        if address not in self._nodes:
            self._nodes[address] = Node({**self._options, "host": address[0], "port": address[1]})
        return self._nodes[address]

    def node_for(self, key: bytes) -> Node:
        if not self._owners:
            self.discover()
        return self._owners[key_slot(key)]

    def primaries(self) -> list[Node]:
        if not self._owners:
            self.discover()
        return self._primaries

    def discover(self) -> None:
        """Gives up after about one timeout. Those that failed go to the back, for the next try."""
        deadline = monotonic() + min(self._options[name] for name in _TIMEOUTS)
        known = self._known
        for tried, address in enumerate(known, start=1):
            self._known = known[tried:] + known[:tried]
            try:
                self._learn_from(address)
                return
            except redis.RedisError:
                if tried == len(known) or monotonic() >= deadline:
                    raise

    def _learn_from(self, asked: Address) -> None:
        ranges = Wire(self.node_at(asked).connect(), []).call("CLUSTER", "SLOTS")
        owners: list[Node] = []
        known = [asked]
        for first, last, *servers in sorted(ranges, key=lambda each: each[0]):
            addresses = [(host.decode() if host else asked[0], port) for host, port, *_ in servers]
            if first == len(owners):
                owners += [self.node_at(addresses[0])] * (last - first + 1)
            known += addresses
        if len(owners) != REDIS_CLUSTER_HASH_SLOTS:
            raise redis.ConnectionError("The Cluster does not cover every hash slot.")
        self._known = list(dict.fromkeys(known + self._seeds))
        self._primaries = list(dict.fromkeys(owners))
        self._owners = owners

    def disconnect(self) -> None:
        for node in list(self._nodes.values()):
            node.disconnect()


def _parse(url: str) -> dict[str, Any]:
    with suppress(ValueError):  # its message may quote a password, so it must not be chained either
        return dict(parse_url(url.strip()))  # type: ignore[no-untyped-call]
    raise ValueError(
        "The cache's LOCATION is not a valid redis://, rediss:// or unix:// URL. "
        "Characters such as / ? # and , in a password must be percent-encoded."
    )


def _connection_options(
    url: str, options: Mapping[str, Any], timeouts: Mapping[str, float]
) -> dict[str, Any]:
    """Where to connect and as whom, with django-redis's precedence. Retries and decoding are left out."""
    given = {name.lower(): options[name] for name in ("USERNAME", "PASSWORD") if options.get(name)}
    given |= options.get("CONNECTION_POOL_KWARGS", {}) | _parse(url)
    kept = {
        name: value
        for name, value in given.items()
        if name in _CONNECTION_OPTIONS or name.startswith(_CONNECTION_OPTION_FAMILIES)
    }
    return kept | {**timeouts, "protocol": 2}


def topology_for(
    params: Mapping[str, Any], timeout: float, overrides: Mapping[str, float] | None = None
) -> Topology:
    """From one entry of `CACHES`. As in django-redis, the first of several URLs is the primary."""
    location, options = params.get("LOCATION", ""), params.get("OPTIONS", {})
    urls = location.split(",") if isinstance(location, str) else location
    timeouts = {**dict.fromkeys(_TIMEOUTS, timeout), **(overrides or {})}
    servers = [_connection_options(url, options, timeouts) for url in urls]
    if options.get("CLUSTER"):
        return Cluster(servers)
    # For servers that a caller may have to wait for before it reaches the primary.
    brief = {name: timeouts[name] / 3 for name in _TIMEOUTS}
    if not options.get("SENTINELS"):
        return Topology(servers[0], [server | brief for server in servers[1:]])
    primary = servers[0]
    if "connection_class" in primary:  # a class of redis.sentinel's would want a pool to ask
        secure = issubclass(primary["connection_class"], redis.SSLConnection)
        primary["connection_class"] = redis.SSLConnection if secure else redis.Connection
    shared = (options.get("SENTINEL_KWARGS") or {}) | brief
    return SentinelGroup(
        primary, [shared | {"host": host, "port": port} for host, port in options["SENTINELS"]]
    )
