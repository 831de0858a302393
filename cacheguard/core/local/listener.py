"""Hears what other processes publish to this one: writes, acknowledgements and ended fills."""

import threading
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import suppress

import redis
from msgspec.msgpack import Decoder
from redis.connection import AbstractConnection
from redis.exceptions import NoPermissionError

from cacheguard.core.client.link import FAULTS, Link
from cacheguard.core.clock import monotonic
from cacheguard.core.errors import RedisAway
from cacheguard.core.local.tier import LocalTier
from cacheguard.core.slots.log import InvalidationLog, Wakeup
from cacheguard.core.threads import FillNotifier, Loop, logger

BATCH = 500
# After this many seconds without a message, the listener looks whether it should go on.
QUIET = 0.5
# An acknowledgement can come before its writer waits for it, or after. This many are kept.
MAX_ACKNOWLEDGED = 4096
# A holder is told that it was late if it has kept a writer waiting for this many seconds, and never answered.
LATE = 0.05
# A process that is late so much more often than not, as when it is frozen between requests, serves nothing
# from memory for this many seconds.
MAX_LATE, REST = 4, 30.0

_decode_drop = Decoder(tuple[str, str, list[str]]).decode

Reply = list[bytes | int]


def _with_waiting(first: Reply, connection: AbstractConnection) -> Iterator[Reply]:
    """Yield a message, and then those that have piled up behind it."""
    yield first
    for _ in range(BATCH):
        if not connection.can_read(0):
            return
        yield connection.read_response()


class Listener:
    """A lost message costs a writer one process lease of time, and never costs a reader the truth."""

    def __init__(
        self, link: Link, channel: str, log: InvalidationLog, local: LocalTier, fill_notifier: FillNotifier
    ) -> None:
        self._link = link
        self._channel = channel
        self._log = log
        self._local = local
        self._fill_notifier = fill_notifier
        self._unanswered = self._lateness = 0
        self._acknowledged: OrderedDict[Wakeup, None] = OrderedDict()
        self._changed = threading.Condition()
        self.is_subscribed = False
        self.loop = Loop("listener", self._listen, pause=0.2)

    def expect_message(self) -> None:
        """Each heartbeat sends this process a message, so a subscription that died silently is noticed."""
        self._unanswered += 1

    def wait_for(self, woken: Mapping[Wakeup, float]) -> None:
        """Return once each wakeup has been acknowledged, or its deadline has passed."""
        began = monotonic()
        with self._changed:
            for wakeup, deadline in woken.items():
                while wakeup not in self._acknowledged and (left := deadline - monotonic()) > 0:
                    self._changed.wait(left)
            unanswered = [each for each in woken if each not in self._acknowledged]
        if late := {each.holder for each in unanswered if each.holder and woken[each] - began >= LATE}:
            with suppress(RedisAway):
                self._log.reproach(late)

    def _listen(self) -> None:
        if self._link.breaker.is_open:
            return
        try:
            with suppress(RedisAway, *FAULTS):
                self._subscribe()
        finally:
            self.is_subscribed = False

    def _subscribe(self) -> None:
        channel = self._channel.encode()
        connection = self._link.topology.node_for(channel).connect(socket_timeout=QUIET)
        try:
            self._unanswered = 0
            connection.send_command("SUBSCRIBE", channel)
            while not self.loop.stopped and self._unanswered <= 3:
                # Each system call can cost a wait for the GIL, and `can_read` would make three more.
                with suppress(redis.TimeoutError):
                    self._hear(connection.read_response(disconnect_on_error=False), connection)
        except NoPermissionError:
            logger.warning(
                "The Redis ACL forbids the channels %sto:*, so no row is kept in memory.", self._link.prefix
            )
            self.loop.stop()
        finally:
            connection.disconnect()

    def _hear(self, first: Reply, connection: AbstractConnection) -> None:
        requests: list[tuple[str, str]] = []
        was_late = False
        for *_, message in _with_waiting(first, connection):
            verb, _, body = message.partition(b" ") if isinstance(message, bytes) else (b"", b"", b"")
            if verb == b"filled":
                self._fill_notifier.ring()
            elif verb == b"late":
                was_late = True
            elif verb == b"dropped":
                self._note(Wakeup(*body.decode().split(" ", 1)))
            elif verb == b"drop":
                writer, request, keys = _decode_drop(body)
                self._local.revoke(names := self._log.names_of(keys))
                self._local.missed.cancel(request, names)
                requests.append((writer, request))
        self._unanswered, self.is_subscribed = 0, True
        self._note_lateness(was_late, was_woken=bool(requests))
        if requests:
            with suppress(RedisAway):
                self._log.acknowledge(requests)

    def _note_lateness(self, was_late: bool, was_woken: bool) -> None:
        """Messages that piled up in one pause are heard together, and count once."""
        if was_late:
            self._lateness += 1
        elif was_woken:
            self._lateness = max(0, self._lateness - 1)
        if self._lateness >= MAX_LATE:
            # One more strike after the rest is enough for the next.
            self._lateness, self._local.rests_until = MAX_LATE - 1, monotonic() + REST

    def _note(self, wakeup: Wakeup) -> None:
        with self._changed:
            self._acknowledged[wakeup] = None
            if len(self._acknowledged) > MAX_ACKNOWLEDGED:
                self._acknowledged.popitem(last=False)
            self._changed.notify_all()
