"""Connections to one Redis server."""

from collections.abc import Callable, Mapping, Sequence
from time import monotonic
from typing import Any, cast

import hiredis
import redis
from redis.exceptions import NoPermissionError, ResponseError

Command = tuple[str | bytes | int, ...]
pack_command = cast("Callable[[Command], bytes]", hiredis.pack_command)

# A connection that has rested this long may have been closed by the server, which is no outage.
RESTED = 1.0
# So that a burst of greenlets does not keep the server's connections for good.
MAX_IDLE = 64


class Wire:
    """One connection, and the identity of the server that it reached."""

    __slots__ = ("connection", "home", "identity", "used")

    def __init__(self, connection: Any, home: list["Wire"]) -> None:
        self.connection = connection
        self.home = home
        self.identity = ""
        self.used = 0.0

    def send(self, packed: bytes) -> None:
        self.connection.send_packed_command((packed,), check_health=False)

    def receive(self) -> Any:
        """The next reply. An error reply is returned, so that the replies after it stay in step."""
        try:
            return self.connection.read_response()
        except ResponseError as error:
            return error

    def call(self, *command: str | bytes | int) -> Any:
        self.send(pack_command(command))
        return self.connection.read_response()

    def release(self) -> None:
        """Call only with no reply outstanding. A wire that is never released is closed as garbage."""
        self.used = monotonic()
        if len(self.home) < MAX_IDLE:
            self.home.append(self)
        else:
            self.connection.disconnect()

    def is_open(self) -> bool:
        try:
            return not self.connection.can_read(0)
        except redis.ConnectionError:
            return False


def identity_in(info: bytes) -> str:
    """The replication id changes whenever a restart or a failover may have brought old values back."""
    if b"role:master" not in info:
        raise redis.ConnectionError("The server is a replica, not a primary.")
    return info.partition(b"master_replid:")[2][:12].decode()


class Node:
    """Has as many connections as there are concurrent callers, so it is never exhausted. Never retries."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = dict(options)
        self._connection_class = self._options.pop("connection_class", redis.Connection)
        self._idle: list[Wire] = []
        self.identity = ""
        # No slot is read here before this time.
        self.serves_from = 0.0

    def connect(self) -> Any:
        connection = self._connection_class(**self._options)
        connection.connect()
        return connection

    def acquire(self) -> Wire:
        idle = self._idle
        while True:
            try:
                wire = idle.pop()
            except IndexError:
                return self._open()
            if wire.identity == self.identity and (monotonic() - wire.used < RESTED or wire.is_open()):
                return wire

    def _open(self) -> Wire:
        wire = Wire(self.connect(), [])
        wire.identity = self._identify(wire)
        self.recognise(wire.identity)
        wire.home = self._idle
        return wire

    def _identify(self, wire: Wire) -> str:
        try:
            return identity_in(wire.call("INFO", "replication"))
        except NoPermissionError:
            return ""  # writers can still lock, and the audit refuses to trust such a server

    def recognise(self, identity: str) -> None:
        if identity != self.identity:
            self.identity = identity
            self.disconnect()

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


class Replica(Node):
    """Has no identity of its own: its values are checked against its primary's."""

    def _identify(self, wire: Wire) -> str:
        return ""
