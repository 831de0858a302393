import threading
from functools import partial

import pytest
from django.db import connection, transaction
from django.db.backends.signals import connection_created
from django.db.models import F

from cacheguard import StaleInstanceError, Unavailable, is_stale
from cacheguard.core.clock import monotonic
from cacheguard.core.hotkeys import pins
from cacheguard.core.threads import Workers
from cacheguard.databases.base.connections import execute_untracked
from cacheguard.reads.routing import locate
from cacheguard.reads.rows import Index
from tests.app.models import Book, Item, Stocking, Tag
from tests.core.support import after_each_select, holders, in_thread, outcome, set_stock, stock, warm
from tests.helpers import cached, keep_in_memory, runtime, slot_key
from tests.hot.support import age, forget_reads, hot_pks, make_hot, write_unseen
from tests.processes import pause
from tools.servers import wait_until

DAY = 86400
once = pytest.mark.once


@once
def test_a_seldom_read_row_has_the_short_expiry_until_it_passes_the_threshold(configure, pk, client):
    configure(cold_expiry=600, hot_after=3, local=False)
    ttls = []
    for _ in range(4):
        stock(pk)
        ttls.append(client.ttl(slot_key(Item, pk)))
    assert all(590 <= ttl <= 700 for ttl in ttls[:3])
    assert ttls[3] >= DAY - 10


# Logical expiry


def hold_refreshes():
    """Make each background load in this process wait for `release`, and note its connections."""
    load, state = Index.load, runtime()
    state.release, state.loads, state.connections = threading.Event(), [], []

    def slow_load(index, idents, stamp):
        if threading.current_thread() is not threading.main_thread():
            state.loads.append(idents)
            state.release.wait(30)
        return load(index, idents, stamp)

    def note(connection, **_):
        if "worker" in threading.current_thread().name:
            state.connections.append(connection)

    Index.load = slow_load
    connection_created.connect(note, weak=False)


def release_refreshes():
    state = runtime()
    state.release.set()
    wait_until(lambda: state.workers.is_idle, "the refreshes to end")
    wait_until(lambda: not any(each.connection for each in state.connections), "the workers to disconnect")
    return len(state.loads), [each.connection for each in state.connections]


def test_a_row_past_its_logical_expiry_is_served_while_one_worker_in_the_fleet_rebuilds_it(
    configure, pk, client, peer
):
    configure(local=False)
    readers = peer(2)
    for reader in readers:
        reader.call(warm, pk)
        reader.call(hold_refreshes)
    write_unseen(pk, 2)
    age(client, slot_key(Item, pk))

    assert [reader.call(outcome, pk) for reader in readers * 3] == [(1, "redis", "")] * 6

    assert [reader.call(release_refreshes) for reader in readers] == [(1, [None]), (0, [])]
    assert readers[1].call(outcome, pk) == (2, "redis", "")


def connections_to_refresh(pks):
    Workers.IDLE_AFTER = 600
    hold_refreshes()
    runtime().release.set()
    for pk in pks:
        wait_until(lambda pk=pk: stock(pk) == 2, "the refresh")
    return len(runtime().loads), len(runtime().connections)


@once
def test_refreshes_that_follow_each_other_share_their_database_connections(configure, client, peer):
    configure(local=False)
    pks, reader = [item.pk for item in Item.objects.bulk_create(Item() for _ in range(20))], peer()
    for pk in pks:
        reader.call(warm, pk)
    for pk in pks:
        write_unseen(pk, 2)
        age(client, slot_key(Item, pk))
    refreshes, connections = reader.call(connections_to_refresh, pks)
    assert (refreshes, connections <= Workers.THREADS) == (20, True)


@once
def test_a_write_beats_a_refresh_that_began_before_it(configure, pk, client):
    configure(local=False)
    warm(pk)
    age(client, slot_key(Item, pk))
    with after_each_select(lambda: in_thread(set_stock, pk, 2).result()):
        stock(pk)
    assert stock(pk) == 2


@once
def test_reads_do_not_slide_the_logical_expiry(configure, pk):
    configure(refresh_after=0.3)
    stock(pk)
    write_unseen(pk, 2)
    wait_until(lambda: stock(pk) == 2, "the unseen write to heal")


@once
def test_the_pool_of_workers_has_a_bounded_backlog():
    workers, release = Workers(), threading.Event()
    try:
        accepted = [workers.submit(release.wait) for _ in range(Workers.BACKLOG + 1)]
    finally:
        release.set()
        workers.stop()
    assert accepted == [True] * Workers.BACKLOG + [False]


# Pins


def pin(pk):
    return Item.objects.filter(pk=pk).pin()


def pinned():
    return {(each.by, int(each.pk)) for each in runtime().pins.all()}


def stored_stocks(client, key):
    """Without reading through the cache, which would fill the slot."""
    decode = partial(locate(Item, None, {})[0].rows.unpack, key.decode().rpartition(":")[2])
    column = Item._meta.concrete_fields.index(Item._meta.get_field("stock"))
    return [decode(value)[column] for field, value in client.hgetall(key).items() if field.startswith(b"v")]


@once
def test_a_pinned_row_outlives_its_expiry_and_is_refreshed_with_no_reader(configure, pk, client, peer):
    configure(expiry=0.05, expiry_jitter=0, pin_refresh=0.1)
    key, child = slot_key(Item, pk), peer()
    assert child.call(pin, pk) == 1
    wait_until(lambda: stored_stocks(client, key) == [1], "the first refresh")
    assert client.pttl(key) > 1000

    write_unseen(pk, 2)
    wait_until(lambda: stored_stocks(client, key) == [2], "the scheduled refresh")
    assert cached(lambda: stock(pk)) == 2


def make_hot_and_stop(pk):
    make_hot(pk)
    with runtime().heartbeat._beating:  # reads that were reported late would make it hot again
        runtime().heat.turn(runtime().local.sweep())


@once
def test_a_hot_row_is_pinned_until_it_cools(configure, pk, client, peer):
    configure(pin_hot=True)
    child, by_hand = peer(), Item.objects.create().pk
    runtime().heartbeat.loop.stop()  # or this process may hear first that the row cooled, and unpin it
    child.call(pin, by_hand)
    child.call(make_hot_and_stop, pk)
    wait_until(lambda: ("heat", pk) in pinned(), "the pin")

    wait_until(lambda: forget_reads(client) or pinned() == {("hand", by_hand)}, "the pin to go")
    assert pk not in child.call(hot_pks)


@once
def test_unpin_removes_only_the_chosen_rows(configure):
    first, second = (Item.objects.create(stock=number).pk for number in (1, 2))
    assert Item.objects.pin() == 2
    assert Item.objects.filter(stock=1).unpin() == 1
    assert pinned() == {("hand", second)}
    Item.objects.filter(pk=second).delete()
    assert Item.objects.unpin() == 1
    assert Item.objects.filter(pk=first).unpin() == 0


@once
def test_too_many_pins_are_refused_whole(configure):
    Item.objects.bulk_create(Item() for _ in range(pins.MAX_PINS + 1))
    with pytest.raises(ValueError, match="At most 1000 rows can be pinned"):
        Item.objects.pin()
    assert pinned() == set()


# max_stale


def keep_stale(pk):
    wait_until(lambda: outcome(pk)[2] == "max_stale", "a read under max_stale")


@once
def test_under_max_stale_a_writer_waits_for_nobody_and_readers_lag_that_long_at_most(configure, pk, client):
    configure(max_stale=1.5)
    keep_stale(pk)
    assert holders(client, slot_key(Item, pk)) == []
    set_stock(pk, 2)
    committed = monotonic()

    def has_caught_up():
        late = monotonic() > committed + 1.5
        assert stock(pk) == 2 or not late
        return late

    wait_until(has_caught_up, "max_stale to pass")


@once
def test_under_max_stale_a_row_is_served_through_its_writes(configure, pk):
    configure(max_stale=600)
    keep_stale(pk)
    set_stock(pk, 2)
    assert cached(lambda: stock(pk)) == 1
    assert cached(lambda: Item.objects.filter(pk=pk).get().stock) == 1
    assert Item.objects.uncached().get(pk=pk).stock == 2


@once
def test_an_instance_under_max_stale_refuses_to_write_old_values_back(configure, pk):
    configure(max_stale=600)
    keep_stale(pk)
    set_stock(pk, 2)
    item = Item.objects.get(pk=pk)
    item.name = "renamed"
    assert is_stale(item)
    with pytest.raises(StaleInstanceError, match="stock"):
        item.save()

    item.stock = F("stock") + 1
    item.save(update_fields=["name", "stock"])
    item.refresh_from_db()
    item.save()
    assert (item.name, item.stock, is_stale(item)) == ("renamed", 3, False)


@pytest.mark.databases("postgresql", "mariadb")
def test_a_transaction_reads_fresh_under_max_stale(configure, pk):
    configure(max_stale=600)
    keep_stale(pk)
    set_stock(pk, 2)
    with transaction.atomic():
        item = Item.objects.get(pk=pk)
        assert (item.stock, is_stale(item)) == (2, False)


# Warming


def test_warm_fills_in_batches_with_random_expiries(configure, client):
    pks = [item.pk for item in Item.objects.bulk_create(Item(stock=n % 2) for n in range(1200))]
    batches = []
    assert Item.objects.filter(stock=1).order_by("-name").warm(batches.append) == 600
    assert batches == [500, 100]

    assert len(cached(lambda: Item.objects.in_bulk(pks[1::2]))) == 600
    assert outcome(pks[0])[1] == "database"
    Item.objects.warm()
    ttls = [client.ttl(slot_key(Item, pk)) for pk in pks[2::2]]
    assert DAY - 60 < min(ttls) < DAY + 3600 < DAY + 3 * 3600 < max(ttls) <= DAY + 4 * 3600


def test_warm_takes_slices_joins_and_any_primary_key(configure):
    book = Book.objects.create()
    book.tags.add(*Tag.objects.bulk_create([Tag("a"), Tag("b")]))
    Stocking.objects.bulk_create(Stocking(store=n // 7, sku=n % 7) for n in range(501))
    assert Stocking.objects.warm() == 501
    assert Tag.objects.order_by("-name")[:1].warm() == 1
    assert Book.objects.filter(tags__name__in=["a", "b"]).warm() == 1
    cached(lambda: (Stocking.objects.get(pk=(71, 3)), Tag.objects.get(pk="b"), Book.objects.get(pk=book.pk)))


def slow_warm():
    selects = []
    with after_each_select(lambda: selects.append(1) or (len(selects) == 2 and pause("loaded"))):
        return Item.objects.warm()


@pytest.mark.databases("postgresql", "mariadb")
def test_warm_stores_no_row_that_a_write_overtook(pk, peer):
    other, warmer = Item.objects.create().pk, peer()
    warmer.start(slow_warm)
    warmer.wait_at("loaded")
    set_stock(pk, 2)
    warmer.resume()
    assert warmer.result() == 1
    assert outcome(pk)[:2] == (2, "database")
    cached(lambda: stock(other))


@once
def test_warm_says_why_it_cannot(pk, redis):
    with transaction.atomic(), pytest.raises(Unavailable, match="snapshot transaction"):
        Item.objects.warm()
    redis.kill()
    with pytest.raises(Unavailable, match="redis away"):
        Item.objects.warm()


# Invalidating by hand


def test_invalidate_by_key_heals_that_row_alone(pk):
    other = Item.objects.create().pk
    warm(other)
    keep_in_memory(lambda: stock(pk))
    write_unseen(pk, 2)
    Item.objects.filter(pk=pk).invalidate()
    assert stock(pk) == 2
    cached(lambda: stock(other))


@pytest.mark.parametrize("chosen", [lambda pk: {}, lambda pk: {"stock": 1}, lambda pk: {"pk": pk}])
def test_invalidate_reaches_rows_and_results_that_no_longer_match(configure, chosen):
    book = Book.objects.create(stock=1)
    assert list(Book.objects.filter(stock=1)) == [book]
    execute_untracked(connection, "DELETE FROM app_book")

    Book.objects.filter(**chosen(book.pk)).invalidate()

    assert list(Book.objects.filter(stock=1)) == list(Book.objects.filter(pk=book.pk)) == []
