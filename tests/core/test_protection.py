"""What keeps the database from a stampede: shared queries, limits, and the quota of sentinels."""

import threading
from contextlib import suppress
from unittest import mock

import pytest
from django.db import OperationalError, transaction

from cacheguard import Unavailable
from cacheguard.core.clock import monotonic
from cacheguard.core.runtime import limits
from cacheguard.core.runtime.flights import Flights
from tests.app.models import Book, Item
from tests.core.support import SlowReader, hold, in_thread, outcome, reads_items, set_stock, stock, warm
from tests.helpers import cached, queries, runtime, slot_key
from tools.servers import wait_until

pytestmark = pytest.mark.usefixtures("long_trust")
once = pytest.mark.once


def callers(flights):
    return sum(lane.callers for lane in list(flights._lanes.values()))


def counted_read(pk):
    with queries() as seen:
        return Item.objects.get(pk=pk), sum(map(reads_items, seen))


def test_callers_share_a_query_but_never_one_that_started_before_their_call(configure, redis, pk):
    configure(wait=30)
    redis.kill()
    early = SlowReader(pk).started()
    set_stock(pk, 2)
    later = [in_thread(counted_read, pk) for _ in range(8)]
    wait_until(lambda: callers(runtime().flights) == 9, "the callers to queue")
    assert early.finish() == 1
    items, counts = zip(*(each.result(30) for each in later), strict=True)
    assert [item.stock for item in items] == [2] * 8
    assert len(set(map(id, items))) == 8
    assert sum(counts) == 1
    assert not runtime().flights._lanes


@pytest.mark.databases("postgresql", "mariadb")
def test_a_transaction_that_has_written_shares_no_query(configure, redis, pk):
    configure(wait=30)
    other = Item.objects.create(stock=5).pk
    redis.kill()
    with transaction.atomic(), mock.patch.object(runtime().flights, "share") as share:
        set_stock(pk, 2)
        assert (stock(pk), stock(other)) == (2, 5)
    share.assert_not_called()


@once
def test_an_error_reaches_only_the_caller_whose_query_met_it():
    flights, running, failing = Flights(), threading.Event(), threading.Event()

    def fail():
        running.set()
        failing.wait(30)
        raise OperationalError

    first = in_thread(flights.share, "key", monotonic(), fail, 30)
    assert running.wait(30)
    second = in_thread(flights.share, "key", monotonic(), lambda: "row", 30)
    wait_until(lambda: callers(flights) == 2, "the second caller")
    failing.set()
    assert isinstance(first.exception(30), OperationalError)
    assert second.result(30) == ("row", True)


@once
def test_a_query_that_hangs_holds_others_back_only_for_their_patience():
    flights = Flights()

    def hang():
        return in_thread(flights.share, "key", monotonic(), lambda: "row", 0.05).result(30)

    assert flights.share("key", monotonic(), hang, 0.05) == (("row", True), True)


@once
@pytest.mark.parametrize("away", [False, True])
def test_rebuilds_past_the_limit_wait_their_turn(configure, redis, away):
    configure({"MAX_REBUILDS": 2})
    pks = [Item.objects.create(stock=n).pk for n in range(3)]
    if away:
        redis.kill()
    first, second = (SlowReader(pk).started() for pk in pks[:2])
    third = SlowReader(pks[2])
    wait_until(lambda: runtime().limits._places._cond._waiters, "the third rebuild to queue")
    assert not third.selected.is_set()
    assert [each.finish() for each in (first, third, second)] == [0, 2, 1]


@once
@pytest.mark.parametrize("away", [False, True])
def test_a_policy_may_shed_rebuilds_past_the_limit(configure, redis, pk, away):
    configure({"MAX_REBUILDS": 1}, shed=True)
    cold = Item.objects.create(stock=5).pk
    if away:
        redis.kill()
    reader = SlowReader(pk).started()
    with pytest.raises(Unavailable, match=r"app\.Item is unavailable: rebuild limit"):
        stock(cold)
    reader.finish()
    assert outcome(cold) == (5, "database", "redis away" if away else "miss")


@once
def test_hits_are_served_while_the_limit_is_reached(configure, pk):
    configure({"MAX_REBUILDS": 1}, shed=True)
    warm(pk)
    reader = SlowReader(Item.objects.create().pk).started()
    assert cached(lambda: stock(pk)) == 1
    reader.finish()


@pytest.mark.databases("postgresql", "mariadb")
def test_a_caller_in_a_transaction_waits_for_the_limit_only_so_long(configure, pk):
    """Those that hold the places may be waiting for its database locks."""
    configure({"MAX_REBUILDS": 1}, wait=0.05)
    reader = SlowReader(Item.objects.create().pk).started()
    with transaction.atomic():
        assert stock(pk) == 1
    assert not reader._future.done()
    reader.finish()


@once
def test_a_rebuild_within_a_rebuild_needs_no_second_place():
    single = limits.Limits(1, None, lambda seconds: None)
    assert single.run(lambda: single.run(lambda: "row", True, None), True, None) == "row"


@once
def test_the_rate_limit_spaces_rebuilds_after_a_seconds_worth(configure):
    configure({"REBUILD_RATE": 4})
    pks = [Item.objects.create().pk for _ in range(7)]
    with mock.patch.multiple(limits, monotonic=lambda: 100, sleep=mock.DEFAULT) as patched:
        assert [stock(pk) for pk in pks] == [0] * 7
    assert [call.args[0] for call in patched["sleep"].call_args_list] == [0.25, 0.5, 0.75]


@once
def test_a_policy_may_shed_rebuilds_past_the_rate(configure, pk):
    configure({"REBUILD_RATE": 0.001}, shed=True)
    assert stock(pk) == 1
    with pytest.raises(Unavailable, match="rebuild rate"):
        stock(pk + 1)


def probe(pk):
    with suppress(Item.DoesNotExist):
        stock(pk)


@once
def test_a_scan_of_missing_ids_adds_only_its_quota_of_keys_and_evicts_no_row(configure, client, pk):
    configure({"MAX_MISSING": 20, "LOCAL_ENTRIES": 4})
    hold(pk)
    for missing in range(pk + 1, pk + 300):
        probe(missing)
        assert cached(lambda: stock(pk)) == 1
    wait_until(lambda: len(client.keys("*:row:*")) == 1 + 20, "the evictions")
    assert client.zcount(":cg:quota:{all}:missing", 1, "+inf") == 20
    cached(lambda: probe(pk + 299))


@once
def test_sentinels_that_are_read_often_push_no_row_out_of_memory(configure, pk):
    configure({"LOCAL_ENTRIES": 3})
    hold(pk)
    for missing in range(pk + 1, pk + 10):
        for _ in range(10):
            probe(missing)
            stock(pk)
    assert outcome(pk) == (1, "memory", "")


@once
def test_the_quota_does_not_evict_a_row_that_was_created_in_a_sentinels_slot(configure):
    configure({"MAX_MISSING": 2})
    probe(7)
    Item.objects.create(pk=7, stock=1)
    warm(7)
    for missing in range(8, 12):
        probe(missing)
    assert cached(lambda: stock(7)) == 1


@once
def test_the_quota_outlives_a_sentinel_that_reads_keep_alive(configure, client):
    probe(7)
    assert client.ttl(":cg:quota:{all}:missing") > 3600 + client.ttl(slot_key(Item, 7)) - 5


@once
def test_many_distinct_queries_leave_nothing_once_their_expiry_passes(configure, client):
    brief = {"EXPIRY": 0.3, "EXPIRY_JITTER": 0, "MISSING_EXPIRY": 0.1, "MISSING_JITTER": 0, "LOCAL": False}
    brief["REFRESH_AFTER"] = 0.3
    configure(brief)
    Book.objects.create()
    for number in range(50):
        assert Book.objects.filter(stock__gt=number).count() == 0
    assert client.info("commandstats")["cmdstat_zadd"]["calls"] >= 50
    wait_until(lambda: all(b":cg:{" in key for key in client.scan_iter()), "the keys to expire", timeout=10)
