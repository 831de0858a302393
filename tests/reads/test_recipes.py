"""A recipe holds nothing that its first caller could change, or that means something else to the next."""

import datetime
import gc
import sys
import threading
import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
from django.db.models import (
    Case,
    CharField,
    Count,
    ExpressionWrapper,
    F,
    IntegerField,
    JSONField,
    Q,
    Value,
    When,
    lookups,
)
from django.db.models.expressions import RawSQL
from django.db.models.functions import Abs
from django.db.models.sql import Query
from django.test.utils import register_lookup
from django.utils import translation
from django.utils.functional import SimpleLazyObject

from cacheguard import shortcuts
from tests.app.models import Book, Shelf
from tests.reads.oracle import assert_right, assert_served, djangos_calls, needs_recipes, nothing_built
from tests.reads.zoo.models import Phrase, SortedPhrase, Specimen

pytestmark = pytest.mark.once


@pytest.fixture(autouse=True)
def books(serving):
    Shelf.objects.bulk_create([Shelf(pk=1, name="top"), Shelf(pk=2, name="low")])
    Book.objects.bulk_create(Book(pk=pk, stock=pk, shelf_id=1 + pk % 2) for pk in range(1, 6))


@pytest.mark.databases("postgresql", "sqlite")
def test_a_dict_that_its_caller_changes_is_not_kept():
    def count(extra):
        return Book.objects.aggregate(n=Count("pk", filter=Q(extra=extra)))["n"]

    Book.objects.filter(pk=1).update(extra={"size": 1})
    wanted = {"size": 1}
    assert [count(wanted) for _ in range(4)] == [1] * 4
    wanted["size"] = 2
    assert count(wanted) == 0
    Book.objects.filter(pk=2).update(extra={"size": 1})
    assert count({"size": 1}) == 2


HOLDERS = {
    "lookup": lambda held: Book.objects.filter(extra=held),
    "nested": lambda held: Book.objects.filter(extra__in=[held]),
    "value": lambda held: Book.objects.filter(extra=Value(held, JSONField())),
    "ordering": lambda held: Book.objects.order_by(Case(When(stock__in=held["n"], then=0), default=1)),
    "extra": lambda held: Book.objects.extra(where=["stock = %s"], params=held["n"]),
    "raw": lambda held: Book.objects.filter(stock=RawSQL("%s", held["n"])),
}


@pytest.mark.databases("postgresql", "sqlite")
@pytest.mark.parametrize("name", HOLDERS)
def test_a_value_that_changes_before_the_queryset_is_evaluated_counts_as_changed(name):
    for pk in (2, 3):
        Book.objects.filter(pk=pk).update(extra={"n": [pk]})

    def read():
        rows = HOLDERS[name](held := {"n": [2]})
        held["n"][0] = 3
        return list(rows[:1])

    for _ in range(2):
        assert_right(read)


class Scaled(IntegerField):
    """`deconstruct()` leaves its argument out."""

    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def from_db_value(self, value, expression, connection):
        return value * self.factor


def test_an_output_field_is_the_callers_own():
    for factor in (2, 2, 2, 2, 10):
        scaled = ExpressionWrapper(F("stock"), output_field=Scaled(factor))
        assert Book.objects.annotate(n=scaled).get(pk=3).n == 3 * factor
        assert Book.objects.annotate(n=Value(3, Scaled(factor))).get(pk=3).n == 3 * factor


def test_an_output_field_keeps_its_own_lookups():
    for _ in range(4):
        field = IntegerField()
        field.register_lookup(Abs, "size")
        rows = Book.objects.annotate(n=ExpressionWrapper(3 - F("stock"), output_field=field))
        assert rows.order_by("n__size")[0].pk == 3


@pytest.mark.parametrize(
    "read",
    [
        lambda: list(Phrase.objects.order_by("pk").values_list("text__current")),
        lambda: list(Phrase.objects.order_by("pk").values("text__current")),
        lambda: list(Phrase.objects.order_by("text__current")),
        lambda: list(Phrase.objects.order_by(F("text__current").desc())),
        lambda: list(Phrase.objects.filter(text__current="a")),
        lambda: list(SortedPhrase.objects.all()),
        lambda: SortedPhrase.objects.filter(pk__in=[1, 2]).first(),
    ],
)
def test_what_follows_the_active_language_follows_it_on_a_hit(read):
    Phrase.objects.create(pk=1, text={"en": "a", "de": "z"}, code="en")
    Phrase.objects.create(pk=2, text={"en": "b", "de": "a"}, code="de")
    answers = []
    for language in ("en", "de", "en"):
        with translation.override(language):
            assert_served(read)
            answers.append(read())
    assert answers[0] != answers[1]


def test_extra_tables_follow_the_use_of_a_filter_as_a_subquery():
    def read():
        rows = lambda: Book.objects.filter(shelf__name="top")
        return Book.objects.filter(pk__in=rows()).count(), len(rows().extra(tables=["app_book", "app_tag"]))

    for _ in range(3):
        assert_right(read)
        assert read() == (2, 0)


def test_joining_one_table_twice_leaks_nothing():
    def join_twice(times):
        for number in range(times):
            rows = Shelf.objects.filter(books__stock=1)
            rows.query.where  # noqa: B018
            rows.filter(books__rank=number)
        gc.collect()

    join_twice(10)
    tracemalloc.start()
    try:
        join_twice(400)
        kept = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/sql/query.py")])
    finally:
        tracemalloc.stop()
    assert len(kept.traces) < 100


def test_threads_build_one_new_queryset_at_once():
    barrier, interval = threading.Barrier(4), sys.getswitchinterval()

    def build(_):
        for number in range(40):
            barrier.wait(10)
            for _ in range(3):
                rows = Book.objects.annotate(**{f"n{number}": F("stock") + 1}).filter(shelf__name="top")
                inner = Shelf.objects.filter(books__in=rows.filter(**{f"n{number}__gt": 1}))
                assert "SELECT" in str(inner.order_by("name").query)

    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(build, range(4)))
    finally:
        sys.setswitchinterval(interval)


def test_another_thread_may_fill_a_shared_expressions_cached_property_at_any_moment():
    shared = Book._meta.get_field("stock").cached_col

    def other_thread(frame, event, _):
        if (
            event == "call"
            and frame.f_code.co_name == "<genexpr>"
            and vars(shared).pop("contains_over_clause", None) is None
        ):
            assert not shared.contains_over_clause

    for _ in range(4):
        sys.setprofile(other_thread)
        try:
            rows = Book.objects.filter(stock=1)
        finally:
            sys.setprofile(None)
        assert len(rows) == 1


def test_a_lazy_queryset_is_a_subquery():
    read = lambda: list(Book.objects.filter(shelf__in=SimpleLazyObject(Shelf.objects.filter(pk=1).all)))
    assert_served(read)
    assert len(read()) == 2


@pytest.mark.parametrize("value", [datetime.date(2020, 1, 1), "2020-01-01 10:00"])
def test_django_warns_of_each_naive_value(value):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        for _ in range(5):
            Specimen.objects.filter(datetime=value)
    assert len(seen) == 5


def test_a_lookup_that_is_registered_later_is_used():
    class Anything(lookups.Exact):
        def as_sql(self, compiler, connection):
            return "1 = 1", []

    read = lambda: Book.objects.filter(title="none").count()
    assert_served(read)
    with register_lookup(CharField, Anything):
        assert read() == 5
    assert read() == 0


@pytest.mark.parametrize("base_of", [type, lambda query: query.__class__])
def test_a_package_can_mix_its_class_into_a_query(base_of):
    class Nothing:
        def get_compiler(self, *args, **kwargs):
            self.set_empty()
            return super().get_compiler(*args, **kwargs)

    for _ in range(4):
        rows = Book.objects.filter(stock=1)
        rows.query.__class__ = type("Mixed", (Nothing, base_of(rows.query)), {})
        assert list(rows.filter(shelf=2).order_by("pk")) == []


def test_one_setting_turns_recipes_off(configure):
    configure(RECIPES=False)
    read = lambda: list(Book.objects.filter(stock=1))
    assert_served(read)
    assert type(Book.objects.all().query) is Query
    with djangos_calls(Query.build_filter) as called:
        read()
    assert called


@needs_recipes
@pytest.mark.parametrize("owner", [Query, lookups.IntegerGreaterThan])
def test_a_queryset_is_built_with_its_own_values_although_a_class_has_been_patched_since(monkeypatch, owner):
    from cacheguard.recipes import recipe

    rows = lambda stock: Book.objects.filter(stock__gt=stock)
    for _ in range(4):
        list(rows(1))
    first, second = rows(2), rows(3)
    monkeypatch.setattr(owner, "as_sql", lambda self, *args, as_sql=owner.as_sql: as_sql(self, *args))
    shortcuts.review()
    recipe.forget_recipes()
    assert (len(first), len(second)) == (3, 2)


@needs_recipes
@pytest.mark.parametrize("part", ["query", "sql"])
def test_a_recipe_that_differs_from_django_is_found_and_turned_off(monkeypatch, caplog, part):
    from cacheguard.recipes import plans, recipe
    from cacheguard.recipes.state import RECIPE, state_of

    rows = lambda stock: Book.objects.filter(stock__gt=stock)
    for _ in range(4):
        list(rows(1))
    with nothing_built():
        assert len(rows(2)) == 3
    kept = state_of(rows(1).query)[RECIPE]
    if part == "query":
        kept.query.where.negate()
        recipe._blueprints.clear()
        plans.forget_plans()
    else:
        shape = plans._shapes.get((kept, "default", True, None, id(Book._meta.ordering)))
        shape.compilation = shape.compilation._replace(sql=shape.compilation.sql + " LIMIT 1")
        monkeypatch.setattr("cacheguard.adapters.analysis.Bypass", lambda *_: pytest.fail("It was refused."))
        monkeypatch.setattr(plans._RecipeSelect, "analyse", lambda select, sql, from_slots: analysis)
        analysis = plans.Select(rows(1).query, "default").analyse(
            shape.compilation.sql.removesuffix(" LIMIT 1"), True
        )
    assert len(rows(3)) != 2
    counts = [len(rows(3)) for _ in range(recipe.FIRST_CHECK + 10)]
    assert counts[-10:] == [2] * 10
    assert caplog.text.count("A recipe for app.Book gave another query than Django") == 1
