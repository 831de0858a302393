"""Each way in which Django writes, in each kind of transaction, beside plain Django."""

from contextlib import nullcontext
from uuid import UUID

import django
import pytest
from django.core import serializers
from django.db import connection, transaction
from django.db.models import Count, Exists, F, OuterRef, Q, Subquery, Window
from django.db.models.functions import Length, Rank, Upper

from tests.app.models import Book, Item, Place, Restaurant, Sale, Shelf, Stocking, Tag, Ticket
from tests.helpers import no_queries
from tests.writes.models import Dog, Kennel, Owner, Pet, PlainItem
from tests.writes.support import (
    MODES,
    SERVING,
    assert_fresh,
    begun_in_sql,
    is_cached,
    manual,
    outcome,
    plain_django,
    rows,
    run,
    set_stock,
    stock,
    warm,
)

pytestmark = SERVING

KEYS = {
    Item: [1, 2, 3, 7],
    Pet: [1, 2, 3, 4, 5],
    Place: [1, 2, 7],
    Restaurant: [1, 2, 7],
    Tag: ["a", "b"],
    Ticket: [UUID(int=1), UUID(int=2)],
}


def populate(model):
    if model is Item:
        for each in (Sale, Item, Shelf):
            run(f"DELETE FROM {each._meta.db_table}")
        Shelf.objects.bulk_create([Shelf(pk=1, name="top"), Shelf(pk=2, name="low")])
        Item.objects.bulk_create(
            Item(pk=pk, name=name, slug=name, stock=pk - 1, shelf_id=shelf)
            for pk, name, shelf in [(1, "a", 1), (2, "b", None), (3, "c", 2)]
        )
        Sale.objects.create(pk=1, item_id=1)
    elif model is Pet:
        run("DELETE FROM writes_pet")
        Owner.objects.bulk_create([Owner(pk=1), Owner(pk=2)], ignore_conflicts=True)
        links = [{"keeper_id": 2}, {"walker_id": 2}, {"feeder_id": 2}, {"vet_id": 2}, {"keeper_id": 1}]
        Pet.objects.bulk_create(Pet(pk=pk, **link) for pk, link in enumerate(links, 1))
    elif model in (Place, Restaurant):
        Place.objects.all().delete()
        for pk in (1, 2):
            Restaurant.objects.create(pk=pk, name=f"place {pk}", stars=pk)
    else:
        model.objects.all().delete()
        model.objects.bulk_create(model(pk=pk) for pk in KEYS[model])


def upsert():
    target = {"unique_fields": ["slug"]} if connection.features.supports_update_conflicts_with_target else {}
    Item.objects.bulk_create(
        [Item(pk=7, slug="a", stock=5)], update_conflicts=True, update_fields=["stock"], **target
    )


def load_fixture():
    fixture = '[{"model": "app.item", "pk": 1, "fields": {"name": "loaded"}}]'
    for each in serializers.deserialize("json", fixture):
        each.save()


def where(*args, **kwargs):
    return Item.objects.filter(*args, **kwargs)


SOLD = Exists(Sale.objects.filter(item=OuterRef("pk")))
FIRST = Subquery(Sale.objects.order_by("pk").values("item")[:1])

# The model to watch, the write, and the keys that may leave the cache. None: any.
WRITES = {
    "save": (Item, lambda: Item(pk=1, name="saved").save(), [1]),
    "save a text pk": (Item, lambda: Item(pk="1", name="saved").save(), [1]),
    "save some fields": (Item, lambda: Item(pk=1, stock=F("stock") + 5).save(update_fields=["stock"]), [1]),
    "save through a plain proxy": (Item, lambda: PlainItem(pk=1, name="proxy").save(), [1]),
    "create": (Item, lambda: Item.objects.create(pk=7).pk, [7]),
    "get_or_create": (Item, lambda: [Item.objects.get_or_create(pk=7)[1] for _ in range(2)], [7]),
    "update_or_create": (
        Item,
        lambda: Item.objects.update_or_create(slug="a", defaults={"stock": 9})[1],
        [1],
    ),
    "fixture": (Item, load_fixture, [1]),
    "bulk_create": (Item, lambda: len(Item.objects.bulk_create([Item(pk=7), Item(pk=8)])), [7]),
    "bulk_create ignoring": (
        Item,
        lambda: len(Item.objects.bulk_create([Item(pk=7), Item(pk=1)], ignore_conflicts=True)),
        [1, 7],
    ),
    "upsert": (Item, upsert, [1, 7]),
    "bulk_update": (
        Item,
        lambda: Item.objects.bulk_update([Item(pk=1, stock=8), Item(pk=2, stock=9)], ["stock"]),
        [1, 2],
    ),
    "sell": (Item, lambda: where(pk=2, stock__gt=0).update(stock=F("stock") - 1), [2]),
    "update the filtered column": (Item, lambda: where(stock=0).update(stock=1), [1]),
    "update by a unique column": (Item, lambda: where(slug="a").update(slug="z"), [1]),
    "update by OR": (Item, lambda: where(Q(pk=1) | Q(name="b")).update(name=Upper("name")), [1, 2]),
    "update by exclusion": (Item, lambda: Item.objects.exclude(pk=3).update(stock=7), [1, 2]),
    "update by a join": (Item, lambda: where(shelf__name="top").update(stock=7), [1]),
    "update by a subquery": (Item, lambda: where(SOLD).update(stock=7), [1]),
    "update by a sliced subquery": (Item, lambda: where(pk=FIRST).update(stock=7), [1]),
    "update by an aggregate": (
        Item,
        lambda: Item.objects.annotate(n=Count("sales")).filter(n=1).update(stock=7),
        [1],
    ),
    "update by an annotation": (
        Item,
        lambda: Item.objects.annotate(n=Length("name") + F("stock")).filter(n=1).update(stock=F("n")),
        [1],
    ),
    "update by extra()": (Item, lambda: Item.objects.extra(where=["name LIKE 'a%%'"]).update(stock=7), [1]),
    "update in order": (Item, lambda: where(stock__lt=2).order_by("-name").update(stock=7), [1, 2]),
    "update through a plain proxy": (Item, lambda: PlainItem.objects.filter(name="a").update(stock=7), [1]),
    "update everything": (Item, lambda: Item.objects.update(stock=7), None),
    "update a primary key": (Item, lambda: where(pk=2).update(id=7), None),
    "reverse add": (Item, lambda: Shelf(pk=1).items.add(Item.objects.get(pk=2)), [2]),
    "reverse remove": (Item, lambda: Shelf(pk=1).items.remove(Item.objects.get(pk=1)), [1]),
    "reverse clear": (Item, lambda: Shelf(pk=1).items.clear(bulk=True), [1]),
    "delete": (Item, lambda: Item(pk=1).delete(), [1]),
    "delete by a filter": (Item, lambda: where(stock__lt=2).delete(), [1, 2]),
    "delete a guarded parent": (Item, lambda: Shelf(pk=1).delete(), [1]),
    "fast delete": (Pet, lambda: Pet.objects.filter(vet=2).delete(), [4]),
    "fast delete by a join": (Pet, lambda: Pet.objects.filter(keeper__walked__name="pet").delete(), [1]),
    "cascade, SET_NULL, SET_DEFAULT and SET": (Pet, lambda: Owner(pk=2).delete(), [1, 2, 3, 4]),
    "save a child, read its parent": (Place, lambda: Restaurant(pk=1, id=1, name="new").save(), [1]),
    "save a parent, read its child": (Restaurant, lambda: Place(pk=1, name="new").save(), [1]),
    "create a child": (Restaurant, lambda: Restaurant.objects.create(pk=7).pk, [7]),
    "update a child's parent": (
        Place,
        lambda: Restaurant.objects.filter(stars=1).update(name="x", stars=5),
        [1],
    ),
    "update a child by its parent": (
        Restaurant,
        lambda: Restaurant.objects.filter(name="place 1").update(stars=5),
        [1],
    ),
    "delete a child, read its parent": (Place, lambda: Restaurant.objects.get(pk=1).delete(), [1]),
    "delete a parent, read its child": (Restaurant, lambda: Place(pk=1).delete(), [1]),
    "delete by a text key": (Tag, lambda: Tag.objects.filter(pk="a").delete(), ["a"]),
    "update by a UUID": (
        Ticket,
        lambda: Ticket.objects.filter(pk=UUID(int=1).hex).update(seat=1),
        [UUID(int=1)],
    ),
    "update UUID rows by a filter": (
        Ticket,
        lambda: Ticket.objects.filter(pk__lt=UUID(int=2)).update(seat=1),
        [UUID(int=1)],
    ),
}


def attempt(mode, write):
    def whole():
        with mode():
            return write()

    return outcome(whole)


@pytest.mark.parametrize("name", WRITES)
def test_a_write_does_what_djangos_does_and_drops_only_its_own_rows(name):
    model, write, touched = WRITES[name]
    keys, expected = KEYS[model], {}
    modes = [nullcontext, transaction.atomic, manual, begun_in_sql]
    with plain_django():
        for mode in modes:
            populate(model)
            expected[mode] = attempt(mode, write), rows(model.objects, keys)
    for mode in modes:
        populate(model)
        before = warm(model, keys)
        result = attempt(mode, write)
        dropped = [pk for pk in keys if not is_cached(model, pk)]
        assert (result, rows(model.objects.uncached(), keys)) == expected[mode], mode
        assert_fresh(model, keys)
        assert touched is None or set(dropped) <= set(touched), mode
        assert expected[nullcontext][1] != before


FAILURES = {
    "duplicate": lambda: Item.objects.create(pk=1),
    "duplicate by a filter": lambda: where(name="b").update(slug="a"),
    "missing parent": lambda: where(name="b").update(shelf=99),
    "null": lambda: where(pk=1).update(name=None),
    "bad value": lambda: where(name="a").update(stock="many"),
    "bad value and no row": lambda: where(name="none").update(stock="many"),
    "aggregate": lambda: where(name="a").update(stock=Count("pk")),
    "window in the filter": lambda: (
        Item.objects.annotate(n=Window(Rank(), order_by="name")).filter(n=1).update(stock=7)
    ),
    "aggregate in the filter": lambda: Item.objects.annotate(n=Count("slug")).filter(n=1).update(stock=7),
    "no row": lambda: Item(pk=99).save(force_update=True),
    "sold out": lambda: where(pk=1, stock__gt=0).update(stock=F("stock") - 1),
    "empty filter": lambda: where(name__in=[]).update(stock=1),
}


def test_a_write_that_changes_nothing_ends_as_djangos_does():
    populate(Item)
    with plain_django():
        expected = {(name, mode): attempt(mode, write) for name, write in FAILURES.items() for mode in MODES}
    before = warm(Item, KEYS[Item])
    assert {(name, mode): attempt(mode, FAILURES[name]) for name, mode in expected} == expected
    assert rows(Item.objects, KEYS[Item]) == rows(Item.objects.uncached(), KEYS[Item]) == before
    assert set_stock(4) == 1
    assert stock() == 4


def test_a_sale_that_finds_no_stock_leaves_the_row_cached(items):
    assert where(pk=1, stock__gt=10).update(stock=0) == 0
    assert is_cached(Item, 1)


def test_a_save_after_an_update_keeps_what_was_sold(items):
    where(pk=1).update(stock=F("stock") - 7)
    Item.objects.get(pk=1).save()
    assert stock() == Item.objects.uncached().get(pk=1).stock == 3


@pytest.mark.parametrize(
    "create",
    [
        lambda: Item.objects.create(name="new"),
        lambda: Item.objects.bulk_create([Item(), Item()]),
        lambda: Item.objects.bulk_create([Item(), Item()], ignore_conflicts=True),
    ],
    ids=["create", "bulk_create", "ignore_conflicts"],
)
def test_rows_numbered_by_the_database_end_only_their_own_sentinels(create):
    last = Item.objects.create().pk
    keys = [last, last + 1, last + 2, last + 50]
    warm(Item, keys)
    create()
    assert is_cached(Item, last)
    assert is_cached(Item, last + 50)
    assert_fresh(Item, keys)
    assert Item.objects.get(pk=last + 1)


def test_a_composite_key_names_its_rows():
    Stocking.objects.bulk_create(
        [Stocking(store=1, sku=1), Stocking(store=1, sku=2), Stocking(store=2, sku=1)]
    )
    for key in [(1, 1), (1, 2), (2, 1)]:
        Stocking.objects.get(pk=key)
    assert Stocking.objects.filter(store=1).update(count=4) == 2
    assert Stocking.objects.filter(pk=(1, 2)).delete()[0] == 1
    with no_queries():
        assert Stocking.objects.get(pk=(2, 1)).count == 0
    assert Stocking.objects.get(pk=(1, 1)).count == 4
    assert outcome(lambda: Stocking.objects.get(pk=(1, 2))) is Stocking.DoesNotExist


def test_many_to_many_writes_reach_cached_queries():
    book, tag = Book.objects.create(), Tag.objects.create(name="new")
    for change, expected in [(book.tags.add, [tag]), (book.tags.remove, []), (book.tags.add, [tag])]:
        list(book.tags.all())
        change(tag)
        assert list(book.tags.all()) == expected
    tag.delete()
    assert list(book.tags.all()) == []


def test_a_childs_foreign_key_follows_the_deletion_of_its_parent():
    populate(Item)
    assert Item.objects.get(pk=1).shelf.name == "top"
    Shelf.objects.filter(name="top").delete()
    assert Item.objects.get(pk=1).shelf is None


@pytest.fixture
def database_cascade():
    if django.VERSION >= (6, 1):
        yield
        return
    with connection.schema_editor() as editor:
        editor.delete_model(Dog)
    run(
        "CREATE TABLE writes_dog (id bigint PRIMARY KEY, home_id bigint, visits_id bigint,"
        " FOREIGN KEY (home_id) REFERENCES writes_kennel (id) ON DELETE CASCADE,"
        " FOREIGN KEY (visits_id) REFERENCES writes_kennel (id) ON DELETE SET NULL)"
    )
    yield
    with connection.schema_editor() as editor:
        editor.delete_model(Dog)
        editor.create_model(Dog)


@pytest.mark.parametrize(
    "delete", [lambda: Kennel(pk=1).delete(), lambda: run("DELETE FROM writes_kennel")], ids=["orm", "sql"]
)
def test_a_cascade_in_the_database_leaves_no_stale_child(database_cascade, delete):
    Kennel.objects.create(pk=1)
    Dog.objects.bulk_create([Dog(pk=1, home_id=1), Dog(pk=2, visits_id=1)])
    warm(Dog, [1, 2])
    with transaction.atomic():
        delete()
    assert rows(Dog.objects, [1, 2]) == {2: [2, None, None]}
