"""A table whose hits don't pay for its writes stops paying, and is cached again once it would gain."""

import itertools
import threading
from contextlib import nullcontext
from unittest import mock

import pytest
from django.db import IntegrityError, transaction
from django.test import override_settings

from cacheguard import computed, explain
from cacheguard.core.clock import monotonic
from cacheguard.core.runtime import write_lock
from cacheguard.databases import records
from cacheguard.models import Record
from cacheguard.operations.dashboard.overview import _card
from cacheguard.operations.fleet import history
from cacheguard.writes import dormancy
from cacheguard.writes.kept_locks import keeper
from tests.app.models import Book, Item, Shelf
from tests.helpers import PATIENT, cached, redis_trips, runtime, tier_of
from tests.schema.support import database
from tests.writes.support import (
    SERVING,
    await_blocked,
    in_get,
    kept_locks_taken,
    round_trips,
    run,
    set_stock,
    stock,
)
from tools.servers import wait_until

pytestmark = [*SERVING, pytest.mark.databases("postgresql", "mariadb")]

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


def import_and_then_save():
    stock()
    item = cached(lambda: Item.objects.get(pk=1))
    fall_asleep()
    set_stock(5)
    written = monotonic()
    wait_until(lambda: database().audit.began > written, "an audit")
    item.stock = 3
    item.save()
    return stock()


def test_a_race_with_a_write_to_a_dormant_table_is_an_ordinary_one(writer):
    assert writer.call(import_and_then_save) == 3


def last_id_after_a_standing_record():
    fall_asleep()
    run("DELETE FROM cacheguard_change")
    for kept in keeper(runtime()).locks.values():
        kept.recorded_until = 0.0
    return Item.objects.create().pk, run("SELECT LAST_INSERT_ID()")[0][0], Record.objects.count()


@pytest.mark.databases("mariadb")
def test_a_standing_record_leaves_the_last_inserted_id_alone(writer):
    pk, *found = writer.call(last_id_after_a_standing_record)
    assert found == [pk, 1]


def wake_by_a_block():
    block = computed(lambda: Item.objects.get(pk=2).stock)
    fall_asleep()
    for _ in range(4):  # from here on, the block is reused, and only its SELECT is run again
        in_get(block)()
    wait_until(lambda: insert() and in_get(block)() and not kept_locks_taken(), "the table to wake")


def test_a_table_that_only_a_computed_block_reads_wakes(writer):
    writer.call(wake_by_a_block)


def test_a_table_that_has_woken_gets_longer_to_gain_each_time(monkeypatch):
    seconds = itertools.count()
    monkeypatch.setattr(dormancy, "monotonic", lambda: now)
    now, lengths = 0, []
    account = dormancy._Account(None, None, in_debt_since=0)
    for _ in range(4):
        began = now
        while not account.is_dormant():
            now += 1
            account.settle({next(seconds): -50})
        lengths.append(now - began)
        account.settle({next(seconds): 1})
    assert lengths == [4, 32, 256, 600]


def write_on_a_daemon_thread():
    threading.Thread(target=set_stock, args=(3,), daemon=True).start()


@pytest.mark.databases("postgresql")
def test_a_write_that_waits_on_a_daemon_thread_does_not_keep_its_process_alive(writer):
    writer.call(fall_asleep)
    with transaction.atomic():
        Item.objects.select_for_update().get(pk=1)
        writer.call(write_on_a_daemon_thread)
        await_blocked()
        assert writer.exit() == 0


def fail_to_release():
    fall_asleep()
    dormancy.DEBT = 10**9
    with mock.patch.object(write_lock.WriteLock, "release", side_effect=RuntimeError):
        wait_until(lambda: not keeper(runtime()).locks, "the keeper to give the lock up")
    dormancy.DEBT = 20
    fall_asleep()


def test_the_keeper_outlives_an_unexpected_error(writer):
    writer.call(fail_to_release)


def read_a_model_that_sheds():
    hurry(MODELS={"app.Book": {"queries": True, "shed": True}})
    Book.objects.create(pk=1, shelf=Shelf.objects.create(pk=1))
    wait_until(lambda: Shelf.objects.create(pk=next(_numbers)) and kept_locks_taken(), "a dormant table")
    with mock.patch.object(runtime().limits, "run", wraps=runtime().limits.run) as limited:
        return in_get(why)(lambda: list(Book.objects.select_related("shelf"))), limited.call_count


def test_a_model_that_sheds_its_load_still_does_when_it_joins_a_dormant_table(writer):
    assert writer.call(read_a_model_that_sheds) == ("dormant table", 1)
