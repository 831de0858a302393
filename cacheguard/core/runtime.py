"""All that one process shares for one Redis. Django makes a backend for each thread; this is made once."""

import atexit
import math
import os
import secrets
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from time import monotonic
from typing import Any

from django.conf import settings

from cacheguard import conf
from cacheguard.core.audit import Audit
from cacheguard.core.client.breaker import Breaker
from cacheguard.core.client.link import Link
from cacheguard.core.client.topology import topology_for
from cacheguard.core.errors import RedisAway
from cacheguard.core.heartbeat import Heartbeat
from cacheguard.core.hotkeys.heat import Heat
from cacheguard.core.hotkeys.pins import Pins
from cacheguard.core.local.listener import Listener
from cacheguard.core.local.tier import LocalTier
from cacheguard.core.read.flights import Flights
from cacheguard.core.read.limits import Limits
from cacheguard.core.slots.commands import Slots
from cacheguard.core.stats import Stats
from cacheguard.core.threads import FillNotifier, Loop, Workers, logger
from cacheguard.core.write_lock import WriteLock

# Keys under the prefix that are not slots.
_BOOKKEEPING = ("{fleet", "quota:")
_SERVER_OPTIONS = (
    "SENTINELS",
    "SENTINEL_KWARGS",
    "CLUSTER",
    "USERNAME",
    "PASSWORD",
    "CONNECTION_POOL_KWARGS",
)


class Runtime:
    """Making one starts no thread and opens no connection."""

    def __init__(self, alias: str, params: Mapping[str, Any], timeouts: Mapping[str, float]) -> None:
        self.pid = os.getpid()
        self.closed = False
        self.project = project = conf.project()
        self.watchdog = Loop("watchdog", self._watch, pause=0.2)
        self.breaker = Breaker(alias, on_open=self.watchdog.start)
        prefix = f"{params.get('KEY_PREFIX', '')}:cg:"
        self.link = Link(topology_for(params, project.timeout, timeouts), self.breaker, prefix)
        self.slots = Slots(self.link, process=secrets.token_urlsafe(9))
        # Named after the database, so that a test run stays out of a dev server's figures.
        database = Path(str(settings.DATABASES.get("default", {}).get("NAME") or "")).name
        self.fleet = f"{{fleet:{database}}}"
        self.local = LocalTier(project.local_entries, project.local_bytes)
        self.heat = Heat(project.hot_rate)
        self.stats = Stats()
        self.fill_notifier = FillNotifier()
        self.flights = Flights()
        self.limits = Limits(project.max_rebuilds, project.rebuild_rate)
        self.audits: dict[str, Audit] = {}
        self.write_locks: set[WriteLock] = set()
        self._warned: dict[str, float] = {}
        self.workers = Workers()
        self.pins = Pins(self)
        self.listener = Listener(self.link, self.slots, self.local, self.fill_notifier)
        self.heartbeat = Heartbeat(self)

    def start(self) -> None:
        self.watchdog.start()
        self.heartbeat.loop.start()

    def warn(self, message: str, every: float = math.inf) -> None:
        """Log a message once, or once in `every` seconds."""
        if message not in self._warned or monotonic() - self._warned[message] > every:
            self._warned[message] = monotonic()
            logger.warning("%s", message)

    def _watch(self) -> None:
        if self.breaker.is_open and not self.link.probe():
            return
        with suppress(RedisAway):
            for lock in tuple(self.write_locks):
                lock.extend_if_due()
            self.slots.give_up_unanswered()

    def invalidate(self, names: Iterable[str]) -> None:
        """Drop slots and tell their lease holders, without waiting for them."""
        self.local.revoke(self.slots.unlock(names, self.slots.new_token()).names)

    def clear(self) -> None:
        """Drop every cached value, in every process. Writers' locks and the fleet's figures stay."""
        for batch in self.link.scan():
            if names := [name for name in batch if not name.startswith(_BOOKKEEPING)]:
                lock = WriteLock(self, names)
                try:
                    lock.acquire()
                finally:
                    lock.release()
        self.local.clear()

    def close(self) -> None:
        """Stop the threads and give back this process's leases."""
        self.closed = True
        for loop in (self.listener.loop, self.heartbeat.loop, self.watchdog):
            loop.stop()
        self.listener.alive_until = 0.0
        self.workers.stop()
        with suppress(RedisAway):
            if leased := self.local.clear():
                self.slots.give_back(dict.fromkeys(leased, ""))
        self.heartbeat.finish()
        self.link.topology.disconnect()


_runtimes: dict[tuple[int, str, str], Runtime] = {}


def _server(params: Mapping[str, Any]) -> str:
    options = params.get("OPTIONS", {})
    named = [options.get(name) for name in _SERVER_OPTIONS]
    return repr((params.get("LOCATION", ""), params.get("KEY_PREFIX", ""), named))


def runtime_for(params: Mapping[str, Any], timeouts: Mapping[str, float] | None = None) -> Runtime:
    """The runtime of an entry of `CACHES`. `timeouts` are connection options that replace the project's.

    A forked child gets its own. Its parent's stays listed, so that no finaliser closes the parent's sockets.
    """
    key = (os.getpid(), _server(params), repr(sorted((timeouts or {}).items())))
    if key not in _runtimes:
        alias = next((alias for alias, other in settings.CACHES.items() if _server(other) == key[1]), "")
        _runtimes.setdefault(key, Runtime(alias, params, timeouts or {}))
    return _runtimes[key]


@atexit.register
def close_runtimes() -> None:
    for key in list(_runtimes):
        if key[0] == os.getpid() and (runtime := _runtimes.pop(key, None)):
            runtime.close()
