"""All that is cached in Redis has one budget in bytes, so the site's own values are never crowded out."""

import pytest
from django.core.cache import cache

from cacheguard.core.slots.budget import DEFAULT_BYTES, Memory, budget_for
from tests.app.models import Book, Item
from tests.core.support import outcome, stock, warm
from tests.helpers import runtime, tier_of
from tools.servers import wait_until

pytestmark = pytest.mark.once

MB = 1024 * 1024


def create_items(count, size):
    Item.objects.bulk_create(Item(pk=pk, notes="x" * size) for pk in range(1, count + 1))


def crawl(count, step=50):
    for start in range(1, count + 1, step):
        assert len(Item.objects.in_bulk(range(start, start + step))) == step


def bytes_in(client):
    """Return what Redis says that the slots and the quotas take."""
    wait_until(lambda: runtime().workers.is_idle, "the evictions")
    keys = [key for key in client.scan_iter(count=1000) if not key.startswith(b":cg:{")]
    return sum(client.memory_usage(key, samples=0) or 0 for key in keys)


@pytest.mark.parametrize("policy", ["noeviction", "allkeys-lru", "volatile-ttl", "allkeys-random"])
def test_a_crawler_evicts_no_session_and_leaves_room_for_more(configure, client, policy):
    limit = client.info("memory")["used_memory"] + 7 * MB
    client.config_set("maxmemory", limit, "maxmemory-policy", policy)
    sessions = {f"session{number}": "x" * 1000 for number in range(200)}
    cache.set_many(sessions, 600)
    create_items(2500, 8000)
    warm(1)
    wait_until(lambda: stock(1) == 0 and runtime().quotas.budget == limit // 4, "the budget")
    crawl(2500, step=25)
    assert cache.get_many(sessions) == sessions
    assert cache.set("another", "x" * 1000)
    assert (client.info("stats")["evicted_keys"], outcome(2500)[1]) == (0, "redis")


@pytest.mark.parametrize("size", [0, 3000])
def test_rows_results_and_sentinels_of_ten_times_the_budget_stay_within_it(configure, client, size):
    configure({"REDIS_BYTES": (budget := 100_000 + 100 * size)})
    create_items(800, size)
    Book.objects.bulk_create(Book(stock=number, title="x" * 50) for number in range(100))
    crawl(800)
    for number in range(150):
        assert len(Book.objects.filter(stock__gt=-1 - number).values_list("title")) == 100
        assert not Item.objects.filter(pk=10_000 + number)
    wait_until(lambda: bytes_in(client) <= budget, "the evicted slots to expire", timeout=5)
    assert bytes_in(client) > budget / 3


def test_a_row_that_was_read_again_outlasts_those_that_never_were(configure, client):
    configure({"REDIS_BYTES": 200_000}, local=False)
    create_items(501, 0)
    stock(501)
    ((_, enrolled),) = client.zrangebyscore(":cg:quota:{all}:rows", 1, "+inf", withscores=True)
    warm(501)
    wait_until(lambda: client.zcount(":cg:quota:{all}:rows", enrolled + 1, "+inf"), "the report")
    crawl(500)
    wait_until(lambda: runtime().workers.is_idle, "the evictions")
    assert [outcome(pk)[1] for pk in (501, 1)] == ["redis", "database"]


def test_room_is_given_back_when_the_site_needs_it(configure, client):
    create_items(200, 8000)
    crawl(200)
    assert bytes_in(client) > 1.5 * MB
    client.config_set("maxmemory", client.info("memory")["used_memory"] - MB // 2)
    runtime().quotas._measure_at = 0
    wait_until(lambda: stock(1) == 0 and bytes_in(client) < MB, "the evictions")
    assert cache.set("session", 1)


def test_results_are_stored_again_once_a_full_redis_has_room(configure):
    configure({"LOCAL": False})
    assert Book.objects.count() == 0
    wait_until(lambda: runtime().quotas._measure_at, "the first measurement")
    runtime().quotas.budget = runtime().quotas._measure_at = 0
    wait_until(lambda: tier_of(Book.objects.filter(stock=1).count) == "redis", "a stored result")


@pytest.mark.parametrize(
    ("servers", "most", "expected"),
    [
        ([], None, DEFAULT_BYTES),
        ([Memory(10, 0, False)], 5000, 5000),
        ([Memory(100, 1000, False)], None, 250),
        ([Memory(100, 1000, False)], 600, 600),
        ([Memory(880, 1000, False)], None, 70),
        ([Memory(1000, 1000, False)], None, 0),
        ([Memory(1000, 1000, True)], None, 100),
        ([Memory(100, 1000, False), Memory(880, 1000, False)], None, 90),
    ],
)
def test_the_budget_is_a_share_of_redis_and_less_as_that_fills(servers, most, expected):
    assert budget_for(servers, 50, most) == expected
