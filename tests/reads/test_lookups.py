"""Unique keys, relations and conditions, which every guarded model has served."""

import pytest
from django.core.exceptions import ValidationError
from django.db import connection, models, transaction
from django.db.models import F, Prefetch, Q

from tests.app.models import Book, Item, Sale, Shelf
from tests.helpers import queries
from tests.reads.oracle import assert_cached, assert_hit, assert_not_served, assert_right, assert_served
from tests.reads.zoo.models import Account, Profile


@pytest.fixture
def items():
    Shelf.objects.bulk_create([Shelf(pk=1, name="top"), Shelf(pk=2, name="low")])
    Item.objects.bulk_create(
        [
            Item(pk=1, slug="a", stock=5, shelf_id=1),
            Item(pk=2, slug="b", stock=0, shelf_id=2, active=False),
            Item(pk=3, slug=None, stock=-1),
        ]
    )


def test_a_unique_field_is_served_and_follows_its_row(items):
    reads = [
        lambda: Item.objects.get(slug="a"),
        lambda: Item.objects.get(slug="z"),
        lambda: Item.objects.in_bulk(["z", "b", "a"], field_name="slug"),
    ]
    assert_served(reads[0])
    for write in [
        lambda: Item.objects.filter(pk=1).update(stock=4),
        lambda: Item.objects.filter(slug="a").update(slug="z"),
        lambda: Item.objects.filter(pk=2).update(slug="a"),
        lambda: Item.objects.filter(pk=1).delete(),
        lambda: Item(pk=3, slug="z").save(),
        lambda: Item.objects.bulk_create([Item(pk=4, slug="b")]),
    ]:
        write()
        for read in reads:
            assert_cached(read)


def test_a_unique_lookup_outlives_writes_that_cannot_change_it(items):
    found, missing = lambda: Item.objects.get(slug="a"), lambda: Item.objects.get(slug="z")
    assert_cached(found)
    assert_cached(missing)
    Item.objects.filter(pk=2).update(stock=9)
    assert_hit(missing)
    Item.objects.create(pk=4, slug="d")
    Item.objects.filter(pk=2).update(slug="c")
    assert_hit(found)


def test_a_miss_ends_under_the_databases_own_collation():
    assert_cached(lambda: Account.objects.get(email="ABC"))
    Account.objects.create(pk=1, email="abc")
    assert Account.objects.get(email="ABC").email == "abc"
    Account.objects.update(email="xyz")
    assert_right(lambda: Account.objects.get(email="ABC"))
    assert_right(lambda: Account.objects.get(pk=1, email="XYZ"))
    assert_right(lambda: Account.objects.exclude(email="XYZ").get(pk=1))
    assert_right(lambda: Account.objects.in_bulk(["xyz", "XYZ"], field_name="email"))


def test_a_unique_constraint_is_served(configure):
    configure(MODELS={"zoo.Account": {"queries": False}})
    Account.objects.create(team=1, is_lead=True)
    assert_served(lambda: Account.objects.get(team=1, is_lead=True))
    assert_cached(lambda: Account.objects.get(team=1, is_lead=False))
    Account.objects.update(is_lead=False)
    assert_cached(lambda: Account.objects.get(team=1, is_lead=True))
    assert_cached(lambda: Account.objects.get(team=1, is_lead=False))


def test_a_constraint_that_the_database_does_not_enforce_is_not_relied_on():
    fields = ["seat"] if connection.features.supports_covering_indexes else ["seat", "badge"]
    Account.objects.create(seat=1, badge=1)
    for field in fields:
        assert_cached(lambda: Account.objects.get(**{field: 1}))
        with transaction.atomic():
            twin = Account.objects.create(**{field: 1})
            assert_right(lambda: Account.objects.get(**{field: 1}))
            twin.delete()
    if "badge" in fields:
        assert_cached(lambda: Account.objects.get(badge=1))
        Account.objects.create(badge=1)
        assert_right(lambda: Account.objects.get(badge=1))


def test_a_foreign_key_is_served_with_no_change_to_the_referring_model(items):
    assert_served(lambda: Sale(item_id=1).item.shelf)
    Sale.objects.bulk_create(Sale(item_id=pk) for pk in (1, 2, 3, 1))
    sales = lambda: list(Sale.objects.order_by("pk").prefetch_related("item__shelf"))
    assert_right(sales)
    with queries() as seen:
        sales()
    assert len(seen) == 1
    Shelf.objects.filter(pk=1).update(name="new")
    assert sales()[0].item.shelf.name == "new"


def test_a_prefetch_keeps_its_own_queryset(items):
    Book.objects.bulk_create(Book(pk=pk, shelf_id=1, rank=-pk) for pk in (1, 2))
    shelves = Shelf.objects.filter(pk__in=[1, 2])
    assert_served(lambda: Item.objects.prefetch_related("shelf").in_bulk([1, 2, 3]))
    assert_cached(lambda: Item.objects.prefetch_related(Prefetch("shelf", shelves.exclude(pk=1))).get(pk=1))
    assert_served(lambda: list(shelves.prefetch_related(Prefetch("books", Book.objects.order_by("rank")))))
    assert_right(
        lambda: list(shelves.prefetch_related(Prefetch("books", Book.objects.order_by("pk")[:1], "a")))
    )


def test_one_to_ones_and_keys_to_other_fields_are_served_both_ways():
    Account.objects.bulk_create([Account(pk=1, number=10), Account(pk=2, number=20)])
    reads = [
        lambda: Account.objects.get(pk=1).profile,
        lambda: Profile.objects.get(pk=1).account,
        lambda: Profile.objects.get(pk=1).mentor,
        lambda: Profile.objects.select_related("mentor__profile", "account").get(pk=1),
        lambda: list(Account.objects.select_related("profile")),
        lambda: list(Account.objects.prefetch_related("profile")),
    ]
    for write in [
        lambda: None,
        lambda: Profile.objects.create(pk=1, account_id=1, mentor_id=20),
        lambda: Profile.objects.filter(pk=1).update(account_id=2),
        lambda: Profile.objects.create(pk=2, account_id=1),
        lambda: Account.objects.filter(pk=1).delete(),
    ]:
        write()
        for read in reads:
            assert_cached(read)


def test_select_related_is_assembled_from_rows(items):
    read = lambda: Item.objects.select_related("shelf").in_bulk([1, 2, 3])
    assert_served(read)
    assert_served(lambda: Item.objects.select_related("shelf").only("slug", "shelf__name").get(pk=1))
    assert_hit(read)
    Shelf.objects.filter(pk=1).update(name="renamed")
    with queries() as seen:
        assert read()[1].shelf.name == "renamed"
    assert [("app_item" in statement, statement.count("%s")) for statement in seen] == [(False, 1)]


def test_select_related_that_cannot_be_assembled_is_djangos(items):
    for rows in [
        Item.objects.select_related("nothing"),
        Item.objects.select_related("slug"),
        Item.objects.select_related("shelf").only("slug"),
    ]:
        assert_not_served(lambda: rows.get(pk=1))


if hasattr(models, "FETCH_PEERS"):  # since Django 6.1

    def test_a_hit_has_its_readers_fetch_mode(items):
        assert_served(lambda: Item.objects.get(pk=1).shelf)
        assert_hit(lambda: Item.objects.fetch_mode(models.FETCH_RAISE).get(pk=1).shelf)
        assert_cached(lambda: Item.objects.fetch_mode(models.FETCH_RAISE).select_related("shelf").get(pk=1))
        peers = Item.objects.fetch_mode(models.FETCH_PEERS)
        assert_served(lambda: [item.shelf for item in peers.in_bulk([1, 2]).values()])


def test_refreshing_and_validating_reach_the_database(items):
    assert_served(lambda: Item.objects.get(pk=1).shelf)
    item = Item.objects.get(pk=1)
    for action in [
        item.refresh_from_db,
        lambda: item.refresh_from_db(from_queryset=Item.objects.all()),
    ]:
        with queries() as seen:
            action()
        assert len(seen) == 1
    Book.objects.create(slug="a")
    for _ in range(2):
        with queries() as seen, pytest.raises(ValidationError, match="already exists"):
            Book(slug="a").validate_unique()
        assert len(seen) == 1


def test_a_lookup_by_key_with_further_conditions_is_served_without_queries_being_on(items):
    assert_served(lambda: Item.objects.in_bulk([1, 2, 3]))
    for condition in [
        Q(active=True),
        Q(stock__gt=0),
        Q(stock__gte=0.5),
        Q(stock__lt=-0.5),
        Q(stock__in=[0, "5"]),
        Q(shelf=1),
        Q(shelf__pk__lte=1),
        Q(shelf__isnull=True),
        Q(slug=None),
        Q(shelf__in=[2]) | Q(active=True, stock__lte=0),
        ~Q(shelf=2) & ~Q(stock=5, active=False),
    ]:
        for rows in (Item.objects.filter(condition), Item.objects.exclude(condition)):
            assert_cached(lambda: list(rows.filter(pk__in=[3, 1, 2]).order_by("-shelf_id")[:2]))
    assert_cached(lambda: Item.objects.get(pk=1, slug="a"))


def test_other_conditions_are_the_databases(items):
    for condition in [
        Q(slug="A"),
        Q(slug__gt="A"),
        Q(slug__iexact="A"),
        Q(stock__gt=F("shelf_id")),
        Q(stock__lt=2**70),
        Q(shelf__in=[1, None]),
        Q(shelf__name="top"),
        Q(sales__quantity=1),
        Q(active=True) ^ Q(stock=0),
    ]:
        for rows in (Item.objects.filter(condition), Item.objects.exclude(condition)):
            assert_right(lambda: list(rows.filter(pk__in=[1, 2, 3]).order_by("pk")))


def test_a_deferred_field_is_loaded_from_the_cache(items):
    assert_served(lambda: Item.objects.only("name").get(pk=1).stock)
    Item.objects.filter(pk=1).update(stock=77)
    assert Item.objects.only("name").get(pk=1).stock == 77
