"""A row that several processes are updating at once keeps its write lock between writes."""

import threading

import pytest
from django.db import transaction
from django.db.models import F

from cacheguard.core.errors import RedisAway
from cacheguard.core.runtime.write_lock import WriteLock
from cacheguard.models import Record
from cacheguard.reads.routing import locate
from cacheguard.writes import hot_rows
from tests.app.models import Item
from tests.helpers import be_patient, runtime, slot_key
from tests.writes.support import SERVING, elsewhere, is_cached, round_trips, run, stock, warm_stock
from tools.servers import wait_until

pytestmark = [*SERVING, pytest.mark.databases("postgresql")]

WAITING = """
    SELECT pid FROM pg_stat_activity
    WHERE wait_event_type = 'Lock' AND clock_timestamp() - query_start > '0.2 s'
"""


def sell():
    return Item.objects.filter(pk=1, stock__gt=0).update(stock=F("stock") - 1)


def stop_the_clock(patch=None):
    """Locks are kept, and streaks remembered, until the event is set."""
    patch, over = patch or pytest.MonkeyPatch(), threading.Event()
    patch.setattr(hot_rows, "sleep", lambda seconds: over.wait(60))
    patch.setattr(hot_rows, "KEEP", 60)
    patch.setattr(hot_rows, "MEMORY", 60)
    hot_rows.hot_rows.cache_clear()
    return over


def end_keeping(over):
    over.set()
    for thread in threading.enumerate():
        if thread.name == "cacheguard-kept-lock":
            thread.join()


@pytest.fixture
def over(items, monkeypatch):
    event = stop_the_clock(monkeypatch)
    yield event
    end_keeping(event)


def hold_lock(held=[]):  # noqa: B006
    """Lock item 1 as a rival writer does, or release that lock."""
    if held:
        held.pop().release()
        return
    held.append(runtime().write_lock([locate(Item, None, {})[0].rows.prefix + "1"]))
    held[0].acquire()


@pytest.fixture
def hot(over, spawn):
    """This process keeps the lock of item 1, which has 6 left, and nobody else has one."""
    rival = spawn()
    rival.call(be_patient)
    rival.call(hold_lock)
    for _ in range(4):
        sell()
    rival.call(hold_lock)


@pytest.mark.psycopg3
def test_a_process_that_is_alone_keeps_no_lock(over):
    assert [round_trips(sell) for _ in range(6)][1:] == [(2, 2)] * 5
    assert warm_stock() == 4


@pytest.mark.psycopg3
def test_under_a_kept_lock_a_sale_commits_by_itself_and_every_read_is_fresh(hot, over):
    for left in (5, 4, 3, 2, 1, 0):
        assert round_trips(sell) == (1, 1)
        assert elsewhere(stock) == stock() == left
    assert round_trips(sell) == (1, 0)
    assert not is_cached(Item, 1)
    assert is_cached(Item, 2)
    assert not Record.objects.exists()
    end_keeping(over)
    assert warm_stock() == 0
    sell()  # it meets no rival now, so the lock that it keeps is the last
    end_keeping(over)
    assert round_trips(sell) == (2, 0)


def test_a_sale_shows_at_once_although_redis_has_lost_the_kept_lock(hot, redis_server):
    redis_server.client().delete(slot_key(Item, 1))
    assert warm_stock() == 6
    sell()
    assert elsewhere(stock) == 5


def test_a_sale_that_redis_cannot_be_told_of_leaves_a_record(hot, monkeypatch):
    def away(lock):
        raise RedisAway

    with monkeypatch.context() as patch:
        patch.setattr(WriteLock, "confirm", away)
        assert sell() == 1
    assert Record.objects.count() == 1
    assert stock() == 5


def test_a_statement_that_waited_too_long_is_run_again_in_the_usual_way(hot, monkeypatch):
    monkeypatch.setattr(hot_rows, "STATEMENT_SECONDS", 0)
    assert sell() == 1
    assert stock() == 5


def heat_up(seconds):
    be_patient()
    stop_the_clock()
    hot_rows.STATEMENT_SECONDS = seconds
    for _ in range(3):
        sell()


@pytest.mark.parametrize(("seconds", "left"), [(0.1, 7), (600, 6)], ids=["limited", "with no limit it would"])
def test_a_dead_writers_statement_that_waited_too_long_does_not_commit(items, spawn, seconds, left):
    writer = spawn()
    hold_lock()
    writer.call(heat_up, seconds)
    hold_lock()
    with transaction.atomic():
        Item.objects.select_for_update().get(pk=1)
        writer.start(sell)
        wait_until(lambda: elsewhere(lambda: run(WAITING)), "the statement to wait")
        ((pid,),) = elsewhere(lambda: run(WAITING))
        writer.kill()
    wait_until(lambda: not run("SELECT 1 FROM pg_stat_activity WHERE pid = %s", [pid]), "its session to end")
    assert stock() == left
