"""Sends the cache API's commands to the primaries, over the core's connections and behind its breaker."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from time import monotonic
from typing import Any
from weakref import WeakKeyDictionary

import redis
from redis.exceptions import AskError, ClusterDownError, MovedError, ReadOnlyError, ResponseError

from cacheguard.core.client.breaker import Breaker
from cacheguard.core.client.link import MAX_REDIRECTS, Link
from cacheguard.core.client.node import Command, Node, Wire, pack_command
from cacheguard.core.client.topology import Cluster
from cacheguard.core.errors import RedisAway

# Commands or keys in one round trip, so that no request is long enough to look like an outage.
BATCH = 1000
# Bytes in one write, for the same reason: the timeout is for the whole of a write.
CHUNK = 256 * 1024
# After a probe that failed, writers leave probing alone for this many times as long as it took.
PROBE_REST = 10

_next_probe: WeakKeyDictionary[Breaker, float] = WeakKeyDictionary()

# A command, and the key that decides where it goes.
Routed = tuple[bytes, Command]


class RedisUnavailable(redis.ConnectionError, redis.TimeoutError):
    """Redis is away. A write that raises this may or may not have taken effect."""


def revive(link: Link) -> None:
    """Spare a write the wait for the watchdog's next probe, where finding out is quick."""
    breaker, began = link.breaker, monotonic()
    if not breaker.is_open or breaker.cause.startswith("TimeoutError") or began < _next_probe.get(breaker, 0):
        return
    if not link.probe():
        _next_probe[breaker] = began + (monotonic() - began) * (1 + PROBE_REST)


@contextmanager
def guarded(link: Link) -> Iterator[None]:
    try:
        with link.guarded():
            yield
    except RedisAway:
        breaker = link.breaker
        raise RedisUnavailable(f"The Redis of cache {breaker.alias!r} is away. {breaker.cause}") from None


def send(link: Link, commands: Sequence[Routed]) -> list[Any]:
    """Commands for one hash slot run in order. An error reply that is no outage is returned."""
    replies: list[Any] = []
    with guarded(link):
        for start in range(0, len(commands), BATCH):
            batch = commands[start : start + BATCH]
            for (key, command), reply in zip(batch, _scatter(link, batch), strict=True):
                replies.append(_follow(link, key, command, reply))
    return replies


def send_to(link: Link, node: Node, command: Command) -> Any:
    with guarded(link):
        reply = _unless_outage(node.pipeline([command])[0])
    if isinstance(reply, ResponseError):
        raise reply
    return reply


def survey(link: Link) -> list[Node]:
    """The primaries as they are now. No redirection would tell a scan that a Cluster has a new shard."""
    revive(link)
    with guarded(link):
        link.topology.discover()
        return link.topology.primaries()


def _scatter(link: Link, commands: Sequence[Routed]) -> list[Any]:
    by_node: dict[Node, list[int]] = defaultdict(list)
    for at, (key, _) in enumerate(commands):
        by_node[link.topology.node_for(key)].append(at)
    sent: list[tuple[Wire, list[int]]] = []
    for node, positions in by_node.items():
        wire = node.acquire()
        packed = b"".join(pack_command(commands[at][1]) for at in positions)
        for start in range(0, len(packed), CHUNK):
            wire.send(packed[start : start + CHUNK])
        sent.append((wire, positions))
    replies: list[Any] = [None] * len(commands)
    for wire, positions in sent:
        for at in positions:
            replies[at] = wire.receive()
        wire.release()
    return replies


def _follow(link: Link, key: bytes, command: Command, reply: Any) -> Any:
    """A redirection proves that the command did not run. Nothing else is ever sent twice."""
    topology = link.topology
    for _ in range(MAX_REDIRECTS):
        if not (isinstance(reply, AskError) and isinstance(topology, Cluster)):
            break
        node = topology.node_at((reply.host, reply.port))
        moved = isinstance(reply, MovedError)
        if moved and topology.node_for(key) is not node:
            topology.discover()
        reply = node.pipeline([command] if moved else [("ASKING",), command])[-1]
    return _unless_outage(reply)


def _unless_outage(reply: Any) -> Any:
    if isinstance(reply, ResponseError) and (
        isinstance(reply, ReadOnlyError | ClusterDownError | AskError) or str(reply).startswith("BUSY ")
    ):
        raise reply
    return reply
