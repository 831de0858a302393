import asyncio
import threading
from unittest import mock

import pytest
import redis
from redis.crc import key_slot

from cacheguard.backend import RedisUnavailable
from cacheguard.backend.computing import Computation
from cacheguard.core.client.node import Wire
from cacheguard.core.client.topology import SentinelGroup
from tests.backend.conftest import entry
from tests.backend.support import breaker_is_open, make, never, store_of, together
from tools.servers import RedisCluster, RedisSentinelGroup, wait_until
from tools.servers.cluster import ClusterNode

pytestmark = pytest.mark.once

WRITES = [
    lambda cache: cache.set("key", 1),
    lambda cache: cache.add("key", 1),
    lambda cache: cache.touch("key"),
    lambda cache: cache.incr("key"),
    lambda cache: cache.delete("key"),
    lambda cache: cache.delete_many(["key"]),
    lambda cache: cache.delete_pattern("*"),
    lambda cache: cache.expire("key", 1),
    lambda cache: cache.incr_version("key"),
    lambda cache: cache.sadd("key", 1),
    lambda cache: cache.clear(),
]


def succeeds(write):
    try:
        return write()
    except RedisUnavailable:
        return False


@pytest.mark.parametrize("fault", ["kill", "freeze"])
def test_reads_miss_quickly_and_writes_raise(server, fault, caplog):
    cache = make(entry(server.url, SOCKET_TIMEOUT=0.3))
    store = store_of(cache)
    store.healer.stop()
    failures = store.breaker.open = mock.Mock(wraps=store.breaker.open)
    getattr(server, fault)()
    assert [cache.get("key", "missing") for _ in range(50)] == ["missing"] * 50
    assert (cache.get_many(["key"]), "key" in cache) == ({}, False)
    assert cache.get_or_set("key", lambda: 2) == asyncio.run(cache.aget_or_set("key", lambda: 2)) == 2
    for write in [*WRITES, lambda cache: cache.set_many({"key": 1}), lambda cache: cache.lock("a").acquire()]:
        with pytest.raises(redis.ConnectionError, match="is away"):
            write(cache)
    assert caplog.text.count("for plain values opened") == 1
    assert (failures.call_count == 1) == (fault == "freeze")  # each further try would cost another timeout


def test_failed_writes_can_be_ignored_but_not_silently(server, caplog):
    cache = make(entry(server.url, IGNORE_EXCEPTIONS=True))
    server.kill()
    assert not any(write(cache) for write in WRITES)
    assert cache.set_many({"key": 1}) == ["key"]
    assert caplog.text.count("IGNORE_EXCEPTIONS hid") == 1
    with pytest.raises(RedisUnavailable):
        cache.lock("lock").acquire()


def test_no_call_waits_for_a_probe_while_redis_refuses_connections(server):
    params = entry(server.url)
    cache = make(params)
    store_of(cache).healer.stop()
    server.kill()
    assert (cache.get("key"), breaker_is_open(params)) == (None, True)
    server.start()
    assert cache.set("key", 1)
    assert cache.get("key") == 1


def test_a_write_that_timed_out_is_not_sent_again(server):
    cache = make(entry(server.url, REPLICA_READ_ONLY=False, SOCKET_TIMEOUT=0.5))
    wait_until(lambda: succeeds(lambda: cache.set("count", 0)), "a first write")
    server.freeze()
    assert not succeeds(lambda: cache.incr("count"))
    server.thaw()
    wait_until(
        lambda: succeeds(lambda: cache.set("other", "value") and cache.get("other") == "value"), "Redis"
    )
    assert server.client().get(cache.make_key("count")) in (b"0", b"1")


def test_an_alias_keeps_its_own_timeout(server):
    hasty, patient = make(entry(server.url, SOCKET_TIMEOUT=0.2)), make(entry(server.url, SOCKET_TIMEOUT=20))
    server.freeze()
    assert not succeeds(lambda: hasty.set("key", 1))
    threading.Timer(0.6, server.thaw).start()
    assert patient.set("key", 1)


def test_an_alias_s_timeout_covers_connecting_and_redis_sentinel(on_group, monkeypatch):
    cache, timeouts, connect = make(on_group, {"SOCKET_TIMEOUT": 60}), set(), redis.Connection._connect

    def note(connection):
        timeouts.add((connection.socket_timeout, connection.socket_connect_timeout))
        return connect(connection)

    monkeypatch.setattr(redis.Connection, "_connect", note)
    assert cache.set("key", 1)
    assert timeouts >= {(20, 20), (60, 60)}


def test_threads_share_a_computation_but_not_its_object(server, monkeypatch):
    cache, computed, arrived, share = make(entry(server.url)), [], threading.Barrier(8), Computation._share
    server.kill()
    monkeypatch.setattr(Computation, "_share", lambda *args: [arrived.wait(30), share(*args)][1])
    flights, first = store_of(cache).flights, threading.Event()

    def compute():
        computed.append(True)
        if not first.is_set():
            first.set()
            wait_until(lambda: sum(lane.callers for lane in flights._lanes.values()) == 8, "the others")
        return ["value"]

    results = together(8, lambda: cache.get_or_set("key", compute))
    assert (results, len(set(map(id, results))), len(computed)) == ([["value"]] * 8, 8, 1)


def test_redis_may_die_during_the_computation(server):
    assert make(entry(server.url)).get_or_set("key", lambda: server.kill() or "value") == "value"


def test_a_full_redis_still_reads_and_deletes(server):
    params = entry(server.url)
    cache = make(params)
    cache.set_many({"key": 1, "other": 2})
    assert cache.get_or_set("late", lambda: server.client().config_set("maxmemory", 1) and "value") == "value"
    with pytest.raises(redis.OutOfMemoryError):
        cache.set("new", 1)
    assert cache.get_or_set("new", lambda: "value") == "value"
    assert (cache.get_many(["key", "late", "new"]), cache.delete("key")) == ({"key": 1}, True)
    cache.clear()
    assert (cache.get("other"), breaker_is_open(params)) == (None, False)


def test_it_follows_a_redis_sentinel_failover():
    with RedisSentinelGroup() as group:
        cache = make(entry(f"redis://{group.service_name}/0", SENTINELS=group.addresses))
        wait_until(lambda: succeeds(lambda: cache.set("key", 1)), "a first write")
        successor = group.replica
        group.primary.kill()
        wait_until(lambda: succeeds(lambda: cache.set("key", 2)), "the new primary", timeout=60)
        assert successor.client().get(cache.make_key("key")) == b"2"
        wait_until(lambda: {each.view()["port"] for each in group.sentinels} == {successor.port}, "the news")
        assert cache.client.get_client().get(cache.make_key("key")) == b"2"


def test_it_follows_a_cluster_failover():
    with RedisCluster(replicas=True) as cluster:
        cache, data = make(entry(cluster.url, CLUSTER=True)), {f"key{number}": number for number in range(30)}
        wait_until(lambda: succeeds(lambda: cache.set_many(dict.fromkeys(data)) == []), "a first write")
        cluster.primaries[0].kill()  # the one that LOCATION names
        wait_until(lambda: succeeds(lambda: cache.set_many(data) == []), "the new primary", timeout=60)
        wait_until(lambda: cache.get_many(data) == data, "every shard to serve")
        assert cluster.replicas[0].info()["role"] == "master"


def test_a_dead_first_url_of_a_cluster_costs_no_call(server, cluster):
    server.kill()
    assert make(entry([server.url, cluster.url], CLUSTER=True)).set("key", 1)


def test_scans_reach_a_new_shard():
    with RedisCluster() as cluster, ClusterNode() as new:
        cluster.fail_nodes_after(600)
        params = entry(cluster.url, CLUSTER=True)
        # Each timeout gives connections of its own, as another process would have.
        writer, deleter, clearer = (make(params, {"SOCKET_TIMEOUT": seconds}) for seconds in (10, 11, 12))
        assert deleter.keys("*") == clearer.keys("*") == []
        slot, nodes, name = (
            key_slot(writer.make_key("key").encode()),
            [new, *cluster.nodes],
            new.cluster("MYID"),
        )
        new.client().config_set("cluster-node-timeout", 600_000)
        new.cluster("SET-CONFIG-EPOCH", 100)
        cluster.nodes[0].cluster("MEET", new.host, new.port, new.bus_port)
        wait_until(lambda: all(name in node.cluster("NODES") for node in nodes), "the nodes to meet")
        for node in nodes:
            node.cluster("SETSLOT", slot, "NODE", name)
        wait_until(lambda: all(b"state:ok" in node.cluster("INFO") for node in nodes), "the new shard")
        for remove in (lambda: deleter.delete_pattern("*"), clearer.clear):
            writer.set("key", 1)
            assert new.client().dbsize() == 1
            remove()
            assert "key" not in writer


def test_it_follows_a_hash_slot_that_moves():
    with RedisCluster() as cluster:
        cluster.fail_nodes_after(600)
        params = entry(cluster.url, CLUSTER=True)
        cache = make(params)
        cache.set("key", 1)
        key = cache.make_key("key")
        slot, port = key_slot(key.encode()), cluster.client().get_node_from_key(key).port
        source, target, third = sorted(cluster.nodes, key=lambda node: node.port != port)
        target.cluster("SETSLOT", slot, "IMPORTING", source.cluster("MYID"))
        source.cluster("SETSLOT", slot, "MIGRATING", target.cluster("MYID"))
        source.client().migrate(target.host, target.port, key, 0, 5000)
        assert (cache.incr("key"), cache.get_or_set("key", never)) == (2, 2)
        assert cache.delete("key")
        assert cache.get_or_set("key", lambda: 3) == 3
        for node in (target, source, third):
            node.cluster("SETSLOT", slot, "NODE", target.cluster("MYID"))
        assert cache.set("key", 4)
        assert (target.client().get(key), breaker_is_open(params)) == (b"4", False)


def test_a_call_on_a_connection_that_breaks_is_repeated_only_if_that_is_harmless(on_single, monkeypatch):
    cache, receive = make(on_single), Wire.receive

    def break_once(wire):
        monkeypatch.setattr(Wire, "receive", receive)
        receive(wire)
        raise redis.ConnectionError("Connection reset by peer")

    cache.set("count", 1)
    monkeypatch.setattr(Wire, "receive", break_once)
    assert cache.get("count") == 1
    monkeypatch.setattr(Wire, "receive", break_once)
    with pytest.raises(RedisUnavailable):
        cache.incr("count")
    assert cache.get("count") == 2


def test_plain_values_stay_with_their_primary_while_no_redis_sentinel_answers(on_group, monkeypatch):
    cache = make(on_group)
    cache.set("key", 1)
    monkeypatch.setattr(SentinelGroup, "ANSWER_LIFE", 0)
    monkeypatch.setattr(SentinelGroup, "_ask", ask := mock.Mock(side_effect=redis.ConnectionError))
    assert (cache.incr("key"), ask.called) == (2, True)
