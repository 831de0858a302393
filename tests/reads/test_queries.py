"""Any deterministic SELECT over guarded tables is served."""

from contextlib import suppress
from datetime import UTC, datetime

import pytest
from django import forms
from django.contrib.contenttypes.models import ContentType
from django.db import connection
from django.db.models import (
    Avg,
    Case,
    Count,
    Exists,
    F,
    FilteredRelation,
    IntegerField,
    Max,
    OuterRef,
    Prefetch,
    Q,
    Subquery,
    Sum,
    Value,
    When,
    Window,
)
from django.db.models.functions import Coalesce, Length, Lower, Rank
from django.utils import timezone

from cacheguard import explain
from tests.app.models import Book, Item, Shelf, Tag
from tests.helpers import cached, queries
from tests.reads.oracle import assert_cached, assert_hit, assert_right, assert_served
from tests.reads.zoo.models import Label, Poster, Specimen


@pytest.fixture(autouse=True)
def books(serving):
    Shelf.objects.bulk_create([Shelf(pk=1, name="top"), Shelf(pk=2, name="low")])
    Tag.objects.bulk_create([Tag("new"), Tag("old")])
    Book.objects.bulk_create(
        Book(
            pk=pk,
            slug=f"S{9 - pk}",
            stock=pk,
            rank=pk % 3 or None,
            shelf_id=2 - pk % 2,
            extra={"size": pk % 2},
        )
        for pk in range(1, 7)
    )
    Book(pk=1).tags.add("new", "old")
    Book(pk=2).tags.add("new")


def ordered():
    return Book.objects.order_by("pk")


def on_same_shelf():
    return Book.objects.filter(shelf=OuterRef("shelf"))


def counted():
    """MariaDB allows no outer reference in a subquery of a FROM clause."""
    return Book.objects.filter(shelf=1) if connection.vendor == "mysql" else on_same_shelf()


class Tally(Subquery):
    template = "(SELECT COUNT(*) FROM (%(subquery)s) counted)"
    output_field = IntegerField()


class Neighbours(Subquery):
    template = (
        "(SELECT b.id FROM app_book a JOIN app_book b ON (a.shelf_id = b.shelf_id)"
        " WHERE a.id IN (%(subquery)s))"
    )


READS = [
    lambda: list(ordered().values("slug", "shelf__name")),
    lambda: list(ordered().values_list("stock", flat=True)),
    lambda: list(ordered().values_list("slug", "rank", named=True)[1:3]),
    lambda: list(ordered().annotate(twice=F("stock") * 2, tagged=Count("tags")).select_related("shelf")),
    lambda: list(ordered().alias(twice=F("stock") * 2).filter(twice__gt=5)),
    lambda: Book.objects.aggregate(Sum("stock"), best=Max("rank", filter=Q(shelf__name="top"))),
    lambda: Book.objects.annotate(tagged=Count("tags")).aggregate(Avg("tagged")),
    lambda: ordered()[1:4].aggregate(Sum("stock")),
    lambda: list(
        Book.objects.values("shelf").annotate(total=Sum("stock")).filter(total__gt=9).order_by("shelf")
    ),
    lambda: list(
        ordered().annotate(place=Window(Rank(), partition_by="shelf", order_by="stock")).filter(place=1)
    ),
    lambda: list(Book.objects.values_list("shelf__name").distinct().order_by("shelf__name")),
    lambda: list(Book.objects.distinct().order_by("shelf__name", "pk")),
    lambda: list(Book.objects.filter(rank=1).union(Book.objects.filter(shelf=2)).order_by("pk")),
    lambda: list(
        Book.objects.values_list("slug").union(Shelf.objects.values_list("name")).order_by("slug")[:4]
    ),
    lambda: Book.objects.filter(rank=1).union(Book.objects.filter(shelf=2)).count(),
    lambda: list(
        ordered().annotate(most=Subquery(on_same_shelf().order_by("-stock", "pk").values("slug")[:1]))
    ),
    lambda: list(ordered().filter(Exists(on_same_shelf().filter(stock__gt=OuterRef("stock"))))),
    lambda: list(ordered().filter(shelf__in=Shelf.objects.filter(name="top"))),
    lambda: list(ordered().exclude(tags__name="new")),
    lambda: list(Book.objects.order_by(Case(When(rank=2, then=0), default=1), Lower("slug"), "pk")),
    lambda: list(ordered().filter(stock__in=[Value(5), Coalesce("rank", Length("slug"))])),
    lambda: list(ordered().filter(extra__size=1)),
    lambda: list(ordered().filter(extra={"size": 0}).values("extra__size")),
    lambda: list(
        ordered().annotate(top=FilteredRelation("shelf", condition=Q(shelf__name="top"))).values("top__name")
    ),
    lambda: list(ordered().annotate(others=Tally(counted().values("pk")))),
    lambda: list(ordered().filter(pk__in=Neighbours(Book.objects.filter(rank=1, stock__lt=3).values("pk")))),
    lambda: list(ordered().prefetch_related(Prefetch("tags", Tag.objects.order_by("name")))),
    lambda: list(Tag.objects.order_by("pk").prefetch_related(Prefetch("books", ordered()[:1], "first"))),
    lambda: list(Book.tags.through.objects.order_by("pk").values_list("book", "tag")),
    lambda: list(Book._base_manager.order_by("pk")),
    lambda: list(ordered().iterator()),
    lambda: [key and key.value for key, _ in forms.ModelChoiceField(Shelf.objects.order_by("pk")).choices],
]
WRITES = [
    lambda: Book.objects.filter(pk=1).update(stock=9),
    lambda: Book.objects.filter(pk=4).update(rank=2, slug="a", extra={"size": 1}),
    lambda: Book.objects.filter(pk=2).update(shelf=1),
    lambda: Shelf.objects.filter(pk=2).update(name="top"),
    lambda: Book.objects.create(pk=7, slug="z", stock=1, rank=1, shelf_id=2),
    lambda: Book(pk=3).tags.add("new"),
    lambda: Book.objects.filter(pk=1).delete(),
]


def test_every_kind_of_query_is_served_and_follows_every_write():
    for read in READS:
        assert_served(read)
    for write in WRITES:
        write()
        for read in READS:
            assert_cached(read)


def test_selling_an_item_drops_no_annotated_listing():
    def listing():
        return list(ordered().annotate(tagged=Count("tags")).filter(Exists(on_same_shelf())))

    assert_served(listing)
    Book.objects.filter(pk=2).update(stock=F("stock") - 1)
    with queries() as seen:
        assert listing()[1].stock == 1
    assert [statement for statement in seen if "COUNT" in statement] == []


def test_a_cold_listing_is_one_query_and_stores_its_rows():
    with queries() as seen:
        list(ordered().select_related("shelf"))
    assert len(seen) == 1
    assert cached(lambda: Book.objects.get(pk=3).shelf).name == "top"


def test_dates_follow_the_callers_time_zone():
    Specimen.objects.create(datetime=datetime(2024, 12, 31, 20, tzinfo=UTC), date="2024-02-03")
    reads = [
        lambda: list(Specimen.objects.dates("date", "month")),
        lambda: Specimen.objects.filter(datetime__year=2025).count(),
        lambda: list(Specimen.objects.filter(datetime__year=2025).values_list("pk")),
    ]
    if connection.features.has_zoneinfo_database:
        reads.append(lambda: list(Specimen.objects.datetimes("datetime", "year")))
        reads.append(lambda: Specimen.objects.filter(datetime__date="2025-01-01").exists())
    for zone in ("UTC", "Asia/Tokyo", "UTC"):
        with timezone.override(zone):
            for read in reads:
                assert_served(read)


def test_generic_relations_are_served():
    ContentType.objects.clear_cache()
    poster = Poster.objects.create(pk=1)
    poster.labels.create(text="a")
    Label.objects.create(text="b", subject=Book.objects.get(pk=1))
    reads = [
        lambda: [label.subject for label in Label.objects.order_by("pk")],
        lambda: list(Label.objects.order_by("pk").prefetch_related("subject")),
        lambda: list(Poster.objects.prefetch_related("labels")),
        lambda: Poster.objects.filter(labels__text="a").count(),
    ]
    for write in (lambda: None, lambda: Label.objects.update(text="c"), lambda: Book.objects.update(stock=0)):
        write()
        for read in reads:
            assert_cached(read)


def test_get_or_create_is_served_only_for_a_row_that_exists():
    assert_served(lambda: Book.objects.get_or_create(slug="S8", defaults={"stock": 3}))
    assert_served(lambda: Shelf(pk=1).books.get_or_create(stock=3))
    assert_cached(lambda: Book.objects.filter(stock=50).first())
    with suppress(Book.DoesNotExist):
        Book.objects.get(slug="new")
    with explain() as reads:
        assert Book.objects.get_or_create(slug="new", defaults={"pk": 50})[1]
    assert [each.reason for each in reads[:2]] == ["", "read for a write"]


@pytest.mark.parametrize("ordering", [[], ["rank"], ["-active"], ["-shelf_id"]])
def test_pages_with_ties_never_skip_or_repeat_a_row(ordering):
    Book.objects.bulk_create(Book(pk=pk, rank=1, shelf_id=1) for pk in range(7, 16))
    for rows in (
        Book.objects.order_by(*ordering),
        Book.objects.order_by(*ordering).values_list("pk", flat=True),
    ):
        list(rows[:8])
        Book.objects.filter(pk__in=[1, 7]).update(stock=F("stock") + 1)
        pages = [getattr(row, "pk", row) for page in (rows[:8], rows[8:16]) for row in page]
        assert sorted(pages) == list(range(1, 16))


@pytest.mark.once
def test_explain_lists_every_read_with_its_sql_and_its_line():
    with explain() as reads:
        Item.objects.aggregate(Sum("stock"))
        list(Item.objects.iterator())
        Item._base_manager.count()
        list(Book.objects.filter(pk=1).prefetch_related("tags"))
        list(Book.objects.raw("SELECT * FROM app_book"))
        Book.objects.get(pk=1)
    assert [(each.model, each.reason) for each in reads] == [
        *[("app.Item", "not a key lookup")] * 3,
        ("app.Book", "miss"),
        ("app.Tag", "miss"),
        ("app.Book", "raw SQL: raw()"),
        ("app.Book", ""),
    ]
    assert all(each.sql.startswith("SELECT") and "test_queries.py:" in each.caller for each in reads)
    assert len({each.caller for each in reads}) == 6


@pytest.mark.once
def test_a_project_without_a_secret_key_is_served(settings):
    settings.SECRET_KEY = ""
    assert_cached(Book.objects.count)


# Scopes


def shelf_reads(pk):
    return [
        lambda: list(Shelf(pk=pk).books.order_by("rank", "pk")),
        lambda: Book.objects.filter(shelf=pk).count(),
        lambda: Shelf(pk=pk).books.aggregate(Sum("stock")),
        lambda: list(Shelf.objects.filter(pk=pk).annotate(total=Sum("books__stock"))),
        lambda: list(Shelf.objects.filter(pk=pk, books__rank=1).values("name")),
        lambda: list(Shelf.objects.filter(Exists(Book.objects.filter(shelf=OuterRef("pk"), rank=1)), pk=pk)),
        lambda: list(Shelf.objects.filter(pk=pk).prefetch_related(Prefetch("books", ordered()))),
    ]


def test_writes_under_one_parent_leave_another_parents_results_cached():
    Shelf.objects.create(pk=3)
    for write in [
        lambda: Book.objects.create(pk=7, shelf_id=2, rank=1),
        lambda: Book.objects.filter(pk=2).update(rank=1, stock=50),
        lambda: Book(pk=4, shelf_id=2, stock=8).save(),
        lambda: Book.objects.filter(pk=6).update(shelf=3),
        lambda: Book.objects.filter(pk=7).delete(),
        lambda: Shelf.objects.create(pk=4),
    ]:
        for read in (*shelf_reads(1), *shelf_reads(2), *shelf_reads(3)):
            assert_cached(read)
        write()
        for read in shelf_reads(1):
            assert_hit(read)
        for read in (*shelf_reads(2), *shelf_reads(3)):
            assert_right(read)


def test_a_link_under_one_parent_leaves_anothers_relation_cached():
    reads = [
        lambda: list(Book(pk=1).tags.order_by("name")),
        Book(pk=1).tags.count,
        lambda: list(
            Book.objects.filter(pk=1).prefetch_related(Prefetch("tags", Tag.objects.order_by("name")))
        ),
    ]
    for write in [lambda: Book.objects.get(pk=2).tags.create(name="third"), Book(pk=2).tags.clear]:
        for read in reads:
            assert_cached(read)
        write()
        for read in reads:
            assert_hit(read)
    Book(pk=1).tags.add("third")
    assert [len(reads[0]()), reads[1]()] == [3, 3]


def test_a_plain_save_drops_only_results_on_what_it_really_changed():
    by_rank = lambda: list(Book.objects.order_by("rank", "pk").values_list("pk"))
    by_stock = lambda: list(Book.objects.order_by("stock", "pk").values_list("pk"))
    book = Book.objects.get(pk=1)
    for write in (book.save, lambda: Book.objects.bulk_update([book], ["stock", "rank"])):
        assert_cached(by_rank)
        assert_cached(by_stock)
        book.stock = 10 - book.stock
        write()
        assert_hit(by_rank)
        assert_right(by_stock)
