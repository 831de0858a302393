"""A write that failed without raising leaves no outdated value behind."""

import hashlib

import pytest

from cacheguard.backend import RedisUnavailable, replay
from cacheguard.backend.keyspace import keyspace_matching
from cacheguard.backend.replay import ReplayQueue
from cacheguard.backend.store import close_stores
from tests.backend.conftest import entry
from tests.backend.support import make, store_of
from tests.backend.test_sites import down
from tools.servers import wait_until

pytestmark = pytest.mark.once

WRITES = {
    "set": lambda cache, key: cache.set(key, 2),
    "set_many": lambda cache, key: cache.set_many({key: 2}),
    "touch": lambda cache, key: cache.touch(key, 1),
    "incr": lambda cache, key: cache.incr(key),
    "decr": lambda cache, key: cache.decr(key),
    "incr_version": lambda cache, key: cache.incr_version(key),
    "expire": lambda cache, key: cache.expire(timeout=1, key=key),
    "srem": lambda cache, key: cache.srem(key, "member"),
    "zrem": lambda cache, key: cache.zrem(key, "member"),
    "sunionstore": lambda cache, key: cache.sunionstore(key, "read"),
    "delete": lambda cache, key: cache.delete(key),
    "delete_many": lambda cache, key: cache.delete_many([key]),
    "delete_pattern": lambda cache, key: cache.delete_pattern(f"{key[:-1]}?"),
}


@pytest.fixture
def cache(server):
    return make(entry(server.url, IGNORE_EXCEPTIONS=True))


def left_in(server):
    return {key.decode().rpartition(":")[2] for key in server.client().scan_iter()}


def test_every_kind_of_write_is_replayed_with_no_further_call(cache, server):
    cache.set_many(dict.fromkeys([*WRITES, "read", "added"], 1))
    with down(server):
        for key, write in WRITES.items():
            write(cache, key)
        assert (cache.get("read"), cache.ttl("read"), cache.add("added", 2)) == (None, None, None)
    wait_until(lambda: not store_of(cache).replay, "the replay")
    assert left_in(server) == {"read", "added"}


def test_the_replay_comes_before_the_next_use_of_a_key_and_not_after(cache, server):
    store = store_of(cache)
    store.healer.stop()
    cache.set_many(dict.fromkeys(["read", "written", "by-pattern", "other"], 1))
    with down(server):
        cache.delete_many(["read", "written"])
        cache.delete_pattern("by-*")
    cache.set("written", 2)
    assert cache.get_many(["other", "by-pattern", "read"]) == {"other": 1}
    assert (len(store.replay), cache.get("written")) == (0, 2)


def test_a_clear_is_replayed_and_spares_locks(cache, server):
    cache.set("key", 1, version=3)
    with cache.lock("lock"):
        with down(server):
            cache.clear()
        wait_until(lambda: not store_of(cache).replay, "the replay")
        assert left_in(server) == {"lock"}


def test_a_full_queue_gives_way_to_one_clear_of_the_alias(cache, server, monkeypatch):
    monkeypatch.setattr(replay, "MAX_KEYS", 3)
    monkeypatch.setattr(replay, "MAX_KEYSPACES", 2)
    keys = [f"key{number}" for number in range(20)]
    cache.set_many(dict.fromkeys(keys, 1))
    make(entry(server.url)).set("theirs", 1)
    with down(server):
        for key in keys:
            cache.delete(key)
            cache.delete_pattern(f"{key}x*")
        assert len(store_of(cache).replay) <= 6
    wait_until(lambda: left_in(server) == {"theirs"}, "the replay")


def test_a_write_that_cannot_be_queued_raises(server, monkeypatch):
    def hashed(key, prefix, version):
        return f"{prefix}:{hashlib.sha1(key.encode()).hexdigest()}"

    monkeypatch.setattr(replay, "MAX_KEYS", 1)
    cache = make(entry(server.url), KEY_FUNCTION=hashed)
    server.kill()
    assert cache.delete("template.cache.first") is False
    with pytest.raises(RedisUnavailable):
        cache.delete("template.cache.second")


def test_a_write_that_raised_deletes_nothing(server):
    cache = make(entry(server.url))
    cache.set("key", 1)
    with down(server), pytest.raises(RedisUnavailable):
        cache.set("key", 2)
    assert cache.get("key") == 1


@pytest.mark.parametrize("is_back", [True, False])
def test_a_process_that_ends_replays_or_says_that_it_could_not(cache, server, caplog, is_back):
    store_of(cache).healer.stop()
    cache.set("key", 1)
    with down(server):
        cache.delete("key")
        if not is_back:
            close_stores()
    close_stores()
    assert ("could delete 1 outdated" in caplog.text, "key" in left_in(server)) == (not is_back, not is_back)


def test_a_failure_during_the_replay_is_not_forgotten():
    def delete(keys):
        queue.add(b"key")
        return keys

    queue = ReplayQueue(delete, None)
    queue.add(b"key")
    queue.replay_all()
    assert len(queue) == 1


@pytest.mark.parametrize("pattern", ["a*", "a?", "a[bc]", "a[^b]", r"a\*", "a[*]", r"a\[", "é*"])
def test_a_pattern_covers_the_keys_that_redis_would_find(single, pattern):
    client, keys = (
        single.client(),
        [f"glob:{key}".encode() for key in ("a", "ab", "ac", "a*", "a[", "abc", "éa")],
    )
    client.mset(dict.fromkeys(keys, 1))
    shape = keyspace_matching(f"glob:{pattern}").shape
    assert set(filter(shape.fullmatch, keys)) == set(client.keys(f"glob:{pattern}")) != set()
