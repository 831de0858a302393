"""A row that several processes are updating at once keeps its write lock between writes."""

import pytest
from django.db.models import F

from cacheguard.core.clock import monotonic
from cacheguard.core.runtime import write_lock
from cacheguard.models import Record
from cacheguard.reads.routing import locate
from cacheguard.writes import hot_rows, kept_locks, named
from tests.app.models import Item
from tests.helpers import be_patient, runtime, slot_key
from tests.schema.support import audit
from tests.writes.support import (
    SERVING,
    elsewhere,
    end_keeping,
    in_get,
    in_request,
    is_cached,
    kept_locks_taken,
    kill_while_blocked,
    round_trips,
    stock,
    warm_stock,
)
from tools.servers import wait_until

pytestmark = [*SERVING, pytest.mark.databases("postgresql")]


def sell():
    return Item.objects.filter(pk=1, stock__gt=0).update(stock=F("stock") - 1)


def heat():
    for _ in range(hot_rows.STREAK):
        sell()
    wait_until(kept_locks_taken, "the lock to be kept")


def keep_for_long(patch=None):
    """Locks are kept, and streaks remembered, until the test says otherwise."""
    patch = patch or pytest.MonkeyPatch()
    patch.setattr(hot_rows, "KEEP", 60)
    patch.setattr(hot_rows, "MEMORY", 60)
    hot_rows._streaks.cache_clear()


@pytest.fixture
def patient(items, monkeypatch):
    keep_for_long(monkeypatch)
    yield
    end_keeping()


def hold_lock(held=[]):  # noqa: B006
    """Lock item 1 as a rival writer does, or release that lock."""
    if held:
        held.pop().release()
        return
    held.append(runtime().write_lock([locate(Item, None, {})[0].rows.prefix + "1"]))
    held[0].acquire()


@pytest.fixture
def hot(patient, spawn):
    """This process keeps the lock of item 1, which has 6 left, and nobody else has one."""
    rival = spawn()
    rival.call(be_patient)
    rival.call(hold_lock)
    heat()
    sell()
    rival.call(hold_lock)


@pytest.mark.psycopg3
def test_a_process_that_is_alone_keeps_no_lock(patient):
    assert [round_trips(sell) for _ in range(6)][1:] == [(2, 2)] * 5
    assert warm_stock() == 4


@pytest.mark.parametrize(("waited", "is_hot"), [(60, True), (0, False)])
def test_a_row_is_hot_if_others_wrote_it_while_each_statement_waited(
    patient, redis_server, monkeypatch, waited, is_hot
):
    """However long ago that was, since an overloaded site is slow to get from its statement to Redis."""
    client = redis_server.client()
    monkeypatch.setattr(named, "monotonic", lambda: monotonic() - waited)
    for _ in range(hot_rows.STREAK):
        client.hset(slot_key(Item, 1), "u", f"{(client.time()[0] - 30) * 1000} 0 another")
        sell()
    assert bool(kept_locks.keeper(runtime()).locks) == is_hot


@pytest.mark.psycopg3
def test_under_a_kept_lock_a_sale_commits_by_itself_and_every_read_is_fresh(long_standing, hot):
    for left in (5, 4, 3, 2, 1, 0):
        assert round_trips(sell) == (1, 0)
        assert elsewhere(in_get(stock)) == stock() == left
    assert not in_get(is_cached)(Item, 1)
    assert in_get(is_cached)(Item, 2)
    assert Record.objects.count() == 1
    end_keeping()
    Record.objects.all().delete()
    assert elsewhere(warm_stock) == 0
    assert round_trips(sell) == (2, 0)


def test_a_request_that_may_write_sees_a_sale_although_redis_has_lost_the_kept_lock(
    hot, redis_server, monkeypatch
):
    monkeypatch.setattr(write_lock, "EXTEND_AFTER", 60)
    monkeypatch.setattr(write_lock, "FRESH", 60)
    redis_server.client().delete(slot_key(Item, 1))
    assert in_get(warm_stock)() == 6
    sell()
    assert in_request(stock, may_write=True)() == 5


def test_once_a_sale_has_ended_a_save_that_races_another_is_not_refused(hot):
    locks = kept_locks.keeper(runtime())
    locks.let_go(next(iter(locks.locks)))

    def is_over():
        audit()
        return not locks.locks

    wait_until(is_over, "the lock to be released")
    assert warm_stock() == 6
    item = in_get(lambda: Item.objects.get(pk=1))()
    elsewhere(sell)
    item.stock = 9
    item.save()
    assert stock() == 9


def test_a_lock_that_is_lost_and_then_wanted_again_loses_no_update(hot, redis_server, monkeypatch):
    monkeypatch.setattr(write_lock, "EXTEND_AFTER", 60)
    monkeypatch.setattr(write_lock, "FRESH", 60)
    locks = kept_locks.keeper(runtime())
    ((row, kept),) = locks.locks.items()
    redis_server.client().delete(slot_key(Item, 1))
    assert in_get(warm_stock)() == 6
    sell()
    item = in_get(lambda: Item.objects.get(pk=1))()
    assert item.stock == 6
    locks.let_go(row)
    wait_until(lambda: not kept.is_taken, "the lock to linger")
    row.keep()
    wait_until(lambda: kept.is_taken, "the lock to be kept again")
    audit()
    item.save()
    assert stock() == 5


def test_the_watchdog_takes_a_lost_lock_again(hot, redis_server):
    redis_server.client().delete(slot_key(Item, 1))
    wait_until(lambda: redis_server.client().hexists(slot_key(Item, 1), "w"), "the lock")


def test_a_statement_that_waited_too_long_is_run_again_in_the_usual_way(hot, monkeypatch):
    monkeypatch.setattr(kept_locks, "STATEMENT_SECONDS", 0)
    assert sell() == 1
    assert stock() == 5


def heat_up(seconds):
    be_patient()
    keep_for_long()
    kept_locks.STATEMENT_SECONDS = seconds
    heat()


@pytest.mark.parametrize(("seconds", "left"), [(0.1, 7), (600, 6)], ids=["limited", "with no limit it would"])
def test_a_dead_writers_statement_that_waited_too_long_does_not_commit(items, spawn, seconds, left):
    writer = spawn()
    hold_lock()
    writer.call(heat_up, seconds)
    hold_lock()
    kill_while_blocked(writer, sell)
    assert stock() == left
