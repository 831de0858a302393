"""All that one process shares for one Redis. Django makes a backend for each thread; this is made once."""

import atexit
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from django.conf import settings

from cacheguard import conf
from cacheguard.core.audit import Audit
from cacheguard.core.client.breaker import Breaker
from cacheguard.core.client.link import Link
from cacheguard.core.client.options import alias_of, server_of
from cacheguard.core.client.topology import topology_for
from cacheguard.core.hotkeys.heat import Heat
from cacheguard.core.hotkeys.pins import Pins
from cacheguard.core.local.lease import ProcessLease
from cacheguard.core.local.listener import Listener
from cacheguard.core.local.tier import LocalTier
from cacheguard.core.runtime.flights import Flights
from cacheguard.core.runtime.heartbeat import Heartbeat
from cacheguard.core.runtime.limits import Limits
from cacheguard.core.runtime.pulse import Pulse
from cacheguard.core.runtime.receipts import Receipts
from cacheguard.core.runtime.write_lock import Writers
from cacheguard.core.slots.commands import Slots
from cacheguard.core.slots.exercise import exercise
from cacheguard.core.slots.log import InvalidationLog
from cacheguard.core.slots.quotas import Quotas
from cacheguard.core.slots.tokens import Tokens
from cacheguard.core.stats import Stats
from cacheguard.core.threads import FillNotifier, Loop, Workers, halt_inherited
from cacheguard.core.warnings import Warnings


class Runtime:
    """Wires the parts together. Making one starts no thread and opens no connection."""

    def __init__(self, alias: str, params: Mapping[str, Any], timeouts: Mapping[str, float]) -> None:
        self.pid = os.getpid()
        self.closed = False
        self.project = project = conf.project()
        # Named after the database, so that a test run stays out of a dev server's figures.
        database = Path(str(settings.DATABASES.get("default", {}).get("NAME") or "")).name
        self.fleet = f"{{fleet:{database}}}"
        self.audits: dict[str, Audit] = {}
        self.warn = Warnings()
        self.stats = Stats()
        self.workers = Workers()
        self.watchdog = Loop("watchdog", self._watch, pause=0.2)

        prefix = f"{params.get('KEY_PREFIX', '')}:cg:"
        self.breaker = Breaker(alias, on_open=self.watchdog.start)
        self.link = link = Link(
            topology_for(params, project.timeout, timeouts), self.breaker, prefix, exercise
        )
        self.tokens = tokens = Tokens(prefix)

        self.local = LocalTier(project.local_entries, project.local_bytes)
        self.log = InvalidationLog(link, tokens)
        self.fill_notifier = FillNotifier()
        self.listener = Listener(link, tokens.channel, self.log, self.local, self.fill_notifier)

        self.writers = Writers(link, tokens, self.log, self.local, self.listener)
        self.write_lock = self.writers.lock
        self.invalidate = self.writers.invalidate
        self.clear = self.writers.clear

        self.quotas = quotas = Quotas(link, project, self.workers, self.writers.empty)
        self.slots = Slots(link, tokens, quotas)
        self.receipts = Receipts()
        self.flights = Flights()
        self.limits = Limits(project.max_rebuilds, project.rebuild_rate, link.latency.note_database)

        self.heat = Heat(project.hot_rate)
        self.pins = Pins(link, self.fleet, self.heat, self.workers)
        self.pulse = Pulse(
            link, self.fleet, tokens.channel, self.local, self.heat, self.stats, self.pins, quotas
        )
        self.heartbeat = Heartbeat(link, self.audits, self.pulse, self.listener, self.invalidate)
        self.lease = ProcessLease(self.log, self.local, self.heartbeat.require)

    def start(self) -> None:
        self.watchdog.start()
        self.heartbeat.loop.start()

    def may_hold(self) -> bool:
        """Return whether this process would hear of a write to a value that it kept in memory now."""
        return not self.listener.loop.stopped and self.lease.follows_log()

    def _watch(self) -> None:
        self.link.recover()
        self.writers.extend()
        self.slots.give_up_unanswered()
        self.receipts.collect()

    def close(self) -> None:
        """Stop the threads, and end this process's lease."""
        self.closed = True
        self.receipts.collect()
        for loop in (self.listener.loop, self.heartbeat.loop, self.watchdog, self.workers):
            loop.stop()
        self.lease.end()
        self.heartbeat.finish()
        self.local.clear()
        self.link.topology.disconnect()

    def abandon(self) -> None:
        """In a forked child, make the parent's runtime answer nothing. Its locks may be held for good."""
        self.closed = True
        self.local.leased_until = self.local.renew_at = 0.0
        self.link.abandon()


_runtimes: dict[tuple[int, str, str], Runtime] = {}


def runtime_for(params: Mapping[str, Any], timeouts: Mapping[str, float] | None = None) -> Runtime:
    """Return the runtime of an entry of `CACHES`. `timeouts` replace the project's.

    A forked child gets its own. Its parent's stays listed, so that no finaliser closes the parent's sockets.
    """
    key = (os.getpid(), server_of(params), repr(sorted((timeouts or {}).items())))
    if key not in _runtimes:
        _runtimes.setdefault(key, Runtime(alias_of(params), params, timeouts or {}))
    return _runtimes[key]


@atexit.register
def close_runtimes() -> None:
    for key in list(_runtimes):
        if key[0] == os.getpid() and (runtime := _runtimes.pop(key, None)):
            runtime.close()


def _leave_parent() -> None:
    for runtime in _runtimes.values():
        runtime.abandon()
    halt_inherited()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_parent)
