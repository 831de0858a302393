from contextlib import nullcontext, suppress

import pytest
from django.db import Error, IntegrityError, OperationalError, connection, transaction
from django.db.transaction import TransactionManagementError
from django.http import HttpResponse
from django.urls import path

from cacheguard.core.errors import RedisAway
from cacheguard.core.runtime.write_lock import WriteLock
from cacheguard.models import Record
from cacheguard.writes.tracker import tracker_of
from tests.app.models import Item, Restaurant, Sale
from tests.helpers import cached, runtime
from tests.writes.support import (
    MODES,
    SERVING,
    TRANSACTIONS,
    assert_fresh,
    elsewhere,
    is_cached,
    manual,
    outcome,
    rolled_back,
    run,
    savepoint,
    set_stock,
    stock,
    warm_stock,
)
from tools.servers import wait_until

pytestmark = SERVING


@pytest.mark.parametrize("mode", TRANSACTIONS)
def test_only_the_writer_sees_its_change_until_it_commits(items, mode):
    with mode():
        set_stock(3)
        assert stock() == 3
        assert elsewhere(warm_stock) == 10
    assert elsewhere(stock) == warm_stock() == 3


@pytest.mark.parametrize("mode", TRANSACTIONS)
def test_nobody_ever_sees_what_was_rolled_back(items, mode):
    Item.objects.invalidate()
    with suppress(ZeroDivisionError), mode():
        Item(pk=1, stock=3).save(force_update=True)
        assert stock() == 3
        raise ZeroDivisionError
    assert elsewhere(stock) == warm_stock() == 10


def test_a_savepoints_rollback_keeps_the_outer_blocks_invalidations(items):
    with transaction.atomic():
        set_stock(3)
        with rolled_back():
            set_stock(4), set_stock(4, pk=2)
            assert (stock(1), stock(2)) == (4, 4)
        assert (stock(1), stock(2)) == (3, 10)
    assert (stock(1), stock(2)) == (3, 10)


@pytest.mark.databases("postgresql", "mariadb")
def test_a_transaction_is_served_the_rows_that_it_has_not_written(items):
    with transaction.atomic():
        set_stock(3)
        assert cached(lambda: stock(2)) == 10


@pytest.mark.databases("postgresql", "mariadb")
@pytest.mark.parametrize(
    ("write", "fills"), [(lambda: Sale.objects.create(item_id=2), True), (lambda: set_stock(3, pk=2), False)]
)
def test_a_transaction_fills_until_it_has_written_a_guarded_table(items, write, fills):
    Item.objects.invalidate()
    with transaction.atomic():
        write()
        stock()
    assert is_cached(Item, 1) == fills


@pytest.mark.parametrize("mode", MODES)
def test_the_lock_is_held_from_before_the_commit_until_after_it(items, mode, monkeypatch):
    seen = []

    def look():
        seen.append((stock(), stock(), is_cached(Item, 1)))

    acquire, release = WriteLock.acquire, WriteLock.release
    monkeypatch.setattr(WriteLock, "acquire", lambda *args: (acquire(*args), elsewhere(look)))
    monkeypatch.setattr(WriteLock, "release", lambda *args: (elsewhere(look), release(*args)))
    with mode():
        set_stock(3)
    assert seen == [(10, 10, False), (3, 3, False)]
    assert warm_stock() == 3


def test_each_manual_commit_invalidates(items):
    with manual():
        for value in (3, 4):
            set_stock(value)
            transaction.commit()
            assert elsewhere(warm_stock) == value


def test_a_connection_without_autocommit_invalidates_when_it_commits(items, reconnect):
    reconnect(AUTOCOMMIT=False)
    set_stock(3)
    assert (stock(), elsewhere(stock)) == (3, 10)
    transaction.commit()
    assert elsewhere(stock) == 3


def test_an_atomic_block_without_autocommit_is_seen_whenever_it_commits(items):
    """On SQLite its savepoint is the whole transaction, and releasing that commits."""
    with manual():
        with transaction.atomic():
            set_stock(3)
        assert elsewhere(stock) == elsewhere(lambda: Item.objects.uncached().get(pk=1).stock)
    assert stock() == 3


@pytest.mark.databases("sqlite", "mariadb")
def test_turning_autocommit_on_commits(items):
    transaction.set_autocommit(False)
    set_stock(3)
    transaction.set_autocommit(True)
    assert elsewhere(stock) == warm_stock() == 3


def test_a_commit_in_sql_within_an_atomic_block_is_seen(items):
    with rolled_back():
        set_stock(3)
        run("COMMIT")
        assert elsewhere(warm_stock) == 3
        set_stock(4)  # some drivers begin a new transaction for this, and some don't
    assert_fresh(Item, [1])


def test_writes_are_seen_after_a_transaction_ended_out_of_view(items):
    """As one does on a deadlock."""
    run("BEGIN")
    set_stock(3)
    connection.connection.cursor().execute("ROLLBACK")
    set_stock(4)
    assert elsewhere(stock) == 4


@pytest.mark.databases("mariadb")
@pytest.mark.parametrize("sql", ["DROP TABLE IF EXISTS no_such_table", "ANALYZE TABLE app_sale"])
def test_a_statement_that_commits_implicitly_commits_under_the_lock(items, sql):
    with rolled_back():
        set_stock(3)
        run(sql)
        assert elsewhere(stock) == 3


@pytest.mark.databases("mariadb")
def test_autocommit_turned_off_in_sql_is_followed(items):
    run("SET autocommit = 0")
    try:
        transaction.commit()
        set_stock(3)
        assert (stock(), elsewhere(stock)) == (3, 10)
    finally:
        run("SET autocommit = 1")
    assert elsewhere(stock) == warm_stock() == 3


def sell(request):
    set_stock(int(request.GET["left"]))
    return HttpResponse(str(30 // stock()))


urlpatterns = [path("", sell)]


def test_an_atomic_request_commits_or_leaves_no_trace(items, client, settings, monkeypatch):
    settings.ROOT_URLCONF, settings.MIDDLEWARE = __name__, []
    monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", True)
    with pytest.raises(ZeroDivisionError):
        client.get("/?left=0")
    assert warm_stock() == 10
    assert client.get("/?left=3").content == b"10"
    assert stock() == 3


@pytest.mark.databases("sqlite", "postgresql")
@pytest.mark.parametrize("mode", MODES)
def test_a_commit_that_fails_unlocks_and_changes_nothing(items, mode):
    with pytest.raises(IntegrityError), mode():
        Item.objects.filter(pk=1).update(stock=3, shelf=99)
    connection.rollback()
    assert warm_stock() == 10
    set_stock(4)
    assert elsewhere(stock) == 4


@pytest.mark.databases("postgresql")
def test_a_commit_that_fails_leaves_no_transaction_open(items):
    transaction.set_autocommit(False)
    Item.objects.filter(pk=1).update(shelf=99)
    assert outcome(transaction.commit) is IntegrityError
    transaction.set_autocommit(True)
    assert warm_stock() == 10


@pytest.mark.databases("postgresql")
def test_a_commit_that_postgresql_turns_into_a_rollback_stores_nothing(items):
    with manual():
        Item(pk=1, stock=3).save()
        assert issubclass(outcome(lambda: run("SELECT 1 / 0")), Error)
        assert issubclass(outcome(lambda: stock(2)), Error)
    assert stock() == 10


def end(session):
    if connection.vendor == "postgresql":
        run("SELECT pg_terminate_backend(%s, 9000)", [session])
    else:
        run("KILL %s", [session])
        listed = "SELECT 1 FROM information_schema.processlist WHERE id = %s"
        wait_until(lambda: not run(listed, [session]), "the session to end")


@pytest.mark.databases("postgresql", "mariadb")
def test_a_commit_whose_outcome_is_unknown_leaves_the_lock(items, monkeypatch):
    session = run(
        "SELECT pg_backend_pid()" if connection.vendor == "postgresql" else "SELECT CONNECTION_ID()"
    )[0][0]
    acquire = WriteLock.acquire
    monkeypatch.setattr(WriteLock, "acquire", lambda *args: (acquire(*args), elsewhere(lambda: end(session))))
    with pytest.raises(OperationalError):
        set_stock(3)
    connection.close()
    assert stock() == 10
    assert not is_cached(Item, 1)
    assert not runtime().writers.held


@pytest.mark.parametrize("mode", MODES)
def test_an_interrupt_before_the_commit_rolls_back(items, mode, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(WriteLock, "acquire", interrupt)
        with pytest.raises(KeyboardInterrupt), mode():
            set_stock(3)
    with transaction.atomic():
        set_stock(4, pk=2)
    assert elsewhere(lambda: list(Item.objects.order_by("pk").values_list("stock", flat=True))) == [10, 4]
    assert (stock(1), stock(2)) == (10, 4)


@pytest.mark.parametrize("mode", MODES)
def test_a_write_that_cannot_lock_commits_with_its_record(items, mode, monkeypatch):
    def away(*_):
        raise RedisAway

    monkeypatch.setattr(WriteLock, "acquire", away)
    monkeypatch.setattr(WriteLock, "release", away)
    with mode():
        set_stock(3)
    assert elsewhere(Record.objects.exists)
    assert stock() == 3


def test_a_broken_atomic_block_refuses_cached_reads_too(items):
    with transaction.atomic():
        assert outcome(lambda: Item.objects.create(pk=1)) is IntegrityError
        assert outcome(lambda: stock(2)) is TransactionManagementError
        assert (
            outcome(lambda: Item.objects.filter(name="item 1").update(stock=1)) is TransactionManagementError
        )


def test_closing_within_a_transaction_forgets_its_writes(items):
    with transaction.atomic():
        set_stock(3)
        connection.close()
        assert outcome(stock) is outcome(lambda: Item.objects.uncached().get(pk=1))
    assert warm_stock() == 10
    set_stock(4)
    assert elsewhere(stock) == 4


def test_on_commit_callbacks_read_the_new_row_and_their_writes_are_seen(items):
    seen = []
    with transaction.atomic():
        transaction.on_commit(lambda: seen.extend([elsewhere(stock), warm_stock()]))
        transaction.on_commit(lambda: set_stock(4, pk=2))
        transaction.on_commit(transaction.atomic()(lambda: set_stock(5)))
        Item(pk=1, stock=3).save()
    assert seen == [3, 3]
    assert (stock(1), stock(2)) == (5, 4)


def test_an_on_commit_callback_that_raises_drops_no_invalidation(items):
    def sell_and_fail():
        with transaction.atomic():
            transaction.on_commit(lambda: 1 / 0)
            set_stock(3)

    assert outcome(sell_and_fail) is ZeroDivisionError
    assert warm_stock() == 3


def test_a_statement_wrapper_that_writes_and_reads_hides_nothing(items):
    seen = []

    def meddle(execute, sql, params, many, context):
        if not seen:
            seen.append(sql)
            set_stock(4, pk=2)
            stock(2)
        return execute(f"{sql} /* traced */", params, many, context)

    with connection.execute_wrapper(meddle):
        set_stock(3)
    assert (stock(1), stock(2)) == (3, 4)
    set_stock(5)
    assert stock() == 5


def test_a_statement_that_a_wrapper_has_rewritten_is_left_to_the_triggers(items):
    with connection.execute_wrapper(lambda execute, sql, *args: execute(f"{sql} OR id = 2", *args)):
        assert set_stock(3) == 2
    assert (stock(1), stock(2)) == (3, 3)


@pytest.mark.parametrize("mode", [nullcontext, transaction.atomic, savepoint, manual])
def test_a_saved_row_is_stored_as_the_database_has_it(items, mode):
    with mode():
        Item(pk=1, stock="3").save()
    assert cached(stock) == 3


def test_a_saved_child_is_left_to_its_next_reader():
    place = Restaurant.objects.create(name="old")
    Restaurant.objects.get(pk=place.pk)
    place.name = "new"
    place.save()
    assert not is_cached(Restaurant, place.pk)
    assert cached(lambda: Restaurant.objects.get(pk=place.pk)).name == "new"


def test_a_save_that_a_savepoint_undid_is_not_stored(items):
    with transaction.atomic(), rolled_back():
        Item(pk=1, stock=3).save()
    assert stock() == 10


def test_a_row_that_nobody_read_is_not_stored():
    created = Item.objects.create()
    created.save()
    assert not is_cached(Item, created.pk)


@pytest.mark.parametrize("mode", [nullcontext, transaction.atomic])
def test_a_policy_stores_created_rows(settings, mode):
    settings.CACHEGUARD = settings.CACHEGUARD | {"MODELS": {"app.Item": {"store_created": True}}}
    with mode():
        pk = Item.objects.create(stock="3").pk
    assert cached(lambda: stock(pk)) == 3


@pytest.mark.databases("postgresql")
@pytest.mark.psycopg3
def test_a_transaction_of_the_drivers_own_is_seen(items):
    with connection.connection.transaction():
        set_stock(3), set_stock(4, pk=2)
        assert (stock(1), elsewhere(stock)) == (3, 10)
    assert elsewhere(Record.objects.count) == 2  # for the audit, should this connection now stay idle
    assert (stock(1), stock(2)) == (3, 4)
    assert not tracker_of(connection).is_open


@pytest.mark.parametrize("then", [lambda: None, Sale.objects.count])
def test_a_commit_on_the_driver_is_not_forgotten_in_a_later_rollback(items, then):
    with rolled_back():
        set_stock(3)
        connection.connection.commit()
        then()
    assert stock() == 3
