"""Any committed write reaches the cache with the next audit, whoever made it."""

from concurrent.futures import ThreadPoolExecutor
from uuid import uuid4

import pytest
from django.db import OperationalError, connection, transaction
from django.db.models import Sum

from cacheguard.databases import installation as triggers
from cacheguard.databases.base.connections import execute_untracked
from cacheguard.databases.base.triggers import MAX_KEYS
from cacheguard.dependencies import Change
from cacheguard.schema.tables import registry
from tests.app.models import Book, Item, Restaurant, Shelf, Stocking, Tag, Ticket
from tests.helpers import cached, runtime
from tests.schema.support import (
    SERVING,
    audit,
    backlog,
    database,
    insert_item,
    outside,
    outsider,
    stock,
    stock_or_none,
    warm,
)
from tests.writes.support import elsewhere
from tools.servers import wait_until

pytestmark = SERVING
postgresql = pytest.mark.databases("postgresql")


def test_an_update_a_delete_and_an_insert_drop_their_own_rows_only():
    assert warm(lambda: stock_or_none(3)) is None
    for sql, pk, expected in [
        ("UPDATE app_item SET stock = 97 WHERE id = 1", 1, 97),
        ("DELETE FROM app_item WHERE id = 1", 1, None),
        (insert_item(3, 5), 3, 5),
        ("UPDATE app_item SET id = 1 WHERE id = 3", 1, 5),
    ]:
        warm(lambda pk=pk: stock_or_none(pk))
        outside(sql)
        audit()
        assert (stock_or_none(pk), cached(lambda: stock(2))) == (expected, 10)
    assert stock_or_none(3) is None
    assert (backlog(), runtime().stats.counts["app.Item", "outside"] >= 4) == (0, True)


def test_listings_follow_a_row_that_is_added_moved_or_given_another_key():
    Shelf.objects.bulk_create(Shelf(pk=pk) for pk in (1, 2))
    Book.objects.create(pk=1, shelf_id=1)

    def listings():
        books = Book.objects.order_by("pk")
        return [
            [book.pk for book in each] for each in (books.filter(shelf=1), books.filter(shelf=2), books.all())
        ]

    columns = "(id, title, stock, active, extra, shelf_id)"
    for sql, expected in [
        (f"INSERT INTO app_book {columns} VALUES (2, '', 0, true, '{{}}', 2)", [[1], [2], [1, 2]]),
        ("UPDATE app_book SET shelf_id = 1 WHERE id = 2", [[1, 2], [], [1, 2]]),
        ("UPDATE app_book SET id = 7 WHERE id = 1", [[2, 7], [], [2, 7]]),
        ("UPDATE app_book SET shelf_id = NULL WHERE id = 2", [[7], [], [2, 7]]),
    ]:
        warm(listings)
        outside(sql)
        audit()
        assert listings() == expected


def test_uuid_text_composite_and_inherited_keys_are_spelled_as_readers_spell_them():
    tickets = [Ticket.objects.create(pk=uuid4(), seat=seat).pk for seat in (1, 2)]
    Tag.objects.bulk_create([Tag('é"x'), Tag("kept")])
    Stocking.objects.bulk_create(Stocking(store=1, sku=sku) for sku in (1, 2))
    Restaurant.objects.create(pk=1), Restaurant.objects.create(pk=2)

    def read(n):
        return (
            Ticket.objects.get(pk=tickets[n]).seat,
            len(Tag.objects.in_bulk([['é"x', "kept"][n]])),
            Stocking.objects.get(pk=(1, n + 1)).count,
            Restaurant.objects.get(pk=n + 1).stars,
        )

    audit()
    warm(lambda: (read(0), read(1)))
    outside(
        "UPDATE app_ticket SET seat = 5 WHERE seat = 1",
        "DELETE FROM app_tag WHERE name <> 'kept'",
        "UPDATE app_stocking SET count = 5 WHERE sku = 1",
        "UPDATE app_restaurant SET stars = 5 WHERE place_ptr_id = 1",
    )
    audit()
    assert (read(0), cached(lambda: read(1))) == ((5, 0, 5, 5), (2, 1, 0, 0))


def test_a_large_write_invalidates_the_table():
    Item.objects.bulk_create(Item(pk=pk, stock=1) for pk in range(3, 2 * MAX_KEYS))
    last = 2 * MAX_KEYS - 1
    audit()
    warm(lambda: stock(last))
    outside("UPDATE app_item SET stock = 4")
    assert backlog() <= {"postgresql": 1, "mysql": MAX_KEYS + 1, "sqlite": last}[connection.vendor]
    audit()
    assert (stock(1), stock(last)) == (4, 4)


def test_a_write_that_is_rolled_back_or_changes_no_row_leaves_no_record():
    outside("BEGIN", "UPDATE app_item SET stock = 3", "ROLLBACK", "DELETE FROM app_item WHERE id = 9")
    assert backlog() == 0


def test_one_query_tells_which_tables_have_records_waiting(monkeypatch):
    waiting = database().records.waiting
    assert waiting(connection) == {}
    outside("UPDATE app_item SET stock = 3 WHERE id = 1", "INSERT INTO app_tag VALUES ('new')")
    assert waiting(connection) == dict.fromkeys(["app_item", "app_tag"], "pending records")
    with monkeypatch.context() as patch:
        patch.setattr("cacheguard.databases.records.MAX_WAITING", 1)
        assert waiting(connection) is None
    audit()
    outside("UPDATE cacheguard_watch SET cache_id = 12345")
    assert waiting(connection) is None


def test_the_drivers_own_connection_is_an_outside_writer():
    connection.connection.cursor().execute("UPDATE app_item SET stock = 3 WHERE id = 1")
    audit()
    assert stock() == 3


def marked_update(table, cache=None):
    sql = "UPDATE app_item SET stock = stock + 1 WHERE id = 1"
    own = database()
    marking = own.marked(connection, table, sql)
    if cache is not None:
        marking = own.triggers.marked(connection, own.catalogue(connection), table, cache, sql)
    with marking as sql:
        execute_untracked(connection, sql)


def test_only_this_caches_mark_for_this_table_is_passed_over():
    tables = registry().tables
    marked_update(tables["app_item"])
    assert backlog() == 0
    marked_update(tables["app_book"])
    assert backlog() == 1
    marked_update(tables["app_item"], cache=12345)
    assert backlog() == 2
    execute_untracked(connection, "UPDATE app_item SET stock = 0 WHERE id = 1")
    assert backlog() == 3


@pytest.mark.databases("postgresql", "mariadb")
def test_another_cache_cannot_take_the_database_over_under_a_marked_write():
    insert = "INSERT INTO cacheguard_watch VALUES ('app_item', 'app_item', 12345, 0, false, '')"

    def take_over():
        database().triggers.claim(connection, insert, from_another=True)

    with transaction.atomic():
        marked_update(registry().tables["app_item"])
        with pytest.raises(OperationalError, match=r"(?i)lock .*timeout"):
            elsewhere(take_over)
    elsewhere(take_over)
    marked_update(registry().tables["app_item"])
    assert backlog() == 1


def test_a_transaction_takes_its_own_records():
    Shelf.objects.create(pk=4)
    audit()
    table = registry().tables["app_item"]
    connection.close()  # on MariaDB, a connection's list of its records outlives them
    with transaction.atomic():
        execute_untracked(connection, "UPDATE app_item SET shelf_id = 4 WHERE id = 1")
        assert database().records.take(connection) == [Change(table, {"1"}, None, False, {"shelf_id": {"4"}})]
        assert database().records.take(connection) == []
    assert backlog() == 0


USERS_TRIGGER = {
    "postgresql": [
        (
            "CREATE FUNCTION sell() RETURNS trigger LANGUAGE plpgsql AS "
            "$$ BEGIN UPDATE app_item SET stock = stock - NEW.quantity WHERE id = 2; RETURN NULL; END $$"
        ),
        "CREATE TRIGGER sell AFTER INSERT ON app_sale FOR EACH ROW EXECUTE FUNCTION sell()",
    ],
    "other": [
        (
            "CREATE TRIGGER sell AFTER INSERT ON app_sale FOR EACH ROW BEGIN "
            "UPDATE app_item SET stock = stock - NEW.quantity WHERE id = 2; END"
        )
    ],
}


def test_a_users_trigger_on_an_unguarded_table(ddl):
    undo = "DROP FUNCTION sell CASCADE" if connection.vendor == "postgresql" else "DROP TRIGGER sell"
    ddl(*USERS_TRIGGER.get(connection.vendor, USERS_TRIGGER["other"]), undo=undo)
    audit()
    warm(lambda: stock(2))
    outside("INSERT INTO app_sale (item_id, quantity) VALUES (1, 3)")
    audit()
    assert stock(2) == 7
    database().forget_catalogue()
    assert "app_sale" in database().catalogue(connection).indirect


def test_a_writer_that_has_not_heard_of_a_users_trigger_is_recorded(ddl):
    table = registry().tables["app_item"]
    before = database().catalogue(connection)
    if connection.vendor == "postgresql":
        sql = "BEFORE UPDATE ON app_item FOR EACH ROW EXECUTE FUNCTION suppress_redundant_updates_trigger()"
        ddl(f"CREATE TRIGGER own {sql}", undo="DROP TRIGGER own ON app_item")
    else:
        body = "SET @x = 1" if connection.vendor == "mysql" else "SELECT 1"
        ddl(
            f"CREATE TRIGGER own BEFORE UPDATE ON app_item FOR EACH ROW BEGIN {body}; END",
            undo="DROP TRIGGER own",
        )
    audit()
    database().catalogue = lambda _: before
    marked_update(table)
    assert backlog() == 1


@pytest.mark.databases("postgresql", "mariadb")
def test_a_write_through_a_view_and_by_a_function(ddl):
    if connection.vendor == "postgresql":
        body = "LANGUAGE sql AS 'UPDATE app_item SET stock = 4 WHERE id = 1 RETURNING 1'"
    else:
        body = "BEGIN UPDATE app_item SET stock = 4 WHERE id = 1; RETURN 1; END"
    ddl(
        "CREATE VIEW shown AS SELECT * FROM app_item",
        f"CREATE FUNCTION restock() RETURNS int {body}",
        undo=["DROP VIEW shown", "DROP FUNCTION restock"],
    )
    for sql, expected in [("UPDATE shown SET stock = 3 WHERE id = 1", 3), ("SELECT restock()", 4)]:
        warm()
        outside(sql)
        audit()
        assert stock() == expected
    database().forget_catalogue()
    assert {"shown", "restock"} <= database().catalogue(connection).indirect


@pytest.mark.databases("postgresql", "mariadb")
def test_a_cascade_that_no_model_declares(ddl):
    if connection.vendor == "mysql":  # it makes an index for the key, and leaves it behind
        ddl(undo="DROP INDEX in_lot ON app_item")
    ddl(
        "CREATE TABLE region (id int PRIMARY KEY)",
        "CREATE TABLE lot (id int PRIMARY KEY, region int)",
        "ALTER TABLE lot ADD FOREIGN KEY (region) REFERENCES region (id) ON DELETE CASCADE",
        "INSERT INTO region VALUES (1)",
        "INSERT INTO lot VALUES (10, 1)",
        "ALTER TABLE app_item ADD CONSTRAINT in_lot FOREIGN KEY (stock) REFERENCES lot (id) "
        "ON DELETE CASCADE ON UPDATE CASCADE",
        undo=["ALTER TABLE app_item DROP CONSTRAINT in_lot", "DROP TABLE lot", "DROP TABLE region"],
    )
    assert bool(database().vetting.problems(connection)) == (connection.vendor == "mysql")
    assert triggers.install(connection) == {}
    for sql, expected in [("UPDATE lot SET id = 11", 11), ("DELETE FROM region", None)]:
        audit()
        warm()
        outside(sql)
        audit()
        assert stock_or_none() == expected


@pytest.mark.databases("sqlite", "mariadb")
def test_replace_deletes_a_row_by_another_unique_key():
    Item.objects.filter(pk=1).update(slug="lamp")
    audit()
    warm()
    outside(
        "REPLACE INTO app_item (id, name, slug, stock, active, notes) VALUES (3, '', 'lamp', 1, true, '')"
    )
    audit()
    assert (stock_or_none(1), cached(lambda: stock(2))) == (None, 10)


@postgresql
@pytest.mark.psycopg3
def test_copy_merge_truncate_and_a_replication_role():
    assert warm(lambda: stock_or_none(3)) is None
    with (
        outsider() as run,
        run.driver.cursor().copy("COPY app_item (id, name, stock, active, notes) FROM STDIN") as copy,
    ):
        copy.write_row([3, "", 5, True, ""])
    audit()
    assert stock(3) == 5
    for statements, expected in [
        (["MERGE INTO app_item USING (SELECT 1 AS n) s ON id = n WHEN MATCHED THEN UPDATE SET stock = 3"], 3),
        ([insert_item(1) + " ON CONFLICT (id) DO UPDATE SET stock = 4"], 4),
        (["SET session_replication_role = replica", "UPDATE app_item SET stock = 5 WHERE id = 1"], 5),
        (["TRUNCATE app_item CASCADE"], None),
    ]:
        warm()
        outside(*statements)
        audit()
        assert stock_or_none() == expected


@postgresql
def test_a_partition_is_watched_under_its_own_name(ddl):
    ddl(
        "ALTER TABLE app_stocking RENAME TO plain",
        "CREATE TABLE app_stocking (LIKE plain) PARTITION BY LIST (store)",
        "CREATE TABLE first_store PARTITION OF app_stocking FOR VALUES IN (1)",
        "INSERT INTO first_store VALUES (1, 1, 10)",
        undo=["DROP TABLE app_stocking", "ALTER TABLE plain RENAME TO app_stocking"],
    )
    assert triggers.install(connection) == {}
    audit()
    assert warm(lambda: Stocking.objects.get(pk=(1, 1)).count) == 10
    outside("UPDATE first_store SET count = 3")
    audit()
    assert Stocking.objects.get(pk=(1, 1)).count == 3
    outside("CREATE TABLE second_store PARTITION OF app_stocking FOR VALUES IN (2)")
    for sql, expected in [
        ("INSERT INTO second_store VALUES (2, 1, 10)", [10]),
        ("UPDATE second_store SET count = 3", [3]),
        ("TRUNCATE second_store", []),
    ]:
        audit()
        warm(lambda: Stocking.objects.in_bulk([(2, 1)]))
        outside(sql)
        audit()
        assert [each.count for each in Stocking.objects.in_bulk([(2, 1)]).values()] == expected


@postgresql
def test_a_cascade_back_into_a_marked_statements_table_is_recorded(ddl):
    ddl(
        "UPDATE app_item SET stock = 1",
        "ALTER TABLE app_item ADD CONSTRAINT tree FOREIGN KEY (stock) REFERENCES app_item ON DELETE CASCADE",
        undo="ALTER TABLE app_item DROP CONSTRAINT tree",
    )
    audit()
    warm(lambda: stock(2))
    with database().marked(
        connection, registry().tables["app_item"], "DELETE FROM app_item WHERE id = 1"
    ) as sql:
        execute_untracked(connection, sql)
    audit()
    assert stock_or_none(2) is None


def test_a_generated_column_that_the_model_takes_for_an_ordinary_one(ddl):
    ranked = connection.ops.quote_name("rank")
    kind = "VIRTUAL" if connection.vendor == "sqlite" else "STORED"
    ddl(
        f"ALTER TABLE app_book DROP COLUMN {ranked}",
        f"ALTER TABLE app_book ADD COLUMN {ranked} int GENERATED ALWAYS AS (2 * stock) {kind}",
        "INSERT INTO app_book (id, title, stock, active, extra) VALUES (1, '', 1, true, '{}')",
        undo=[f"ALTER TABLE app_book DROP COLUMN {ranked}", f"ALTER TABLE app_book ADD COLUMN {ranked} int"],
    )
    audit()

    def total():
        return Book.objects.aggregate(total=Sum("rank"))["total"]

    assert warm(total) == 2
    Book.objects.filter(pk=1).update(stock=5)
    assert total() == 10


@pytest.mark.databases("mariadb")
def test_a_truncate_is_noticed_even_if_it_had_to_wait(ddl):
    Stocking.objects.create(store=1, sku=1)

    def count():
        return len(Stocking.objects.in_bulk([(1, 1)]))

    def is_waiting(verb):
        state = "SELECT 1 FROM information_schema.processlist WHERE state LIKE 'Waiting for table metadata%'"
        return lambda: outside(f"{state} AND info LIKE '{verb}%'")

    with ThreadPoolExecutor(2) as pool, transaction.atomic():
        Stocking.objects.uncached().count()
        pool.submit(outside, "TRUNCATE app_stocking")
        wait_until(is_waiting("TRUNCATE"), "the TRUNCATE to wait")
        auditing = pool.submit(elsewhere, audit)
        wait_until(lambda: auditing.done() or is_waiting("SELECT")(), "the audit")
        assert warm(count) == 1
    audit()
    assert count() == 0
