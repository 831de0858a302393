"""Querysets under `queries=True`."""

from contextlib import closing

import pytest
from django.core.paginator import Paginator
from django.db import connection
from django.db.models import F, Q
from django.views.generic import ListView

from cacheguard.memo import Memo
from tests.app.models import Book, Item, Shelf, Tag
from tests.helpers import queries, slot_key
from tests.reads.oracle import (
    assert_cached,
    assert_hit,
    assert_not_served,
    assert_right,
    assert_served,
    sql,
)
from tests.reads.zoo.models import Account, Profile


@pytest.fixture(autouse=True)
def books(serving):
    Shelf.objects.bulk_create([Shelf(pk=1, name="top"), Shelf(pk=2, name="low")])
    Tag.objects.bulk_create([Tag("new"), Tag("old")])
    Book.objects.bulk_create(
        Book(pk=pk, slug=f"s{9 - pk}", stock=5, rank=pk % 3 or None, shelf_id=2 - pk % 2)
        for pk in range(1, 7)
    )
    Book(pk=1).tags.add("new", "old")
    Book(pk=2).tags.add("new")


def listing():
    return list(
        Book.objects.filter(active=True, shelf__name="top").select_related("shelf").order_by("rank", "pk")
    )


def test_an_extra_ordering_by_a_joined_tables_column_is_served_and_follows_that_column():
    def shelves(term="app_book.slug"):
        return [each.pk for each in Shelf.objects.filter(books__pk__in=[1, 2]).extra(order_by=[term])]

    assert_served(shelves)
    assert shelves() == [2, 1]
    Book.objects.filter(pk=1).update(slug="first")
    assert shelves() == [1, 2]
    assert_not_served(lambda: shelves("app_book.stock + app_book.id"))


def test_querysets_are_served():
    for read in [
        listing,
        lambda: list(Book.objects.exclude(rank=1).order_by("-slug")[1:3]),
        lambda: list(Book.objects.filter(Q(slug__startswith="s3") | Q(rank__range=(2, 9))).order_by("pk")),
        lambda: list(Book.objects.order_by(F("rank").desc(nulls_last=True), "shelf__name", "pk").reverse()),
        lambda: list(Book.objects.filter(stock__gt=F("rank")).only("title").order_by("pk")),
        lambda: list(Book.objects.filter(tags__in=["new", "old"]).order_by("pk")),
        lambda: list(Book.objects.filter(tags__in=["new", "old"]).distinct().order_by("pk")),
        lambda: Book.objects.filter(tags__isnull=False).count(),
        lambda: Book.objects.filter(tags__isnull=False).distinct().count(),
        lambda: Book.objects.filter(rank=7).exists(),
        lambda: Book.objects.filter(rank=7).first(),
        Shelf.objects.filter(books__isnull=False).count,
        Book.objects.last,
        lambda: Book.objects.latest("slug"),
        lambda: Book.objects.get(stock=5),
        lambda: list(Shelf(pk=1).books.order_by("pk")),
        lambda: list(Book(pk=1).tags.order_by("name")),
        Tag("new").books.count,
        lambda: list(Paginator(Book.objects.order_by("slug"), 4).page(2)),
    ]:
        assert_served(read)


def test_a_list_view_is_served(rf):
    view = ListView.as_view(model=Book, paginate_by=2, ordering="slug")
    assert_served(lambda: list(view(rf.get("/?page=2")).context_data["object_list"]))


def test_a_queryset_with_no_ordering_has_its_rows_in_the_usual_order():
    if connection.vendor == "postgresql":  # it puts new rows wherever earlier tests' rows have left room
        sql("CLUSTER app_book USING app_book_pkey")
    assert_cached(lambda: list(Book.objects.all()))
    assert_cached(lambda: list(Book.objects.all()[:2]))


def test_selling_an_item_reloads_one_row_and_no_listing():
    assert_served(listing)
    Book.objects.filter(pk=2, stock__gt=0).update(stock=F("stock") - 1)
    assert_hit(listing)
    Book.objects.filter(pk=1, stock__gt=0).update(stock=F("stock") - 1)
    with queries() as seen:
        assert {book.pk: book.stock for book in listing()} == {1: 4, 3: 5, 5: 5}
    assert [("ORDER BY" in statement, statement.count("%s")) for statement in seen] == [(False, 1)]


def test_a_result_depends_on_nothing_that_it_does_not_read():
    count = lambda: Book.objects.filter(active=True, shelf__name="top").order_by("rank").count()
    assert_served(count)
    # MariaDB can say which columns changed only if the filter names a unique key.
    keys = {"pk__in": range(1, 6)} if connection.vendor == "mysql" else {}
    for write in [
        lambda: Book.objects.filter(stock=5, **keys).update(stock=4, title="new", rank=1),
        lambda: Book(pk=1, stock=3).save(update_fields=["stock"]),
        lambda: Book(pk=3).tags.add("old"),
        lambda: Tag.objects.create(name="other"),
        lambda: Item.objects.create(shelf_id=1),
    ]:
        write()
        assert_hit(count)


def test_a_result_follows_every_table_and_column_that_it_reads():
    reads = [listing, lambda: list(Book.objects.filter(tags="new").order_by("shelf__name", "pk"))]
    for write in [
        lambda: None,
        lambda: Book.objects.filter(pk=3).update(active=False),
        lambda: Book.objects.filter(pk=1).update(rank=9),
        lambda: Book.objects.filter(pk=4).update(shelf=1),
        lambda: Book(pk=7, shelf_id=1).save(),
        lambda: Book(pk=7, shelf_id=2).save(),
        lambda: Book(pk=7).tags.add("new"),
        lambda: Book.tags.through.objects.filter(book=7).update(book=5),
        lambda: Shelf.objects.filter(pk=1).update(name="aside"),
        lambda: Shelf(pk=2, name="top").save(),
        lambda: Book.objects.filter(pk=2).delete(),
        lambda: sql("DELETE FROM app_book_tags"),
    ]:
        write()
        for read in reads:
            assert_cached(read)


@pytest.mark.parametrize(
    ("model", "pk", "change"),
    [(Book, 3, "active = false"), (Book, 1, "rank = 9"), (Shelf, 1, "name = 'aside'")],
)
def test_a_row_that_is_newer_than_its_listing_is_not_returned_against_it(
    configure, redis_server, model, pk, change
):
    configure(LOCAL=False)
    assert_cached(listing)
    with closing(connection.create_cursor()) as unseen:  # as if its writer could not reach Redis
        unseen.execute(f"UPDATE {model._meta.db_table} SET {change} WHERE id = {pk}")
    redis_server.client().delete(slot_key(model, pk))
    assert_right(listing)


@pytest.mark.once
def test_a_model_may_have_none_for_its_ordering(monkeypatch):
    monkeypatch.setattr(Book._meta, "ordering", None)
    assert_cached(lambda: list(Book.objects.all()))


def test_a_models_own_ordering_is_followed():
    Account.objects.bulk_create([Account(pk=1, team=1), Account(pk=2, team=2)])
    assert_served(lambda: list(Account.objects.all()))
    assert_served(lambda: list(Account.objects.filter(pk__in=[1, 2])))
    Account.objects.filter(pk=1).update(team=3)
    assert [each.pk for each in Account.objects.all()] == [1, 2]


def test_ordering_by_a_relation_is_not_ordering_by_its_column(configure):
    configure(MODELS={"zoo.Profile": {"queries": True}})
    for pk in (1, 2):
        Profile.objects.create(pk=pk, account=Account.objects.create(pk=pk, team=pk))
    assert_cached(lambda: list(Profile.objects.order_by("account")))
    assert_cached(lambda: list(Profile.objects.order_by(F("account"))))
    Account.objects.filter(pk=1).update(team=3)
    assert_cached(lambda: list(Profile.objects.order_by("account")))


def test_a_result_over_the_limit_goes_to_the_database(configure):
    configure(MAX_ROWS=5)
    assert_cached(lambda: list(Book.objects.order_by("pk")[:5]))
    assert_not_served(lambda: list(Book.objects.order_by("pk")))
    assert_not_served(lambda: Book.objects.in_bulk(range(7)))
    assert_cached(Book.objects.count)
    Book.objects.filter(pk=6).delete()
    assert_cached(lambda: list(Book.objects.order_by("pk")))


@pytest.mark.once
def test_a_join_with_a_model_that_is_not_yet_served_goes_to_the_database(configure):
    configure(MODELS={"app.Shelf": {"serve": False}})
    assert_not_served(lambda: Book.objects.filter(shelf__name="top").count())
    assert_not_served(lambda: Book.objects.select_related("shelf").get(pk=1))


@pytest.mark.once
def test_reading_a_queryset_leaves_its_query_as_it_was():
    rows = Book.objects.select_related("shelf").only("shelf").order_by("shelf__name")[:3]
    before = str(rows.all().query)
    assert len(rows) == 3
    assert str(rows.query) == before


@pytest.mark.once
def test_a_query_that_never_repeats_stops_being_stored_until_it_does(monkeypatch, redis_server):
    monkeypatch.setattr("cacheguard.reads.by_query.MAX_MISSES", 5)
    read = lambda number: list(Book.objects.filter(title=f"request {number}"))
    for number in range(30):
        read(number)
    assert len(redis_server.client().keys("*:result:*")) == 5
    assert_served(lambda: read(99))
    read(100)
    assert len(redis_server.client().keys("*:result:*")) == 7


@pytest.mark.once
def test_the_memory_for_distinct_lists_of_values_is_bounded_in_bytes(monkeypatch):
    from cacheguard.reads import by_query

    limit = 2**19
    monkeypatch.setattr(by_query, "_templates", Memo(limit))
    for length in range(300, 400):
        Book.objects.filter(stock__in=range(length)).exists()
    kept = {**by_query._templates._old, **by_query._templates._young}
    assert 0 < len(kept) < 60
    assert sum(len(sql) for _, sql, _ in kept) < limit
