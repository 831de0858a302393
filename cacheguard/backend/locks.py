"""`cache.lock()`: python-redis-lock's lock, which also answers to what django-redis's callers expect."""

import logging
import math
import secrets
import threading
import time
import weakref
from types import SimpleNamespace
from typing import Self

import redis_lock
from redis import RedisError
from redis.exceptions import LockNotOwnedError

from cacheguard.backend.commands import Commands
from cacheguard.backend.keyspace import LOCK_MARK, companion
from cacheguard.core.clock import monotonic
from cacheguard.core.threads import keep_renewing

logger = logging.getLogger("cacheguard")

# Seconds by which a lock with no timeout outlives its process.
DEFAULT_EXPIRY = 30


class NotAcquired(redis_lock.NotAcquired, LockNotOwnedError):  # type: ignore[misc]
    """The lock was not got in time, or is no longer the caller's."""


class Lock(redis_lock.Lock):  # type: ignore[misc]
    """It is at the key where django-redis has its lock, so that the two exclude each other."""

    def __init__(
        self,
        server: Commands,
        key: str,
        *,
        timeout: float | None,
        sleep: float,
        blocking: bool,
        blocking_timeout: float | None,
        thread_local: bool,
        auto_renewal: bool,
    ) -> None:
        if timeout is not None and timeout < 0:
            raise ValueError(f"A lock's timeout can't be negative: {timeout!r}.")
        self._holder = threading.local() if thread_local else SimpleNamespace()
        # The library counts in whole seconds, and would take 0.2 for no expiry.
        expire = math.ceil(timeout or DEFAULT_EXPIRY)
        super().__init__(server, key, expire=expire, strict=False, blocking=blocking)
        self.name = self._name = key
        # As in django-redis, a lock with no timeout is held until it is released.
        self.is_endless = not timeout
        self.timeout, self.sleep, self.blocking_timeout = expire, sleep, blocking_timeout
        self.auto_renewal = auto_renewal or self.is_endless
        # Set when a renewal finds that the lock is gone, or has failed for longer than the lock lasts.
        self.lost = threading.Event()

    @classmethod
    def register_scripts(cls, redis_client: Commands) -> None:
        """The library registers once for a process, and must do it on its own class for its other users."""
        redis_lock.Lock.register_scripts(redis_client)

    @property
    def _signal(self) -> str:
        """Where the library announces a release. Naming it may take a call to Redis."""
        store = self._client.store
        with store.raising():
            return str(store.prefix + companion(store, "signal:", self.name))

    @_signal.setter
    def _signal(self, _: str) -> None:
        """The library's own name for it would be outside KEY_PREFIX."""

    @property
    def _id(self) -> str:
        return getattr(self._holder, "id", "")

    @_id.setter
    def _id(self, value: str) -> None:
        self._holder.id = value

    def acquire(
        self,
        blocking: bool | None = None,
        timeout: float | None = None,
        *,
        blocking_timeout: float | None = None,
        sleep: float | None = None,
        token: str | bytes | None = None,
    ) -> bool:
        """Poll, because the library's wait is in whole seconds and would outlast the socket's timeout."""
        limits = (timeout, blocking_timeout, self.blocking_timeout, math.inf)
        waits = self.blocking if blocking is None else blocking
        deadline = monotonic() + (next(each for each in limits if each is not None) if waits else 0)
        new_id = (token.decode() if isinstance(token, bytes) else token) or LOCK_MARK + secrets.token_hex(16)
        while True:
            asked = monotonic()
            if self._client.set(self._name, new_id, nx=True, ex=self._expire):
                self._hold(new_id, asked)
                return True
            if deadline == math.inf and self._is_held_by_this_thread():
                raise redis_lock.AlreadyAcquired(f"This thread already holds the lock {self.name!r}.")
            if (left := deadline - monotonic()) <= 0:
                return False
            time.sleep(min(left, self.sleep if sleep is None else sleep))

    def _is_held_by_this_thread(self) -> bool:
        return isinstance(self._holder, threading.local) and hasattr(self._holder, "hold") and self.owned()

    def _hold(self, new_id: str, since: float) -> None:
        self._stop_renewing()
        self._id = new_id
        self.lost.clear()
        self._holder.hold = _Hold(self, since)

    def _stop_renewing(self) -> None:
        if hold := vars(self._holder).pop("hold", None):
            hold.ended.set()

    def release(self) -> None:
        self._stop_renewing()
        try:
            super().release()
        except redis_lock.NotAcquired as error:
            raise NotAcquired(str(error)) from None

    def owned(self) -> bool:
        return bool(self._held)

    def extend(
        self, additional_time: float | None = None, replace_ttl: bool = False, *, expire: float | None = None
    ) -> bool:
        """Add to the time left, as in django-redis. `expire`, or no argument, replaces it."""
        seconds = expire or additional_time or self._expire
        if additional_time and not replace_ttl:
            seconds += max(self._client.pttl(self._name), 0) / 1000
        try:
            super().extend(math.ceil(seconds))
        except redis_lock.NotAcquired as error:
            raise NotAcquired(str(error)) from None
        return True

    def reacquire(self) -> bool:
        return self.extend()

    def __enter__(self) -> Self:
        if not self.acquire():
            raise NotAcquired(f"The lock {self.name!r} was not acquired in the time given.")
        return self


class _Hold:
    """One acquisition, and its renewal. The library's own thread would die at the first error."""

    def __init__(self, lock: Lock, since: float) -> None:
        self._server, self._keys, self._lost = lock._client, (lock._name, lock._signal), lock.lost
        self._id, self._renewed = lock.id, since
        self._expire: int = lock.timeout
        self.ended = threading.Event()
        if lock.is_endless:
            keep_renewing(self._renew, self._expire / 3, self.ended)
        elif lock.auto_renewal:
            # Weakly, so that a lock that is dropped without a release, or whose thread ends, runs out.
            renew = weakref.WeakMethod(self._renew)
            keep_renewing(lambda: bool((method := renew()) and method()), self._expire / 3, self.ended)

    def _renew(self) -> bool:
        held = self._extend()
        if not held and not self.ended.is_set():
            logger.warning("The lock %r was lost while it was held.", self._keys[0])
            self._lost.set()
        return held

    def _extend(self) -> bool:
        asked = monotonic()
        try:
            # Never shorten what `extend` gave.
            expire = max(self._expire, self._server.ttl(self._keys[0]))
            if Lock.extend_script(client=self._server, keys=self._keys, args=(self._id, expire)):
                return False
            self._renewed = asked
        except RedisError:
            return monotonic() - self._renewed < self._expire
        return True
