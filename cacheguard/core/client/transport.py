"""Exchanges requests behind circuit breakers: one for the whole of Redis, and one for each Cluster shard."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from redis.exceptions import AskError

from cacheguard.core.client.breaker import Breaker
from cacheguard.core.client.exchange import Request, exchange
from cacheguard.core.client.node import FAULTS, Node, is_outage
from cacheguard.core.client.topology import Topology
from cacheguard.core.errors import RedisAway

# Keys in one step of a scan, or commands in one round trip, so that none looks like an outage.
BATCH = 1000
# Enough keys to reach every shard of a Cluster.
_PROBE_KEYS = 10_000


def glob_escape(text: str) -> str:
    return "".join("\\" + char if char in "\\*?[]" else char for char in text)


class Transport(ABC):
    """Rows and plain values each have their own, with their own connections, timeouts and breakers."""

    def __init__(self, topology: Topology, breaker: Breaker, prefix: str) -> None:
        self.topology = topology
        self.breaker = breaker
        self.prefix = prefix
        self._shard_breakers: dict[Node, Breaker] = {}
        self._sharded = True if topology.sharded else None
        self._abandoned = False

    def key(self, name: str) -> bytes:
        return (self.prefix + name).encode()

    @property
    def sharded(self) -> bool:
        """Whether a script's keys must share a hash tag. Finding out may raise RedisAway, at first use.

        That is so on a Cluster, and on hosted services that hide their shards behind one address.
        """
        if self._sharded is None:
            keys = self.key("probe:{a}"), self.key("probe:{b}")
            request = Request(keys[0], ("EVAL", "return 1", 2, *keys), repeatable=True)
            self.send([request])
            if isinstance(request.reply, RedisAway):
                raise request.reply
            self._sharded = "same slot" in str(request.reply)
        return self._sharded

    def send(self, requests: Sequence[Request]) -> bool:
        """Exchange requests, and return whether none of the replies is an error.

        Where a server failed, the reply is RedisAway and its breaker opens.
        """
        if self.breaker.is_open and self._bars(self.breaker):
            raise RedisAway
        try:
            if exchange(self.topology, requests, self._admit):
                return True
        except FAULTS as error:  # no server could be named
            raise self._failed(None, error) from None
        for request in requests:
            if isinstance(request.reply, FAULTS):
                self._judge(request)
        return False

    def scan_keys(self, pattern: bytes, count: int = BATCH) -> Iterator[list[bytes]]:
        """Yield the keys that match, in batches."""
        with self.guarded():
            self.topology.discover()  # no redirection would tell a scan that a Cluster has a new shard
            nodes = self.topology.primaries()
        for node in nodes:
            cursor = None
            while cursor != b"0":
                command = ("SCAN", cursor or 0, "MATCH", pattern, "COUNT", min(count, BATCH))
                request = Request(b"", command, node=node, repeatable=True)
                self.send([request])
                if isinstance(request.reply, Exception):
                    raise self._scan_refused(request.reply)
                cursor, keys = request.reply
                if keys:
                    yield keys

    @contextmanager
    def guarded(self, node: Node | None = None) -> Iterator[None]:
        """Put direct calls to `node`, or to the topology, behind the breaker."""
        if self._bars(self.breaker) or self._bars(self._breaker_of(node)):
            raise RedisAway
        try:
            yield
        except FAULTS as error:
            raise self._failed(node, error) from None

    def node_for(self, name: str) -> Node:
        """Return the server that holds `name`, or raise RedisAway."""
        if self.breaker.is_open and self._bars(self.breaker):
            raise RedisAway
        try:
            return self.topology.node_for(self.key(name))
        except FAULTS as error:
            raise self._failed(None, error) from None

    def is_up(self, name: str) -> bool:
        """Say whether no breaker stands between this process and the server that holds `name`."""
        if self.breaker.is_open:
            return False
        return (
            not self._shard_breakers or not self._breaker_of(self.topology.node_for(self.key(name))).is_open
        )

    def open_breakers(self) -> dict[Node | None, Breaker]:
        """Return the breakers that are open, by their shard. That of the whole of Redis is under None."""
        breakers: dict[Node | None, Breaker] = {None: self.breaker}
        breakers.update(self._shard_breakers.copy().items())
        return {node: breaker for node, breaker in breakers.items() if breaker.is_open}

    def is_fit(self, shard: Node | None = None) -> bool:
        """Say whether Redis, or one of its shards, is fit for use now. This goes past the breakers."""
        # A server that failed may be back with old values, and only a new connection asks it who it is.
        (shard or self.topology).disconnect()
        with suppress(RedisAway, *FAULTS):
            self.topology.discover()
            if shard is None and not self.topology.sharded:
                shard = self.topology.node_for(b"")
            if shard in self.topology.primaries():  # a shard's old primary is no longer needed
                self._check(shard)
            return True
        return False

    def abandon(self) -> None:
        """In a forked child, make the parent's transport refuse every call, silently."""
        self._abandoned = self.breaker.quiet = self.breaker.is_open = True

    def _probe_key(self, node: Node) -> str:
        keys = (f"{self.prefix}probe:{number}" for number in range(_PROBE_KEYS))
        return next((key for key in keys if self.topology.node_for(key.encode()) is node), self.prefix)

    def _breaker_of(self, node: Node | None) -> Breaker:
        if node is None or not self.topology.sharded:
            return self.breaker
        if node not in self._shard_breakers:
            self._shard_breakers.setdefault(node, self.breaker.for_shard(node.address))
        return self._shard_breakers[node]

    def _bars(self, breaker: Breaker) -> bool:
        """Return whether a breaker keeps calls from Redis. One that is closed never does."""
        return breaker.is_open

    def _admit(self, node: Node, requests: Sequence[Request]) -> None:
        if self._shard_breakers and self._bars(self._breaker_of(node)):
            raise RedisAway

    def _judge(self, request: Request) -> None:
        """Deal with a request whose reply is an error."""
        if is_outage(request.reply):
            request.reply = self._failed(request.node, request.reply)

    def _scan_refused(self, error: Exception) -> Exception:
        return error

    def _failed(self, node: Node | None, error: BaseException) -> RedisAway:
        if isinstance(error, AskError) and not self.topology.sharded:
            error = ConnectionError(
                'The server is part of a Redis Cluster, so OPTIONS needs "CLUSTER": True.'
            )
        self._breaker_of(node).open(error)
        return RedisAway()

    @abstractmethod
    def _check(self, node: Node) -> None:
        """Raise unless this primary is fit for use."""
