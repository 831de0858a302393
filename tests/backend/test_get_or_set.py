import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot

from cacheguard.backend import computing
from cacheguard.backend.computing import Computation
from cacheguard.backend.keyspace import hash_tag
from tests.backend.support import make, never, raw, together, waiting
from tests.backend.test_contract import AWKWARD_KEYS
from tests.processes import Child, pause
from tools.servers import wait_until

pytestmark = pytest.mark.once


def tokens(cache):
    return list(raw(cache).scan_iter(f"{cache.key_prefix}:cg:*", 1000))


def compute_after_pause(params, value):
    def compute():
        pause("computing")
        return value

    return make(params).get_or_set("key", compute)


def crowd(params):
    """Sixteen threads miss at once. Returns what they got, and how often this process computed."""
    computed = []

    def compute():
        computed.append(True)
        return "theirs"

    with waiting() as waited, ThreadPoolExecutor(1) as pool:
        results = pool.submit(together, 16, lambda: make(params).get_or_set("key", compute))
        assert waited.wait(30)
        pause("waiting")
        return set(results.result()), len(computed)


def test_the_value_is_an_ordinary_one(cache):
    for key in AWKWARD_KEYS:
        assert cache.get_or_set(key, lambda: 5, None) == cache.get_or_set(key, never) == 5
        assert (cache.incr(key), cache.ttl(key)) == (6, None)
    assert tokens(cache) == []


def test_a_fill_token_can_be_in_any_hash_slot():
    hash_slots = range(0, REDIS_CLUSTER_HASH_SLOTS, 43)
    assert [key_slot(f"{{{hash_tag(each)}}}".encode()) for each in hash_slots] == list(hash_slots)


def test_none_is_kept_briefly(cache):
    assert cache.get_or_set("key", lambda: None, None) is None
    assert cache.get_or_set("key", never) is None
    assert cache.get("key", "missing") is cache.client.get("key", "missing") is None
    assert cache.get_many(["key"]) == {"key": None}
    assert 40 < cache.ttl("key") <= 89
    cache.get_or_set("brief", None, 20)
    assert 0 < cache.ttl("brief") <= 20


def test_a_plain_default_is_stored_without_waiting(cache, params, children, monkeypatch):
    """Rate limiters count on it: `get_or_set(key, 0)`, and then `incr(key)`."""
    monkeypatch.setattr(computing, "MAX_WAIT", 0.05)
    children[0].start(compute_after_pause, params, 50)
    children[0].wait_at("computing")
    try:
        assert (cache.get_or_set("key", 0), cache.incr("key")) == (0, 1)
    finally:
        children[0].resume()
        theirs = children[0].result()
    assert theirs == asyncio.run(cache.aget_or_set("key", 7)) == 1
    assert asyncio.run(cache.aget_or_set("other", 7)) == cache.get("other") == 7


def test_a_timeout_of_zero_stores_nothing(cache):
    assert cache.get_or_set("key", lambda: 1, 0) == 1
    assert cache.get_or_set("key", None, -1) is None
    assert "key" not in cache


def test_one_computation_across_processes(params, children):
    holder, *others = children
    holder.start(compute_after_pause, params, "first")
    holder.wait_at("computing")
    for child in others:
        child.start(crowd, params)
    for child in others:
        child.wait_at("waiting")
    for child in children:
        child.resume()
    assert [child.result() for child in children] == ["first", ({"first"}, 0), ({"first"}, 0)]


def test_a_long_computation_still_runs_once(on_single, children):
    holder, other, _ = children
    holder.start(compute_after_pause, on_single, "first")
    holder.wait_at("computing")
    connection, (slot,) = raw(make(on_single)), tokens(make(on_single))
    connection.expire(slot, 40)
    wait_until(lambda: connection.ttl(slot) > 40, "the token to be renewed")
    other.start(crowd, on_single)
    other.wait_at("waiting")
    holder.resume()
    other.resume()
    assert (holder.result(), other.result()) == ("first", ({"first"}, 0))


def test_others_go_on_when_the_holder_is_killed(on_single):
    with Child() as holder:
        holder.start(compute_after_pause, on_single, "first")
        holder.wait_at("computing")
    cache = make(on_single)
    (token,) = tokens(cache)
    assert 0 < raw(cache).pttl(token) <= 3000
    raw(cache).pexpire(token, 100)
    assert cache.get_or_set("key", lambda: "second") == cache.get("key") == "second"


def test_a_hung_computation_holds_others_up_for_a_while_only(on_single, children, monkeypatch):
    monkeypatch.setattr(computing, "MAX_WAIT", 0.05)
    children[0].start(compute_after_pause, on_single, "first")
    children[0].wait_at("computing")
    own = make(on_single).get_or_set("key", lambda: "own")
    children[0].resume()
    assert (own, children[0].result(), make(on_single).get("key")) == ("own", "first", "first")


def set_briefly(cache):
    cache.set("key", "new")
    raw(cache).delete(cache.make_key("key"))  # as if it had expired


def count_in_vain(cache):
    with pytest.raises(ValueError, match="not found"):
        cache.incr("key")


WRITES = {
    "delete": lambda cache: cache.delete("key"),
    "delete_many": lambda cache: cache.delete_many(["other", "key"]),
    "delete_pattern": lambda cache: cache.delete_pattern("k?y"),
    "clear": lambda cache: cache.clear(),
    "set": set_briefly,
    "set_many": lambda cache: cache.set_many({"key": 1}, 0),
    "incr": count_in_vain,
    "expire": lambda cache: cache.expire("key", 0),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_result_that_a_write_overtook_is_not_stored(cache, params, children, write):
    children[0].start(compute_after_pause, params, "old")
    children[0].wait_at("computing")
    WRITES[write](cache)
    children[0].resume()
    assert children[0].result() == "old"
    assert cache.get_or_set("key", lambda: "new") == "new"


def test_an_overtaken_holder_leaves_the_next_one_alone(cache, params, children):
    first, second, _ = children
    first.start(compute_after_pause, params, "old")
    first.wait_at("computing")
    cache.delete("key")
    second.start(compute_after_pause, params, "new")
    second.wait_at("computing")
    first.resume()
    assert first.result() == "old"
    second.resume()
    assert second.result() == cache.get("key") == "new"


def test_a_value_stored_just_before_the_token_is_granted_is_found(cache, monkeypatch):
    claim = Computation._claim

    def store_first(*args):
        cache.set("key", "theirs")
        return claim(*args)

    monkeypatch.setattr(Computation, "_claim", store_first)
    assert cache.get_or_set("key", never) == "theirs"
    assert tokens(cache) == []


@pytest.mark.parametrize("compute", [lambda: 1 / 0, threading.Lock], ids=["raises", "can't be pickled"])
def test_a_failed_computation_frees_the_key(cache, compute):
    with pytest.raises((ZeroDivisionError, TypeError)):
        cache.get_or_set("key", compute)
    assert tokens(cache) == []


def test_what_does_not_decode_is_computed_again(cache):
    raw(cache).set(cache.make_key("key"), b"rubbish")
    assert cache.get_or_set("key", lambda: "new") == cache.get("key") == "new"


def test_a_computation_does_not_wait_for_itself(cache):
    with waiting() as waited:
        assert cache.get_or_set("key", lambda: cache.get_or_set("key", lambda: 1) + 1) == 2
    assert not waited.is_set()


def test_tasks_share_one_computation(cache):
    computed = []

    async def compute():
        computed.append(True)
        await asyncio.to_thread(waited.wait, 30)
        return "value"

    async def run():
        return await asyncio.gather(*(cache.aget_or_set("key", compute) for _ in range(40)))

    with waiting() as waited:
        assert (set(asyncio.run(run())), len(computed)) == ({"value"}, 1)


def test_a_cancelled_task_frees_the_key(cache):
    async def compute():
        asyncio.current_task().cancel()
        await asyncio.sleep(10)

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(cache.aget_or_set("key", compute))
    assert tokens(cache) == []


def test_a_task_cancelled_while_it_asks_for_the_token_frees_the_key(on_single, monkeypatch):
    cache, claim, cancelled = make(on_single), Computation._claim, threading.Event()

    async def run():
        loop, task = asyncio.get_running_loop(), asyncio.create_task(cache.aget_or_set("key", never))

        async def cancel():
            task.cancel()
            for _ in range(20):  # turns of the loop, in which the task unwinds as far as it will
                await asyncio.sleep(0)
            cancelled.set()

        def claim_late(*args):
            asyncio.run_coroutine_threadsafe(cancel(), loop)
            cancelled.wait(30)
            return claim(*args)

        monkeypatch.setattr(Computation, "_claim", claim_late)
        await task

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(run())
    assert tokens(cache) == []
