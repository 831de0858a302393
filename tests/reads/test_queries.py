"""Any deterministic SELECT over guarded tables is served, and nothing else is."""

from contextlib import suppress
from datetime import UTC, datetime
from unittest import mock

import pytest
from django import forms
from django.contrib.contenttypes.models import ContentType
from django.db import connection
from django.db.models import (
    Avg,
    Case,
    Count,
    DateTimeField,
    Exists,
    F,
    FilteredRelation,
    Func,
    IntegerField,
    Max,
    OuterRef,
    Prefetch,
    Q,
    QuerySet,
    Subquery,
    Sum,
    Value,
    When,
    Window,
)
from django.db.models.expressions import RawSQL
from django.db.models.functions import Cast, Coalesce, Length, Lower, Now, Random, Rank
from django.db.models.sql import Query
from django.db.models.sql.compiler import SQLCompiler
from django.utils import timezone

from cacheguard import explain
from cacheguard.orm.schema.fragments import tables_in
from tests.app.models import Book, Item, Sale, Shelf, Tag
from tests.helpers import cached, queries
from tests.reads.oracle import assert_cached, assert_hit, assert_not_served, assert_right, assert_served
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


class Shuffled(Lower):
    function = "RANDOM"


class Sometimes(Subquery):
    template = "(SELECT MAX(t.id) FROM (%(subquery)s) t WHERE CURRENT_DATE IS NOT NULL)"


@pytest.mark.parametrize(
    ("rows", "reason"),
    [
        (lambda: Specimen.objects.filter(created__lt=Now()), "Now() is not deterministic"),
        (
            lambda: ordered().filter(pk__in=Specimen.objects.filter(created__lt=Now())),
            "Now() is not deterministic",
        ),
        (lambda: Book.objects.filter(stock=5).order_by("?"), "Random() is not deterministic"),
        (lambda: ordered().alias(luck=Random()).filter(luck__lt=2), "Random() is not deterministic"),
        (lambda: ordered().extra(where=["stock > 1"]), "raw SQL: ExtraWhere()"),
        (lambda: ordered().extra(select={"one": "1"}), "raw SQL: RawSQL()"),
        (lambda: ordered().filter(stock=RawSQL("5", [])), "raw SQL: RawSQL()"),
        (
            lambda: ordered().filter(stock=Func("rank", function="ABS")),
            "Func() is not known to be deterministic",
        ),
        (
            lambda: ordered().filter(slug=Lower("slug", function="UPPER")),
            "Lower() is not known to be deterministic",
        ),
        (
            lambda: ordered().filter(pk=Sometimes(ordered().values("id"))),
            "Sometimes() is not known to be deterministic",
        ),
        (
            lambda: Specimen.objects.filter(created__lt=Cast(Value("now"), DateTimeField())),
            'The text "now" is not known to be deterministic',
        ),
        (lambda: ordered().filter(shelf__items__sales__quantity=1), "unguarded table: app.Sale"),
        (lambda: ordered().order_by("shelf__items__sales__quantity", "pk"), "unguarded table: app.Sale"),
        (
            lambda: ordered().filter(Exists(Item.objects.filter(Exists(Sale.objects.all())))),
            "unguarded table: app.Sale",
        ),
        (lambda: Sale.objects.filter(item__stock=1), "unguarded table: app.Sale"),
        (lambda: Item.objects.filter(stock=1), "not a key lookup"),
    ],
)
@pytest.mark.once
def test_anything_else_goes_to_the_database_and_names_its_culprit(rows, reason):
    assert_not_served(lambda: list(rows()))
    with explain() as reads:
        list(rows())
    assert [each.reason for each in reads] == [reason]


@pytest.mark.once
def test_a_subclass_with_sql_of_its_own_is_not_taken_for_its_parent():
    with explain() as reads, suppress(Exception):
        list(ordered().filter(slug=Shuffled("slug")))
    assert reads[0].reason == "Shuffled() is not known to be deterministic"


@pytest.mark.once
def test_a_feature_of_a_later_django_goes_to_the_database():
    def rows():
        found = ordered()
        found.query.select_for_update_nowait = True  # one of Django's attributes that no served query has
        return found

    for read in (lambda: list(rows()), lambda: rows().get(pk=1)):
        assert_not_served(read)


@pytest.mark.once
@pytest.mark.parametrize(
    ("fragment", "tables"),
    [
        (
            (
                '(SELECT "J"."id" FROM "tree" AS "B" JOIN "tree" "J" ON ("B"."p" LIKE "J"."p" || \'%%\')'
                ' WHERE "B"."id" IN (?))'
            ),
            ["tree"] * 2,
        ),
        ("ARRAY(?)", []),
        ("(SELECT lucky(t.id) FROM (?) t)", None),
        ("(SELECT t.id FROM (?) t, secrets)", None),
        ("(SELECT s.id FROM other.secrets s WHERE s.id IN (?))", None),
        ("(SELECT SUM(price) FROM (?) t)", None),
        ("(SELECT t.id FROM (?) t WHERE t.id = app_book.stock)", None),
        ("(SELECT t.id FROM (?) t WHERE t.at > 'now')", None),
        ("(SELECT t.id FROM (?) t FOR UPDATE)", None),
    ],
)
def test_a_subquerys_own_sql_is_served_only_if_it_is_understood(fragment, tables):
    assert tables_in(fragment) == tables


class InStockQuery(Query):
    """Filters at the last moment, as django-safedelete does."""

    def get_compiler(self, *args, **kwargs):
        if not vars(self).get("is_filtered"):
            self.is_filtered = True
            self.add_q(Q(stock__gt=2))
        return super().get_compiler(*args, **kwargs)


def test_another_packages_query_class_is_served():
    rows = lambda: QuerySet(Book, InStockQuery(Book))
    reads = [lambda: list(rows().order_by("pk")), lambda: rows().get(pk=3), lambda: rows().count()]
    for stock in (5, 1):
        Book.objects.filter(pk=3).update(stock=stock)
        for read in reads:
            assert_served(read)


@pytest.mark.once
@pytest.mark.parametrize(
    ("suffix", "check"), [(" /* caller */", assert_cached), (" LIMIT 1", assert_not_served)]
)
def test_another_packages_compiler_is_served_only_if_it_leaves_the_sql_alone(suffix, check):
    class Compiler(SQLCompiler):
        def as_sql(self, *args, **kwargs):
            text, params = super().as_sql(*args, **kwargs)
            return text + suffix, params

    with mock.patch("django.db.models.sql.compiler.SQLCompiler", Compiler):
        check(lambda: list(Book.objects.filter(pk__in=[1, 2]).order_by("-pk")))


def test_a_large_iterator_streams_from_the_database(configure):
    configure(MAX_ROWS=5)
    assert_not_served(lambda: list(ordered().iterator()))
    assert_cached(lambda: list(ordered().filter(shelf=1).iterator()))
    assert_not_served(lambda: list(ordered().filter(shelf=1).iterator(chunk_size=2)))


def test_a_result_over_the_limit_in_bytes_costs_one_query(configure):
    configure(MAX_BYTES=1000)
    Book.objects.update(extra={"text": "x" * 900})
    for _ in range(2):
        with queries() as seen:
            assert len(ordered()) == 6
        assert len(seen) == 1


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
