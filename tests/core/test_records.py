"""Writes that Redis missed are recorded, and an audit replays them."""

from time import monotonic
from unittest import mock

import pytest
from django.db import connection, transaction

from cacheguard.core.errors import RedisAway
from cacheguard.databases import records
from cacheguard.models import Record
from tests.app.models import Item
from tests.core.support import (
    DEFAULT_TIMEOUT,
    assert_fresh_in_time,
    assert_heals,
    audit,
    backlog,
    cache_at,
    hold,
    outcome,
    set_stock,
    slow_write,
    stock,
    warm,
)
from tests.helpers import runtime
from tools.servers import Proxy, wait_until

once = pytest.mark.once


@pytest.fixture
def cut_off():
    """Keeps this process from Redis until it is called."""
    with mock.patch.object(runtime().link, "is_fit", return_value=False) as is_fit:
        runtime().breaker.open(OSError("cut off"))
        yield lambda: (setattr(is_fit, "return_value", True), runtime().breaker.close())


@pytest.fixture
def nowhere(servers, redis):
    """Settings for a process that can't reach the Redis that the others use."""
    dead = servers(type(redis)())
    dead.kill()
    return {"CACHES": cache_at(dead.url)}


def test_a_write_that_redis_missed_is_replayed_after_its_writer_exited(peer, nowhere, pk):
    reader, writer = peer(), peer(**nowhere)
    reader.call(hold, pk)
    writer.call(set_stock, pk, 2)
    committed = monotonic()
    writer.exit()
    reader.call(assert_fresh_in_time, pk, 2, committed)
    wait_until(lambda: backlog() == 0, "the record to be deleted")


def test_the_record_commits_with_its_write(peer, nowhere, pk):
    writer = peer(**nowhere)
    warm(pk)
    writer.start(slow_write, pk, 2, "committed")
    writer.wait_at("committed")
    writer.kill()
    audit().doubt()
    assert_heals(pk, 2)


def test_a_rollback_leaves_no_record(pk, request):
    warm(pk)
    request.getfixturevalue("cut_off")
    with transaction.atomic():
        set_stock(pk, 2)
        transaction.set_rollback(True)
    assert backlog() == 0
    with transaction.atomic():
        set_stock(pk, 2)
        set_stock(pk, 3)
    assert backlog() == 1


def test_a_writer_that_cannot_unlock_records_afterwards(peer, redis, client, pk):
    with Proxy(redis.port) as proxy:
        writer = peer(CACHES=cache_at(proxy.url))
        writer.call(warm, pk)
        writer.start(slow_write, pk, 2, "locked")
        writer.wait_at("locked")
    client.flushall()
    warm(pk)
    writer.resume()
    writer.result()
    committed = monotonic()
    writer.kill()
    assert_fresh_in_time(pk, 2, committed)


@once
def test_a_process_reads_its_own_write_when_redis_comes_back(pk, request):
    hold(pk)
    mend = request.getfixturevalue("cut_off")
    set_stock(pk, 2)
    mend()
    assert_heals(pk, 2)


@once
def test_a_holder_that_is_cut_off_stops_serving_its_copy(configure, settings, servers, redis, peer, pk):
    writer, proxy = peer(), servers(Proxy(redis.port))
    settings.CACHES = cache_at(proxy.url)
    configure(DEFAULT_TIMEOUT)
    hold(pk)
    proxy.cut()
    writer.call(set_stock, pk, 2)
    assert outcome(pk) == (2, "database", "redis away")
    proxy.mend()
    assert_heals(pk, 2)


def test_the_record_table_stays_bounded_and_loses_no_write(configure, long_trust, request):
    pks = [Item.objects.create(stock=1).pk for _ in range(30)]
    Item.objects.all().warm()
    mend = request.getfixturevalue("cut_off")
    with mock.patch.object(records, "MAX_RECORDS", 8):
        for pk in pks:
            set_stock(pk, 2)
            assert 1 <= backlog() <= 8
    mend()
    assert [stock(pk) for pk in pks] == [2] * 30
    assert backlog() == 0


@once
def test_a_large_write_is_recorded_as_its_table(configure, long_trust, request):
    pks = [item.pk for item in Item.objects.bulk_create(Item(stock=1) for _ in range(records.MAX_KEYS + 1))]
    Item.objects.all().warm()
    mend = request.getfixturevalue("cut_off")
    Item.objects.filter(pk__in=pks).update(stock=2)
    assert Record.objects.get().payload is None
    mend()
    assert {item.stock for item in Item.objects.in_bulk(pks).values()} == {2}


def test_an_audit_deletes_only_the_records_that_it_replayed(pk):
    warm(pk)
    Record.objects.create(pk=9, root="app_item")
    audit().run(lambda slots: Record.objects.create(pk=5, root="app_item"))
    assert [record.pk for record in Record.objects.all()] == [5]


@once
def test_a_record_stays_if_its_replay_fails(pk, cut_off):
    set_stock(pk, 2)
    with pytest.raises(RedisAway):
        audit().run(runtime().invalidate)
    assert backlog() == 1


@once
def test_another_process_takes_over_from_a_frozen_auditor(peer, nowhere, pk):
    (auditor, reader), writer = peer(2), peer(**nowhere)
    auditor.call(become_auditor, pk)
    reader.call(hold, pk)
    auditor.freeze()
    writer.call(set_stock, pk, 2)
    reader.call(assert_fresh_in_time, pk, 2, monotonic())


def become_auditor(pk):
    wait_until(lambda: stock(pk) and audit().is_auditor, "the auditor's role")


def test_without_the_record_table_nothing_is_cached_and_no_write_fails(pk, redis, caplog):
    with connection.cursor() as cursor:
        cursor.execute("ALTER TABLE cacheguard_change RENAME TO cacheguard_gone")
        audit().doubt()
        try:
            assert {outcome(pk) for _ in range(3)} == {(1, "database", "not audited")}
            redis.kill()
            set_stock(pk, 2)
            with transaction.atomic():
                set_stock(pk, 3)
            assert Item.objects.uncached().get(pk=pk).stock == 3
        finally:
            cursor.execute("ALTER TABLE cacheguard_gone RENAME TO cacheguard_change")
    assert sum("Has `migrate` run?" in message for message in caplog.messages) == 1
    redis.start()
    assert_heals(pk, 3)
