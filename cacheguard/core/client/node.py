"""Connections to one Redis server."""

import os
import re
from collections.abc import Callable, Sequence
from typing import Any, cast
from weakref import WeakSet

import hiredis
import redis
from redis.connection import DefaultParser
from redis.exceptions import (
    AskError,
    ClusterDownError,
    MovedError,
    NoPermissionError,
    ReadOnlyError,
    ResponseError,
    TryAgainError,
)

from cacheguard.core.client.options import Options

Command = tuple[str | bytes | int, ...]
pack_command = cast("Callable[[Command], bytes]", hiredis.pack_command)

# What a call raises when Redis can't be reached or refuses it.
FAULTS = (redis.RedisError, OSError)
IDENTIFY = ("INFO", "replication")
# So that a burst of greenlets does not keep the server's connections for good.
MAX_IDLE = 64

_connections: WeakSet[redis.Connection] = WeakSet()


def _close_inherited() -> None:
    """Under gevent a forked child inherits waiting greenlets, which would take the parent's replies.

    In another process than its own, redis-py closes a socket without shutting it down.
    """
    for connection in list(_connections):
        connection.disconnect()  # type: ignore[no-untyped-call]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited)


class _Parser(DefaultParser):  # type: ignore[misc, valid-type]
    """Older releases of redis-py know a Cluster's errors only on their own Cluster client's connections."""

    EXCEPTION_CLASSES = {
        **DefaultParser.EXCEPTION_CLASSES,
        "ASK": AskError,
        "MOVED": MovedError,
        "TRYAGAIN": TryAgainError,
        "CLUSTERDOWN": ClusterDownError,
    }


class Wire:
    """One connection, and the identity of the server that it reached."""

    __slots__ = ("connection", "home", "identity", "scripts")

    def __init__(self, connection: Any) -> None:
        self.connection = connection
        # The list of idle connections to go back to.
        self.home: list[Wire] = []
        self.identity = ""
        # The SHA-1 of each script whose source was sent on this connection.
        self.scripts: set[bytes] = set()

    def send(self, packed: bytes) -> None:
        self.connection.send_packed_command((packed,), check_health=False)

    def receive(self) -> Any:
        """Read the next reply. An error reply is returned, so that the replies after it stay in step."""
        try:
            return self.connection.read_response()
        except ResponseError as error:
            return error

    def release(self) -> None:
        """Call only with no reply outstanding. A wire that is never released is closed as garbage."""
        if len(self.home) < MAX_IDLE:
            self.home.append(self)
        else:
            self.connection.disconnect()

    def is_open(self) -> bool:
        """Say whether an idle connection is still usable. That the server closed one is no outage."""
        try:
            return not self.connection.can_read(0)
        except redis.ConnectionError:
            return False


class Node:
    """A server, with as many connections as there are concurrent callers, so that they never run out."""

    def __init__(self, options: Options) -> None:
        self._options = dict(options)
        self._connection_class = self._options.pop("connection_class", redis.Connection)
        self._idle: list[Wire] = []
        self.address = (
            options.get("path") or f"{options.get('host', 'localhost')}:{options.get('port', 6379)}"
        )
        self.identity = ""
        # Why `identity` is empty, once the server has been asked.
        self.no_identity_cause = ""
        # No slot is read here before this time.
        self.serves_from = 0.0

    def connect(self, **options: object) -> Any:
        """Open a connection that is the caller's own."""
        connection = self._connection_class(**self._options | options, parser_class=_Parser)
        _connections.add(connection)
        connection.connect()
        return connection

    def acquire(self, is_tested: bool = True) -> Wire:
        """A caller that can send its commands again need not have an idle connection tested first."""
        idle = self._idle
        while True:
            try:
                wire = idle.pop()
            except IndexError:
                wire = self._open()
                wire.home = self._idle
                return wire
            if wire.identity == self.identity and (not is_tested or wire.is_open()):
                return wire

    def _open(self) -> Wire:
        return Wire(self.connect())

    def recognize(self, info: bytes | ResponseError) -> str:
        """Take the server's identity from its reply to `IDENTIFY`, and return it.

        That is its replication id, which changes whenever a restart or a failover may have brought old
        values back. Without one, writers can still lock, but nothing is served.
        """
        identity = ""
        if isinstance(info, NoPermissionError):
            self.no_identity_cause = "the Redis ACL forbids INFO"
        elif isinstance(info, ResponseError):
            if is_outage(info):
                raise info
            self.no_identity_cause = "Redis refuses INFO"
        elif b"role:slave" in info:
            raise redis.ConnectionError("The server is a replica, not a primary.")
        elif found := re.search(rb"master_replid:(?!0{12})(\w{1,12})", info):
            identity, self.no_identity_cause = found[1].decode(), ""
        else:
            self.no_identity_cause = "Redis gives no master_replid in INFO"
        if identity != self.identity:
            self.identity = identity
            self.disconnect()
        return identity

    def call(self, *command: str | bytes | int) -> Any:
        (reply,) = self.pipeline([command])
        if isinstance(reply, ResponseError):
            raise reply
        return reply

    def pipeline(self, commands: Sequence[Command]) -> list[Any]:
        wire = self.acquire()
        wire.send(b"".join(map(pack_command, commands)))
        replies = [wire.receive() for _ in commands]
        wire.release()
        return replies

    def disconnect(self) -> None:
        """Wires in use go back to the old list, and are closed with it."""
        self._idle = []


class IdentifiedNode(Node):
    """A primary that holds slots. Each new connection asks it who it is."""

    def _open(self) -> Wire:
        wire = Wire(self.connect())
        wire.send(pack_command(IDENTIFY))
        wire.identity = self.recognize(wire.receive())
        return wire


def is_outage(error: BaseException) -> bool:
    """Say whether an error is about the state of a server, rather than about the command that it refused."""
    if not isinstance(error, ResponseError) or isinstance(error, ReadOnlyError | ClusterDownError | AskError):
        return True
    return str(error).startswith(("BUSY ", "MISCONF ", "NOREPLICAS "))
