"""How many round trips a write waits for. docs/writes.md has the same table."""

from datetime import UTC, datetime

import pytest
from django.db import connection, transaction
from django.db.models import F

from tests.app.models import Book, Item, Sale, Shelf
from tests.helpers import cached
from tests.writes.models import Lot, Pet
from tests.writes.support import SERVING, is_cached, plain_django, round_trips, run, set_stock, stock, warm

pytestmark = SERVING


# Instances from the cache, by their keys.
served = {}


def save_one():
    served[1].name = "saved"
    served[1].save()


@transaction.atomic
def save_ten():
    for pet in served.values():
        pet.name = "ten"
        pet.save()


# To the database and to Redis: on PostgreSQL, MariaDB and SQLite.
WORK = {
    "save() of an instance from the cache": (save_one, (1, 2), (6, 2), (0, 2)),
    "save() of another": (lambda: Pet(pk=11, name="saved").save(), (2, 2), (5, 2), (0, 2)),
    "create()": (lambda: Pet.objects.create(pk=12), (2, 2), (3, 2), (0, 2)),
    "update() by key": (lambda: Pet.objects.filter(pk=2).update(name="b"), (2, 2), (5, 2), (0, 2)),
    "update() of a counter": (
        lambda: Item.objects.filter(pk=1).update(stock=F("stock") - 1),
        (2, 2),
        (4, 2),
        (0, 2),
    ),
    "update() by a filter": (lambda: Pet.objects.filter(name="b").update(name="c"), (2, 2), (8, 2), (0, 2)),
    "update() of no row": (lambda: Pet.objects.filter(pk=99).update(name="c"), (2, 0), (4, 0), (0, 0)),
    "delete() of an instance": (lambda: Pet(pk=12).delete(), (2, 2), (4, 2), (0, 2)),
    "delete() by a filter": (lambda: Pet.objects.filter(name="c").delete(), (3, 2), (9, 2), (0, 2)),
    "raw SQL": (lambda: run("UPDATE writes_pet SET name = 'raw' WHERE id = 3"), (5, 2), (8, 2), (0, 2)),
    "ten saves in a transaction": (save_ten, (12, 2), (43, 2), (0, 2)),
}


def count_each(read):
    Pet.objects.all().delete()
    Pet.objects.bulk_create(Pet(pk=pk) for pk in range(1, 12))
    counted = {}
    for name, (write, *_) in WORK.items():
        Pet.objects.get_or_create(pk=2)
        read()
        served.update(Pet.objects.in_bulk(range(1, 11)))
        counted[name] = round_trips(write)
    return counted


@pytest.mark.psycopg3
def test_each_write_waits_for_as_many_round_trips_as_are_documented(items):
    column = ["postgresql", "mysql", "sqlite"].index(connection.vendor)
    for _ in range(2):  # the first round loads the scripts and the catalogue
        counted = count_each(lambda: warm(Pet, range(1, 11)))
    assert counted == {name: counts[column] for name, (_, *counts) in WORK.items()}
    assert all(is_cached(Pet, pk) for pk in range(1, 11))


@pytest.mark.databases("postgresql")
@pytest.mark.psycopg3
def test_plain_django_waits_for_as_many_as_are_documented(items):
    with plain_django():
        counted = count_each(lambda: None)
    more = {name: trips for name, (trips, _) in counted.items() if trips != 1}
    assert more == {"delete() by a filter": 3, "ten saves in a transaction": 12}


@pytest.mark.databases("postgresql", "mariadb")
@pytest.mark.psycopg3
def test_a_write_to_an_unguarded_table_waits_for_what_djangos_does(items):
    def write():
        sale = Sale.objects.create(item_id=1)
        Sale.objects.filter(quantity=1).update(quantity=2)
        with transaction.atomic():
            run("UPDATE app_sale SET quantity = 3")
            sale.delete()

    write()
    guarded = round_trips(write)
    with plain_django():
        assert guarded == round_trips(write)


@pytest.mark.databases("postgresql", "mariadb")
@pytest.mark.psycopg3
def test_cached_reads_in_a_transaction_add_no_query(items):
    @transaction.atomic
    def page():
        for _ in range(5):
            stock()

    page()
    assert round_trips(page)[0] == round_trips(transaction.atomic()(lambda: None))[0]


@pytest.mark.parametrize(
    "then",
    [
        lambda: set_stock(4),
        lambda: run("UPDATE app_item SET stock = 4"),
        lambda: Item.objects.update(stock=4),
    ],
    ids=["by key", "raw", "whole table"],
)
def test_a_saved_row_that_is_written_again_is_not_stored_as_it_was_saved(items, then):
    with transaction.atomic():
        Item(pk=1, stock=3).save()
        then()
    assert stock() == 4


@pytest.mark.databases("postgresql")
@pytest.mark.parametrize("then", [lambda: None, lambda: set_stock(4, pk=2)])
def test_a_saved_row_that_the_driver_rolled_back_is_not_stored(items, then):
    with transaction.atomic():
        Item(pk=1, stock=3).save()
        connection.connection.rollback()
        then()
    assert stock() == 10


def test_a_stored_row_is_what_a_select_would_give():
    book = Book.objects.create(shelf=Shelf.objects.create())
    warm(Book, [book.pk])
    book.stock, book.extra, book.rank = "3", {"a": (1, None)}, 2.0
    book.save()
    stored, selected = cached(lambda: Book.objects.get(pk=book.pk)), Book.objects.uncached().get(pk=book.pk)
    assert repr(vars(stored) | {"_state": None}) == repr(vars(selected) | {"_state": None})


@pytest.mark.databases("postgresql")
@pytest.mark.psycopg3
def test_a_row_that_was_returned_in_another_time_zone_is_not_stored():
    noon = datetime(2030, 1, 1, 12, tzinfo=UTC)
    lot = Lot.objects.create(price=1, weight=1, packed=noon.date(), sold=noon)
    warm(Lot, [lot.pk])
    with transaction.atomic():
        run("SELECT 1")  # the driver begins the transaction only now
        connection.connection.pgconn.exec_(b"SET LOCAL TIME ZONE 'Asia/Tokyo'")  # as a function might
        lot.save()
    assert not is_cached(Lot, lot.pk)
    assert cached(lambda: Lot.objects.get(pk=lot.pk)).sold == noon
