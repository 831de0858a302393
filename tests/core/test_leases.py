"""Memory is served only under the process lease, and writers wait for the holders whose lease is live."""

import math
from unittest import mock

import pytest
from django.db import connection
from redis import Connection
from redis import TimeoutError as RedisTimeout

from cacheguard.core.clock import monotonic
from cacheguard.core.local import lease, listener
from cacheguard.core.runtime import heartbeat
from cacheguard.core.runtime.write_lock import WriteLock
from cacheguard.core.slots.log import LOG
from tests.app.models import Item
from tests.core.support import (
    audit,
    deafen,
    hold,
    holders,
    lengthen_lease,
    outcome,
    set_stock,
    stock,
    subscribe,
    warm,
)
from tests.helpers import redis_trips, runtime, slot_key
from tests.processes import pause
from tools.servers import wait_until

pytestmark = pytest.mark.usefixtures("long_trust")
once = pytest.mark.once


def rewrite_table(pk, value):
    with connection.cursor() as cursor:
        cursor.execute("UPDATE app_item SET stock = %s", [value])


def waits_of(write, *args):
    """Make a write, and return the longest that it would have waited for each holder that it woke."""
    waits, wait = [], WriteLock._await_holders

    def note(lock, woken):
        waits.extend(deadline - monotonic() for deadline in woken.values())
        wait(lock, woken)

    subscribe()
    with mock.patch.object(WriteLock, "_await_holders", note):
        write(*args)
    return waits


def let_lease_run_out(client):
    deadline = runtime().link.key(f"{LOG}:leases"), runtime().tokens.channel

    def is_over():
        seconds, microseconds = client.time()
        return (client.zscore(*deadline) or 0) < seconds * 1000 + microseconds // 1000

    wait_until(is_over, "the lease to end")


@pytest.mark.parametrize("write", [set_stock, rewrite_table])
def test_a_write_in_another_process_ends_the_copy_in_memory(peer, pk, write):
    writer = peer()
    for value in range(2, 5):
        hold(pk)
        writer.call(write, pk, value)
        assert stock(pk) == value


@once
def test_a_listener_keeps_its_subscription_through_silence(pk, client):
    hold(pk)
    subscribe()
    silences, read = [], Connection.read_response

    def listeners():
        return {each["id"] for each in client.client_list("pubsub")}

    def note_silence(*args, **kwargs):
        try:
            return read(*args, **kwargs)
        except RedisTimeout:
            silences.append(None)
            raise

    before = listeners()
    with (
        runtime().heartbeat._beating,
        mock.patch.object(Connection, "read_response", note_silence),
    ):
        wait_until(lambda: len(silences) >= 2, "the listener to time out")
    assert listeners() == before
    rings = runtime().fill_notifier.rings
    client.publish(runtime().tokens.channel, "filled")
    wait_until(lambda: runtime().fill_notifier.rings > rings, "the message")


@once
def test_a_writer_goes_on_when_each_holder_has_acknowledged_and_never_polls(peer, pk):
    readers = peer(2)
    for reader in readers:
        reader.call(hold, pk)
        reader.call(subscribe)
        reader.call(lengthen_lease, 600)
    set_stock(Item.objects.create().pk, 2)  # a process's first write makes more trips
    with redis_trips() as trips:
        waits = waits_of(set_stock, pk, 2)
    assert [wait > 500 for wait in waits] == [True, True]
    assert len(trips) == 2
    assert [reader.call(stock, pk) for reader in readers] == [2, 2]


@once
def test_a_holder_that_hears_nothing_is_waited_for_until_its_lease_ends(peer, pk, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_AT", 1)
    monkeypatch.setattr(lease, "LENGTH", lease.LENGTH)
    writer = peer()
    writer.call(set_stock, pk, 1)
    hold(pk)
    deafen()
    lengthen_lease(1)
    writer.call(set_stock, pk, 2)
    assert stock(pk) == 2


@once
def test_an_idle_holder_is_not_waited_for_and_wakes_to_the_new_row(peer, pk, client):
    writer, other = peer(), Item.objects.create(stock=5).pk
    hold(pk)
    hold(other)
    let_lease_run_out(client)
    assert writer.call(waits_of, set_stock, pk, 2) == []
    assert (outcome(other), stock(pk)) == ((5, "memory", ""), 2)


@once
@pytest.mark.parametrize("end", ["freeze", "kill"])
def test_a_holder_that_stands_still_costs_a_writer_one_lease_at_most(peer, pk, end):
    holder = peer()
    holder.call(hold, pk)
    getattr(holder, end)()
    assert max(waits_of(set_stock, pk, 2), default=0) <= 0.101
    if end == "freeze":
        holder.thaw()
        assert holder.call(stock, pk) == 2


@once
def test_a_process_that_exits_ends_its_lease(peer, pk):
    holder = peer()
    holder.call(hold, pk)
    holder.call(lengthen_lease, 20)
    assert holder.exit() == 0
    assert waits_of(set_stock, pk, 2) == []


@once
def test_a_writer_does_not_wait_for_its_own_lease(long_lease, pk):
    hold(pk)
    assert waits_of(set_stock, pk, 2) == []
    assert stock(pk) == 2


def write_and_pause_in_the_wait(pk, value):
    with mock.patch.object(WriteLock, "_await_holders", lambda _, woken: woken and pause("waiting")):
        set_stock(pk, value)


def test_a_second_writer_waits_for_a_holder_that_the_first_woke(long_lease, peer, pk):
    first, second = peer(2)
    hold(pk)
    deafen()
    first.start(write_and_pause_in_the_wait, pk, 2)
    first.wait_at("waiting")
    first.kill()
    second.start(write_and_pause_in_the_wait, pk, 3)
    second.wait_at("waiting")
    assert Item.objects.uncached().get(pk=pk).stock == 1


@once
def test_the_log_ends_a_copy_whose_slot_was_evicted_with_its_holders(peer, pk, client):
    writer = peer()
    hold(pk)
    client.delete(slot_key(Item, pk))
    writer.call(set_stock, pk, 2)
    let_lease_run_out(client)
    assert stock(pk) == 2


def overflow_the_log():
    for number in range(12):
        runtime().log.post([str(number) * 100_000], {})


@once
@pytest.mark.parametrize("gap", ["overflow", "loss"])
def test_a_gap_in_the_log_ends_every_copy(peer, pk, client, gap):
    writer, log = peer(), runtime().link.key(LOG)
    hold(pk)
    let_lease_run_out(client)
    writer.call(set_stock, pk, 2)
    if gap == "overflow":
        writer.call(overflow_the_log)
        assert sum(map(len, client.hvals(log))) < 1_100_000
    else:
        client.delete(log)
    assert stock(pk) == 2


@once
def test_a_write_that_overtakes_a_reply_leaves_no_copy(long_lease, peer, pk):
    writer = peer()
    hold(pk)
    subscribe()
    writer.call(subscribe)
    runtime().local.clear()
    read, writes = runtime().slots.read, [2]

    def delayed(*args):
        replies = read(*args)
        while writes:
            writer.call(set_stock, pk, writes.pop())
        return replies

    with mock.patch.object(runtime().slots, "read", delayed):
        assert stock(pk) == 1
    assert stock(pk) == 2


@once
def test_memory_is_not_served_while_the_audit_is_not_trusted(long_lease, pk):
    hold(pk)
    with mock.patch.object(audit(), "run"):
        audit().doubt()
        assert outcome(pk) == (1, "database", "not audited")


@once
def test_a_hit_late_in_the_lease_has_it_renewed_in_the_background(long_lease, pk):
    hold(pk)
    local = runtime().local
    local.renew_at, until = 0.0, local.leased_until
    with redis_trips() as trips:
        assert outcome(pk) == (1, "memory", "")
    assert trips == []
    wait_until(lambda: local.leased_until > until, "the renewal")


@once
def test_a_renewal_that_began_before_a_lapse_extends_nothing(pk):
    hold(pk)
    current, renew = runtime(), runtime().log.renew
    current.lease.lapse()
    with mock.patch.object(current.log, "renew", lambda *args: (renew(*args), current.lease.lapse())[0]):
        current.lease.renew(monotonic())
    assert current.local.leased_until == 0


@once
def test_an_idle_process_sends_nothing(pk, client, monkeypatch):
    def calls():
        stats = client.info("commandstats")
        return sum(each["calls"] for name, each in stats.items() if name != "cmdstat_info") + (
            stats["cmdstat_info"]["calls"] - next(asked)
        )

    def beat():
        ended = runtime().heartbeat._ended
        runtime().heartbeat.loop.wake()
        wait_until(lambda: runtime().heartbeat._started > ended < runtime().heartbeat._ended, "a beat")

    monkeypatch.setattr(heartbeat, "REPORT_INTERVAL", 0)
    hold(pk)
    subscribe()
    monkeypatch.setattr(heartbeat, "IDLE_AFTER", 0)
    let_lease_run_out(client)
    for _ in range(3):  # the last counts are reported
        beat()
    asked = iter(range(2))
    before = calls()
    for _ in range(3):
        beat()
    assert calls() == before


@once
def test_a_listener_that_hears_nothing_subscribes_again(pk, client):
    def subscribers():
        stock(pk)
        return {each["id"] for each in client.client_list("pubsub")}

    hold(pk)
    subscribe()
    first = subscribers()
    with mock.patch.object(runtime().listener, "_hear"):
        wait_until(lambda: subscribers() - first, "a new subscription")


@once
def test_a_short_hold_on_one_variant_does_not_shorten_the_hold_on_another(pk, client):
    hold(pk)
    key = slot_key(Item, pk)
    (holder,), far = holders(client, key), client.time()[0] * 1000 + 10**7
    client.hset(key, holder, far)
    runtime().local.clear()
    hold(pk)
    assert int(client.hget(key, holder)) == far


@once
def test_holders_that_ran_out_are_removed(pk, client):
    hold(pk)
    key = slot_key(Item, pk)
    client.hdel(key, *holders(client, key))
    client.hset(key, mapping={f"hgone{number}": 1 for number in range(15 - client.hlen(key))})
    runtime().local.clear()
    hold(pk)
    assert len(holders(client, key)) == 1


def date_last_write(client, key):
    """However slow the machine is, the slot was written just now."""
    if last := client.hget(key, "u"):
        client.hset(key, "u", b"%d %s" % (client.time()[0] * 1000 + 60_000, last.split(b" ", 1)[1]))
        client.expire(key, 60, gt=True)


@once
def test_a_constantly_written_row_earns_no_holders(peer, pk, client):
    reader, key, held = peer(), slot_key(Item, pk), []
    for value in range(8):
        set_stock(pk, value)
        date_last_write(client, key)
        assert [reader.call(stock, pk) for _ in range(4)] == [value] * 4
        held.append(bool(holders(client, key)))
    assert held[1:] == [False] * 7
    reader.call(hold, pk)


def read_the_log():
    """Or the write's entry there could drop the next copy too, at any moment."""
    runtime().lease.renew(math.inf)


@once
def test_a_row_that_is_often_written_and_more_often_read_is_held_again_at_once(peer, pk, client):
    reader, key = peer(), slot_key(Item, pk)
    reader.call(hold, pk)
    for value in range(4):
        for _ in range(5):
            reader.call(stock, pk)
        set_stock(pk, value)
        date_last_write(client, key)
        Item.objects.filter(pk=pk).warm()
        reader.call(read_the_log)
        assert [reader.call(outcome, pk)[:2] for _ in range(2)] == [(value, "redis"), (value, "memory")]


@once
def test_nothing_is_held_where_the_listener_may_not_run(pk, client):
    runtime().listener.loop.stop()
    warm(pk)
    assert {outcome(pk)[1] for _ in range(30)} == {"redis"}
    assert holders(client, slot_key(Item, pk)) == []


def hold_for(pk, seconds):
    hold(pk)
    subscribe()
    lengthen_lease(seconds)


def lateness():
    return runtime().listener._lateness, runtime().local.rests_until > 0


@once
def test_a_holder_that_is_frozen_at_every_write_soon_keeps_no_writer_waiting(peer, pk):
    holder = peer()
    for strikes in range(1, listener.MAX_LATE + 1):
        holder.call(hold_for, pk, 0.6)
        holder.freeze()
        assert waits_of(set_stock, pk, strikes + 1)
        holder.thaw()
        wait_until(lambda n=strikes: holder.call(lateness) in ((n, False), (n - 1, True)), "the reproach")
    for _ in range(10):
        assert holder.call(outcome, pk)[1] != "memory"
    assert waits_of(set_stock, pk, 9) == []
    assert holder.call(stock, pk) == 9


@once
def test_holders_that_have_exited_cost_a_write_one_command_for_each_row(configure, client):
    pks = [item.pk for item in Item.objects.bulk_create(Item() for _ in range(20))]
    listed = dict.fromkeys((f"h:cg:to:{number}" for number in range(500)), (client.time()[0] + 60) * 1000)
    for pk in pks:
        client.hset(slot_key(Item, pk), mapping=listed)
    client.config_resetstat()
    Item.objects.filter(pk__in=pks).update(stock=1)
    assert sum(each["calls"] for each in client.info("commandstats").values()) < 500 + 40 * len(pks) + 300
    assert not holders(client, slot_key(Item, pks[0]))


@once
@pytest.mark.parametrize("count", [3, 10, 25])
def test_a_busy_log_is_read_outside_the_script_in_the_same_trip(pk, count):
    log = runtime().log

    def post(names):
        for name in names:
            log.unlock([name], "token", False, {})

    seen, _ = log.renew(0.1, None)
    post(map(str, range(10)))
    seen, _ = log.renew(0.1, seen)
    post(names := [f"slot{number}" for number in range(count)])
    with redis_trips() as trips:
        _, logged = log.renew(0.1, seen)
    assert [name for entry in logged for name in entry.slots] == names
    assert [sent.count(b"\r\nHMGET\r\n") for sent in trips] == [1]


@once
@pytest.mark.parametrize("field", ["epoch", "entry"])
def test_a_log_that_changes_just_after_the_script_counts_as_a_gap(pk, client, field):
    log, link = runtime().log, runtime().link
    seen, _ = log.renew(0.1, None)
    log.post(["slot"], {})
    send = link.send

    def with_a_change_between(requests):
        send(requests[:-1])
        client.hdel(link.key(LOG), "epoch" if field == "epoch" else seen.entry + 1)
        return send(requests[-1:])

    with runtime().heartbeat._beating, mock.patch.object(link, "send", with_a_change_between):
        assert log.renew(0.1, seen._replace(news=10))[1] is None


@once
def test_only_the_first_renewal_in_a_period_tidies_up(pk, client):
    log, keys = runtime().log, [runtime().link.key(name) for name in (LOG, f"{LOG}:leases")]

    def renew(seen):
        """Return whether each chore was done, and whether a new period had begun."""
        client.zadd(keys[1], {"gone": 1})
        for key in keys:
            client.expire(key, 100)
        latest, _ = log.renew(60, seen)
        done = {client.zscore(keys[1], "gone") is None, *(client.ttl(key) > 100 for key in keys)}
        return done, latest.time // 10_000 != seen.time // 10_000

    with runtime().lease._renewing:
        seen, _ = log.renew(60, None)
        done, is_new_period = renew(seen)
        assert done == {is_new_period}
        assert renew(seen._replace(time=seen.time - 10_000))[0] == {True}
        client.delete(keys[1])
        log.renew(0.1, seen)
        assert client.ttl(keys[1]) > 100


@once
@pytest.mark.parametrize(("quick", "share"), [(math.inf, lease.USED), (0, lease.RENEW_AT)])
def test_only_a_slow_renewal_has_the_next_begin_early(pk, monkeypatch, quick, share):
    monkeypatch.setattr(lease, "QUICK", quick)
    runtime().lease.catch_up()
    local = runtime().local
    assert local.leased_until - local.renew_at == pytest.approx(lease.LENGTH * (lease.USED - share))
