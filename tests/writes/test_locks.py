"""Whoever holds a lock reads in order to write, and is given the database's rows."""

from contextlib import contextmanager

import pytest
from django.db import connection, transaction

from cacheguard import explain
from cacheguard.core import audit
from cacheguard.core.local import lease
from cacheguard.core.runtime.write_lock import WriteLock
from cacheguard.models import Record
from tests.app.models import Item, Shelf
from tests.helpers import cached, keep_in_memory
from tests.writes.support import SERVING, elsewhere, run, set_stock, stock

pytestmark = [*SERVING, pytest.mark.databases("postgresql", "mariadb")]

LOCKS = {
    "postgresql": [
        "SELECT id FROM app_shelf FOR NO KEY UPDATE",
        "select id from app_shelf for\nshare",
        "SELECT pg_advisory_xact_lock(1)",
        'SELECT "pg_try_advisory_xact_lock_shared" (1)',
        "LOCK TABLE app_shelf",
        "SELECT 1; LOCK app_shelf",
    ],
    "mysql": ["SELECT id FROM app_shelf FOR UPDATE", "SELECT id FROM app_shelf LOCK IN SHARE MODE"],
}
SESSION_LOCKS = {
    "postgresql": [
        ("SELECT pg_advisory_lock(1)", "SELECT pg_advisory_unlock(1)"),
        ("SELECT pg_try_advisory_lock(1)", "SELECT pg_advisory_unlock_all()"),
    ],
    "mysql": [
        ("LOCK TABLES app_item WRITE", "UNLOCK TABLES"),
        ("SELECT GET_LOCK('a', 0)", "SELECT RELEASE_LOCK('a')"),
    ],
}


def reason():
    with explain() as reads:
        stock()
    return reads[-1].reason


def test_a_transaction_that_has_taken_a_lock_bypasses_the_cache_until_it_ends(items):
    for sql in LOCKS[connection.vendor]:
        with transaction.atomic():
            assert cached(stock) == 10
            with transaction.atomic():
                run(sql)
            assert reason() == "holds a lock", sql
        assert cached(stock) == 10


def test_a_lock_of_the_session_bypasses_the_cache_until_it_is_released(items):
    for take, release in SESSION_LOCKS[connection.vendor]:
        run(take)
        assert reason() == "holds a lock", take
        assert elsewhere(lambda: cached(stock)) == 10
        run(release)
        assert cached(stock) == 10


def test_a_lock_that_was_not_granted_changes_nothing_and_its_answer_is_kept(items):
    take, release = SESSION_LOCKS[connection.vendor][-1]
    assert run(take) == [(True,)]
    assert elsewhere(lambda: (run(take), cached(stock))) == ([(False,)], 10)
    run(release)


@contextmanager
def parent_lock():
    with transaction.atomic():
        Shelf.objects.select_for_update().get()
        yield


@contextmanager
def advisory_lock():
    take, release = SESSION_LOCKS[connection.vendor][-1]
    assert run(take) == [(True,)]
    yield
    run(release)


def deposit(lock):
    with lock():
        item = Item.objects.get(pk=1)
        item.stock += 1
        item.save()


def warm_up():
    """Have the row in memory for the whole test, as it would be for the first moments of a fault."""
    lease.LENGTH = audit.TRUST = 60
    keep_in_memory(stock)


@pytest.mark.parametrize("lock", [parent_lock, advisory_lock])
def test_no_deposit_is_lost_while_redis_is_frozen(items, spawn, redis_server, lock):
    Shelf.objects.create()
    first, second = spawn(), spawn()
    for child in (first, second):
        child.call(warm_up)
    redis_server.freeze()
    try:
        for child in (first, second, first):
            child.call(deposit, lock)
    finally:
        redis_server.thaw()
        redis_server.client().flushall()  # or a later write would wait for those leases
    assert Item.objects.uncached().get(pk=1).stock == 13


@pytest.mark.parametrize("step", ["acquire", "release"])
def test_a_write_goes_on_whatever_keeps_it_from_its_lock(items, monkeypatch, caplog, step):
    def broken(*_):
        raise RuntimeError("can't start new thread")

    with monkeypatch.context() as patch:
        patch.setattr(WriteLock, step, broken)
        assert set_stock(3) == 1
    assert "can't start new thread" in caplog.text
    assert Record.objects.exists()
    assert stock() == 3
