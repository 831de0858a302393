"""The cache API, on one server, under Redis Sentinel and on a Cluster."""

import asyncio
from decimal import Decimal

import pytest
import redis
from django.core.cache import CacheKeyWarning
from django_redis import get_redis_connection

from tests.backend.support import breaker_is_open, make, raw, together

pytestmark = pytest.mark.once

AWKWARD_KEYS = ["plain", "{tag}a", "a}b", "{}x", "a{b", "*", "é", "cg:fill:x", ""]


def test_values_come_back_as_they_went_in(cache):
    for value in [None, 0, -5, 2**80, True, 1.5, "7", "<>", b"<>", {"a": [Decimal(1)]}]:
        assert cache.set("key", value) is True
        assert repr(cache.get("key", "missing")) == repr(value)
    assert cache.delete("key") is True
    assert (cache.get("key", "missing"), cache.delete("key"), "key" in cache) == ("missing", False, False)


def test_add_and_conditional_set(cache):
    assert not cache.set("key", 0, xx=True)
    assert cache.add("key", 1)
    assert not cache.add("key", 2)
    assert not cache.set("key", 3, nx=True)
    assert cache.get("key") == 1


def test_many_keys_at_once(cache):
    data = {f"key{number}": number for number in range(2100)} | dict.fromkeys(AWKWARD_KEYS)
    assert cache.set_many(data) == []
    assert cache.get_many([*data, "missing"]) == data
    assert sorted(cache.keys("*")) == sorted(set(cache.iter_keys("*"))) == sorted(data)
    assert cache.delete_many(iter(AWKWARD_KEYS)) == len(AWKWARD_KEYS)
    assert cache.delete_pattern("key*") == 2100
    assert (cache.keys("*"), cache.set_many({}), cache.get_many([]), cache.delete_many([])) == (
        [],
        [],
        {},
        None,
    )


def test_given_timeouts_are_exact(params):
    cache = make(params, {"JITTER": 0.99})
    cache.set("set", 1, 100_000)
    cache.add("add", 1, 100_000)
    cache.set("touch", 1, None)
    assert cache.ttl("touch") is None
    cache.touch("touch", 100_000)
    assert all(99_970 < cache.ttl(key) <= 100_000 for key in ("set", "add", "touch"))
    cache.set("set", 1, 0)
    assert "set" not in cache


@pytest.mark.parametrize(
    "store",
    [
        lambda cache, keys: [cache.set(key, 1) for key in keys],
        lambda cache, keys: [cache.add(key, 1) for key in keys],
        lambda cache, keys: [cache.get_or_set(key, 1, 100_000) for key in keys],
        lambda cache, keys: cache.set_many(dict.fromkeys(keys, 1), 100_000),
    ],
    ids=["set", "add", "get_or_set", "set_many"],
)
def test_random_expiry_only_shortens(params, store):
    cache, keys = make(params, TIMEOUT=100_000), [f"key{number}" for number in range(30)]
    store(cache, keys)
    lives = sorted(map(cache.ttl, keys))
    assert 89_970 < lives[0] < lives[-1] - 2000 < lives[-1] <= 100_000


@pytest.mark.parametrize(("start", "delta"), [(0, 1), (2**60, 1), (2**63 - 20, 1), (0.5, 1), (1, Decimal(2))])
def test_counting_is_atomic_and_keeps_the_expiry(cache, start, delta):
    cache.set("count", start, 1000)
    totals = together(4, lambda: [cache.incr("count", delta) for _ in range(10)])
    assert sorted(total for each in totals for total in each) == [start + n * delta for n in range(1, 41)]
    assert cache.decr("count", delta) == start + 39 * delta
    assert 900 < cache.ttl("count") <= 1000


def test_counting_needs_a_number(cache):
    with pytest.raises(ValueError, match="not found"):
        cache.incr("missing")
    cache.set("none", None)
    with pytest.raises(TypeError):
        cache.incr("none")
    assert cache.incr("new", 5, ignore_key_check=True) == 5


def test_async_methods_are_the_same_single_steps(cache):
    async def run():
        assert await cache.aset_many({"count": 0, "other": None}, 1000) == []
        await asyncio.gather(*(cache.aincr("count", 2) for _ in range(20)), cache.adecr("count"))
        assert await cache.aincr_version("other") == 2
        assert await cache.ahas_key("other", 2)
        return await cache.aget_many(["count", "other"])

    assert asyncio.run(run()) == {"count": 39}
    assert min(cache.ttl("count"), cache.ttl("other", version=2)) > 800


def test_sets_hashes_and_sorted_sets(cache):
    assert (cache.sadd("set", "a", 2), cache.smembers("set")) == (2, {"a", 2})
    assert set(cache.sscan_iter("set")) == {"a", 2}
    assert (cache.hset("hash", "field", 1), cache.hkeys("hash")) == (1, ["field"])
    assert cache.zadd("scores", {"a": 1, "b": 2.5}) == 2
    assert cache.zrange("scores", 0, -1, withscores=True) == [("a", 1.0), ("b", 2.5)]
    assert (cache.zpopmax("scores"), cache.zscore("scores", "a")) == (("b", 2.5), 1.0)


def test_a_refused_command_is_no_outage(cache, params):
    cache.sadd("set", 1)
    for call in (cache.get, cache.incr, lambda key: cache.get_or_set(key, 1)):
        with pytest.raises(redis.ResponseError, match="WRONGTYPE"):
            call("set")
    assert not breaker_is_open(params)


def test_clear_removes_this_alias_only(cache, params):
    prefix = params["KEY_PREFIX"]
    others = [make(params, KEY_PREFIX=each) for each in ("", f"{prefix}:sub", f"{prefix}x")]
    for each in (cache, *others):
        each.set_many(dict.fromkeys(AWKWARD_KEYS, 1))
    cache.set("old", 1, version=-7)
    cache.sadd("set", 1)
    raw(cache).set(f"{prefix}:queue", 1)

    make(params, KEY_PREFIX="*").clear()
    assert cache.get("plain") == 1
    cache.clear()

    assert cache.keys("*") == cache.keys("*", version=-7) == []
    assert all(len(other.get_many(AWKWARD_KEYS)) == len(AWKWARD_KEYS) for other in others)
    assert raw(cache).exists(f"{prefix}:queue")


def test_patterns_never_reach_the_slots(params):
    cache = make(params, KEY_FUNCTION=lambda key, prefix, _: f"{prefix}:{key}", REVERSE_KEY_FUNCTION=str)
    slot = f"{params['KEY_PREFIX']}:cg:row"
    raw(cache).hset(slot, "v", "<>")
    cache.set("key", 1)
    assert cache.keys("*") == [cache.make_key("key")]
    assert cache.delete_pattern("*") == 1
    assert raw(cache).exists(slot)


def test_the_raw_connection_is_redis_py(params, settings):
    settings.CACHES = {**settings.CACHES, "other": params}
    make(params).set("count", 1)
    connection = get_redis_connection("other")
    assert isinstance(connection, redis.Redis | redis.RedisCluster)
    assert connection.pipeline().incr(f"{params['KEY_PREFIX']}:1:count").execute() == [2]
    assert make(params).get("count") == 2


def test_unportable_keys_warn(cache):
    with pytest.warns(CacheKeyWarning):
        cache.set("with space", 1)
