"""Which server holds a key: the only one, the primary that Redis Sentinel names, or a Cluster shard."""

import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress

import redis
from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot

from cacheguard.core.client.node import FAULTS, IdentifiedNode, Node
from cacheguard.core.client.options import TIMEOUTS, Options, normalize, parse
from cacheguard.core.clock import monotonic

Address = tuple[str, int]

_CONNECTION_OPTIONS = ("host", "port", "path", "db", "username", "password", "credential_provider")
_CONNECTION_OPTION_FAMILIES = ("ssl_", "socket_keepalive", "connection_class", "client_name")


class Topology:
    """One primary. `for_rows` says that it holds slots, which must not outlive a restart or a failover."""

    sharded = False

    def __init__(self, options: Options, for_rows: bool, replicas: Sequence[Options] = ()) -> None:
        self._options = options
        self._for_rows = for_rows
        self._node_class = IdentifiedNode if for_rows else Node
        self.timeout: float = options["socket_timeout"]
        self.replicas = [Node(each) for each in replicas]
        self._node = self._node_class(options)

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

    def __init__(self, options: Options, for_rows: bool, sentinels: Sequence[Options]) -> None:
        super().__init__(options, for_rows)
        self._service = options["host"]
        self._sentinels = [Node(each) for each in sentinels]
        self._address: Address | None = None
        self._asked = self._answered = -self.ANSWER_LIFE
        self._lock = threading.Lock()

    def node_for(self, key: bytes) -> Node:
        if monotonic() - self._asked >= self.ANSWER_LIFE:
            self.discover()
        return self._node

    def discover(self) -> None:
        asked = monotonic()
        try:
            address = self._ask()
        except redis.ConnectionError:
            if self._for_rows or not self._address:
                raise
            # Plain values stay with the last primary, and spend a tenth of the time on asking at most.
            self._asked = asked + 10 * (monotonic() - asked)
            return
        with self._lock:
            if asked < self._answered:  # another thread has a later answer
                return
            if address != self._address:
                node = self._node_class({**self._options, "host": address[0], "port": address[1]})
                node.serves_from = monotonic() + self.SETTLING if self._address else 0.0
                self._node, self._address = node, address
            self._asked = self._answered = asked

    def keep_up(self) -> None:
        self.discover()

    def settle(self, node: Node, replaced: float) -> None:
        if node is self._node:  # otherwise the news may be of its successor
            node.serves_from = replaced + self.SETTLING

    def _ask(self) -> Address:
        """Give up after about one timeout. Servers that failed go to the back, for the next try."""
        cause, deadline = "none knows the service", monotonic() + self.timeout
        sentinels = self._sentinels
        for tried, sentinel in enumerate(sentinels, start=1):
            try:
                found = sentinel.call("SENTINEL", "GET-MASTER-ADDR-BY-NAME", self._service)
            except FAULTS as error:
                found, cause = None, str(error)
            if found:
                return found[0].decode(), int(found[1])
            self._sentinels = sentinels[tried:] + sentinels[:tried]
            if monotonic() >= deadline:
                break
        raise redis.ConnectionError(f"No Redis Sentinel named a primary for {self._service!r}: {cause}")


class Cluster(Topology):
    sharded = True

    def __init__(self, seeds: Sequence[Options], for_rows: bool) -> None:
        super().__init__(seeds[0], for_rows)
        self._seeds: list[Address] = [(seed["host"], seed.get("port", 6379)) for seed in seeds]
        self._known = self._seeds
        self._nodes: dict[Address, Node] = {}
        self._owners: list[Node] = []
        self._primaries: list[Node] = []

    def node_at(self, address: Address) -> Node:
        if address not in self._nodes:
            node = self._node_class({**self._options, "host": address[0], "port": address[1]})
            self._nodes.setdefault(address, node)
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
        """Give up after about one timeout. Servers that failed go to the back, for the next try."""
        deadline = monotonic() + min(self._options[name] for name in TIMEOUTS)
        known = self._known
        for tried, address in enumerate(known, start=1):
            self._known = known[tried:] + known[:tried]
            try:
                self._learn_from(address)
                return
            except redis.RedisError:
                if tried == len(known) or monotonic() >= deadline:
                    raise

    def note_move(self, key: bytes, owner: Node) -> None:
        """Hear that a key's hash slot has moved. Hash slots seldom move alone, so ask for the whole map."""
        if self.node_for(key) is not owner:
            with suppress(*FAULTS):
                self.discover()
            self._owners[key_slot(key)] = owner

    def _learn_from(self, asked: Address) -> None:
        # Any member can tell, also a replica, which has no identity.
        ranges = Node({**self._options, "host": asked[0], "port": asked[1]}).call("CLUSTER", "SLOTS")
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


def _for_connection(given: Options, timeouts: Mapping[str, float]) -> Options:
    """Keep where to connect and as whom. Retries and decoding are left out."""
    kept = {
        name: value
        for name, value in given.items()
        if name in _CONNECTION_OPTIONS or name.startswith(_CONNECTION_OPTION_FAMILIES)
    }
    return {**kept, **timeouts, "protocol": 2}


def _sentinel_group(
    primary: Options, options: Options, brief: Mapping[str, float], for_rows: bool
) -> Topology:
    if "connection_class" in primary:  # a class of redis.sentinel's would want a pool to ask
        secure = issubclass(primary["connection_class"], redis.SSLConnection)
        primary = {**primary, "connection_class": redis.SSLConnection if secure else redis.Connection}
    shared = options.get("SENTINEL_KWARGS", {})
    if shared.get("ssl"):
        shared = {**shared, "connection_class": redis.SSLConnection}
    else:
        shared = {name: value for name, value in shared.items() if not name.startswith("ssl_")}
    sentinels = [{**shared, "host": host, "port": port} for host, port in options["SENTINELS"]]
    return SentinelGroup(primary, for_rows, [_for_connection(each, brief) for each in sentinels])


def topology_for(
    params: Options, timeout: float, overrides: Mapping[str, float] | None = None, for_rows: bool = True
) -> Topology:
    """Make the topology of an entry of `CACHES`. The first of several URLs is the primary."""
    params = normalize(params)
    options = params["OPTIONS"]
    timeouts = {**dict.fromkeys(TIMEOUTS, timeout), **(overrides or {})}
    # As in django-redis and in Django, what a URL says beats the options.
    given = {name.lower(): options[name] for name in ("USERNAME", "PASSWORD") if options.get(name)}
    given |= options.get("CONNECTION_POOL_KWARGS", {})
    servers = [_for_connection(given | parse(url), timeouts) for url in params["LOCATION"]]
    if options.get("CLUSTER"):
        return Cluster(servers, for_rows)
    # For servers that a caller may have to wait for before it reaches the primary.
    brief = {name: timeouts[name] / 3 for name in TIMEOUTS}
    if options.get("SENTINELS"):
        return _sentinel_group(servers[0], options, brief, for_rows)
    return Topology(servers[0], for_rows, [{**server, **brief} for server in servers[1:]])
