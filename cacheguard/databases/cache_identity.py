"""Tells this cache from any other that uses the same database, such as another Redis or `KEY_PREFIX`."""

import secrets
from contextlib import suppress
from time import time

from cacheguard.core.clock import monotonic
from cacheguard.core.errors import RedisAway
from cacheguard.core.runtime import Runtime
from cacheguard.databases.base.metadata import digest

# A random id, after the time at which it was made. An address would not do: one Redis can have several.
KEY = "{fleet}:cache"
# How often a process looks at the key again, and puts it back if Redis has lost it.
REFRESH_AFTER = 30.0


def now_in_ms() -> int:
    return int(time() * 1000)


class CacheIdentity:
    def __init__(self, runtime: Runtime, database_name: str) -> None:
        self._runtime = runtime
        self._database_name = database_name
        self._id = ""
        self._number = 0
        self._refresh_at = 0.0

    @property
    def created_at(self) -> int:
        return int(self._id.partition("-")[0])

    def number(self) -> int:
        """Return what stands for this cache in marks and watches, or 0 if Redis has never answered.

        It covers the database's name too, since a writer under another name would lock other slots.
        """
        if monotonic() > self._refresh_at:
            with suppress(RedisAway):
                self.refresh()
        return self._number

    def refresh(self) -> int:
        link, offered = self._runtime.link, self._id or f"{now_in_ms()}-{secrets.token_hex(8)}"
        _, found = link.pipeline(KEY, [("SET", link.key(KEY), offered, "NX"), ("GET", link.key(KEY))])
        if not isinstance(found, bytes):  # Redis is full, or is no longer the primary
            raise RedisAway
        self._id, self._refresh_at = found.decode(), monotonic() + REFRESH_AFTER
        self._number = int(digest(self._id, self._database_name), 16)
        return self._number
