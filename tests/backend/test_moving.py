"""What a project brings with it from django-redis."""

import hashlib
import os
import subprocess
import sys

import pytest
from django.core.cache import cache as default_cache
from django.core.exceptions import ImproperlyConfigured
from django.db import connection
from django_redis.client import DefaultClient

from cacheguard.core.client.node import Wire
from tests.app.models import Item
from tests.backend.support import DJANGO_REDIS, breaker_is_open, make, never, raw, together
from tests.helpers import keep_in_memory
from tests.processes import ROOT

pytestmark = pytest.mark.once


class Wrapping(DefaultClient):
    def set(self, key, value, *args, **kwargs):
        return super().set(key, {"wrapped": value}, *args, **kwargs)

    def get(self, key, default=None, version=None, client=None):
        return super().get(key, {"wrapped": default}, version, client)["wrapped"]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"SERIALIZER": "django_redis.serializers.json.JSONSerializer"},
        {"COMPRESSOR": "django_redis.compressors.zlib.ZlibCompressor", "PICKLE_VERSION": 2},
        {"CLIENT_CLASS": "django_redis.client.HerdClient"},
        {"CLIENT_CLASS": f"{__name__}.Wrapping"},
    ],
    ids=str,
)
def test_old_and_new_processes_read_each_other(on_single, options):
    new, old = make(on_single, options), make(on_single, options, BACKEND=DJANGO_REDIS)
    value = {"text": "x" * 100}
    old.set("old", value)
    new.set("set", value)
    new.set_many({"many": value})
    assert new.get_or_set("computed", lambda: value) == new.get_or_set("old", never) == value
    assert [old.get(key) for key in ("set", "many", "computed")] == [value] * 3
    assert new.get_or_set("none", lambda: None) is old.get("none", "missing") is None
    old.delete("none")
    assert new.get("none", "missing") == "missing"


def test_a_set_by_an_old_process_is_not_overwritten(on_single):
    new, old = make(on_single), make(on_single, BACKEND=DJANGO_REDIS)
    assert new.get_or_set("key", lambda: old.set("key", "theirs") and "ours") == old.get("key") == "theirs"


@pytest.mark.filterwarnings("ignore:.*sharded client should not specify client")
def test_client_side_shards(on_single, single):
    urls = [single.url[:-1] + database for database in "12"]
    params = {**on_single, "LOCATION": urls, "OPTIONS": {"CLIENT_CLASS": "django_redis.client.ShardClient"}}
    new, old = make(params), make(params, BACKEND=DJANGO_REDIS)
    data = {f"key{number}": number for number in range(30)}
    new.set_many(data)
    assert old.get_many(data) == new.get_many(data) == data
    assert [new.get_or_set(f"x{key}", 1) + new.incr(f"x{key}") for key in data] == [3] * 30
    assert new.get_or_set("overtaken", lambda: new.delete("overtaken")) is False
    assert new.delete_pattern("x*") == 30
    assert sorted(new.keys("*")) == sorted(data)
    new.clear()
    assert old.keys("*") == []


def test_reads_go_to_the_primary(on_single, on_group, single, group):
    listed = make(on_single, LOCATION=[single.url, single.url[:-1] + "3"])  # a replica that never catches up
    listed.set("key", 1)
    assert listed.get("key") == 1
    replica, watched = group.replica.client(), make(on_group)
    replica.config_resetstat()
    watched.set("key", 1)
    assert watched.get("key") == 1
    assert "cmdstat_get" not in replica.info("commandstats")


def test_an_exhausted_pool_is_no_outage(on_single):
    params = {**on_single, "OPTIONS": {"CONNECTION_POOL_KWARGS": {"max_connections": 1}}}
    cache = make(params)
    listener = raw(cache).pubsub()
    listener.subscribe("channel")  # which takes the pool's only connection
    assert together(20, lambda: cache.set("key", 1) and cache.get("key")) == [1] * 20
    assert not breaker_is_open(params)


def test_bulk_calls_go_in_steps_that_fit_the_timeout(on_single, monkeypatch):
    cache, requests, send = make(on_single), [], Wire.send
    monkeypatch.setattr(Wire, "send", lambda wire, packed: [requests.append(packed), send(wire, packed)][1])
    data = {"large": b"x" * 3_000_000, **dict.fromkeys("abc", b"y" * 500_000)}
    cache.set_many(data)
    assert cache.get_many(data) == data
    assert max(map(len, requests)) < 300_000
    assert cache.delete_pattern("*", itersize=1_000_000) == 4
    scans = [request for request in requests if b"SCAN" in request]
    assert {scan.split()[-1] for scan in scans} == {b"1000"}


def test_aliases_on_one_url_keep_their_own_pools(on_single):
    pools = [raw(make(on_single, {"SOCKET_TIMEOUT": seconds})).connection_pool for seconds in (1, 2, 1)]
    assert [pool.connection_kwargs["socket_timeout"] for pool in pools] == [1, 2, 1]
    assert pools[0] is pools[2]


@pytest.mark.parametrize(
    "key_function",
    [
        lambda key, prefix, version: f"{prefix}/{version}/{hashlib.sha1(key.encode()).hexdigest()}",
        lambda key, prefix, version: f"{key}@{prefix}",
    ],
    ids=["hashed", "suffixed"],
)
def test_clear_follows_the_key_function(on_single, key_function):
    cache = make(on_single, KEY_FUNCTION=key_function)
    other = make(on_single, KEY_FUNCTION=key_function, KEY_PREFIX="other")
    cache.set("key", 1, version=5)
    other.set("key", 2)
    cache.clear()
    assert (cache.get("key", version=5), other.get("key")) == (None, 2)


def test_clear_refuses_to_guess(on_single):
    with pytest.raises(ImproperlyConfigured, match="KEY_FUNCTION"):
        make(on_single, KEY_FUNCTION=lambda key, prefix, version: key).clear()


def stock_of(pk):
    return Item.objects.get(pk=pk).stock


def keep_item(pk):
    keep_in_memory(lambda: Item.objects.get(pk=pk))


def test_clear_drops_other_processes_local_copies(serving, spawn):
    pk, child = Item.objects.create().pk, spawn()
    child.call(keep_item, pk)
    # On the driver's own cursor, so that only clear() can bring the change to light.
    connection.connection.cursor().execute(f"UPDATE {Item._meta.db_table} SET stock = 77")
    default_cache.clear()
    assert child.call(stock_of, pk) == 77


@pytest.mark.parametrize(
    ("options", "cause"), [({"JITTER": 1}, "JITTER"), ({"SOCKET_TIMEOUT": "5"}, "SOCKET_TIMEOUT")]
)
def test_bad_options_are_named(on_single, options, cause):
    with pytest.raises(ImproperlyConfigured, match=cause):
        make(on_single, options).get("key")


ALONE = """
import os, sys
from django.conf import settings
entry = {"BACKEND": "cacheguard.backend.GuardedCache", "LOCATION": sys.argv[1]}
settings.configure(CACHES={"default": entry}, CACHEGUARD={"TIMEOUT": 10})
from django.core.cache import cache
cache.clear()
assert cache.get_or_set("key", lambda: 0) == 0
child = os.fork()
assert all(cache.incr("key") for _ in range(200))
if child:
    assert os.waitpid(child, 0)[1] == 0
    print(cache.get("key"))
"""


def test_it_needs_no_app_or_database_and_survives_a_fork(single):
    environment = {name: value for name, value in os.environ.items() if name != "DJANGO_SETTINGS_MODULE"}
    command = [sys.executable, "-c", ALONE, single.url]
    assert subprocess.check_output(command, cwd=ROOT, env=environment, timeout=60) == b"400\n"
