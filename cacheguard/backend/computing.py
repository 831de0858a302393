"""`get_or_set` after a miss. The value is at the plain key, and the fill token in a slot beside it."""

import asyncio
import hashlib
import inspect
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from enum import Enum
from time import monotonic
from typing import Any

from asgiref.sync import sync_to_async
from django_redis.exceptions import ConnectionInterrupted
from redis import RedisError

from cacheguard import conf
from cacheguard.backend import transport
from cacheguard.backend.commands import Commands, FillKey
from cacheguard.backend.keyspace import FILL_PREFIX, companion
from cacheguard.backend.renewal import keep_renewing
from cacheguard.core.errors import RedisAway
from cacheguard.core.rng import random
from cacheguard.core.slots.commands import State
from cacheguard.core.slots.scripts import Script
from cacheguard.core.slots.source import Source

logger = logging.getLogger("cacheguard")

MISSING: Any = object()

# Seconds. The holder renews its token this often, and is given up for dead after this much silence.
RENEW_EVERY, SILENCE = 1.0, 3.0
# A computation that hangs holds up each caller this long, and keeps its token this long.
MAX_WAIT, MAX_HOLD = 60.0, 600.0
FIRST_POLL, LAST_POLL = 0.005, 0.1

_KEEP, _RENEW = Script("keep"), Script("renew")
# These slots never hold a value, so nothing is encoded or decoded.
_SLOTS = Source("", "", conf.Policy(wait=SILENCE), encode=lambda _: b"", decode=lambda _: ())
_FAILURES = (RedisAway, RedisError, ConnectionInterrupted)

# What the caller is in the middle of computing: it must not wait for itself.
_under_way: ContextVar[frozenset[tuple[int, str]]] = ContextVar("under_way", default=frozenset())


class Turn(Enum):
    FOUND = "the value is there"
    WAIT = "another caller is computing it"
    FILL = "compute it, and store it"
    COMPUTE = "compute it, and store nothing"


def lookup(client: Any, key: str, version: int | None = None) -> Any:
    """The value, or MISSING if there is none or it does not decode."""
    try:
        return client.get(key, default=MISSING, version=version)
    except _FAILURES:
        raise
    except Exception as error:
        logger.debug("A cached value does not decode (%s), so it is computed again.", type(error).__name__)
        return MISSING


class Computation:
    """One call. The steps that talk to Redis are shared by `run` and `arun`."""

    def __init__(self, client: Any, key: str, timeout: float | None) -> None:
        self._client = client
        self._key = key
        self._timeout = timeout
        self._server: Commands = client.server_for(key)
        self._runtime = self._server.runtime
        self._slot = companion(self._runtime.link, FILL_PREFIX, key)
        self._identity = (id(self._runtime), key)
        self._began = monotonic()
        self._token = ""
        self._seen = b""
        self._value = MISSING

    def run(self, compute: Any) -> Any:
        if not callable(compute):
            return self._add(compute)
        fill_notifier = self._runtime.fill_notifier
        try:
            rings = fill_notifier.rings
            while (turn := self._take_turn()) is Turn.WAIT:
                fill_notifier.wait(rings, self._pause())
                rings = fill_notifier.rings
            if turn is Turn.FOUND:
                return self._value
            if turn is Turn.COMPUTE and self._is_worth_sharing():
                return self._share(compute)
            with self._computing():
                value = compute()
            return self._store(value)
        finally:
            self._give_up()

    async def arun(self, compute: Any) -> Any:
        """No step needs Django's thread for synchronous code, where a `run` may be waiting for this one."""
        if not callable(compute):
            return await _in_thread(self._add, compute)
        try:
            while (turn := await _in_thread(self._take_turn)) is Turn.WAIT:  # noqa: ASYNC110
                await asyncio.sleep(self._pause())
            if turn is Turn.FOUND:
                return self._value
            with self._computing():
                value = compute()
                if inspect.isawaitable(value):
                    value = await value
            return await _in_thread(self._store, value)
        finally:
            if self._token:
                await _in_thread(self._give_up)

    def _pause(self) -> float:
        return min(LAST_POLL, FIRST_POLL + (monotonic() - self._began) / 10)

    def _is_worth_sharing(self) -> bool:
        return self._identity not in _under_way.get() and (self._timeout is None or self._timeout > 0)

    def _take_turn(self) -> Turn:
        if not self._is_worth_sharing():
            return Turn.COMPUTE
        try:
            if self._is_found():
                return Turn.FOUND
            token = self._runtime.slots.new_token()
            state = self._runtime.slots.read(_SLOTS, [self._slot], ["v"], token, "fill")[0]
            if state == State.FILL:
                self._token = token
                # The last holder may have stored its value since we looked.
                return Turn.FOUND if self._is_found() else Turn.FILL
        except _FAILURES:
            return Turn.COMPUTE
        return Turn.WAIT if state == State.FILLING and monotonic() - self._began < MAX_WAIT else Turn.COMPUTE

    def _is_found(self) -> bool:
        (payload,) = self._server.mget([self._key])
        self._seen = payload or b""
        self._value = MISSING if payload is None else lookup(self._client, self._key)
        return self._value is not MISSING

    @contextmanager
    def _computing(self) -> Iterator[None]:
        done = threading.Event()
        if self._token:
            keep_renewing(self._renew, RENEW_EVERY, done)
        before = _under_way.set(_under_way.get() | {self._identity})
        try:
            yield
        finally:
            _under_way.reset(before)
            done.set()

    def _renew(self) -> bool:
        if monotonic() - self._began > MAX_HOLD:
            return False
        with suppress(RedisAway):
            return bool(self._runtime.link.run(_RENEW, [self._slot], [self._token]))
        return True

    def _share(self, compute: Callable[[], Any]) -> Any:
        """Callers in this process share a computation, and each decodes an object of its own."""

        def encoded() -> Any:
            with self._computing():
                return self._client.encode(compute())

        payload, _ = self._runtime.flights.share(self._identity, self._began, encoded, SILENCE)
        return self._client.decode(payload)

    def _add(self, value: Any) -> Any:
        """A value that is at hand needs no token, and the caller may count on the key being there."""
        return self._put(self._client.add, self._key, value)

    def _store(self, value: Any) -> Any:
        key = FillKey(self._key)
        key.keep = self._keep
        return self._put(self._client.set, key, value) if self._token else value

    def _put(self, write: Callable[..., Any], key: str, value: Any) -> Any:
        """As in Django, the caller gets what the cache holds afterwards, if it holds anything."""
        with suppress(*_FAILURES):
            write(key, value, self._sentinel_life() if value is None else self._timeout)
            if (stored := lookup(self._client, self._key)) is not MISSING:
                return stored
        return value

    def _sentinel_life(self) -> float:
        """At a plain key the sentinel is the serializer's own None: django-redis raises on a bare `<>`."""
        policy = conf.policy()
        life = policy.missing_expiry + policy.missing_jitter * random()
        return life if self._timeout is None else min(life, self._timeout)

    def _keep(self, payload: bytes, life: int | None) -> bool:
        return self._end(payload, life or 0, hashlib.sha1(self._seen, usedforsecurity=False).hexdigest())

    def _give_up(self) -> None:
        if self._token:
            with suppress(RedisError):
                self._end()

    def _end(self, *stored: bytes | int | str) -> bool:
        token, self._token, link = self._token, "", self._runtime.link
        slot = link.key(self._slot)
        try:
            command = ("EVAL", _KEEP.source, 2, slot, self._key.encode(), token, *stored)
            return bool(transport.send(link, [(slot, command)]) == [1])
        finally:
            self._runtime.fill_notifier.ring()


async def _in_thread(step: Callable[..., Any], *args: Any) -> Any:
    """A cancellation waits for the step to end, since it may yet get a token that must be given up."""
    running = asyncio.ensure_future(sync_to_async(step, thread_sensitive=False)(*args))
    try:
        return await asyncio.shield(running)
    finally:
        await asyncio.wait([running])
