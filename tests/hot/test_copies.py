import pytest

from cacheguard.core.slots.log import copy_prefix
from cacheguard.reads.routing import locate
from tests.app.models import Item
from tests.core.support import cache_at, outcome, set_stock, settle, stock
from tests.helpers import PATIENT, runtime
from tests.hot.support import make_hot
from tools.servers import RedisCluster, wait_until

pytestmark = pytest.mark.once


@pytest.fixture
def cluster(configure, servers, settings):
    cluster = servers(RedisCluster())
    cluster.fail_nodes_after(60)
    settings.CACHES = cache_at(cluster.url, CLUSTER=True)
    configure(copies=3, local=False)
    return cluster


def is_live(client, key):
    """A copy may stay in Redis past its deadline, when it is neither served nor revoked."""
    metas = [meta for field, meta in client.hgetall(key).items() if field.startswith(b"m")]
    seconds, microseconds = client.time()
    deadlines = [int(meta.split()[2]) for meta in metas]
    return any(deadline == 0 or deadline > seconds * 1000 + microseconds // 1000 for deadline in deadlines)


def shards_with_a_copy(cluster, pk):
    name = locate(Item, None, {})[0].rows.prefix + str(pk)
    pattern = runtime().link.key(copy_prefix("*") + name)
    holding = 0
    for node in cluster.primaries:
        with node.client() as client:
            holding += any(is_live(client, key) for key in client.keys(pattern))
    return holding


def spread(cluster, pk):
    wait_until(
        lambda: [stock(pk) for _ in range(20)] and shards_with_a_copy(cluster, pk) == 3, "three copies"
    )


def test_a_hot_row_is_spread_over_shards_and_any_writer_invalidates_every_copy(cluster, peer):
    settle()
    pk, cold = (Item.objects.create(stock=1).pk for _ in range(2))
    writer = peer(CACHEGUARD=PATIENT)  # its own policy has no copies
    writer.call(stock, cold)
    make_hot(pk)
    assert shards_with_a_copy(cluster, cold) == 0

    for value in (2, 3, 4):
        spread(cluster, pk)
        writer.call(set_stock, pk, value)
        assert shards_with_a_copy(cluster, pk) == 0
        outcomes = [outcome(pk) for _ in range(30)]
        assert {found for found, _, _ in outcomes} == {value}
        assert [tier for _, tier, _ in outcomes].count("database") == 1


def test_a_copy_in_memory_is_revoked_through_the_copy_that_it_was_read_from(cluster, configure, peer):
    configure(copies=3)
    pk, writer = Item.objects.create(stock=1).pk, peer()
    writer.call(set_stock, pk, 1)
    make_hot(pk)

    def is_held_from_a_copy():
        runtime().local.clear()
        stock(pk)
        entries = list(runtime().local.entries.values())
        return any(slot.startswith("copy:") for entry in entries for slot in entry.slots)

    for value in (2, 3, 4):
        wait_until(is_held_from_a_copy, "a hold on a copy")
        writer.call(set_stock, pk, value)
        assert stock(pk) == value
