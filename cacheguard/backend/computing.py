"""`get_or_set` after a miss. The value is at the plain key, and the fill token at a key beside it."""

import asyncio
import hashlib
import inspect
import logging
import secrets
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from enum import Enum
from typing import ParamSpec, TypeVar

from asgiref.sync import sync_to_async
from django_redis.exceptions import ConnectionInterrupted
from redis import RedisError

from cacheguard import conf
from cacheguard.backend import scripts
from cacheguard.backend.clients import GuardedClient
from cacheguard.backend.commands import FillKey
from cacheguard.core.client.exchange import Request
from cacheguard.core.clock import monotonic
from cacheguard.core.errors import RedisAway
from cacheguard.core.rng import random
from cacheguard.core.threads import keep_renewing

logger = logging.getLogger("cacheguard")

P = ParamSpec("P")
T = TypeVar("T")

MISSING = object()

# Seconds. The holder renews its token this often, and the token runs out after this much silence.
RENEW_EVERY, SILENCE = 1.0, 3.0
# A computation that hangs holds up each caller this long, and keeps its token this long.
MAX_WAIT, MAX_HOLD = 60.0, 600.0
FIRST_POLL, LAST_POLL = 0.005, 0.1

_FAILURES = (RedisAway, RedisError, ConnectionInterrupted)

# What the caller is in the middle of computing: it must not wait for itself.
_under_way: ContextVar[frozenset[tuple[int, str]]] = ContextVar("under_way", default=frozenset())


class Turn(Enum):
    FOUND = "the value is there"
    WAIT = "another caller is computing it"
    FILL = "compute it, and store it"
    COMPUTE = "compute it, and store nothing"


def lookup(client: GuardedClient, key: str, version: int | None = None) -> object:
    """Return the value, or MISSING if there is none or it does not decode."""
    try:
        return client.get(key, default=MISSING, version=version)
    except _FAILURES:
        raise
    except Exception as error:
        logger.debug("A cached value does not decode (%s), so it is computed again.", type(error).__name__)
        return MISSING


def _poll_interval(waited: float) -> float:
    """Nothing tells a waiter that another process's computation has ended, so it looks often at first."""
    return min(LAST_POLL, FIRST_POLL + waited / 10)


class Computation:
    """One call. The steps that talk to Redis are shared by `run` and `arun`."""

    def __init__(self, client: GuardedClient, key: str, timeout: float | None) -> None:
        self._client = client
        self._key = key
        self._timeout = timeout
        self._store = client.server_for(key).store
        self._identity = (id(self._store), key)
        self._began = monotonic()
        self._token = ""
        self._token_key = b""
        # The bytes that the key held when the token was granted.
        self._seen = b""
        self._value = MISSING

    def run(self, compute: object) -> object:
        if not callable(compute):
            return self._add(compute)
        try:
            for _ in self._store.fill_notifier.turns(MAX_WAIT, _poll_interval):
                if (turn := self._take_turn()) is not Turn.WAIT:
                    break
            if turn is Turn.FOUND:
                return self._value
            if turn is not Turn.FILL and self._is_worth_sharing():
                return self._share(compute)
            with self._computing():
                value = compute()
            return self._store_result(value)
        finally:
            self._give_up()

    async def arun(self, compute: object) -> object:
        """No step needs Django's thread for synchronous code, where a `run` may be waiting for this one."""
        if not callable(compute):
            return await _in_thread(self._add, compute)
        try:
            while (turn := await _in_thread(self._take_turn)) is Turn.WAIT:  # noqa: ASYNC110
                await asyncio.sleep(_poll_interval(monotonic() - self._began))
            if turn is Turn.FOUND:
                return self._value
            with self._computing():
                value = compute()
                if inspect.isawaitable(value):
                    value = await value
            return await _in_thread(self._store_result, value)
        finally:
            if self._token:
                await _in_thread(self._give_up)

    def _is_worth_sharing(self) -> bool:
        return self._identity not in _under_way.get() and (self._timeout is None or self._timeout > 0)

    def _take_turn(self) -> Turn:
        if not self._is_worth_sharing():
            return Turn.COMPUTE
        try:
            turn = self._claim()
        except _FAILURES:
            return Turn.COMPUTE
        return Turn.COMPUTE if turn is Turn.WAIT and monotonic() - self._began >= MAX_WAIT else turn

    def _claim(self) -> Turn:
        """Ask for the fill token, and only then look: its last holder may have stored a value just now."""
        key, token = self._key.encode(), secrets.token_hex(12)
        self._token_key = self._store.fill_key(key)
        claim = Request(self._token_key, ("SET", self._token_key, token, "NX", "PX", int(SILENCE * 1000)))
        look = Request(key, ("MGET", key))
        self._store.send([claim, look])
        if claim.reply == b"OK":
            self._token = token
        if isinstance(look.reply, Exception):
            raise look.reply
        (payload,) = look.reply
        self._seen = payload or b""
        self._store.held.drop([key])
        self._value = MISSING if payload is None else lookup(self._client, self._key)
        if self._value is not MISSING:
            return Turn.FOUND
        return Turn.FILL if self._token else Turn.WAIT if claim.reply is None else Turn.COMPUTE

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
        """Say whether to go on renewing, which an error is no reason to stop."""
        if monotonic() - self._began > MAX_HOLD:
            return False
        key = self._token_key
        request = Request(key, ("EVAL", scripts.RENEW, 1, key, self._token, int(SILENCE * 1000)))
        self._store.send([request])
        return bool(request.reply != 0)

    def _share(self, compute: Callable[[], object]) -> object:
        """Callers in this process share a computation, and each decodes an object of its own."""

        def encoded() -> object:
            with self._computing():
                return self._client.encode(compute())

        payload, _ = self._store.flights.share(self._identity, self._began, encoded, SILENCE)
        return self._client.decode(payload)

    def _add(self, value: object) -> object:
        """A value that is at hand needs no token, and the caller may count on the key being there."""
        return self._put(self._client.add, self._key, value)

    def _store_result(self, value: object) -> object:
        key = FillKey(self._key)
        key.keep = self._keep
        return self._put(self._client.set, key, value) if self._token else value

    def _put(self, write: Callable[[str, object, float | None], object], key: str, value: object) -> object:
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
            self._end()

    def _end(self, *stored: bytes | int | str) -> bool:
        token, self._token = self._token, ""
        key = self._key.encode()
        request = Request(key, ("EVAL", scripts.KEEP, 2, self._token_key, key, token, *stored))
        try:
            self._store.write([request], [key] if stored else [])
        finally:
            self._store.fill_notifier.ring()
        return bool(request.reply == 1)


async def _in_thread(step: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """A cancellation waits for the step to end, since it may yet get a token that must be given up."""
    running = asyncio.ensure_future(sync_to_async(step, thread_sensitive=False)(*args, **kwargs))
    try:
        return await asyncio.shield(running)
    finally:
        await asyncio.wait([running])
