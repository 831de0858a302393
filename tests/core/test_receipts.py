"""A miss by primary key sends its store, and leaves Redis's reply for later."""

import threading
from unittest import mock

import pytest

from cacheguard.core.client.node import Wire
from cacheguard.core.clock import monotonic
from cacheguard.core.runtime.receipts import Receipts
from cacheguard.reads.routing import locate
from tests.app.models import Item
from tests.core.support import after_each_select, outcome, set_stock, stock, subscribe, warm
from tests.helpers import PATIENT, redis_trips, runtime
from tools.servers import wait_until

pytestmark = pytest.mark.usefixtures("long_trust", "long_lease")


@pytest.fixture
def unread(configure, pk):
    """The key of a row that is not cached, in a process that has made its first calls."""
    configure(PATIENT)
    warm(pk)
    return Item.objects.create(stock=5).pk


@pytest.fixture
def without_watchdog():
    collect, caller = Receipts.collect, threading.get_ident()

    def collect_only_here(receipts):
        if threading.get_ident() == caller:
            collect(receipts)

    with mock.patch.object(Receipts, "collect", collect_only_here):
        yield


def entry_of(pk):
    return runtime().local.entries.get((locate(Item, None, {})[0].rows, str(pk)))


def test_a_miss_waits_for_redis_once_and_its_row_is_then_in_memory(without_watchdog, unread):
    replies, receive, caller = [], Wire.receive, threading.get_ident()

    def note(wire):
        if threading.get_ident() == caller:
            replies.append(len(sent))
        return receive(wire)

    with redis_trips() as sent, mock.patch.object(Wire, "receive", note):
        assert outcome(unread) == (5, "database", "miss")
    assert len(sent) > max(replies)
    with redis_trips() as sent:
        assert (outcome(unread), sent) == ((5, "memory", ""), [])


def test_the_watchdog_reads_a_reply_that_no_caller_needs(unread):
    stock(unread)
    wait_until(lambda: entry_of(unread), "the row to be kept")
    assert not runtime().receipts.waiting


def test_many_misses_leave_one_reply_unread(without_watchdog, unread):
    for missing in range(unread, unread + 5):
        list(Item.objects.filter(pk=missing))
    assert len(runtime().receipts.waiting) == 1


@pytest.mark.parametrize("writer", ["this process", "another"])
def test_a_row_that_is_written_before_the_reply_is_read_is_not_kept(without_watchdog, unread, peer, writer):
    other = peer()
    other.call(subscribe)
    subscribe()
    stock(unread)
    assert runtime().receipts.waiting
    if writer == "another":
        other.call(set_stock, unread, 6)
    else:
        set_stock(unread, 6)
    runtime().receipts.collect()
    assert (entry_of(unread), stock(unread)) == (None, 6)


def test_a_row_that_is_kept_late_counts_as_held_since_its_store(without_watchdog, unread):
    """Otherwise a write that found no holder meanwhile, after an eviction, would not count as missed."""
    stock(unread)
    returned = monotonic()
    runtime().receipts.collect()
    assert entry_of(unread).created < returned


def test_a_store_that_finds_its_script_flushed_is_sent_again(without_watchdog, unread, client):
    with after_each_select(client.script_flush):
        stock(unread)
    assert outcome(unread) == (5, "memory", "")
    assert not runtime().breaker.changed


def test_a_reply_that_never_comes_costs_no_read_its_answer(without_watchdog, unread, client):
    with after_each_select(lambda: client.client_pause(60_000, all=False)):
        assert stock(unread) == 5
    client.client_kill_filter(_type="normal", skipme=True)
    client.client_unpause()
    assert stock(unread) == 5
    assert runtime().breaker.changed
