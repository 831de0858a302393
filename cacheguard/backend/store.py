"""A process's connections to the Redis that holds an alias's plain values.

Plain values may be sessions, and there is no database behind them to ask instead. So they share neither the
row cache's short timeout nor its breaker, and a slow Redis is still used.
"""

import atexit
import logging
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import redis
from django.core.signals import setting_changed
from django.dispatch import receiver

from cacheguard.backend.keyspace import FILL_PREFIX, LOCK_MARK, Keyspace, companion, companion_pattern
from cacheguard.backend.memory import HeldValues
from cacheguard.backend.replay import ReplayQueue
from cacheguard.core.client.breaker import Breaker
from cacheguard.core.client.exchange import Request
from cacheguard.core.client.node import Node, is_outage
from cacheguard.core.client.options import Options, alias_of, own_timeouts, server_of
from cacheguard.core.client.topology import topology_for
from cacheguard.core.client.transport import BATCH, Transport
from cacheguard.core.clock import monotonic
from cacheguard.core.errors import RedisAway
from cacheguard.core.runtime.flights import Flights
from cacheguard.core.threads import FillNotifier, Loop

logger = logging.getLogger("cacheguard")

# Seconds that a call waits for Redis, unless its alias sets SOCKET_TIMEOUT. It is redis-py's default.
TIMEOUT = 5.0
# After a failure that took this many seconds, calls fail at once until a probe has succeeded.
COSTLY = 0.5
PROBE_EVERY = 0.2
WARN_EVERY = 60


class RedisUnavailable(redis.ConnectionError, redis.TimeoutError):
    """Redis is away. A write that raises this may or may not have taken effect."""


class Store(Transport):
    """While Redis refuses connections, every call tries for itself, since that costs next to nothing."""

    def __init__(self, params: Options) -> None:
        self.healer = Loop("values", self._heal, PROBE_EVERY)
        breaker = Breaker(alias_of(params), self.healer.wake, " for plain values")
        topology = topology_for(params, TIMEOUT, own_timeouts(params), for_rows=False)
        super().__init__(topology, breaker, f"{params.get('KEY_PREFIX', '')}:cg:")
        self.replay = ReplayQueue(self._delete_keys, self.delete_keyspace)
        self.held = HeldValues(self, params)
        self.flights = Flights()
        self.fill_notifier = FillNotifier()
        self._costly: set[Breaker] = set()
        self._warned = -math.inf

    @contextmanager
    def raising(self) -> Iterator[None]:
        """Turn the core's RedisAway into the error that the cache API raises."""
        try:
            yield
        except RedisAway:
            raise self.unavailable() from None

    def unavailable(self) -> RedisUnavailable:
        cause = next((each.cause for each in self.open_breakers().values()), self.breaker.cause)
        return RedisUnavailable(f"The Redis of cache {self.breaker.alias!r} is away. {cause}")

    def send(self, requests: Sequence[Request]) -> bool:
        """Commands for one hash slot run in order."""
        has_succeeded = True
        for start in range(0, len(requests), BATCH):
            batch, began = requests[start : start + BATCH], monotonic()
            try:
                if super().send(batch):
                    continue
            except RedisAway as away:
                for request in batch:
                    request.node, request.reply = None, away
            has_succeeded = False
            if monotonic() - began > min(COSTLY, self.topology.timeout / 2):
                self._costly |= {
                    self._breaker_of(each.node) for each in batch if isinstance(each.reply, RedisAway)
                }
        return has_succeeded

    def write(self, requests: Sequence[Request], keys: Sequence[bytes]) -> bool:
        """As `send`, for requests that change these keys. Afterwards nobody serves the old values."""
        questions = list(map(self.held.ask_for_holders, keys))
        try:
            has_succeeded = self.send([*requests, *questions])
        finally:
            self.held.drop(keys)
        answers = zip(keys, (question.reply for question in questions), strict=True)
        if holders := {key: reply for key, reply in answers if reply and isinstance(reply, list)}:
            self.held.revoke(holders)
        return has_succeeded

    def fill_key(self, key: bytes) -> bytes:
        """Return the key that holds the fill token of a computation of `key`."""
        return self.key(companion(self, FILL_PREFIX, key.decode(errors="replace")))

    def revocation(self, key: bytes) -> Request:
        """Return the request that keeps a computation of `key`, if one is under way, from being stored."""
        token = self.fill_key(key)
        return Request(token, ("DEL", token), repeatable=True)

    def revoke_fills(self, pattern: str) -> None:
        """A key that is still being computed does not exist, so no scan for it would find it."""
        for tokens in self.scan_keys(companion_pattern(self, FILL_PREFIX, pattern).encode()):
            self._send_all([Request(token, ("DEL", token), repeatable=True) for token in tokens])

    def delete_keyspace(self, keyspace: Keyspace) -> None:
        """Delete the values in a keyspace. Locks that are held stay."""
        mark, ours = LOCK_MARK.encode(), self.key("")
        self.revoke_fills(keyspace.pattern)
        for batch in self.scan_keys(keyspace.pattern.encode()):
            keys = [key for key in batch if keyspace.shape.fullmatch(key) and not key.startswith(ours)]
            starts = [Request(key, ("GETRANGE", key, 0, len(mark) - 1), repeatable=True) for key in keys]
            self._send_all(starts)
            deletes = [
                Request(each.key, ("DEL", each.key), repeatable=True) for each in starts if each.reply != mark
            ]
            self._send_all(deletes, [each.key for each in deletes])
            for refusal in (each.reply for each in deletes if isinstance(each.reply, Exception)):
                raise refusal

    def delete_later(self, entry: bytes | Keyspace, force: bool = False) -> bool:
        """Delete a key or a keyspace as soon as Redis allows. Say whether the queue had room for it."""
        is_queued = self.replay.add(entry, force)
        self.healer.start()
        return is_queued

    def warn(self, message: str) -> None:
        """Log that a failure was hidden, at most once in `WARN_EVERY` seconds."""
        if monotonic() - self._warned > WARN_EVERY:
            self._warned = monotonic()
            logger.warning("%s", message)

    def close(self) -> None:
        self.healer.stop()
        with suppress(RedisAway, redis.RedisError):
            self.replay.replay_all()
        if self.replay:
            logger.error(
                "This process ends before it could delete %d outdated keys or patterns from the cache %r. "
                "They may be served until they expire.",
                len(self.replay),
                self.breaker.alias,
            )
        self.topology.disconnect()

    def _send_all(self, requests: Sequence[Request], written: Sequence[bytes] = ()) -> None:
        self.write(requests, written)
        if any(isinstance(request.reply, RedisAway) for request in requests):
            raise RedisAway

    def _delete_keys(self, keys: Sequence[bytes]) -> list[bytes]:
        """A delete that Redis refuses counts as done, since asking again would not help."""
        pairs = [(self.revocation(key), Request(key, ("DEL", key), repeatable=True)) for key in keys]
        self.write([request for pair in pairs for request in pair], keys)
        return [pair[1].key for pair in pairs if not any(isinstance(each.reply, RedisAway) for each in pair)]

    def _heal(self) -> None:
        for shard, breaker in self.open_breakers().items():
            if self.is_fit(shard):
                self._costly -= {breaker}
                breaker.close()
        if self.replay and not self.open_breakers():
            with suppress(RedisAway, redis.RedisError):
                self.replay.replay_all()

    def _bars(self, breaker: Breaker) -> bool:
        return self._abandoned or (breaker.is_open and breaker in self._costly)

    def _check(self, node: Node) -> None:
        (reply,) = node.pipeline([("DEL", self._probe_key(node))])
        if isinstance(reply, Exception) and is_outage(reply):
            raise reply


_stores: dict[str, Store] = {}


def store_name(params: Options) -> str:
    """Return a text that is equal for the normalized entries of `CACHES` that can share a store."""
    return f"{server_of(params)} {own_timeouts(params)}"


def store_for(name: str, params: Options) -> Store:
    """Django makes a backend for each thread, and this is made once for the process."""
    store = _stores.get(name)
    return _stores.setdefault(name, Store(params)) if store is None else store


@atexit.register
def close_stores() -> None:
    while _stores:
        _stores.popitem()[1].close()


@receiver(setting_changed)
def _close_on_new_settings(setting: str, **_: object) -> None:
    if setting == "CACHES":
        close_stores()


def _abandon_inherited() -> None:
    """A forked child starts afresh, and leaves the replay to its parent."""
    while _stores:
        _stores.popitem()[1].abandon()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_inherited)
