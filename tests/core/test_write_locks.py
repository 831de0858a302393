"""The lock that is held across COMMIT."""

from time import monotonic
from unittest import mock

import pytest
from django.db import transaction
from msgspec import msgpack

from cacheguard.core.runtime import write_lock
from tests.app.models import Item
from tests.core.support import (
    assert_fresh_in_time,
    assert_heals,
    deafen,
    hold,
    lasting_keys,
    outcome,
    run_out_locks,
    set_stock,
    slow_write,
    stock,
    subscribe,
    warm,
)
from tests.helpers import cached, runtime, slot_key
from tests.processes import pause
from tools.servers import wait_until

pytestmark = pytest.mark.usefixtures("long_trust")
once = pytest.mark.once


def test_no_read_is_stale_when_the_writer_is_killed_right_after_commit(peer, pk, client):
    writer = peer()
    hold(pk)
    writer.start(slow_write, pk, 2, "locked", "committed")
    writer.wait_at("locked")
    assert outcome(pk) == (1, "database", "write lock")
    writer.resume()
    writer.wait_at("committed")
    writer.kill()
    assert outcome(pk) == (2, "database", "write lock")
    assert lasting_keys(client) == []
    run_out_locks(client, slot_key(Item, pk))
    assert_heals(pk, 2)


def write_and_roll_back(pk):
    with transaction.atomic():
        set_stock(pk, 2)
        seen = stock(pk)
        pause("written")
        transaction.set_rollback(True)
    return seen, stock(pk)


def test_a_write_that_is_rolled_back_is_seen_by_its_writer_alone(peer, pk):
    writer = peer()
    writer.start(write_and_roll_back, pk)
    writer.wait_at("written")
    assert_heals(pk, 1)
    writer.resume()
    assert writer.result() == (2, 1)
    assert cached(lambda: stock(pk)) == 1


def write_without_watchdog(pk, *points):
    with mock.patch.object(write_lock, "EXTEND_AFTER", 60):
        slow_write(pk, 2, *points)


@once
def test_a_writer_that_stands_still_keeps_its_lock_for_as_long_as_it_is_connected(peer, pk, client):
    writer = peer()
    writer.call(subscribe)
    writer.start(write_without_watchdog, pk, "locked", "committed")
    writer.wait_at("locked")
    writer.freeze()
    run_out_locks(client, slot_key(Item, pk))
    assert stock(pk) == 1
    writer.thaw()
    writer.resume()
    writer.wait_at("committed")
    assert outcome(pk) == (2, "database", "write lock")
    writer.kill()
    assert_heals(pk, 2)


@once
def test_a_lock_from_before_a_failover_runs_out_although_its_process_is_connected(pk, client):
    subscribe()
    key = slot_key(Item, pk)
    runtime().log.lock(
        [key.decode().removeprefix(runtime().link.prefix)], runtime().writers.tokens.new(), False
    )
    run_out_locks(client, key)
    assert outcome(pk) == (1, "database", "write lock")
    run_out_locks(client, key, on_another_server=True)
    assert outcome(pk) == (1, "database", "miss")


@once
def test_a_lock_that_a_live_process_has_given_up_runs_out(pk, client, monkeypatch):
    subscribe()
    key = slot_key(Item, pk)
    lock = runtime().write_lock([key.decode().removeprefix(runtime().link.prefix)])
    lock.acquire()
    lock.abandon()
    monkeypatch.setattr(write_lock, "DISOWN_FROM", 0)
    runtime().writers.extend()
    assert outcome(pk) == (1, "database", "write lock")
    run_out_locks(client, key)
    assert outcome(pk) == (1, "database", "miss")


def write_cut_off(pk, *points):
    subscribe()
    runtime().listener.loop.stop()
    wait_until(lambda: not runtime().listener.is_subscribed, "the subscription's end")
    write_without_watchdog(pk, *points)


@once
def test_a_commit_that_outlasts_its_lock_leaves_the_old_row_for_a_second_only(peer, pk, client):
    writer = peer()
    writer.start(write_cut_off, pk, "locked", "committed")
    writer.wait_at("locked")
    run_out_locks(client, slot_key(Item, pk))
    hold(pk)
    writer.resume()
    writer.wait_at("committed")
    committed = monotonic()
    writer.kill()
    assert_fresh_in_time(pk, 2, committed)


@once
def test_a_writer_whose_lock_was_lost_returns_only_when_nobody_has_the_old_row(peer, pk, client):
    writer = peer()
    writer.start(write_without_watchdog, pk, "locked")
    writer.wait_at("locked")
    client.delete(slot_key(Item, pk))
    warm(pk)
    deafen()
    hold(pk)
    writer.resume()
    writer.result()
    assert stock(pk) == 2


def write_with_eager_watchdog(pk):
    with mock.patch.object(write_lock, "EXTEND_AFTER", 0):
        slow_write(pk, 2, "locked")


@once
def test_the_watchdog_extends_the_lock_of_a_slow_commit(peer, pk, client):
    writer, key = peer(), slot_key(Item, pk)
    writer.start(write_with_eager_watchdog, pk)
    writer.wait_at("locked")
    first = client.hget(key, "w")
    wait_until(lambda: client.hget(key, "w") != first, "the extension", timeout=10)
    ((token, deadline),) = msgpack.decode(client.hget(key, "w")).items()
    assert deadline > msgpack.decode(first)[token]
    writer.resume()
    writer.result()
    assert outcome(pk) == (2, "database", "miss")


@once
def test_one_writers_unlock_leaves_anothers_lock(peer, pk):
    writer = peer()
    writer.start(slow_write, pk, 2, "locked")
    writer.wait_at("locked")
    Item.objects.filter(pk=pk).invalidate()
    assert outcome(pk) == (1, "database", "write lock")
    writer.resume()
    writer.result()
    assert_heals(pk, 2)


@once
def test_a_writer_that_stalled_until_its_lock_ran_out_locks_again_before_it_commits(pk, client):
    lock, key = runtime().log.lock, slot_key(Item, pk)
    clock = mock.Mock(return_value=0)

    def stalling_lock(*args):
        revoked = lock(*args)
        if not clock():
            run_out_locks(client, key)
            clock.return_value = 11
        return revoked

    held = runtime().write_lock([key.decode().removeprefix(runtime().link.prefix)])
    with (
        mock.patch.object(write_lock, "monotonic", clock),
        mock.patch.object(runtime().log, "lock", stalling_lock),
    ):
        held.acquire()
    assert outcome(pk) == (1, "database", "write lock")
    (deadline,) = msgpack.decode(client.hget(key, "w")).values()
    assert deadline > 1000 * client.time()[0] + 5000
    held.release()
