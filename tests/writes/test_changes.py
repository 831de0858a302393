"""The database says which columns a write really changed, and in which scopes."""

from datetime import date
from decimal import Decimal

import pytest
from django.db import connection, transaction
from django.db.models import F
from django.test.utils import CaptureQueriesContext

from cacheguard.writes.write_set import WriteSet
from tests.app.models import Book, Shelf, Tag
from tests.writes.models import Lot
from tests.writes.support import SERVING, elsewhere, run

pytestmark = SERVING


@pytest.fixture
def changes_of(monkeypatch):
    """Gives the keys, columns and shelves of each change that a call makes. Books 1 and 2 share shelf 1."""
    Shelf.objects.bulk_create(Shelf(pk=pk) for pk in (1, 2, 3))
    Book.objects.bulk_create(
        Book(pk=pk, slug=f"b{pk}", stock=5, shelf_id=shelf, extra={"n": 1})
        for pk, shelf in [(1, 1), (2, 1), (3, 2)]
    )
    add, seen = WriteSet.add, []
    monkeypatch.setattr(
        WriteSet, "add", lambda written, names, change: (seen.append(change), add(written, names, change))
    )

    def numbers(values):
        return None if values is None else sorted(map(int, values))

    def changes(write, scope="shelf_id"):
        seen.clear()
        write()
        return [
            (
                numbers(each.keys),
                None if each.columns is None else set(each.columns),
                numbers(each.scopes.get(scope)),
            )
            for each in seen
        ]

    return changes


def edit(model, pk, **values):
    instance = model.objects.uncached().get(pk=pk)
    for name, value in values.items():
        setattr(instance, name, value)
    return instance


def books(**filters):
    return Book.objects.filter(**filters)


WRITES = {
    "save": (lambda: edit(Book, 1, stock=4).save(), [([1], {"stock"}, [1])]),
    "save as it is": (lambda: edit(Book, 1).save(), [([1], set(), [])]),
    "move": (lambda: edit(Book, 1, shelf_id=3).save(), [([1], {"shelf_id"}, [1, 3])]),
    "move out": (lambda: books(pk=3).update(shelf=None), [([3], {"shelf_id"}, [2])]),
    "change of case": (lambda: books(pk=1).update(title="BOOK"), [([1], {"title"}, [1])]),
    "1 to true": (lambda: books(pk=1).update(extra={"n": True}), [([1], {"extra"}, [1])]),
    "sell": (lambda: books(pk=3, stock__gt=0).update(stock=F("stock") - 1), [([3], {"stock"}, [2])]),
    "sell none": (lambda: books(pk=3).update(stock=F("stock") - 0), [([3], set(), [])]),
    "count from another column": (lambda: books(pk=3).update(stock=F("id") + 2), [([3], set(), [])]),
    "count a foreign key": (lambda: books(pk=3).update(shelf=F("shelf") + 1), [([3], {"shelf_id"}, [2, 3])]),
    "sold out": (lambda: books(pk=3, stock__gt=9).update(stock=0), []),
    "by a unique key": (lambda: books(slug="b3").update(stock=5, rank=1), [([3], {"rank"}, [2])]),
    "by a filter": (lambda: books(shelf=1).update(stock=5, active=True, rank=1), [([1, 2], {"rank"}, [1])]),
    "move by a filter": (lambda: books(shelf=1).update(shelf=3), [([1, 2], {"shelf_id"}, [1, 3])]),
    "bulk_update": (
        lambda: Book.objects.bulk_update([edit(Book, 1), edit(Book, 3, rank=2)], ["stock", "rank"]),
        [([1, 3], {"rank"}, [2])],
    ),
    "create": (lambda: Book.objects.create(pk=7, shelf_id=3), [([7], set(), [3])]),
    "delete": (lambda: books(pk=3).delete(), [([3], None, [2])]),
}


def test_a_change_has_the_columns_that_really_changed_and_the_scopes_before_and_after(changes_of):
    for name, (write, expected) in WRITES.items():
        if connection.vendor == "mysql" and name.endswith("by a filter"):
            continue  # the triggers name those rows
        with transaction.atomic():
            assert changes_of(write) == expected, name
            transaction.set_rollback(True)


@pytest.mark.databases("mariadb")
def test_the_triggers_name_the_rows_and_scopes_of_a_filter_without_a_unique_key(changes_of):
    changes = changes_of(lambda: books(shelf=1).update(shelf=3))
    assert changes[-2:] == [([1], None, [1, 3]), ([2], None, [1, 3])]


def test_a_many_to_many_link_is_in_the_scope_of_its_own_book(changes_of):
    book, tag = Book.objects.get(pk=2), Tag.objects.create(name="new")
    for write in (book.tags.add, book.tags.remove):
        assert [scopes for _, _, scopes in changes_of(lambda write=write: write(tag), "book_id")] == [[2]]


def test_old_values_are_the_databases_and_not_the_instances(changes_of):
    book = Book.objects.get(pk=1)
    elsewhere(lambda: books(pk=1).update(shelf=2, rank=9))
    assert changes_of(book.save) == [([1], {"shelf_id", "rank"}, [1, 2])]


def test_an_upsert_does_not_know_the_scope_that_a_row_has_left(changes_of):
    target = {"unique_fields": ["id"]} if connection.features.supports_update_conflicts_with_target else {}

    def upsert(*fields):
        return lambda: Book.objects.bulk_create(
            [Book(pk=1, shelf_id=3)], update_conflicts=True, update_fields=fields, **target
        )

    assert changes_of(upsert("stock")) == [([1], {"stock"}, [1])]
    assert changes_of(upsert("shelf")) == [([1], {"shelf_id"}, None)]


def test_values_that_the_driver_converts_are_compared_rightly(changes_of):
    Lot.objects.create(pk=1, price=Decimal("1.50"), weight=2, packed=date(2030, 1, 1))
    assert changes_of(edit(Lot, 1).save) == [([1], set(), None)]
    assert changes_of(edit(Lot, 1, weight=2.0000000001).save) == [([1], {"weight"}, None)]


@pytest.mark.databases("postgresql")
def test_an_old_value_that_the_driver_cannot_read_fails_no_write(changes_of):
    Lot.objects.create(pk=1, price=1, weight=2, packed=date(2030, 1, 1))
    for rows in (Lot.objects.filter(pk=1), Lot.objects.filter(weight=2)):
        run("UPDATE writes_lot SET packed = 'infinity'")
        assert changes_of(lambda rows=rows: rows.update(packed=date(2030, 1, 1))) == [([1], {"packed"}, None)]


def test_a_foreign_key_that_awaits_its_migration_fails_no_update(changes_of):
    run("ALTER TABLE app_book RENAME COLUMN shelf_id TO old_shelf")
    try:
        assert books(pk=1).update(stock=4) == 1
    finally:
        run("ALTER TABLE app_book RENAME COLUMN old_shelf TO shelf_id")
    assert Book.objects.get(pk=1).stock == 4


@pytest.mark.databases("postgresql")
@pytest.mark.psycopg3
def test_a_counters_old_value_is_not_read(changes_of):
    with CaptureQueriesContext(connection) as seen:
        books(pk=1).update(stock=F("stock") + 1)
        books(pk=1).update(stock=F("stock") * 2)
    assert ["FOR NO KEY UPDATE" in query["sql"] for query in seen] == [False, True]
