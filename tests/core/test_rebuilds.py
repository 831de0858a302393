"""One rebuild, and no old row stored over a newer write."""

import random
import threading
from unittest import mock

import pytest
from django.db import DataError, connection
from redis import Redis

from cacheguard.core import threads as threading_parts
from cacheguard.core.clock import monotonic
from cacheguard.core.read import redis_read
from cacheguard.core.slots.commands import Slots
from cacheguard.reads.routing import locate
from tests.app.models import Item
from tests.core.support import (
    SlowReader,
    after_each_select,
    assert_heals,
    in_thread,
    lasting_keys,
    outcome,
    reads_items,
    seconds,
    set_stock,
    slow_stock,
    stock,
    subscribe,
    warm,
)
from tests.helpers import PATIENT, cached, queries, runtime, slot_key
from tools.servers import wait_until

pytestmark = pytest.mark.usefixtures("long_trust")
once = pytest.mark.once


def listen(pk):
    warm(pk)
    subscribe()


def stampede(url, pk, threads, callers):
    """The query ends only when all other callers wait for it, and none of them looks again unless woken."""
    client, wait = Redis.from_url(url), runtime().fill_notifier.wait

    def counted_wait(*args):
        client.sadd("waiting", f"{runtime().pid} {threading.get_ident()}")
        wait(*args)

    def await_the_others():
        wait_until(lambda: client.scard("waiting") == callers - 1, "the other callers", timeout=20)

    def read():
        with queries() as seen, after_each_select(await_the_others):
            return stock(pk), sum(map(reads_items, seen))

    with (
        mock.patch.object(runtime().fill_notifier, "wait", counted_wait),
        mock.patch.object(threading_parts, "POLL", 60),
    ):
        return [future.result(25) for future in [in_thread(read) for _ in range(threads)]]


def test_64_callers_in_4_processes_cause_one_query_and_are_all_woken(configure, peer, redis, pk):
    configure(PATIENT, wait=60)
    children, other = peer(4), Item.objects.create().pk
    for child in children:
        child.call(listen, other)
    for child in children:
        child.start(stampede, redis.url, pk, threads=16, callers=64)
    results = [result for child in children for result in child.result()]
    assert [found for found, _ in results] == [1] * 64
    assert sum(count for _, count in results) == 1


def test_a_reader_that_holds_the_old_row_cannot_store_it_over_a_write(peer, pk):
    reader = peer()
    reader.call(warm, Item.objects.create().pk)
    reader.start(slow_stock, pk)
    reader.wait_at("selected")
    set_stock(pk, 2)
    reader.resume()
    assert reader.result() == 1
    assert outcome(pk) == (2, "database", "miss")


@once
def test_a_reader_that_holds_the_old_row_cannot_store_it_over_a_table_invalidation(pk):
    reader = SlowReader(pk).started()
    with connection.cursor() as cursor:
        cursor.execute("UPDATE app_item SET stock = 2")
    assert reader.finish() == 1
    assert stock(pk) == 2


@once
def test_a_reader_that_found_no_row_cannot_hide_one_that_was_created_meanwhile(configure):
    reader = SlowReader(7).started()
    Item.objects.create(pk=7, stock=2)
    with pytest.raises(Item.DoesNotExist):
        reader.finish()
    assert stock(7) == 2


@once
def test_a_waiter_waits_three_seconds_at_most_and_stores_nothing(pk, client):
    reader = SlowReader(pk).started()
    assert seconds(lambda: stock(pk)) < 3.5
    assert outcome(pk) == (1, "database", "slow rebuild")
    assert not [field for field in client.hkeys(slot_key(Item, pk)) if field.startswith(b"v")]
    assert reader.finish() == 1
    assert cached(lambda: stock(pk)) == 1


@once
def test_a_rebuild_that_outlasts_its_token_gets_its_value_and_leaves_the_next_token_alone(pk, client):
    late, key = SlowReader(pk).started(), slot_key(Item, pk)
    (field,) = (each for each in client.hkeys(key) if each.startswith(b"t"))
    token, _, identity = client.hget(key, field).split()
    client.hset(key, field, b" ".join([token, b"0", identity]))
    successor = SlowReader(pk).started()
    held = client.hgetall(key)
    assert late.finish() == 1
    assert client.hgetall(key) == held
    assert successor.finish() == 1
    assert cached(lambda: stock(pk)) == 1


@once
def test_others_go_on_when_the_rebuilder_is_killed_and_every_key_expires(configure, peer, pk, client):
    configure(wait=0.1)
    reader = peer()
    reader.call(warm, Item.objects.create().pk)
    reader.start(slow_stock, pk)
    reader.wait_at("selected")
    reader.kill()
    assert outcome(pk) == (1, "database", "slow rebuild")
    assert 0 < client.pttl(slot_key(Item, pk)) <= 10_100
    assert lasting_keys(client) == []


@once
def test_a_rebuild_that_fails_hands_its_token_on_at_once(pk):
    with pytest.raises(DataError), after_each_select(mock.Mock(side_effect=DataError)):
        stock(pk)
    assert outcome(pk) == (1, "database", "miss")


@once
def test_a_waiter_stops_queueing_behind_fills_that_store_nothing(configure, pk, client):
    configure(wait=20)
    reader, key = SlowReader(pk).started(), slot_key(Item, pk)
    (field,) = (each for each in client.hkeys(key) if each.startswith(b"t"))
    first = client.hget(key, field)

    def let_another_take_the_token(*_):
        client.hset(key, field, b"%d" % wait.call_count + first)

    with mock.patch.object(runtime().fill_notifier, "wait", side_effect=let_another_take_the_token) as wait:
        assert outcome(pk) == (1, "database", "slow rebuild")
    assert wait.call_count == redis_read.FUTILE_FILLS
    reader.finish()


@once
def test_a_row_past_its_logical_expiry_costs_a_batch_one_query(configure, pk):
    configure(refresh_after=0.001, local=False)
    pks = [pk, Item.objects.create().pk]
    Item.objects.in_bulk(pks)
    asked = monotonic()
    wait_until(lambda: monotonic() > asked + 0.01, "the logical expiry")
    with queries() as seen:
        assert len(Item.objects.in_bulk(pks)) == 2
    assert len(seen) == 1


@once
def test_a_batch_never_mixes_rows_from_before_and_after_a_write(configure, pk):
    cold = Item.objects.create(stock=1).pk
    warm(pk)
    writes = [lambda: Item.objects.filter(pk__in=[pk, cold]).update(stock=2)]

    def write_first(execute, *statement):
        while writes:
            in_thread(writes.pop()).result(30)
        return execute(*statement)

    with connection.execute_wrapper(write_first):
        assert [item.stock for item in Item.objects.in_bulk([pk, cold]).values()] == [2, 2]


@once
@pytest.mark.parametrize("damage", ["value", "meta", "type"])
def test_a_slot_that_does_not_decode_is_a_miss_and_is_rebuilt(configure, pk, client, damage):
    configure(local=False)
    warm(pk)
    key = slot_key(Item, pk)
    if damage == "type":
        client.set(key, "text")
    else:
        (field,) = (each for each in client.hkeys(key) if each.startswith(damage[0].encode()))
        client.hset(key, field, b"\xc1 nonsense")
    assert outcome(pk) == (1, "database", "miss")
    assert_heals(pk, 1)


@once
def test_random_expiry_leaves_a_projects_seeded_sequence_alone(pk):
    before = random.getstate()
    warm(pk)
    assert random.getstate() == before


@once
def test_a_miss_and_a_hit_each_read_their_slot_once(configure, pk):
    configure(local=False)
    warm(Item.objects.create().pk)
    with mock.patch.object(Slots, "read", autospec=True, side_effect=Slots.read) as read:
        assert [outcome(pk), outcome(pk)] == [(1, "database", "miss"), (1, "redis", "")]
    assert read.call_count == 2


@once
def test_a_locked_table_is_asked_for_once(configure, pk):
    configure(local=False)
    warm(pk)
    runtime().log.lock(locate(Item, None, {})[0].rows.generations, "writer")
    with mock.patch.object(Slots, "read", autospec=True, side_effect=Slots.read) as read:
        assert outcome(pk) == (1, "database", "write lock")
    assert read.call_count == 1
