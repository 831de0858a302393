"""Rows under max_stale, from a real Redis replica."""

import pytest
from django.db import connection, transaction

from cacheguard import is_stale
from cacheguard.core.clock import monotonic
from cacheguard.core.read import replicas
from cacheguard.reads.routing import locate
from tests.app.models import Item
from tests.core.support import cache_at, outcome, set_stock, stock
from tests.helpers import cached, runtime, slot_key
from tools.servers import Proxy, Redis, wait_until

once = pytest.mark.once


@pytest.fixture
def feed(servers, redis):
    """What the replica hears from its primary."""
    return servers(Proxy(redis.port))


@pytest.fixture
def replica(configure, settings, servers, redis, feed):
    replica = servers(Redis("--replicaof", feed.host, str(feed.port)))
    wait_until(replica.is_replicating, "the replica")
    settings.CACHES = cache_at([redis.url, replica.url])
    configure(max_stale=600)
    return replica


def forget():
    """Drop what this process remembers, trust the database, and end any replica's rest."""
    runtime().local.clear()
    runtime().heartbeat.require(locate(Item, None, {})[0].database.audit, monotonic())
    for node in runtime().link.topology.replicas:
        node.serves_from = 0.0


def replicate(client):
    client.set("written last", 1)
    assert client.wait(1, 4000) == 1


@pytest.fixture
def row(replica, client):
    """A row with a stock of 1, on the primary and on the replica."""
    pk = Item.objects.create(stock=1).pk
    wait_until(lambda: stock(pk) and client.exists(slot_key(Item, pk)), "the fill")
    forget()
    replicate(client)
    return pk


@pytest.fixture
def overtaken(row, feed):
    """A row whose stock is 2, which the replica has not heard of."""
    feed.cut()
    set_stock(row, 2)
    forget()
    return row


@once
def test_a_replica_answers_within_max_stale(overtaken):
    item = cached(lambda: Item.objects.get(pk=overtaken))
    assert (item.stock, is_stale(item)) == (1, True)


@once
def test_a_replica_that_lags_longer_is_passed_over(configure, overtaken):
    committed = monotonic()
    configure(max_stale=replicas.LEAST_STALE)
    wait_until(lambda: monotonic() > committed + replicas.LEAST_STALE, "max_stale to pass")
    forget()
    assert stock(overtaken) == 2


@once
def test_the_lag_counts_towards_the_age_of_what_memory_keeps(row, feed):
    feed.cut()
    cut = monotonic()
    forget()
    wait_until(lambda: outcome(row)[1] == "memory", "a read from memory")
    (copy,) = (each for each in runtime().local.entries.values() if not each.slots)
    assert copy.expires < cut + 600


@once
def test_a_replica_gives_no_row_of_an_earlier_generation(row, client):
    with connection.cursor() as cursor:
        cursor.execute("UPDATE app_item SET stock = 2")
    assert stock(Item.objects.create(stock=3).pk) == 3
    forget()
    replicate(client)
    assert stock(row) == 2


@once
def test_one_call_takes_from_the_primary_what_the_replica_lacks(overtaken):
    new = Item.objects.create(stock=3).pk
    found = Item.objects.in_bulk([overtaken, new, new + 1])
    assert {pk: item.stock for pk, item in found.items()} == {overtaken: 1, new: 3}


@once
def test_no_replica_answers_for_a_model_without_max_stale(configure, overtaken):
    configure()
    forget()
    assert stock(overtaken) == 2


@pytest.mark.databases("postgresql", "mariadb")
def test_no_replica_answers_in_a_transaction(overtaken):
    with transaction.atomic():
        assert stock(overtaken) == 2


@once
def test_a_dead_replica_is_no_outage(row, replica, caplog):
    replica.kill()
    assert outcome(row) == (1, "redis", "")
    assert "A Redis replica failed" in caplog.text
    assert runtime().link.topology.replicas[0].serves_from > monotonic()


@once
def test_a_lagging_replica_does_not_contradict_a_unique_key(row, feed):
    feed.cut()
    Item.objects.filter(pk=row).update(slug="new")
    Item.objects.get(slug="new")
    forget()
    assert cached(lambda: Item.objects.get(slug="new")).pk == row


@once
def test_rows_count_as_stale_when_the_primary_fails_after_a_replica_answered(configure, row, redis):
    configure(max_stale=600, fallback="last_known")
    forget()
    redis.kill()
    assert is_stale(Item.objects.in_bulk([row, row + 1])[row])
