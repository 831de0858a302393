"""A table whose hits don't pay for its writes stops paying, and is cached again once it would gain."""

import itertools
from contextlib import nullcontext

import pytest
from django.db import IntegrityError, transaction
from django.test import override_settings

from cacheguard import explain
from cacheguard.core.runtime import write_lock
from cacheguard.databases import records
from cacheguard.operations.dashboard.overview import _card
from cacheguard.operations.fleet import history
from cacheguard.writes import dormancy
from tests.app.models import Item
from tests.helpers import PATIENT, redis_trips, runtime, tier_of
from tests.writes.support import SERVING, in_get, kept_locks_taken, round_trips, set_stock, stock
from tools.servers import wait_until

pytestmark = SERVING

_numbers = itertools.count(100)


def hurry(**options):
    """In a child, since no table falls dormant under a test runner."""
    override_settings(CACHEGUARD=PATIENT | options).enable()
    dormancy.INTERVAL, dormancy.PATIENCE, dormancy.DEBT, dormancy.IDLE = 0.4, 0.5, 20, 60


def insert():
    return Item.objects.create(pk=next(_numbers), name="logged", stock=0).pk


def fall_asleep():
    wait_until(lambda: [insert() for _ in range(5)] and kept_locks_taken(), "the table to fall dormant")
    insert()


def why(read):
    with explain() as reads:
        read()
    return reads[-1].reason


@pytest.fixture
def writer(items, spawn):
    child = spawn()
    child.call(hurry)
    return child


def calls_to_redis(in_transaction):
    with redis_trips() as trips, transaction.atomic() if in_transaction else nullcontext():
        pk = insert()
        assert set_stock(7, pk) == 1
        Item.objects.filter(pk=insert()).delete()
    return len(trips), pk


@pytest.mark.parametrize("in_transaction", [False, True])
def test_the_writes_of_a_table_that_nobody_reads_stop_calling_redis(writer, in_transaction):
    assert writer.call(calls_to_redis, in_transaction)[0] > 0
    writer.call(fall_asleep)
    trips, pk = writer.call(calls_to_redis, in_transaction)
    assert (trips, in_get(stock)(pk)) == (0, 7)


def trips_of_an_insert():
    records.STANDING = 600_000
    fall_asleep()
    return round_trips(insert)


@pytest.mark.psycopg3
@pytest.mark.databases("postgresql")
def test_an_insert_into_a_dormant_table_takes_one_round_trip_as_in_django(writer):
    assert writer.call(trips_of_an_insert) == (1, 0)


def test_a_dormant_table_is_read_from_the_database_and_shows_on_the_dashboard(writer):
    writer.call(fall_asleep)
    writer.call(set_stock, 3)
    assert (in_get(stock)(), in_get(why)(lambda: stock(2))) == (3, "dormant table")
    wait_until(lambda: _card("app.Item", history(runtime(), 1, 10)["app.Item"]).is_dormant, "the counts")


def test_a_dormant_table_is_cached_again_once_its_reads_repeat(writer):
    writer.call(fall_asleep)

    def is_hit():
        left = next(_numbers)
        writer.call(set_stock, left)
        assert [in_get(stock)() for _ in range(20)] == [left] * 20
        return in_get(tier_of)(stock) != "database"

    wait_until(is_hit, "a hit")
    wait_until(lambda: not writer.call(kept_locks_taken), "the lock to be released")


def write_while(is_wanted, rounds):
    """Return whether a lock was kept, once the balance has been judged so many times."""
    looks, was_kept = set(), False
    while len(looks) < rounds:
        insert()
        is_wanted()
        was_kept |= bool(kept_locks_taken())
        looks.update(each.looked for each in dormancy.dormancy(runtime())._accounts.values())
    return was_kept


def read_one():
    in_get(stock)()


@pytest.mark.parametrize(("read", "is_kept"), [(read_one, False), (bool, True)], ids=["read", "unread"])
def test_a_table_whose_hits_pay_for_its_writes_stays_cached(writer, read, is_kept):
    assert writer.call(write_while, read, 10) == is_kept


def may_sleep():
    for _ in range(dormancy.FOLLOWED_FROM):
        insert()
    return [dormancy._may_sleep(each) for each in dormancy.dormancy(runtime())._accounts.values()]


@pytest.mark.once
def test_a_table_that_sheds_its_load_or_is_under_tests_never_falls_dormant(writer):
    assert writer.call(may_sleep) == [True]
    writer.call(hurry, SHED=True)
    assert writer.call(may_sleep) == [False]
    Item.objects.filter(pk__gte=100).delete()
    assert may_sleep() == [False]


def stop_the_watchdog():
    write_lock.EXTEND_AFTER = write_lock.FRESH = 600


def read_in_get():
    return in_get(stock)()


def test_a_write_shows_although_redis_has_lost_the_lock_and_the_writer_is_dead(writer, spawn, redis_server):
    reader = spawn()
    writer.call(fall_asleep)
    writer.call(stop_the_watchdog)
    client = redis_server.client()
    client.delete(*client.keys(f"*:{Item._meta.db_table}:generation"))
    assert reader.call(read_in_get) == 10
    writer.call(set_stock, 3)
    writer.kill()
    wait_until(lambda: reader.call(read_in_get) == 3, "an audit to replay the standing record")


def test_a_process_that_exits_releases_its_locks(writer, redis_server):
    writer.call(fall_asleep)
    client = redis_server.client()
    (generation,) = client.keys(f"*:{Item._meta.db_table}:generation")
    assert client.hexists(generation, "w")
    assert (writer.exit(), client.hexists(generation, "w")) == (0, False)


def refused_insert():
    with pytest.raises(IntegrityError):
        Item.objects.create(pk=1, name="twice")
    return insert()


def test_a_write_that_fails_leaves_a_dormant_table_as_it_was(writer):
    writer.call(fall_asleep)
    pk = writer.call(refused_insert)
    assert (stock(pk), writer.call(kept_locks_taken)) == (0, ["app.Item"])
