"""Sends commands and scripts to the servers that hold their keys, and follows redirections."""

from collections.abc import Callable, Sequence
from itertools import repeat
from operator import attrgetter
from typing import Any

import redis
from msgspec import Struct
from redis.exceptions import AskError, MovedError, NoScriptError, ResponseError

from cacheguard.core.client.node import FAULTS, Command, Node, Wire, pack_command
from cacheguard.core.client.script import Script
from cacheguard.core.client.topology import Cluster, Topology
from cacheguard.core.errors import RedisAway

MAX_ROUNDS = 5
# Bytes in one write. A socket's timeout is for the whole of a write, so a large one would run into it.
CHUNK = 256 * 1024
_ASKING = pack_command(("ASKING",))
_is_repeatable = attrgetter("repeatable")


class Request(Struct, eq=False):
    """A command or a script's call, and its reply once it has been exchanged."""

    # The key that decides where it goes, unless `node` is given.
    key: bytes
    # The whole command, or the script's arguments after ARGV[1], which is the server's identity.
    arguments: Sequence[str | bytes | int]
    script: Script | None = None
    keys: Sequence[str | bytes] = ()
    node: Node | None = None
    # Whether running it twice does no harm, so that it may be sent again when its connection breaks.
    repeatable: bool = False
    # The reply, the error in its place, or RedisAway if it was not sent.
    reply: Any = None
    asking: bool = False
    with_source: bool = False
    # The connection that owes the replies to this request and those after it, after `send_ahead`.
    sent_on: Wire | None = None

    def pack(self, wire: Wire) -> bytes:
        script = self.script
        if script is None:
            command: Command = tuple(self.arguments)
        elif script.sha in wire.scripts and not self.with_source:
            command = (b"EVALSHA", script.sha, len(self.keys), *self.keys, wire.identity, *self.arguments)
        else:
            wire.scripts.add(script.sha)
            command = (b"EVAL", script.source, len(self.keys), *self.keys, wire.identity, *self.arguments)
        return _ASKING + pack_command(command) if self.asking else pack_command(command)


def exchange(
    topology: Topology, requests: Sequence[Request], admit: Callable[[Node, Sequence[Request]], None]
) -> bool:
    """Fill in each request's `reply` and `node`, and return whether none of the replies is an error.

    That takes one round trip if nothing is redirected. One server's failure costs only its own requests.
    `admit` raises RedisAway to keep them from a server. Unless a request is repeatable, it is sent again only
    after a reply that proves that it had no effect.
    """
    todo = requests
    for _ in range(MAX_ROUNDS):
        by_node: dict[Node, list[Request]] = {}
        for request in todo:
            node = request.node = request.node or topology.node_for(request.key)
            by_node.setdefault(node, []).append(request)
        sent, has_succeeded = [], True
        for node, group in by_node.items():
            sent.append((_send(node, group, admit), group))
        for wire, group in sent:
            has_succeeded &= wire is not None and _receive(wire, group)
        if has_succeeded and todo is requests:
            return True
        if not (todo := [each for each in todo if _has_failed(each) and _retry(topology, each)]):
            break
    return not any(map(_has_failed, requests))


def send_ahead(node: Node, requests: list[Request], admit: Callable[[Node, Sequence[Request]], None]) -> None:
    """Send requests now, or raise. `exchange` then has only their replies to read."""
    for request in requests:
        request.node = node
    if (wire := _send(node, requests, admit)) is None:
        raise requests[0].reply
    requests[0].sent_on = wire


def _has_failed(request: Request) -> bool:
    return isinstance(request.reply, Exception)


def _send(node: Node, group: list[Request], admit: Callable[[Node, Sequence[Request]], None]) -> Wire | None:
    if (wire := group[0].sent_on) is not None:
        group[0].sent_on = None
        return wire
    try:
        admit(node, group)
        wire = node.acquire(is_tested=not all(map(_is_repeatable, group)))
        packed = b"".join(map(Request.pack, group, repeat(wire)))
        for start in range(0, len(packed), CHUNK):
            wire.send(packed[start : start + CHUNK])
    except (RedisAway, *FAULTS) as error:
        _fail(group, error)
        return None
    return wire


def _receive(wire: Wire, group: list[Request]) -> bool:
    """Read the replies, and return whether none of them is an error."""
    has_succeeded = True
    for at, request in enumerate(group):
        try:
            if request.asking:
                wire.receive()
            request.reply = reply = wire.receive()
        except FAULTS as error:
            _fail(group[at:], error)
            return False
        has_succeeded &= not isinstance(reply, Exception)
    wire.release()
    return has_succeeded


def _fail(group: list[Request], error: Exception) -> None:
    for request in group:
        request.reply = error


def _retry(topology: Topology, request: Request) -> bool:
    """Prepare a request that failed to be sent again, if that is safe and may help."""
    reply = request.reply
    if isinstance(reply, AskError) and isinstance(topology, Cluster):  # MOVED is its subclass
        request.asking = not isinstance(reply, MovedError)
        request.node = topology.node_at((reply.host, reply.port))
        if not request.asking:
            topology.note_move(request.key, request.node)
        return True
    if request.script and isinstance(reply, NoScriptError):
        request.with_source = True
        return True
    if request.repeatable and request.node and isinstance(reply, redis.ConnectionError):
        request.repeatable = False
        request.node.disconnect()  # whatever broke this connection has probably broken the idle ones too
        return True
    # During resharding, a key that a script empties belongs to the other shard from that command on.
    return bool(request.script) and isinstance(reply, ResponseError) and "non local key" in str(reply)
