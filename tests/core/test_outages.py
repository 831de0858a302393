"""Redis dead, frozen, full, flushed, restarted or evicting."""

import signal
import sys
import threading
from itertools import pairwise
from unittest import mock

import pytest

from cacheguard import signals
from cacheguard.core.client.node import Wire
from cacheguard.core.clock import monotonic
from cacheguard.core.slots import scripts
from tests.app.models import Book, Item
from tests.core.support import (
    DEFAULT_TIMEOUT,
    assert_fresh_in_time,
    assert_heals,
    audit,
    backlog,
    cache_at,
    hold,
    in_thread,
    outcome,
    received,
    seconds,
    set_stock,
    settle,
    stock,
    warm,
)
from tests.helpers import PATIENT, runtime, slot_key
from tools.servers import wait_until

pytestmark = pytest.mark.once


def time_lookups(pk, idle):
    if idle:
        audit().doubt()
    return [seconds(lambda: stock(pk)) for _ in range(50)]


@pytest.mark.parametrize("idle", [False, True])
def test_a_frozen_redis_costs_50_lookups_one_timeout_and_the_breaker_closes_by_itself(
    configure, peer, redis, pk, idle
):
    configure(local=False)
    reader = peer()
    reader.call(warm, pk)
    redis.freeze()
    first, *rest = reader.call(time_lookups, pk, idle)
    assert first < 0.5
    assert max(rest) < DEFAULT_TIMEOUT["TIMEOUT"]
    assert reader.call(outcome, pk) == (1, "database", "redis away")
    redis.thaw()
    reader.call(assert_heals, pk, 1)


def test_the_breaker_signals_and_logs_each_change_once(configure, redis, pk, caplog):
    configure(local=False)
    warm(pk)
    with (
        runtime().heartbeat._beating,  # or a beat could meet the old server late, and open it again
        received(signals.breaker_opened) as opened,
        received(signals.breaker_closed) as closed,
    ):
        redis.kill()
        assert [stock(pk) for _ in range(5)] == [1] * 5
        redis.start()
        wait_until(lambda: closed, "the breaker to close")
    assert [(each["alias"], each["cause"].split(":")[0]) for each in opened] == [
        ("default", "ConnectionError")
    ]
    assert closed == [{"alias": "default"}]
    first, second = caplog.messages
    assert first.startswith("The breaker of cache 'default' opened. ConnectionError")
    assert second == "The breaker of cache 'default' closed: Redis answers again."


def test_the_breaker_stays_open_while_redis_answers_but_refuses_writes(pk, client):
    warm(pk)
    client.config_set("min-replicas-to-write", 1)
    set_stock(pk, 2)
    assert not runtime().link.is_fit()
    client.config_set("min-replicas-to-write", 0)
    assert_heals(pk, 2)


def read_while_hogging_the_interpreter(pk):
    """Each reply waits longer than the timeout for its thread's turn."""
    warm(pk)
    sys.setswitchinterval(0.4)
    began, changed = monotonic(), runtime().breaker.changed
    reads = in_thread(lambda: [stock(pk) for _ in range(3)])
    while monotonic() < began + 1:
        pass
    return reads.result(30), runtime().breaker.changed == changed


def longest_silence(client, future):
    """Of Redis, until the future is done."""
    answered = [monotonic()]
    wait_until(lambda: (client.ping(), answered.append(monotonic())) and future.done(), "the call to end")
    return max(later - earlier for earlier, later in pairwise(answered))


def test_a_busy_process_is_no_outage(configure, peer, client, pk):
    configure(local=False)

    def ran_beside_a_prompt_redis():
        """One that the machine kept silent for a whole timeout is an outage indeed."""
        call = in_thread(peer().call, read_while_hogging_the_interpreter, pk)
        was_silent = longest_silence(client, call) >= DEFAULT_TIMEOUT["TIMEOUT"]
        stocks, stayed_closed = call.result()
        assert stocks == [1, 1, 1]
        assert stayed_closed or was_silent
        return stayed_closed

    wait_until(ran_beside_a_prompt_redis, "a run in which Redis was prompt")


def test_more_callers_than_a_pool_would_hold_are_no_outage(configure, settings, redis, client, pk):
    settings.CACHES = cache_at(redis.url, CONNECTION_POOL_KWARGS={"max_connections": 2})
    configure(PATIENT, local=False)
    warm(pk)
    redis.freeze()
    link = runtime().link
    calls = [in_thread(link.run, scripts.VERSIONS, ["any"], ["token"]) for _ in range(120)]
    redis.thaw()
    assert [call.result(30) for call in calls] == [[b"token"]] * 120
    assert not runtime().breaker.changed


def test_a_connection_that_redis_closed_while_it_rested_is_no_outage(configure, long_trust, pk, client):
    configure(local=False)
    warm(pk)
    with runtime().heartbeat._beating:
        client.client_kill_filter(_type="normal", skipme=True)
    assert outcome(pk) == (1, "redis", "")
    assert not runtime().breaker.changed


class Interrupted(BaseException):
    pass


def test_the_call_after_an_interrupted_one_does_not_get_its_reply(configure, long_trust, redis, pk):
    def interrupt(*_):
        raise Interrupted

    configure(PATIENT, local=False)
    other = Item.objects.create(stock=5).pk
    warm(pk)
    warm(other)
    timer = threading.Timer(0.1, signal.pthread_kill, [threading.get_ident(), signal.SIGUSR1])
    send, previous = Wire.send, signal.signal(signal.SIGUSR1, interrupt)
    send_then_time = mock.patch.object(Wire, "send", lambda *args: (send(*args), timer.start()))
    with runtime().heartbeat._beating:
        redis.freeze()
        with send_then_time, pytest.raises(Interrupted):
            stock(pk)
        redis.thaw()
    signal.signal(signal.SIGUSR1, previous)
    assert (stock(other), stock(pk)) == (5, 1)


def test_a_redis_that_is_gone_fails_no_read_and_no_write(configure, redis):
    settle()
    redis.kill()
    item = Item.objects.create(stock=1)
    assert outcome(item.pk) == (1, "database", "redis away")
    item.stock = 2
    item.save()
    assert stock(item.pk) == 2
    assert item.delete()[0] == 1
    assert backlog() == 3


def test_a_restart_from_a_snapshot_brings_no_old_row_back(peer, redis, client, pk):
    newcomer = peer()
    warm(pk)
    client.save()
    set_stock(pk, 2)
    redis.kill()
    redis.start()
    assert redis.client().exists(slot_key(Item, pk))
    assert newcomer.call(stock, pk) == 2
    assert_heals(pk, 2)


def test_a_flush_that_loses_a_lease_leaves_no_old_row_past_the_bound(peer, client, pk):
    writer = peer()
    hold(pk)
    client.flushall()
    writer.call(set_stock, pk, 2)
    assert_fresh_in_time(pk, 2, committed=monotonic())


def test_a_full_redis_takes_locks_and_no_rows(configure, client, pk):
    cold = Item.objects.create(stock=5).pk
    hold(pk)
    client.config_set("maxmemory", 1)
    set_stock(pk, 2)
    assert {outcome(each)[:2] for each in [pk, cold] * 10} == {(2, "database"), (5, "database")}
    assert (backlog(), runtime().breaker.changed) == (0, 0)
    client.config_set("maxmemory", 0)
    assert_heals(pk, 2)


def test_the_eviction_of_any_one_key_is_a_miss_at_worst(configure, client):
    configure({"LOCAL": False})
    book = Book.objects.create(slug="a", stock=0)

    def read():
        return (
            Book.objects.get(pk=book.pk).stock,
            Book.objects.get(slug="a").stock,
            Book.objects.filter(stock=book.stock).count(),
            Book.objects.filter(stock=book.stock + 1).count(),
            Book.objects.filter(slug="b").first(),
        )

    read()
    keys = client.keys()
    assert len(keys) > 5
    for key in keys:
        client.delete(key)
        assert read() == (book.stock, book.stock, 1, 0, None)
        book.stock += 1
        book.save()
        client.delete(key)
        assert read() == (book.stock, book.stock, 1, 0, None)
    assert not runtime().breaker.changed


def test_connections_to_a_demoted_primary_serve_nothing_old(configure, servers, redis, client, pk):
    configure(local=False)
    successor = servers(type(redis)("--replicaof", redis.host, str(redis.port)))
    warm(pk)
    wait_until(lambda: successor.is_replicating() and successor.client().exists(slot_key(Item, pk)), "a copy")
    successor.client().replicaof("NO", "ONE")
    set_stock(pk, 2)
    client.replicaof(successor.host, successor.port)
    wait_until(redis.is_replicating, "the demotion")
    assert outcome(pk) == (2, "database", "redis away")
    assert not runtime().link.is_fit()
    client.replicaof("NO", "ONE")
    assert_heals(pk, 2)


def test_a_read_after_the_threads_have_stopped_does_not_wait_for_them(peer, pk):
    assert peer().call(read_as_an_exit_handler_would, pk) < 0.9


def read_as_an_exit_handler_would(pk):
    warm(pk)
    runtime().close()
    audit().doubt()
    return seconds(lambda: stock(pk))


def test_a_read_that_timed_out_leaves_no_fill_token_behind(pk, redis, client):
    warm(pk)
    set_stock(pk, 2)
    key = slot_key(Item, pk)
    runtime().heartbeat.loop.stop()  # so that the read is the call that meets the frozen server
    with runtime().heartbeat._beating:
        audit().trusted_until = monotonic() + 60
        redis.freeze()
        assert outcome(pk) == (2, "database", "redis away")
    redis.thaw()
    wait_until(lambda: not runtime().breaker.is_open, "the breaker to close")
    wait_until(lambda: b"t" not in {field[:1] for field in client.hkeys(key)}, "the token to go", timeout=8)
