"""What the tests of the core do, in this process or in a child."""

import threading
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from itertools import pairwise
from unittest import mock

from django.db import connection, connections
from django.test import override_settings
from msgspec import msgpack

from cacheguard import explain
from cacheguard.core import audit as auditing
from cacheguard.core.clock import monotonic
from cacheguard.core.errors import Contended
from cacheguard.core.local import lease
from cacheguard.core.runtime import heartbeat
from cacheguard.core.runtime.write_lock import WriteLock
from cacheguard.databases import process
from cacheguard.reads.routing import locate
from tests.app.models import Item
from tests.helpers import keep_in_memory, runtime, tier_of
from tests.processes import pause
from tools.servers import wait_until

DEFAULT_TIMEOUT = {"TIMEOUT": 0.35}
TICK = 0.005


def cache_at(location, **options):
    backend = "cacheguard.backend.GuardedCache"
    return {"default": {"BACKEND": backend, "LOCATION": location, "OPTIONS": options}}


def adopt(trust, **settings):
    """In a child. Its reads wait for an audit however late the heartbeat's thread gets its turn."""
    auditing.TRUST, heartbeat.PATIENCE = trust, 10
    override_settings(**settings).enable()


def stock(pk):
    return Item.objects.get(pk=pk).stock


def set_stock(pk, value):
    """Unlike a save, this leaves the slot empty."""
    Item.objects.filter(pk=pk).update(stock=value)


def outcome(pk):
    """The stock, the tier that answered, and why."""
    with explain() as reads:
        return stock(pk), reads[-1].tier, reads[-1].reason


def warm(pk):
    wait_until(lambda: tier_of(lambda: stock(pk)) in ("redis", "memory"), "a cached read")


def hold(pk):
    """Keep the row in memory."""
    keep_in_memory(lambda: stock(pk))


def lengthen_lease(length):
    """From now on this process's lease lasts so long that a writer can't just sit it out."""
    lease.LENGTH = length
    runtime().lease.lapse()
    runtime().lease.renew(monotonic())


def subscribe():
    runtime().listener.loop.start()
    wait_until(lambda: runtime().listener.is_subscribed, "the subscription")


def deafen():
    """From now on this process misses every message, and can't tell."""
    listener = runtime().listener
    subscribe()
    listener.expect_message, listener._hear = lambda: None, lambda *_: None


def audit():
    return locate(Item, None, {})[0].database.audit


def settle():
    """Run an audit, after which the database knows this Redis as its cache, and has no records."""

    def is_audited():
        with suppress(Contended):
            runtime().heartbeat.require(audit(), monotonic())
        return audit().trusted_until

    audit().doubt()
    wait_until(is_audited, "an audit")


def get_acquainted():
    """Make the round trips that a process makes only once, so that those after them can be counted."""
    assert not runtime().link.sharded
    runtime().lease.renew(monotonic())


def lasting_keys(client):
    """Return the keys that never expire, but for the one that tells this cache from others."""
    return [key for key in client.scan_iter() if client.pttl(key) == -1 and not key.endswith(b"}:cache")]


def backlog():
    return process.current().database(connection).records.backlog(connection)


def holders(client, key):
    return [field for field in client.hkeys(key) if field.startswith(b"h")]


def run_out_locks(client, key, on_another_server=False):
    """Move the slot's write locks to just after they ran out. A deadline modulo 64 names its server."""
    now, locks = client.time()[0] * 1000, msgpack.decode(client.hget(key, "w"))
    moved = {token: now - 64 + (deadline + on_another_server - now) % 64 for token, deadline in locks.items()}
    client.hset(key, "w", msgpack.encode(moved))


def reads_items(sql):
    """A new connection may begin with queries of Django's own."""
    return sql.startswith("SELECT") and "app_item" in sql


@contextmanager
def after_each_select(action):
    """In this thread, call `action` when a SELECT has read items."""

    def wrapper(execute, sql, params, many, context):
        result = execute(sql, params, many, context)
        if reads_items(sql):
            action()
        return result

    with connection.execute_wrapper(wrapper):
        yield


def slow_stock(pk):
    with after_each_select(lambda: pause("selected")):
        return stock(pk)


def slow_write(pk, value, *points):
    """Pauses at those of "locked" (before COMMIT) and "committed" (before the unlock) that are named."""
    acquire, release = WriteLock.acquire, WriteLock.release

    def slow_acquire(*args):
        acquire(*args)
        if "locked" in points:
            pause("locked")

    def slow_release(lock, *args, **kwargs):
        if "committed" in points:
            pause("committed")
        release(lock, *args, **kwargs)

    with mock.patch.multiple(WriteLock, acquire=slow_acquire, release=slow_release):
        set_stock(pk, value)


def in_thread(function, *args):
    future = Future()

    def run():
        try:
            try:
                result = function(*args)
            finally:
                connections.close_all()
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(result)

    threading.Thread(target=run, daemon=True).start()
    return future


class SlowReader:
    """A thread that has read a row from the database, and stands still until `finish`."""

    def __init__(self, pk):
        self.selected, self._resumed = threading.Event(), threading.Event()
        self._future = in_thread(self._read, pk)

    def _read(self, pk):
        with after_each_select(lambda: (self.selected.set(), self._resumed.wait(30))):
            return stock(pk)

    def started(self):
        assert self.selected.wait(30)
        return self

    def finish(self):
        self._resumed.set()
        return self._future.result(30)


@contextmanager
def received(signal):
    """Yields the list of what the signal is sent with."""
    seen = []

    def receiver(signal, sender, **arguments):
        seen.append(arguments)

    signal.connect(receiver)
    try:
        yield seen
    finally:
        signal.disconnect(receiver)


def seconds(action):
    """How long `action` takes, less the time for which the machine ran no thread of this process."""
    done, ticks = threading.Event(), []

    def tick():
        while not done.wait(TICK):
            ticks.append(monotonic())

    ticker = threading.Thread(target=tick)
    ticker.start()
    try:
        began = monotonic()
        action()
        ended = monotonic()
    finally:
        done.set()
        ticker.join()
    moments = [began, *(each for each in ticks if began < each < ended), ended]
    return sum(min(later - earlier, 4 * TICK) for earlier, later in pairwise(moments))


def assert_heals(pk, value):
    """The row is cached again before long, and no read on the way is wrong."""

    def is_cached():
        found, tier, _ = outcome(pk)
        assert found == value
        return tier in ("redis", "memory")

    wait_until(is_cached, "the row to be cached again")


def assert_fresh_in_time(pk, value, committed):
    """No read that begins 2 s after the commit is stale. Ends as soon as the cache holds the new row."""

    def is_cached():
        late = monotonic() > committed + 2
        found, tier, _ = outcome(pk)
        assert found == value or not late
        return found == value and tier in ("redis", "memory")

    wait_until(is_cached, "the new row to be cached")
