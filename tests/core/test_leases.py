"""A row is in memory only under a read lease, and writers wait for leases."""

import os
from time import monotonic
from unittest import mock

import pytest
from django.db import connection, connections

from cacheguard.core.local.tier import LocalEntry, LocalTier
from cacheguard.orm.reads.routing import locate
from tests.app.models import Item
from tests.core.support import deafen, hold, leases, outcome, seconds, set_stock, stock, stretch_lease, warm
from tests.helpers import runtime, slot_key
from tests.processes import pause
from tools.servers import wait_until

pytestmark = pytest.mark.usefixtures("long_trust")
once = pytest.mark.once


def rewrite_table(pk, value):
    with connection.cursor() as cursor:
        cursor.execute("UPDATE app_item SET stock = %s", [value])


def lease_waits():
    return runtime().stats.counts["app.Item", "lease_wait"]


@pytest.mark.parametrize("write", [set_stock, rewrite_table])
def test_a_write_in_another_process_ends_the_copy_in_memory(peer, pk, write):
    writer = peer()
    for value in range(2, 5):
        hold(pk)
        writer.call(write, pk, value)
        assert stock(pk) == value


@once
def test_a_holder_that_hears_of_a_write_gives_its_lease_back(peer, pk, client):
    holder, key = peer(), slot_key(Item, pk)
    holder.call(hold, pk)
    stretch_lease(client, key)
    assert seconds(lambda: set_stock(pk, 2)) < 10


@once
def test_a_subscription_that_dies_silently_costs_no_stale_read(peer, pk):
    writer = peer()
    writer.call(warm, pk)
    warm(pk)
    deafen()
    hold(pk)
    writer.call(set_stock, pk, 2)
    assert stock(pk) == 2


@once
def test_a_listener_that_hears_nothing_subscribes_again(pk, client):
    def subscribers():
        stock(pk)
        return {each["id"] for each in client.client_list("pubsub")}

    hold(pk)
    first = subscribers()
    with mock.patch.object(runtime().listener, "_hear", lambda connection: connection.read_response()):
        wait_until(lambda: subscribers() - first, "a new subscription")
    hold(pk)


def write_and_pause_in_the_wait(pk, value):
    slots = runtime().slots
    still_leased = slots.still_leased
    with mock.patch.object(slots, "still_leased", lambda names: pause("waiting") or still_leased(names)):
        set_stock(pk, value)


def test_a_second_writer_waits_for_a_lease_that_the_first_revoked(peer, pk, client):
    (first, second), key = peer(2), slot_key(Item, pk)
    warm(pk)
    deafen()
    hold(pk)
    stretch_lease(client, key)
    first.start(write_and_pause_in_the_wait, pk, 2)
    first.wait_at("waiting")
    first.kill()
    second.start(write_and_pause_in_the_wait, pk, 3)
    second.wait_at("waiting")
    assert Item.objects.uncached().get(pk=pk).stock == 1
    runtime().local.clear()
    client.hdel(key, *leases(client, key))
    second.resume()
    second.result()
    assert stock(pk) == 3


@once
def test_a_frozen_holder_delays_a_writer_by_its_lease_and_wakes_to_the_new_row(peer, pk):
    holder = peer()
    holder.call(warm, pk)
    holder.call(deafen)
    holder.call(hold, pk)
    holder.freeze()
    assert seconds(lambda: set_stock(pk, 2)) < 2
    holder.thaw()
    assert holder.call(stock, pk) == 2


@once
def test_a_dead_holder_delays_a_writer_by_its_lease(peer, pk):
    holder = peer()
    holder.call(hold, pk)
    holder.kill()
    assert seconds(lambda: set_stock(pk, 2)) < 2
    assert stock(pk) == 2


@once
def test_a_process_that_exits_gives_its_leases_back(peer, pk, client):
    holder, key = peer(), slot_key(Item, pk)
    holder.call(hold, pk)
    assert leases(client, key)
    assert holder.exit() == 0
    assert leases(client, key) == []


@once
def test_a_writer_does_not_wait_for_its_own_lease(pk):
    warm(pk)
    deafen()
    hold(pk)
    set_stock(pk, 2)
    assert (stock(pk), lease_waits()) == (2, 0)


@once
def test_a_revocation_that_overtakes_its_grant_leaves_no_copy(peer, pk):
    writer = peer()
    writer.call(warm, pk)
    hold(pk)
    runtime().local.drop((locate(Item, None, {})[0].rows, str(pk)))
    read = runtime().slots.read

    def delayed(*args):
        replies = read(*args)
        writer.call(set_stock, pk, 2)
        return replies

    with mock.patch.object(runtime().slots, "read", delayed):
        assert stock(pk) == 1
    assert stock(pk) == 2


@once
def test_a_read_that_began_during_a_revocation_leaves_no_copy():
    """It may have seen the generation's copy, which readers look at without the lock."""
    local, asked = LocalTier(10, 10**6), []
    local.keep((None, "table"), LocalEntry("1", b"a", ("table",)), monotonic(), monotonic() + 1)
    remove = local._remove
    with mock.patch.object(local, "_remove", lambda key: (asked.append(monotonic()), remove(key))):
        local.revoke(["table"])
    assert local.keep((None, "row"), LocalEntry((1,), b"b", ("row", "table")), asked[0], asked[0] + 1) is None


@once
def test_giving_back_an_old_lease_does_not_cancel_a_newer_one(pk, client):
    key = slot_key(Item, pk)
    name = key.decode().removeprefix(runtime().link.prefix)

    def lease():
        runtime().local.clear()
        hold(pk)
        return client.hget(key, *leases(client, key)).split()[0].decode()

    old, new = lease(), lease()
    runtime().slots.give_back({name: old})
    assert leases(client, key)
    runtime().slots.give_back({name: new})
    assert leases(client, key) == []


@once
def test_a_short_lease_on_one_variant_does_not_shorten_the_lease_on_another(pk, client):
    hold(pk)
    key = slot_key(Item, pk)
    (lease,), (meta,) = leases(client, key), [each for each in client.hkeys(key) if each.startswith(b"m")]
    far = client.time()[0] * 1000 + 20_000
    client.hset(key, lease, b"other %d" % far)
    fill, expiry, _, stamp = client.hget(key, meta).split()
    client.hset(key, meta, b"%s %s %d %s" % (fill, expiry, far, stamp))
    runtime().local.clear()
    hold(pk)
    assert int(client.hget(key, lease).split()[1]) == far


@once
def test_a_constantly_written_row_earns_no_lease(peer, pk):
    reader = peer()
    reader.call(hold, Item.objects.create().pk)
    for value in range(20):
        set_stock(pk, value)
        assert [reader.call(stock, pk) for _ in range(4)] == [value] * 4
    assert lease_waits() == 0


@once
def test_no_lease_is_asked_for_while_the_listener_does_not_run(pk, client):
    runtime().listener.loop.stop()
    warm(pk)
    assert {outcome(pk)[1] for _ in range(30)} == {"redis"}
    assert leases(client, slot_key(Item, pk)) == []


def fork_and_write(pk):
    """Returns the forked child's status, and what this process reads after that child's write."""
    hold(pk)
    parent = runtime()
    connections.close_all()  # as a preloading server must
    with parent.heartbeat._beating:  # SQLite's own mutexes don't survive a fork in the middle of a query
        child = os.fork()
    if not child:
        try:
            assert runtime().slots.channel != parent.slots.channel
            assert outcome(pk)[1] != "memory"
            hold(pk)
            parent_held = stock(pk)
            set_stock(pk, parent_held + 1)
            os._exit(0)
        finally:
            os._exit(1)
    status, found = os.waitpid(child, 0)[1], stock(pk)
    hold(pk)
    return status, found, runtime().breaker.changed


def test_a_forked_child_has_its_own_leases_and_leaves_its_parents_connections_alone(peer, pk):
    assert peer().call(fork_and_write, pk) == (0, 2, 0)
