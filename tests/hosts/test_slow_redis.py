"""A Redis that is slow, that is blocked again and again, or that has lost one shard."""

from contextlib import nullcontext

import pytest
from django.core.cache import cache
from redis.crc import key_slot

from cacheguard import signals
from cacheguard.backend import RedisUnavailable
from cacheguard.core.client import breaker as breakers
from cacheguard.core.client import latency
from cacheguard.core.client.breaker import Breaker
from cacheguard.core.client.diagnosis import diagnose
from cacheguard.core.client.latency import Latency, SlowRedis
from cacheguard.core.slots.log import LOG
from cacheguard.reads.routing import locate
from tests.app.models import Item
from tests.core.support import (
    DEFAULT_TIMEOUT,
    assert_heals,
    backlog,
    cache_at,
    outcome,
    received,
    set_stock,
    stock,
    warm,
)
from tests.helpers import PATIENT, runtime, slot_key
from tests.hosts.service import Service
from tools.servers import RedisCluster, wait_until
from tools.servers.cluster import SHARDS

pytestmark = pytest.mark.once


def test_a_slow_redis_costs_a_few_reads_and_no_session_and_is_used_again_later(
    configure, settings, servers, redis
):
    service = servers(Service(redis.port))
    settings.CACHES = cache_at(service.url)
    configure(DEFAULT_TIMEOUT, local=False)
    pk = Item.objects.create(stock=1).pk
    warm(pk)
    service.delay = 0.1
    page = [outcome(pk) for _ in range(30)]
    assert page[8:] == [(1, "database", "redis away")] * 22
    assert not runtime().link.is_fit()
    assert "SlowRedis: A round trip takes" in diagnose(runtime().link)[0]
    assert cache.set("session", 1)
    assert cache.get("session") == 1
    service.delay = 0
    assert_heals(pk, 1)


def test_a_redis_that_is_blocked_every_second_opens_the_breaker_twice(configure, client, pk):
    """Each block outlasts the timeout and the pause between two probes, so some probe must meet it."""
    configure(DEFAULT_TIMEOUT, local=False)
    warm(pk)
    with received(signals.breaker_opened) as opened:
        for _ in range(5):
            client.client_pause(750)
            until = latency.monotonic() + 1
            wait_until(
                lambda until=until: stock(pk) == 1 and latency.monotonic() > until, "the second to end"
            )
    assert 1 <= len(opened) <= 2


class Clock:
    now = 1000.0

    def __call__(self):
        return self.now

    def advance(self, seconds):
        self.now += seconds


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(breakers, "monotonic", clock)
    monkeypatch.setattr(latency, "monotonic", clock)
    monkeypatch.setattr(latency, "sleep", lambda _: None)
    return clock


def test_each_relapse_doubles_the_time_for_which_probes_must_succeed(clock):
    breaker = Breaker("default", lambda: None)

    def outage(after):
        clock.advance(after)
        began = clock()
        breaker.open(OSError())
        while breaker.note_probe(succeeded=True) or breaker.is_open:
            clock.advance(0.25)
        return clock() - began

    assert [outage(after) for after in (0, 1, 1, 1, 1, 1, 60)] == [0, 1, 2, 4, 8, 8, 0]


def test_probes_of_a_server_that_stays_away_grow_rare(clock):
    breaker, probes = Breaker("default", lambda: None), []
    breaker.open(OSError())
    for _ in range(1000):
        clock.advance(0.25)
        if breaker.is_due_a_probe:
            probes.append(clock())
            breaker.note_probe(succeeded=False)
    assert (probes[1] - probes[0], probes[-1] - probes[-2]) == (0.25, 5)


@pytest.mark.parametrize(
    ("redis_ms", "database_ms", "own_ms", "is_slow"),
    [(20, 0.5, 0, True), (20, 20, 0, False), (5, 0.1, 0, False), (100, 80, 0, True), (30, 0.5, 5, False)],
    ids=["far Redis", "both far", "near Redis", "very far Redis", "busy process"],
)
def test_redis_is_slow_only_beside_the_database_and_beyond_our_own_delay(
    clock, monkeypatch, redis_ms, database_ms, own_ms, is_slow
):
    judge = Latency(DEFAULT_TIMEOUT["TIMEOUT"])
    judge.note_database(database_ms / 1000)
    monkeypatch.setattr(latency, "sleep", lambda _: clock.advance(own_ms / 1000))
    try:
        judge.check(lambda: clock.advance(redis_ms / 1000))
    except SlowRedis:
        assert is_slow
    else:
        assert not is_slow


@pytest.mark.parametrize(("database_ms", "is_slow"), [([], False), ([20], False), ([0.5], True)])
def test_a_redis_that_has_slowed_is_compared_only_with_the_database_since_then(clock, database_ms, is_slow):
    judge, node = Latency(DEFAULT_TIMEOUT["TIMEOUT"]), object()
    judge.note_database(0.0005)
    clock.advance(1)

    def is_suspect():
        began = clock()
        clock.advance(0.02)
        return judge.is_suspect(node, began, clock())

    assert not is_suspect()
    for each in database_ms:
        clock.advance(each / 1000)
        judge.note_database(each / 1000)
    assert any(is_suspect() for _ in range(30))
    with pytest.raises(SlowRedis) if is_slow else nullcontext():
        judge.check(lambda: clock.advance(0.02))


def test_one_dead_shard_costs_only_its_own_keys(configure, settings, servers):
    cluster = servers(RedisCluster())
    cluster.fail_nodes_after(600)
    settings.CACHES = cache_at([node.url for node in cluster.nodes], CLUSTER=True)
    configure(PATIENT, local=False)
    pks = [item.pk for item in Item.objects.bulk_create(Item(stock=1) for _ in range(40))]
    values = {f"key{number}": number for number in range(40)}
    cache.set_many(values)
    for pk in pks:
        warm(pk)
    # Every row needs its table's generation, and a replay needs the log, so their shards must live.
    needed = {runtime().link.key(name) for name in (LOG, *locate(Item, None, {})[0].rows.generations)}
    dead = next(
        node
        for node, (first, last) in zip(cluster.nodes, SHARDS, strict=True)
        if not any(first <= key_slot(key) <= last for key in needed)
    )
    held = set(dead.client().keys())
    lost_rows = [pk for pk in pks if slot_key(Item, pk) in held]
    lost_keys = [key for key in values if cache.make_key(key).encode() in held]
    dead.kill()

    def served():
        return {pk for pk in pks if outcome(pk)[:2] == (1, "redis")}

    wait_until(lambda: served() == set(pks) - set(lost_rows), "the other shards' rows to be served")
    assert cache.get_many(values) == {key: value for key, value in values.items() if key not in lost_keys}
    assert cache.set(next(key for key in values if key not in lost_keys), "new")
    with pytest.raises(RedisUnavailable):
        cache.set(lost_keys[0], "new")
    (cause,) = diagnose(runtime().link)
    assert f"the shard {dead.host}:{dead.port} go to the database" in cause

    set_stock(lost_rows[0], 2)
    wait_until(lambda: served() and backlog() == 0, "the write's record to be replayed")
    wait_until(lambda: served() == set(pks) - set(lost_rows), "the other shards' rows to be served again")
    dead.start()
    assert_heals(lost_rows[0], 2)
