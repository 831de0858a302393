"""Runs scripts on the right server, behind the breaker."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from time import monotonic
from typing import Any

from msgspec.msgpack import encode
from redis.exceptions import AskError, NoScriptError, RedisError, ResponseError

from cacheguard.core.client.breaker import Breaker
from cacheguard.core.client.node import Command, Node, Wire, pack_command
from cacheguard.core.client.topology import Cluster, Topology
from cacheguard.core.errors import RedisAway
from cacheguard.core.slots.scripts import PULSE, READ, UNLOCK, Script

FAULTS = (RedisError, OSError)
MAX_REDIRECTS = 3
# Enough keys to reach every shard of a Cluster.
PROBES = 1000


def _lost_its_key(script: Script, reply: object) -> bool:
    """During resharding, a key that a script empties belongs to the other shard from that command on."""
    return isinstance(reply, ResponseError) and "non local key" in str(reply) and script is not PULSE


class Link:
    """Keys are given without the prefix. Every script gets its server's identity as ARGV[1].

    A script is sent again only after a reply that proves it did not run (NOSCRIPT, MOVED, ASK),
    or that it had emptied its key.
    """

    def __init__(self, topology: Topology, breaker: Breaker, prefix: str) -> None:
        self.topology = topology
        self.breaker = breaker
        self.prefix = prefix

    def key(self, name: str) -> bytes:
        return (self.prefix + name).encode()

    def run(self, script: Script, names: Sequence[str], args: Sequence[str | bytes | int]) -> Any:
        """One call. On a Cluster the keys must share a hash tag."""
        if self.breaker.is_open:
            raise RedisAway
        prefix = self.prefix
        keys = [prefix + name for name in names]
        try:
            return self.call(self.topology.node_for(keys[0].encode()), script, keys, args)
        except FAULTS as error:
            raise self._failed(error) from None

    def each(
        self, script: Script, names: Sequence[str], shared: bytes | str, own: Sequence[str | bytes] = ()
    ) -> list[Any]:
        """Run a script that treats each key by itself, in one round trip, and chain its replies.

        ARGV[2] is `shared`, and one of `own` follows for each key.
        """
        if not self.topology.sharded or len(names) == 1:
            replies: list[Any] = self.run(script, names, (shared, *own))
            return replies
        with self.guarded():
            calls = [(self.prefix + name, (shared, *own[at : at + 1])) for at, name in enumerate(names)]
            return [part for reply in self._scatter(script, calls) for part in reply]

    def pipeline(self, name: str, commands: Sequence[Command]) -> list[Any]:
        """Plain commands, on the server that holds `name`. An error reply is returned, not raised."""
        with self.guarded():
            return self.topology.node_for(self.key(name)).pipeline(commands)

    def scan(self, prefix: str = "") -> Iterator[list[str]]:
        """The names that start with `prefix`, in batches."""
        pattern = "".join("\\" + char if char in "\\*?[]" else char for char in self.prefix + prefix) + "*"
        with self.guarded():
            nodes = self.topology.primaries()
        for node in nodes:
            cursor = None
            while cursor != b"0":
                with self.guarded():
                    cursor, keys = node.call("SCAN", cursor or 0, "MATCH", pattern, "COUNT", 1000)
                if keys:
                    yield [key.decode(errors="replace").removeprefix(self.prefix) for key in keys]

    def probe(self) -> bool:
        """Close the breaker if every primary runs a script that writes. Answering a PING is not enough."""
        with suppress(*FAULTS):
            self.topology.disconnect()
            self.topology.discover()
            keys = (
                f"{self.prefix}probe:{number}" for number in range(PROBES if self.topology.sharded else 1)
            )
            for node, key in {self.topology.node_for(key.encode()): key for key in keys}.items():
                self.call(node, UNLOCK, [key], [encode(("", ""))])
            self.breaker.close()
        return not self.breaker.is_open

    @contextmanager
    def guarded(self) -> Iterator[None]:
        if self.breaker.is_open:
            raise RedisAway
        try:
            yield
        except FAULTS as error:
            raise self._failed(error) from None

    def _failed(self, error: BaseException) -> RedisAway:
        self.breaker.open(error)
        return RedisAway()

    def call(self, node: Node, script: Script, keys: Sequence[str], args: Sequence[str | bytes | int]) -> Any:
        """On this server, with whole keys, and past the breaker."""
        if node.serves_from and script is READ and monotonic() < node.serves_from:
            raise RedisAway("new primary")
        verb, body, asking = b"EVALSHA", script.sha, False
        for _ in range(2 + MAX_REDIRECTS):
            wire = node.acquire()
            if asking:
                wire.call("ASKING")
            wire.send(pack_command((verb, body, len(keys), *keys, wire.identity, *args)))
            reply = wire.receive()
            wire.release()
            if not isinstance(reply, ResponseError):
                return reply
            if isinstance(reply, NoScriptError):
                verb, body = b"EVAL", script.source
            elif isinstance(reply, AskError) and isinstance(self.topology, Cluster):
                asking = type(reply) is AskError  # MOVED is its subclass
                node = self.topology.node_at((reply.host, reply.port))
                if not asking and self.topology.node_for(keys[0].encode()) is not node:
                    self.topology.discover()
            elif not _lost_its_key(script, reply):
                break
        raise reply

    def _scatter(self, script: Script, calls: Sequence[tuple[str, Sequence[str | bytes]]]) -> list[Any]:
        by_node: dict[Node, list[int]] = defaultdict(list)
        for at, (key, _) in enumerate(calls):
            by_node[self.topology.node_for(key.encode())].append(at)
        sent: list[tuple[Wire, list[int]]] = []
        for node, positions in by_node.items():
            wire = node.acquire()
            commands = (
                ("EVALSHA", script.sha, 1, calls[at][0], wire.identity, *calls[at][1]) for at in positions
            )
            wire.send(b"".join(map(pack_command, commands)))
            sent.append((wire, positions))
        replies: list[Any] = [None] * len(calls)
        for wire, positions in sent:
            for at in positions:
                replies[at] = wire.receive()
            wire.release()
        for at, (key, args) in enumerate(calls):
            if isinstance(replies[at], NoScriptError | AskError) or _lost_its_key(script, replies[at]):
                replies[at] = self.call(self.topology.node_for(key.encode()), script, [key], args)
            elif isinstance(replies[at], ResponseError):
                raise replies[at]
        return replies
