"""What is not known to be deterministic, or is too large, goes to the database."""

from contextlib import suppress
from unittest import mock

import pytest
from django.db.models import (
    DateTimeField,
    Exists,
    F,
    Func,
    Lookup,
    Q,
    QuerySet,
    Subquery,
    Value,
)
from django.db.models.expressions import RawSQL
from django.db.models.functions import Cast, Lower, Now, Random
from django.db.models.sql import Query
from django.db.models.sql.compiler import SQLCompiler

from cacheguard import explain
from cacheguard.schema.fragments import tables_in
from tests.app.models import Book, Item, Sale
from tests.helpers import queries
from tests.reads.oracle import assert_cached, assert_not_served, assert_served
from tests.reads.test_queries import books, ordered  # noqa: F401
from tests.reads.zoo.models import Specimen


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
        (lambda: ordered().extra(select={"one": "1"}), "raw SQL: extra()"),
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


def test_another_packages_query_class_is_left_to_the_database():
    rows = lambda: QuerySet(Book, InStockQuery(Book))
    reads = [lambda: list(rows().order_by("pk")), lambda: rows().get(pk=3), lambda: rows().count()]
    for stock in (5, 1):
        Book.objects.filter(pk=3).update(stock=stock)
        for read in reads:
            assert_not_served(read)


@pytest.mark.once
@pytest.mark.parametrize("suffix", [" /* caller */", " LIMIT 1"])
def test_another_packages_compiler_is_left_to_the_database(suffix):
    class Compiler(SQLCompiler):
        def as_sql(self, *args, **kwargs):
            text, params = super().as_sql(*args, **kwargs)
            return text + suffix, params

    with mock.patch("django.db.models.sql.compiler.SQLCompiler", Compiler):
        assert_not_served(lambda: list(Book.objects.filter(pk__in=[1, 2]).order_by("-pk")))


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


class Doubled(Func):
    template = "(2 * %(expressions)s)"


class Odd(Lookup):
    lookup_name = "odd"

    def as_sql(self, compiler, connection):
        sql, params = self.process_lhs(compiler, connection)
        return f"{sql} %% 2 = 1", params


@pytest.mark.parametrize(
    "read",
    [
        lambda: list(Book.objects.annotate(n=Doubled("stock")).order_by("pk").values_list("n")),
        lambda: list(Book.objects.order_by(Doubled("stock").desc(), "pk")),
        lambda: Book.objects.filter(Odd(F("stock"), True)).count(),
    ],
)
def test_a_project_can_vouch_for_its_own_expressions(configure, read):
    assert_not_served(read)
    configure(DETERMINISTIC=[f"{__name__}.Doubled", f"{__name__}.Odd"])
    assert_served(read)
    Book.objects.filter(pk=1).update(stock=F("stock") + 101)
    assert_served(read)
