"""Hears revocations, drops the copies, and only then gives the leases back."""

from contextlib import suppress
from time import monotonic
from typing import Any

from redis.exceptions import NoPermissionError

from cacheguard.core.client.link import FAULTS, Link
from cacheguard.core.errors import RedisAway
from cacheguard.core.local.tier import LocalTier
from cacheguard.core.slots.commands import Slots
from cacheguard.core.threads import FillNotifier, Loop, logger

# The heartbeat sends this process a message three times a second.
SILENCE = 1.0
BATCH = 500


class Listener:
    """A lost message costs a writer time and never costs a reader the truth: the lease runs out."""

    def __init__(self, link: Link, slots: Slots, local: LocalTier, fill_notifier: FillNotifier) -> None:
        self._link = link
        self._slots = slots
        self._local = local
        self._bell = fill_notifier
        # Leases are asked for only before this time.
        self.alive_until = 0.0
        self._unanswered = 0
        self.loop = Loop("listener", self._listen, pause=0.2)

    def expect_message(self) -> None:
        self._unanswered += 1

    def _listen(self) -> None:
        if self._link.breaker.is_open:
            return
        try:
            with suppress(*FAULTS):
                self._subscribe()
        finally:
            self.alive_until = 0.0

    def _subscribe(self) -> None:
        topology, channel = self._link.topology, self._slots.channel.encode()
        node = topology.node_for(channel)
        connection = node.connect()
        try:
            self._unanswered = 0
            connection.send_command("SUBSCRIBE", channel)
            while not self.loop.stopped and self._unanswered <= 3:
                if connection.can_read(0.5):
                    self._hear(connection)
        except NoPermissionError:
            logger.warning(
                "The Redis ACL forbids the channels %sto:*, so no row is kept in memory.", self._link.prefix
            )
            self.loop.stop()
        finally:
            connection.disconnect()

    def _hear(self, connection: Any) -> None:
        revoked: dict[str, str] = {}
        while True:
            *_, message = connection.read_response()
            if message == b"filled":
                self._bell.ring()
            elif isinstance(message, bytes) and message.startswith(b"revoked "):
                _, token, key = message.decode().split(" ", 2)
                revoked[key.removeprefix(self._link.prefix)] = token
            if len(revoked) >= BATCH or not connection.can_read(0):
                break
        self._unanswered = 0
        self.alive_until = monotonic() + SILENCE
        if revoked:
            self._local.revoke(revoked)
            with suppress(RedisAway):
                self._slots.give_back(revoked)
