"""Querysets that are made from a long-lived one have recipes, and `none()` is compiled only once."""

import gc
import weakref
from copy import deepcopy

import pytest
from django.db.models import Count, Exists, ForeignKey, OuterRef, Q, QuerySet
from django.db.models.sql import Query
from django.db.models.sql.compiler import SQLCompiler
from django.utils import translation

from cacheguard.recipes import origins
from tests.app.models import Book, Shelf
from tests.helpers import no_queries
from tests.reads.oracle import assert_right, assert_served, djangos_calls, needs_recipes, nothing_built
from tests.reads.oracle import plain_django as before_our_patches
from tests.reads.zoo.models import Phrase

pytestmark = pytest.mark.once

SOURCES = {
    "all": Book.objects.all,
    "joined": lambda: Book.objects.select_related("shelf").filter(shelf__name="top"),
    "annotated": lambda: Book.objects.annotate(n=Count("tags")).only("stock"),
    "subquery": lambda: Book.objects.filter(Exists(Shelf.objects.filter(pk=OuterRef("shelf")))),
    "sticky": lambda: Shelf.objects.get(pk=1).books.filter(stock__in=[2, 3, 4]),
    "values": lambda: Book.objects.values("stock"),
}


@pytest.fixture(autouse=True)
def books(serving, monkeypatch):
    monkeypatch.setattr(origins, "MIN_AGE", 0)
    Shelf.objects.bulk_create([Shelf(pk=1, name="top"), Shelf(pk=2, name="low")])
    Book.objects.bulk_create(Book(pk=pk, stock=pk, shelf_id=1 + pk % 2) for pk in range(1, 6))


def long_lived(make):
    with before_our_patches():
        return make()


@needs_recipes
@pytest.mark.parametrize("copy", [QuerySet.all, deepcopy])
@pytest.mark.parametrize("name", SOURCES)
def test_a_queryset_from_a_long_lived_one_is_not_built(name, copy):
    source = long_lived(SOURCES[name])

    def read(least=2):
        return list(copy(source).filter(stock__gte=least).order_by("stock"))

    assert_served(read)
    with nothing_built():
        read()
    assert_served(lambda: read(4))


def test_a_young_query_is_copied_by_django(monkeypatch):
    monkeypatch.setattr(origins, "MIN_AGE", 3600)
    source = long_lived(Book.objects.all)
    assert [type(source.all().query) for _ in range(5)] == [Query] * 5


def _lookup(query):
    return query.where.children[0]


@pytest.mark.parametrize(
    "change",
    [
        lambda query: query.add_q(Q(shelf=1)),
        lambda query: query.add_ordering("-stock"),
        lambda query: query.where.negate(),
        lambda query: query.where.children.pop(),
        lambda query: _lookup(query).rhs.append(5),
        lambda query: setattr(_lookup(query), "rhs", [1]),
        lambda query: setattr(query, "standard_ordering", False),
    ],
)
def test_a_change_to_the_long_lived_query_shows_at_once(change):
    source = long_lived(lambda: Book.objects.filter(stock__in=[2, 3]).order_by("active"))

    def read():
        return list(source.order_by(*source.query.order_by, "pk"))

    assert_served(read)
    before = read()
    change(source.query)
    assert read() != before
    assert_right(read)


def test_a_copy_follows_a_dict_that_the_long_lived_query_holds():
    Book.objects.filter(pk=1).update(extra={"tenant": "a"})
    Book.objects.filter(pk=2).update(extra={"tenant": "b"})
    current = {"tenant": "a"}
    source = long_lived(lambda: Book.objects.filter(extra=current))
    copies = [source.all() for _ in range(5)]
    current["tenant"] = "b"
    assert [each.get().pk for each in copies] == [2] * 5


def test_another_thread_may_fill_a_cached_property_while_the_query_is_looked_at(monkeypatch):
    source = long_lived(lambda: Book.objects.filter(stock=2))
    lookup, is_node = _lookup(source.query), origins.is_node

    def with_other_thread(value):
        if value is lookup.lhs:
            assert not lookup.contains_subquery
        return is_node(value)

    monkeypatch.setattr(origins, "is_node", with_other_thread)
    assert [source.all().get().pk for _ in range(4)] == [2] * 4


@needs_recipes  # Django's own copies share their lookups
def test_a_change_to_a_copy_reaches_no_other():
    source = long_lived(lambda: Book.objects.filter(stock=2))
    assert_served(lambda: list(source.all()))
    _lookup(source.all().query).rhs = 3
    assert [each.pk for each in source.all()] == [2]


def test_a_projects_own_code_in_the_long_lived_query_runs_for_each_caller():
    Phrase.objects.create(pk=1, text={"en": "a", "de": "z"}, code="en")
    source = long_lived(lambda: Phrase.objects.filter(text__current="a"))
    for language in ("en", "de", "en"):
        with translation.override(language):
            assert_right(lambda: list(source.all()))


def test_a_long_lived_query_can_still_be_freed():
    source = long_lived(SOURCES["subquery"])
    for _ in range(3):
        source.all()
    key, query = id(source.query), weakref.ref(source.query)
    del source
    gc.collect()
    assert query() is None
    assert key not in origins._origins


@pytest.mark.parametrize("name", SOURCES)
@pytest.mark.parametrize(
    "use",
    [
        list,
        QuerySet.count,
        QuerySet.exists,
        QuerySet.first,
        QuerySet.get,
        lambda rows: rows.aggregate(Count("stock")),
        lambda rows: list(rows.iterator()),
        lambda rows: list(rows.values_list("stock", flat=True)),
        lambda rows: list(rows.select_related("nothing")),
    ],
)
def test_none_gives_what_django_gives(name, use):
    source = long_lived(SOURCES[name])
    with no_queries():
        for _ in range(2):
            assert_right(lambda: use(source.none()))


def test_none_is_compiled_once_at_most():
    Book.objects.get(pk=1)  # which compiles the query of its rows
    with djangos_calls(SQLCompiler.as_sql) as called:
        assert not Book.objects.none()
    assert len(called) == 1


@needs_recipes
def test_none_with_a_recipe_is_not_compiled():
    assert_right(lambda: list(Book.objects.none()))
    with nothing_built():
        assert not Book.objects.none()


def test_a_joins_own_condition_runs_for_each_caller_of_none(monkeypatch):
    class Restricted(ForeignKey):
        def get_extra_restriction(self, alias, related_alias):
            if translation.get_language() == "de":
                raise PermissionError

    monkeypatch.setattr(Book._meta.get_field("shelf"), "__class__", Restricted)
    for language in ("en", "de"):
        with translation.override(language):
            assert_right(lambda: list(Book.objects.order_by("shelf__name").none()))
