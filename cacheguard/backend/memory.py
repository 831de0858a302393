"""Plain values in the local tier, for an alias with `"LOCAL": True`.

A reader is listed as a holder in the script that reads the value. A writer reads that list just after its
write, in the same round trip, so it finds every process that saw the old value. It then logs the key and
waits for those holders, as a writer of rows does. Other clients tell nobody, so a hold lasts only a second.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from hashlib import blake2b
from time import sleep

from cacheguard.backend import scripts
from cacheguard.backend.keyspace import companion
from cacheguard.core.audit import Trust
from cacheguard.core.client.exchange import Request
from cacheguard.core.client.options import Options
from cacheguard.core.client.transport import Transport
from cacheguard.core.clock import monotonic
from cacheguard.core.errors import RedisAway
from cacheguard.core.local.tier import LocalEntry
from cacheguard.core.read.read_slots import end_of_hold
from cacheguard.core.runtime import Runtime, runtime_for
from cacheguard.core.slots.source import milliseconds

# Seconds. After a failover Redis Sentinel may add another, and both must fit in the 2 s that are promised.
HOLD = 1.0
# When one hold has ended, up to this many others of small values are renewed in the same round trip.
MAX_RENEWED, MAX_RENEWED_BYTES = 200, 16 * 1024
# For so many seconds after its last read. That many renewals cost about as much as one more round trip.
RENEWED_FOR = 5.0
# Under "signal:", which `clear()` passes over in every release.
HOLDERS_PREFIX = "signal:holders:"

# No database stands behind a plain value, so there is no audit to wait for.
_TRUSTED = Trust()
_TRUSTED.trusted_until = math.inf


def _log_name(key: bytes) -> str:
    """The log outlives a deleted key, which may be a session's."""
    return f"value:{blake2b(key, digest_size=16).hexdigest()}"


class HeldValues:
    """Every store has one, since a process that holds nothing itself still has to tell those that do."""

    def __init__(self, store: Transport, params: Options) -> None:
        self._store = store
        self._params = params
        self._runtime: Runtime | None = None
        # The keys that were asked for more than once, and when they last were.
        self._in_use: dict[bytes, float] = {}

    @property
    def runtime(self) -> Runtime:
        if self._runtime is None or self._runtime.closed:
            self._runtime = runtime_for(self._params)
        return self._runtime

    def read(self, keys: Iterable[bytes]) -> dict[bytes, bytes | None]:
        """Return each key's stored bytes, or None for no value. Redis is to be asked for those left out."""
        runtime, in_use = self.runtime, self._in_use
        found: dict[bytes, bytes | None] = {}
        missed, has_lapsed, now = [], False, monotonic()
        for key in keys:
            entry = runtime.local.recall((self, key), now) or runtime.lease.recall((self, key))
            if entry is None:
                missed.append(key)
                has_lapsed = has_lapsed or (self, key) in runtime.local.entries
                entry = runtime.local.entries.get((self, key))
            else:
                found[key] = entry.value
            if entry and entry.size <= MAX_RENEWED_BYTES and (key in in_use or len(in_use) < MAX_RENEWED):
                in_use[key] = now
        if missed and runtime.may_hold():
            if has_lapsed:
                missed = list({*missed, *self._due_for_renewal(runtime, now)})
            with suppress(RedisAway):
                found |= self._hold(runtime, missed)
        return found

    def _due_for_renewal(self, runtime: Runtime, now: float) -> Iterator[bytes]:
        self._in_use = {key: at for key, at in self._in_use.copy().items() if now - at < RENEWED_FOR}
        for key in list(self._in_use):
            entry = runtime.local.entries.get((self, key))
            if entry is not None and entry.expires < now + HOLD / 2:
                yield key

    def _hold(self, runtime: Runtime, keys: Sequence[bytes]) -> dict[bytes, bytes | None]:
        runtime.start()
        runtime.listener.loop.start()
        arguments = (runtime.tokens.channel, milliseconds(HOLD))
        requests = [
            Request(key, arguments, scripts.HOLD, [key, self._holders_key(key)], repeatable=True)
            for key in keys
        ]
        version, asked = runtime.local.version, monotonic()
        self._store.send(requests)
        found = {}
        for request in requests:
            if not isinstance(request.reply, Exception):
                payload, length = request.reply
                found[request.key] = payload
                # Redis counts whole milliseconds, so the last one may be nearly over.
                if expires := end_of_hold(asked, length - 1):
                    size, slots = len(request.key) + len(payload or b""), frozenset([_log_name(request.key)])
                    runtime.local.keep(
                        (self, request.key), LocalEntry(payload, size, slots, expires, _TRUSTED), version
                    )
        return found

    def _holders_key(self, key: bytes) -> bytes:
        return self._store.key(companion(self._store, HOLDERS_PREFIX, key.decode(errors="replace")))

    def ask_for_holders(self, key: bytes) -> Request:
        """Return the request that has to follow a write of `key`."""
        holders = self._holders_key(key)
        return Request(holders, ("ZRANGE", holders, 0, -1), repeatable=True)

    def drop(self, keys: Iterable[bytes]) -> None:
        """Have this process's next read of these keys ask Redis."""
        if self._runtime is not None:
            self._runtime.local.revoke(list(map(_log_name, keys)))

    def revoke(self, holders: Mapping[bytes, Sequence[bytes]]) -> None:
        """Return once none of these processes serves its key's old value."""
        runtime, ends = self.runtime, monotonic() + HOLD
        self.drop(holders)
        names: set[str] = set()
        others: dict[str, list[str]] = defaultdict(list)
        for key, channels in holders.items():
            for channel in set(map(bytes.decode, channels)) - {runtime.tokens.channel}:
                names.add(name := _log_name(key))
                others[channel].append(runtime.link.prefix + name)
        if not others:
            return
        runtime.listener.loop.start()
        try:
            runtime.listener.wait_for(runtime.log.post(names, others))
        except RedisAway:  # nobody can be told, so their holds have to run out
            sleep(max(0.0, ends - monotonic()))
