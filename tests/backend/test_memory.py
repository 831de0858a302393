"""Plain values in process memory, with `"LOCAL": True`."""

import threading
from time import time
from unittest import mock

import pytest
from django.core.cache import caches
from django.test import override_settings

from cacheguard.backend import memory
from cacheguard.backend.store import Store, close_stores
from cacheguard.core.clock import monotonic
from cacheguard.core.local import lease
from cacheguard.core.runtime import close_runtimes
from tests.backend.conftest import entry
from tests.backend.support import DJANGO_REDIS, make, raw, store_of
from tests.helpers import redis_trips
from tools.servers import wait_until

pytestmark = pytest.mark.once

LOCAL = {"LOCAL": True}


@pytest.fixture
def long_hold(monkeypatch):
    """Nothing runs out by itself, so a read is fresh only if the writer saw to it."""
    monkeypatch.setattr(memory, "HOLD", 600)
    monkeypatch.setattr(lease, "LENGTH", 600)


def trips_of(read):
    with redis_trips() as trips:
        read()
    return len(trips)


def hold(cache, key):
    wait_until(lambda: not any(trips_of(lambda: cache.get(key)) for _ in range(2)), "a read from memory")
    return cache.get(key)


def become_holder(params, is_deaf):
    """In a child. A deaf one misses every message, and has only the log to go by."""
    close_stores()
    close_runtimes()
    memory.HOLD, lease.LENGTH = 600, 0.1 if is_deaf else 600
    override_settings(CACHES={"default": {**params, "OPTIONS": params["OPTIONS"] | LOCAL}}).enable()
    listener = store_of(caches["default"]).held.runtime.listener
    listener.loop.start()
    wait_until(lambda: listener.is_subscribed, "the subscription")
    if is_deaf:
        listener._hear = lambda *_: None


def hold_key():
    return hold(caches["default"], "key")


def read_key():
    return caches["default"].get("key")


WRITES = [
    (lambda cache: cache.add("key", 1), 1),
    (lambda cache: cache.set("key", 2), 2),
    (lambda cache: cache.incr("key"), 3),
    (lambda cache: cache.incr("key", 0.5), 3.5),
    (lambda cache: cache.delete("key"), None),
    (lambda cache: cache.get_or_set("key", lambda: 4), 4),
    (lambda cache: cache.touch("key", 0), None),
    (lambda cache: cache.set_many({"key": 5, "other": 5}), 5),
    (lambda cache: cache.incr_version("key"), None),
    (lambda cache: cache.decr_version("key", version=2), 5),
    (lambda cache: cache.delete_many(["key"]), None),
    (lambda cache: cache.get_or_set("key", 6), 6),
    (lambda cache: cache.delete_pattern("k*"), None),
    (lambda cache: cache.set("key", 7), 7),
    (lambda cache: cache.clear(), None),
]


@pytest.mark.parametrize("is_deaf", [False, True], ids=["woken", "deaf"])
def test_every_write_is_seen_at_once_by_a_holder_even_if_the_writer_holds_nothing(params, children, is_deaf):
    holder, writer = children[0], make(params)
    holder.call(become_holder, params, is_deaf)
    listener = store_of(writer).held.runtime.listener
    listener.loop.start()
    wait_until(lambda: listener.is_subscribed, "the subscription")
    for write, expected in WRITES:
        holder.call(hold_key)
        write(writer)
        assert holder.call(read_key) == expected


@pytest.mark.usefixtures("long_hold")
def test_a_process_sees_its_own_writes_and_pays_one_round_trip_for_each(on_single):
    cache = make(on_single, LOCAL)
    for write, expected in WRITES:
        hold(cache, "key")
        write(cache)
        assert cache.get("key") == expected
    assert trips_of(lambda: cache.set("key", 8)) == 1


@pytest.mark.usefixtures("long_hold")
def test_each_caller_gets_an_object_of_its_own_without_a_round_trip(params):
    cache = make(params, LOCAL)
    cache.set_many({"list": [1], "none": None})
    assert cache.get_many(["list", "none", "missing"]) == {"list": [1], "none": None}
    hold(cache, "list")
    with redis_trips() as trips:
        cache.get("list").append(2)
        assert cache.get_many(["list", "none", "missing"]) == {"list": [1], "none": None}
        assert (cache.get("missing", "default"), cache.get_or_set("list", list)) == ("default", [1])
    assert trips == []


@pytest.mark.usefixtures("long_hold")
def test_a_value_that_a_write_overtook_on_its_way_is_not_kept(on_single):
    cache, send = make(on_single, LOCAL), Store.send
    cache.set("key", "old")

    def overtaken(store, requests):
        has_succeeded = send(store, requests)
        if requests[0].script:
            writer = threading.Thread(target=cache.set, args=("key", "new"))
            writer.start()
            writer.join()
        return has_succeeded

    with mock.patch.object(Store, "send", overtaken):
        assert cache.get("key") == "old"
    assert cache.get("key") == "new"


def test_another_clients_write_shows_within_two_seconds(on_single):
    cache, other = make(on_single, LOCAL), make(on_single, BACKEND=DJANGO_REDIS)
    other.set("key", "old")
    hold(cache, "key")
    other.set("key", "new")
    written = monotonic()

    def is_seen():
        is_late = monotonic() > written + 2
        found = cache.get("key")
        assert found == "new" or not is_late
        return found == "new"

    wait_until(is_seen, "the new value")


@pytest.mark.usefixtures("long_hold")
def test_no_read_that_starts_after_the_expiry_gets_the_value(on_single):
    cache = make(on_single, LOCAL)
    cache.set("key", 1, 0.3)
    expiry = raw(cache).pexpiretime(cache.make_key("key")) / 1000
    while time() <= expiry + 0.001:
        cache.get("key")
    assert cache.get("key") is None


@pytest.mark.usefixtures("long_hold")
def test_add_incr_and_locks_ask_redis(on_single):
    cache, other = make(on_single, LOCAL), make(on_single, BACKEND=DJANGO_REDIS)
    other.set("number", 0.5)
    for key in ("number", "flag", "lock"):
        hold(cache, key)
    other.set_many({"number": 1.5, "flag": "theirs"})
    assert (cache.incr("number"), cache.add("flag", "ours"), cache.get("flag")) == (2.5, False, "theirs")
    with cache.lock("lock", timeout=30) as lock:
        assert lock.owned()
        other.delete("lock")
        assert not lock.owned()
        assert lock.acquire()


@pytest.mark.usefixtures("long_hold")
def test_get_or_set_does_not_compute_what_is_there_although_memory_says_it_is_missing(on_single):
    cache = make(on_single, LOCAL)
    hold(cache, "key")
    make(on_single, BACKEND=DJANGO_REDIS).set("key", "theirs")
    assert cache.get_or_set("key", lambda: "ours") == "theirs"


@pytest.mark.usefixtures("long_hold")
def test_the_values_in_use_are_read_again_together(on_single):
    cache, keys = make(on_single, LOCAL), [f"key{number}" for number in range(50)]
    for key in keys:
        hold(cache, key)
    for each in store_of(cache).held.runtime.local.entries.values():
        each.expires = 1.0
    assert trips_of(lambda: list(map(cache.get, keys))) == 1


def test_a_writer_that_cannot_tell_the_holders_waits_until_their_holds_end(on_single):
    cache = make(on_single)
    held = store_of(cache).held
    raw(cache).zadd(held._holders_key(cache.make_key("key").encode()), {"another process": 1})
    with (
        mock.patch.object(held.runtime.breaker, "is_open", True),
        mock.patch.object(memory, "sleep") as sleep,
        mock.patch.object(memory, "monotonic", return_value=0.0),
    ):
        cache.set("key", 1)
    sleep.assert_called_once_with(memory.HOLD)


def test_a_full_redis_is_still_read_and_a_dead_one_is_a_miss(server):
    cache = make(entry(server.url), LOCAL)
    cache.set_many({"held": 1, "key": 2})
    hold(cache, "held")
    server.client().config_set("maxmemory", 1)
    assert (cache.get("key"), trips_of(lambda: cache.get("key")) > 0) == (2, True)
    server.kill()
    wait_until(lambda: cache.get("held") is None, "the lease to end")


@pytest.mark.parametrize(("renewed_for", "trips"), [(600, 0), (0, 1)])
def test_a_hold_is_renewed_along_with_others_for_a_while_after_its_last_read(
    on_single, long_hold, monkeypatch, renewed_for, trips
):
    monkeypatch.setattr(memory, "RENEWED_FOR", renewed_for)
    cache = make(on_single, LOCAL)
    for key in ("often", "seldom"):
        cache.set(key, key)
        hold(cache, key)
    for _ in range(3):
        for each in store_of(cache).held.runtime.local.entries.values():
            each.expires = monotonic()
        cache.get("often")
    assert trips_of(lambda: cache.get("seldom")) == trips
