"""Queries and managers at the edge of what is served, each of which once differed from plain Django."""

import gc
import tracemalloc

import pytest
from asgiref.sync import async_to_sync
from django.db import connection, transaction
from django.db.models import (
    Case,
    F,
    JSONField,
    Manager,
    OuterRef,
    Q,
    StdDev,
    Subquery,
    Sum,
    Value,
    Variance,
    When,
)
from django.db.models.fields.json import KeyTransform
from django.db.models.functions import Random
from django.test.utils import register_lookup
from django.utils import translation

from cacheguard.reads.admission import bypassing
from cacheguard.recipes import recipe as recipes
from tests.app.models import Book, Item, Shelf, Tag
from tests.helpers import queries
from tests.reads.oracle import assert_right, assert_served, sql
from tests.reads.zoo.models import Account, Label, Profile


@pytest.fixture(autouse=True)
def books(serving):
    Shelf.objects.bulk_create(Shelf(pk=pk, name="ab"[pk - 1]) for pk in (1, 2))
    Book.objects.bulk_create(
        Book(pk=pk, stock=pk, shelf_id=1 + pk % 2, active=pk > 1, extra={"size": pk}) for pk in range(1, 5)
    )


def test_a_slice_of_one_group_of_all_rows_stays_one_group():
    assert_served(lambda: Book.objects.values(one=Value(1)).annotate(total=Sum("stock"))[0])


@pytest.mark.databases("postgresql")
@pytest.mark.parametrize(
    "read",
    [
        lambda: len(Book.objects.distinct("shelf")[:5]),
        lambda: len(Book.objects.distinct("shelf", "active").order_by("shelf")[:5]),
        lambda: len(Book.objects.distinct("shelf").values("stock")[:5]),
        lambda: Book.objects.distinct("shelf").get(stock=1),
    ],
)
def test_breaking_ties_keeps_to_the_rules_of_distinct_on(read):
    assert_served(read)


def test_a_slice_of_all_values_has_its_ties_broken():
    with queries() as seen:
        list(Book.objects.values()[:2])
    assert "ORDER BY" in str(seen)


def test_get_does_not_go_through_a_managers_own_all():
    class Active(Manager):
        def all(self):
            return super().all().filter(active=True)

    manager = Active()
    manager.model = Book
    assert manager.get(pk=1).stock == 1
    token = bypassing.set("admin")
    try:
        assert manager.get(pk=1).stock == 1
    finally:
        bypassing.reset(token)


@pytest.mark.parametrize(
    ("make", "change", "rows"),
    [
        (lambda: {"size": 1}, lambda it: it.update(size=2), lambda it: Book.objects.filter(extra=it)),
        (lambda: [1], list.clear, lambda it: Book.objects.annotate(sizes=Value(it, JSONField()))),
        (
            lambda: [3],
            lambda it: it.append(2),
            lambda it: Book.objects.order_by(Case(When(pk__in=it, then=0), default=1), "pk"),
        ),
        (lambda: F("stock").asc(), lambda it: it.reverse_ordering(), Book.objects.order_by),
    ],
)
def test_an_argument_that_one_caller_changes_later_reaches_no_other_caller(make, change, rows):
    for _ in range(3):
        rows(argument := make())
        change(argument)
    assert_right(lambda: list(rows(make())))


@pytest.mark.parametrize(
    "rows",
    [
        lambda mentor: Profile.objects.filter(pk__in=[1, 2], mentor__in=frozenset([mentor])),
        lambda mentor: Profile.objects.filter(pk__in=[1, 2], mentor__in={mentor: 1}),
        lambda mentor: Profile.objects.filter(pk__in=[1, 2]).order_by(
            Case(When(mentor=mentor, then=0), default=1), "pk"
        ),
    ],
)
def test_an_instance_stands_for_the_column_that_a_key_refers_to(rows):
    Account.objects.bulk_create(Account(pk=pk, number=pk) for pk in (1, 2))
    Profile.objects.bulk_create(Profile(pk=pk, mentor_id=pk) for pk in (1, 2))
    for number in (1, 2):
        assert_right(lambda: list(rows(Account(pk=1, number=number))))


def test_a_union_can_be_ordered_by_a_column_that_it_does_not_select():
    both = lambda: Book.objects.filter(stock=1).union(Book.objects.filter(stock__gt=2))
    assert_served(lambda: list(both().order_by("-pk").values_list("stock", flat=True)))


@pytest.mark.parametrize("statistic", [StdDev, Variance])
def test_statistics_are_served(statistic):
    assert_served(lambda: Book.objects.aggregate(statistic("stock", sample=True)))


def test_exists_is_given_no_ordering():
    with queries() as seen:
        assert Book.objects.values("stock").exists()
    assert "ORDER BY" not in str(seen)


def test_a_subquery_in_another_ones_ordering_does_not_keep_its_outer_query():
    names = lambda: Shelf.objects.filter(pk=OuterRef("shelf")).values("name")
    siblings = lambda: Book.objects.filter(shelf=OuterRef("shelf")).order_by(Subquery(names()), "pk")
    assert_right(lambda: list(Book.objects.order_by("pk").values_list(siblings().values("pk")[:1])))
    assert_right(lambda: list(Book.objects.order_by("pk").values_list(Subquery(names()))))


def test_an_async_read_calls_a_method_that_was_replaced_on_its_queryset():
    assert_served(Book.objects.count)
    rows = Book.objects.all()
    rows.count = lambda: 1000
    assert async_to_sync(rows.acount)() == 1000


@pytest.mark.parametrize(
    "read",
    [
        lambda: Item.objects.get(stock__in=iter([1])),
        lambda: Book.objects.get(Q(stock__in=iter([1])), pk__gt=Random() - 1),
        lambda: Book.objects.get_or_create(stock__in=iter([1]), pk__gt=Random() - 1)[0],
        lambda: async_to_sync(Book.objects.all().aget)(Q(stock__in=iter([1])) | Q(stock=9)),
    ],
)
def test_an_iterator_among_the_arguments_is_read_once(read):
    Item.objects.create(stock=1)
    assert [read().stock for _ in range(3)] == [1, 1, 1]


def test_recipes_with_large_arguments_stay_within_their_memory(monkeypatch):
    limit = 2**20
    monkeypatch.setattr(recipes._recipes, "_half", limit // 2)
    tracemalloc.start()
    try:
        for number in sorted([*range(100)] * 2):  # 5 MB of arguments, each of which comes twice
            Book.objects.filter(title__in=[f"{number} {each}".ljust(999) for each in range(50)])
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < limit
    finally:
        tracemalloc.stop()


@pytest.mark.databases("postgresql", "sqlite")
def test_a_row_that_is_replaced_under_a_deferred_constraint_enters_its_new_scope():
    Book(pk=1).tags.add(Tag.objects.create(name="a").pk)
    read = lambda: Tag.objects.filter(books__shelf=1).count()
    assert_served(read)
    with transaction.atomic():
        sql("DELETE FROM app_book WHERE id = 1")
        Book.objects.create(pk=1, shelf_id=1)
    assert read() == 1


def test_a_transform_that_goes_by_the_language_is_resolved_for_each_caller():
    class Translated(KeyTransform):
        lookup_name = "translated"

        def __init__(self, *args):
            super().__init__(translation.get_language(), *args)

    Book.objects.filter(pk=1).update(extra={"de": 1})
    Book.objects.filter(pk=4).update(extra={"en": 2})
    with register_lookup(JSONField, Translated):
        for language in ("en", "de"):
            with translation.override(language):
                assert_right(lambda: Book.objects.filter(extra__translated=1).count())
                assert_right(lambda: list(Book.objects.order_by("extra__translated", "pk")))


@pytest.mark.databases("sqlite", "mariadb")
def test_a_row_whose_foreign_key_dangles_is_not_stored_as_missing_by_a_join(configure):
    configure(MODELS={"contenttypes.ContentType": {}})
    with connection.constraint_checks_disabled():
        Label.objects.create(pk=1, content_type_id=9999, object_id=1)
    assert_right(lambda: Label.objects.select_related("content_type").get(pk=1))
    assert_served(lambda: Label.objects.get(pk=1))


def test_an_iterator_over_a_union_with_an_empty_part_repeats_rows_as_django_does():
    flags = Book.objects.filter(active=True).values_list("active")
    assert len(flags) > 1
    assert_right(lambda: list(flags.union(flags.filter(pk__in=[])).iterator()))
