"""Real Redis Sentinel groups and Clusters."""

import math
from unittest import mock

import pytest
from redis.crc import key_slot

from cacheguard.core.client.link import Link
from cacheguard.core.client.topology import SentinelGroup
from cacheguard.core.errors import RedisAway
from cacheguard.core.slots import scripts
from tests.app.models import Book, Item
from tests.core.support import (
    assert_heals,
    audit,
    backlog,
    cache_at,
    hold,
    outcome,
    seconds,
    set_stock,
    settle,
    stock,
    warm,
)
from tests.helpers import PATIENT, cached, queries, redis_trips, runtime, slot_key, tier_of
from tools.servers import RedisCluster, RedisSentinelGroup, wait_until

pytestmark = pytest.mark.once


@pytest.fixture
def group(configure, settings, servers):
    group = servers(RedisSentinelGroup())
    settings.CACHES = cache_at(f"redis://{group.service_name}/0", SENTINELS=group.addresses)
    return group


def keep_to_the_old_primary():
    """Like a writer that asked the Redis Sentinels just before the failover."""
    topology = runtime().link.topology
    topology.discover()
    topology.discover = lambda: None


def test_a_new_primary_takes_no_fills_while_a_writer_may_still_lock_on_the_old_one(
    configure, long_trust, group, peer, pk
):
    configure(local=False)
    group.fail_nodes_after(60)
    writer, new = peer(), group.replica
    writer.call(keep_to_the_old_primary)
    warm(pk)
    wait_until(lambda: new.client().exists(slot_key(Item, pk)), "the replica to have the row")
    with runtime().heartbeat._beating:
        group.fail_over()
        runtime().link.topology.discover()
        assert outcome(pk) == (1, "database", "new primary")
    audit().doubt()
    assert outcome(pk) == (1, "database", "new primary")
    with (
        mock.patch.object(runtime().link.topology, "settle"),
        mock.patch.object(runtime().link.topology.node_for(b""), "serves_from", math.inf),
    ):
        set_stock(pk, 5)  # which readers of the old primary can learn only from its record
        assert (stock(pk), backlog()) == (5, 1)
    writer.call(set_stock, pk, 2)
    assert_heals(pk, 2)
    assert new.client().exists(slot_key(Item, pk))


def test_a_group_outlives_a_frozen_sentinel_and_then_its_primary(configure, group, pk):
    configure(local=False)
    group.fail_nodes_after(60)
    primary, replica = group.primary, group.replica
    warm(pk)
    wait_until(lambda: replica.client().exists(slot_key(Item, pk)), "the replica to have the row")
    group.sentinels[0].freeze()
    runtime().link.topology._asked = 0
    assert seconds(lambda: stock(pk)) < 0.5
    warm(pk)
    group.sentinels[0].thaw()
    group.fail_nodes_after(1)
    primary.kill()
    set_stock(pk, 2)
    with mock.patch.object(SentinelGroup, "SETTLING", 0.1):
        assert_heals(pk, 2)
    assert backlog() == 0


def join(settings, cluster):
    settings.CACHES = cache_at([node.url for node in cluster.nodes], CLUSTER=True)
    return cluster


def owner(cluster, key):
    port = runtime().link.topology.node_for(key)._options["port"]
    return next(node for node in cluster.nodes if node.port == port)


def spread_rows(cluster):
    pks = [item.pk for item in Item.objects.bulk_create(Item(stock=1) for _ in range(60))]
    with queries() as seen:
        assert len(Item.objects.in_bulk([*pks, max(pks) + 1])) == 60
    assert len(seen) == 1
    assert len(cached(lambda: Item.objects.in_bulk([*pks, max(pks) + 1]))) == 60
    assert all(node.client().keys("*:row:*") for node in cluster.primaries)
    Item.objects.filter(pk__in=pks).update(stock=2)
    assert {item.stock for item in Item.objects.in_bulk(pks).values()} == {2}


def test_a_listing_on_a_cluster_reads_each_row_once_and_is_still_of_one_moment(
    configure, settings, servers, peer, long_trust
):
    cluster = join(settings, servers(RedisCluster()))
    cluster.fail_nodes_after(600)
    configure(PATIENT | {"LOCAL": False})
    pks = [item.pk for item in Item.objects.bulk_create(Item(stock=1) for _ in range(50))]
    writer, run_all = peer(), Link.run_all

    def stocks():
        return {item.stock for item in Item.objects.in_bulk(pks).values()}

    wait_until(lambda: tier_of(stocks) == tier_of(stocks) == "redis", "a hit")
    with redis_trips() as trips:
        assert cached(stocks) == {1}
    assert len(pks) < sum(sent.count(b"EVAL") for sent in trips) <= len(pks) + 5

    def in_two_halves(link, calls, **options):
        if len(calls) != len(pks) or writes.pop():
            return run_all(link, calls, **options)
        first = run_all(link, calls[:25])
        writer.call(restock_and_read, pks, 2)
        return first + run_all(link, calls[25:])

    writes = [True] * 9 + [False]
    with mock.patch.object(Link, "run_all", in_two_halves):
        assert stocks() == {2}


def test_without_memory_a_query_on_a_cluster_takes_no_script_for_each_row(
    configure, settings, servers, long_trust
):
    join(settings, servers(RedisCluster())).fail_nodes_after(600)
    configure(PATIENT | {"LOCAL": False}, queries=True)
    Item.objects.bulk_create(Item(pk=pk, stock=1) for pk in range(1, 51))

    def stocks():
        return [item.stock for item in Item.objects.order_by("pk")]

    wait_until(lambda: tier_of(stocks) == tier_of(stocks) == "redis", "a hit")
    with redis_trips() as trips:
        assert cached(stocks) == [1] * 50
    assert sum(sent.count(b"EVAL") for sent in trips) < 15
    set_stock(1, 2)
    assert stocks() == [2] + [1] * 49


def restock_and_read(pks, value):
    Item.objects.filter(pk__in=pks).update(stock=value)
    Item.objects.in_bulk(pks)


def follow_a_query():
    assert Book.objects.count() == cached(Book.objects.count) == 0
    Book.objects.create()
    assert Book.objects.count() == 1


def reshard(cluster, writer, pk):
    key = slot_key(Item, pk)
    slot, source = key_slot(key), owner(cluster, key)
    target = next(node for node in cluster.primaries if node is not source)
    warm(pk)
    target.cluster("SETSLOT", slot, "IMPORTING", source.cluster("MYID"))
    source.cluster("SETSLOT", slot, "MIGRATING", target.cluster("MYID"))
    writer.call(set_stock, pk, 3)
    assert_heals(pk, 3)
    for each in source.cluster("GETKEYSINSLOT", slot, 100):
        source.client().migrate(target.host, target.port, each, 0, 5000)
    hold(pk)
    writer.call(set_stock, pk, 4)
    assert Item.objects.in_bulk([pk, pk + 1])[pk].stock == 4
    for node in (target, *cluster.primaries):
        node.cluster("SETSLOT", slot, "NODE", target.cluster("MYID"))
    writer.call(set_stock, pk, 5)
    assert_heals(pk, 5)
    assert target.client().exists(key)


def write_without_the_log(pk, value):
    """As a writer that is cut off from the log's shard alone."""
    link, run = runtime().link, runtime().link.run

    def refuse(script, *args):
        if script is scripts.POST:
            raise RedisAway
        return run(script, *args)

    with mock.patch.object(link, "run", refuse):
        set_stock(pk, value)


@pytest.mark.usefixtures("long_trust", "instant_reads")
def test_a_cluster_spreads_rows_follows_resharding_and_fails_over(configure, settings, servers, peer):
    """One test, since a Cluster takes seconds to form."""
    cluster = join(settings, servers(RedisCluster(replicas=True)))
    cluster.fail_nodes_after(60)
    settle()
    writer = peer()
    spread_rows(cluster)
    follow_a_query()
    pk = Item.objects.create(stock=1).pk
    hold(pk)
    writer.call(set_stock, pk, 2)
    assert stock(pk) == 2
    hold(pk)
    writer.call(write_without_the_log, pk, 7)
    assert stock(pk) == 7
    reshard(cluster, writer, pk)
    assert backlog() == 0

    key = slot_key(Item, pk)
    primary = owner(cluster, key)
    primary.client().wait(1, 5000)
    cluster.fail_nodes_after(1)
    primary.kill()
    set_stock(pk, 6)
    assert_heals(pk, 6)
    assert owner(cluster, key) in cluster.replicas
    writer.call(assert_heals, pk, 6)
