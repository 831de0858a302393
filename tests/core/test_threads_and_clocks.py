"""What differs between platforms and builds of Python."""

import math
import threading
import time
from contextvars import ContextVar, copy_context
from queue import Queue

import pytest

from cacheguard.core.local import lease, tier
from cacheguard.core.threads import Loop
from tests.core.support import deafen, hold, set_stock, stock
from tests.helpers import runtime

pytestmark = pytest.mark.once


def test_a_thread_of_ours_sees_nothing_of_its_starters_context(monkeypatch):
    class Inheriting(threading.Thread):
        """As on free-threaded Python."""

        def start(self):
            self.inherited = copy_context()
            super().start()

        def run(self):
            self.inherited.run(super().run)

    monkeypatch.setattr(threading, "Thread", Inheriting)
    request, seen = ContextVar("request", default=None), Queue()
    request.set("a visitor's")
    loop = Loop("test", lambda: seen.put(request.get()), pause=None)
    loop.start()
    assert seen.get(timeout=30) is None
    loop.stop()


def hold_until_the_next_tick(pk):
    """In a child. `time.monotonic` stands still from now on, as it does between two ticks."""
    deafen()
    hold(pk)
    now = time.monotonic()
    runtime().lease.renew(math.inf)
    for module in (lease, tier):
        if module.monotonic is time.monotonic:
            module.monotonic = lambda: now
    time.monotonic = lambda: now


def servable():
    local = runtime().local
    return [key[1] for key in list(local.entries) if key[0] and local.recall(key)]


def test_a_lease_ends_on_time_where_the_monotonic_clock_is_coarse(pk, peer):
    holder = peer()
    holder.call(hold_until_the_next_tick, pk)
    set_stock(pk, 2)
    assert holder.call(servable) == []
    assert holder.call(stock, pk) == 2
