"""A hit builds no query, and nobody can tell."""

import copy
import gc
import pickle
import weakref

import pytest
from django.db.models import Count, Exists, F, Max, OuterRef, Q, QuerySet, Sum
from django.utils.functional import SimpleLazyObject

from cacheguard.orm import queryset
from cacheguard.recipes.deferred import DeferredQuery
from tests.app.models import Book, Item, Shelf, Tag
from tests.reads.oracle import (
    HAS_RECIPES,
    assert_right,
    assert_served,
    needs_recipes,
    nothing_built,
    plain_django,
)
from tests.reads.zoo.models import Account, Profile

pytestmark = pytest.mark.once


@pytest.fixture(autouse=True)
def books(serving):
    Shelf.objects.bulk_create([Shelf(pk=1), Shelf(pk=2)])
    Book.objects.bulk_create(Book(pk=pk, slug=f"s{pk}", stock=pk, shelf_id=min(pk, 2)) for pk in (1, 2, 3))
    Book(pk=1).tags.add(Tag.objects.create(name="new").pk)


def deferred(make):
    """Return a queryset that has not been built, once its calls have come often enough."""
    for _ in range(3):
        rows = make()
    assert (type(rows.query) is DeferredQuery) == HAS_RECIPES
    return rows


def tagged():
    return Book.objects.annotate(is_tagged=Exists(Tag.objects.filter(books=OuterRef("pk")))).order_by("pk")


@needs_recipes
def test_a_hit_neither_builds_nor_compiles_a_query():
    for read in [
        lambda: Book.objects.filter(pk=1).get(),
        lambda: Book.objects.get(slug="s1").shelf,
        lambda: Book.objects.filter(shelf=SimpleLazyObject(lambda: Shelf(pk=2))).first(),
        lambda: list(Shelf(pk=2).books.exclude(Q(stock=2) | Q(rank__gt=F("stock"))).order_by("-pk")[:2]),
        lambda: list(tagged().select_related("shelf").prefetch_related("tags", "shelf__books")),
        lambda: list(Book.objects.order_by("pk").prefetch_related("shelf").only("slug", "shelf")),
        lambda: list(Book.objects.values("shelf").annotate(Count("pk")).order_by("shelf")),
        lambda: (Book(pk=1).tags.count(), Book(pk=1).tags.exists(), Book.objects.aggregate(Sum("stock"))),
        lambda: list(
            (Book.objects.filter(stock=1) | Book.objects.filter(shelf__in=Shelf.objects.all())).order_by("pk")
        ),
    ]:
        assert_served(read)
        with nothing_built():
            read()


def test_errors_come_where_django_raises_them():
    deferred(lambda: Book.objects.filter(pk="1").order_by("stock"))
    for make in [
        lambda: Book.objects.filter(pk="x"),
        lambda: Book.objects.filter(nothing=1),
        lambda: Book.objects.filter(shelf=Shelf()),
        lambda: Book.objects.filter(shelf=Item(pk=1)),
        lambda: Book.objects.filter(pk="1").order_by("nothing"),
        lambda: Book.objects.all()[:1].filter(pk=1),
        lambda: Book.objects.get(_negated=True),
    ]:
        for _ in range(3):
            with pytest.raises(Exception) as ours:  # noqa: PT011
                make()
            with plain_django(), pytest.raises(ours.type) as djangos:
                make()
            assert str(ours.value) == str(djangos.value)


def test_equal_values_of_other_types_are_other_calls():
    for value in (1, True, 1.0, "1"):
        for _ in range(3):
            assert_right(
                lambda: Book.objects.annotate(
                    value=F("stock") * 0 + value if value != "1" else F("slug")
                ).get(pk=1)
            )
            assert_right(lambda: list(Book.objects.filter(title=value).values("pk")))


def test_changing_an_argument_after_the_call_changes_nothing():
    keys, shelf = [1, 2], Shelf(pk=1)
    rows = deferred(lambda: Book.objects.filter(pk__in=keys, shelf=shelf))
    keys[0], shelf.pk = 3, 2
    assert [book.pk for book in rows] == [1]
    assert [book.pk for book in Book.objects.filter(pk__in=keys, shelf=shelf)] == [2, 3]


def test_an_instance_for_a_key_to_another_field_is_not_taken_for_its_primary_key():
    for pk in (1, 2):
        Profile.objects.create(pk=pk, mentor=Account.objects.create(pk=pk, number=pk * 10))
    for number in (10, 10, 10, 20):
        assert Profile.objects.get(mentor=Account(pk=1, number=number), motto="").pk == number // 10


def test_an_instance_whose_other_field_was_none_is_later_compared_by_its_value():
    account = Account.objects.create(number=None)
    Profile.objects.create(motto="nobody's")
    reads = [
        lambda: list(Profile.objects.filter(mentor=account)),
        lambda: Profile.objects.aggregate(last=Max("motto", filter=Q(mentor=account))),
        lambda: list(Profile.objects.annotate(is_ours=Q(mentor=account)).order_by("pk")),
    ]
    for read in reads * 2:
        assert_right(read)
    account.number = 7
    account.save()
    Profile.objects.create(motto="ours", mentor=account)
    for read in reads:
        assert_right(read)
    Profile.objects.filter(mentor=account).delete()
    assert [each.motto for each in Profile.objects.all()] == ["nobody's"]


@pytest.mark.parametrize(
    "change",
    [
        lambda query: query.where.negate(),
        lambda query: query.where.children.clear(),
        lambda query: query.add_q(Q(stock=9)),
        lambda query: setattr(query, "high_mark", 0),
        lambda query: query.annotations.clear(),
        lambda query: query.select_related.clear(),
    ],
)
def test_changing_one_querysets_query_changes_that_one_alone(change):
    make = lambda: tagged().select_related("shelf").filter(stock=1)

    def changed():
        rows = make()
        change(rows.query)
        return list(rows)

    before = str(deferred(make).query)
    assert_right(changed)
    assert str(deferred(make).query) == before
    assert_served(lambda: list(make()))


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))]
)
def test_a_deferred_query_can_be_copied_and_pickled(duplicate):
    rows = Book.objects.all()
    rows.query = duplicate(deferred(lambda: tagged().filter(stock=1)).query)
    assert [(book.pk, book.is_tagged) for book in rows] == [(1, True)]
    assert b"cacheguard" not in pickle.dumps(deferred(tagged))


def test_a_recipe_keeps_no_instance_alive():
    for _ in range(3):
        shelf = Shelf(pk=1)
        list(Book.objects.filter(shelf=shelf).exclude(shelf__in=[Shelf(pk=2)]))
        alive, shelf = weakref.ref(shelf), None
        gc.collect()
        assert alive() is None


def test_threads_share_no_subquery():
    first, second = (deferred(tagged).query.annotations["is_tagged"].query for _ in range(2))
    assert first.alias_refcount is not second.alias_refcount


def test_writes_through_a_deferred_queryset_are_djangos():
    assert deferred(lambda: Book.objects.filter(shelf=2)).update(stock=7) == 2
    assert deferred(lambda: Book.objects.filter(shelf=2)).filter(pk=3).delete()[0] == 1
    assert list(deferred(lambda: Book.objects.filter(shelf=2)).values_list("pk", "stock")) == [(2, 7)]


def test_a_queryset_that_format_version_1_pickled_opens():
    class Released:
        """How a model in `MODELS` had its querysets pickled, as into the cache API."""

        def __reduce__(self):
            return queryset._revive, (QuerySet,), rows.__getstate__()

    rows = Book.objects.filter(pk=Book.objects.create().pk)
    pickled = pickle.dumps(Released(), protocol=0)
    assert pickled.startswith(b"ccacheguard.orm.queryset\n_revive\n")
    opened = pickle.loads(pickled)
    assert list(opened) == list(opened.all()) == list(rows)
