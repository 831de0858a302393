"""Calls that differ only in their values share one recipe and one compile, and each gets its own answer."""

import pickle
import uuid
from datetime import UTC, datetime, timedelta
from itertools import product
from zoneinfo import ZoneInfo

import pytest
from django.db.models import Case, Count, Exists, F, OuterRef, Q, Subquery, Sum, When, Window
from django.db.models.functions import Abs, Coalesce, RowNumber

from cacheguard.reads import by_query
from tests.app.models import Book, Place, Restaurant, Shelf, Stocking, Tag, Ticket
from tests.reads.oracle import assert_cached, assert_right, needs_recipes, nothing_built, outcome, truth
from tests.reads.zoo.models import Car, Insured, Specimen

BOOKS = Book.objects


@pytest.fixture(autouse=True)
def books(serving):
    Shelf.objects.bulk_create(Shelf(pk=pk, name=f"n{pk}") for pk in range(1, 10))
    Book.objects.bulk_create(
        Book(pk=pk, slug=f"s{pk}", title=str(pk), stock=pk % 4, rank=pk % 3 or None, shelf_id=pk % 9 + 1)
        for pk in range(1, 30)
    )
    for pk in range(1, 10):
        Book(pk=pk).tags.add(Tag.objects.create(name=f"t{pk}").pk)


def of_shelf(**conditions):
    return BOOKS.filter(shelf=OuterRef("pk"), **conditions)


def stock_of(pk):
    return Subquery(BOOKS.filter(pk=pk).values("stock")[:1])


def nearest(pk):
    distance = Abs(F("stock") - stock_of(pk))
    return BOOKS.annotate(place=Window(RowNumber(), order_by=[distance.asc(), "pk"])).filter(place=1)


# Each takes two numbers.
SHARED = {
    "integers": lambda a, b: BOOKS.filter(shelf=a, stock__lt=b),
    "two calls": lambda a, b: BOOKS.filter(pk__gt=a).exclude(rank=b),
    "a key and a test": lambda a, b: BOOKS.filter(pk=a, stock__gte=b).select_related("shelf"),
    "text": lambda a, b: BOOKS.filter(Q(slug=f"s{a}") | ~Q(title__gt=str(b))),
    "text for integers": lambda a, b: BOOKS.filter(shelf=str(a), pk__gte=str(b)),
    "a list": lambda a, b: BOOKS.filter(shelf__in=[a, b]),
    "a set": lambda a, b: BOOKS.filter(pk__in={a, b + 10}),
    "a range": lambda a, b: BOOKS.filter(pk__range=(a, b)),
    "instances": lambda a, b: Shelf(pk=a).books.exclude(shelf__in=[Shelf(pk=b)]),
    "a many-to-many relation": lambda a, b: Book(pk=a).tags.filter(books__stock__lt=b),
    "excluding across a join": lambda a, b: Shelf.objects.exclude(books__pk=a).filter(pk__gt=b),
    "a subquery first": lambda a, b: Shelf.objects.filter(Exists(of_shelf(stock=a)), pk__gt=b),
    "a subquery last": lambda a, b: BOOKS.filter(pk__gt=a, shelf__in=Shelf.objects.filter(pk__lt=b)),
    "two subqueries": lambda a, b: Shelf.objects.annotate(
        one=Exists(of_shelf(pk=a)), other=Subquery(of_shelf(pk__gt=b).order_by("pk").values("slug")[:1])
    ),
    "either queryset": lambda a, b: BOOKS.filter(shelf=a) | BOOKS.filter(stock=b),
}
OTHERS = {
    "a list of subqueries": lambda a, b: BOOKS.filter(stock__in=[stock_of(a), stock_of(b)]),
    "a range from a subquery": lambda a, b: BOOKS.filter(stock__range=(stock_of(a), b)),
    "a subquery in a composite key": lambda a, b: Stocking.objects.filter(pk=(stock_of(a), F("count"))),
    "a subquery as a default": lambda a, b: Shelf.objects.annotate(n=Sum("books__rank", default=stock_of(a))),
    "a subquery in a function": lambda a, b: BOOKS.annotate(other=Coalesce(stock_of(a), 0)).filter(pk__gt=b),
    "a subquery in a window": lambda a, b: nearest(a % 5 + 1) | nearest(b % 5 + 7),
    "a tuple for text": lambda a, b: BOOKS.filter(title=(1.5,)),
    "a set for JSON": lambda a, b: BOOKS.filter(extra={1.5}),
    "a pattern": lambda a, b: BOOKS.filter(slug__endswith=str(a), pk__gt=b),
    "JSON": lambda a, b: BOOKS.exclude(extra__size=a).filter(stock=b),
    "a list with None": lambda a, b: BOOKS.filter(rank__in=[a, None], stock__lt=b),
    "a boolean": lambda a, b: BOOKS.filter(active=a % 2, pk__lt=b),
    "an annotation": lambda a, b: BOOKS.annotate(more=F("stock") + a).filter(more=b),
    "a case": lambda a, b: BOOKS.annotate(kind=Case(When(stock=a, then=1), When(rank=b, then=2))),
    "grouping by a subquery": lambda a, b: (
        Shelf.objects.annotate(has=Exists(of_shelf(stock=a))).filter(pk__gt=b).annotate(Count("books"))
    ),
    "ordering by a subquery": lambda a, b: Shelf.objects.filter(pk__gt=b).order_by(
        Exists(of_shelf(stock=a % 4)), "pk"
    ),
}
USES = [
    lambda rows: list(rows if rows.ordered else rows.order_by("pk")),
    lambda rows: (rows.count(), rows.exists(), rows.first()),
    lambda rows: rows.distinct().count(),
    lambda rows: rows.aggregate(last=Count("pk")),
]


@pytest.mark.parametrize("name", [*SHARED, *OTHERS])
def test_each_value_gets_djangos_sql_and_answer(name):
    make = (SHARED | OTHERS)[name]
    numbers = [(1, 1), (1, 1), (1, 2), (2, 1), (3, 3), (0, 7), (7, 0), (-1, 2**31), (2**70, 2), (2, -(2**70))]
    for (a, b), use in product(numbers, [*USES, lambda rows: rows.query.sql_with_params()]):
        assert outcome(lambda: use(make(a, b))) == truth(lambda: use(make(a, b)))


@pytest.mark.once
@pytest.mark.parametrize("name", [*SHARED, *OTHERS])
def test_a_pickled_query_has_nothing_of_an_earlier_callers(name):
    make, secret = (SHARED | OTHERS)[name], 0x41424344
    for _ in range(4):
        make(secret, secret)
    pickled = pickle.dumps(make(1, 2).query)
    assert not any(each in pickled for each in (b"cacheguard", b"DCBA", str(secret).encode()))


@pytest.mark.once
@pytest.mark.parametrize("name", SHARED)
@needs_recipes
def test_a_new_value_is_neither_built_nor_compiled(name):
    def read(a, b):
        return [use(SHARED[name](a, b)) for use in USES]

    for _ in range(4):
        read(1, 2)
    expected = truth(lambda: read(3, 5))
    with nothing_built():
        assert outcome(lambda: read(3, 5)) == expected


@pytest.mark.once
@needs_recipes
def test_a_new_value_is_prefetched_without_a_compile():
    def read(pk):
        return list(Shelf.objects.filter(pk=pk).prefetch_related("books__tags")), Shelf(
            pk=pk
        ).books.aggregate(Sum("stock"))

    for _ in range(4):
        read(4)
    expected = truth(lambda: read(5))
    with nothing_built():
        assert outcome(lambda: read(5)) == expected


@pytest.mark.once
def test_a_list_with_a_value_twice_leaves_other_lists_served():
    read = lambda *stocks: list(BOOKS.filter(stock__in=stocks).order_by("pk"))
    for _ in range(5):
        read(1, 2)
    by_query._templates.clear()  # as when that memo is full
    assert_right(lambda: read(3, 3))
    assert_cached(lambda: read(0, 3))


def test_text_that_is_no_key_raises_djangos_error_after_text_that_was():
    ticket = Ticket.objects.create()
    for value in ("1", "2", " 3 ", "x", "1.5", "", str(ticket.pk), ticket.pk.hex, str(uuid.uuid4()), "x"):
        for _ in range(3):
            assert_right(lambda: list(BOOKS.filter(pk=value)))
            assert_right(lambda: list(Ticket.objects.filter(pk=value)))


def test_moments_and_uuids_are_parameters():
    start = datetime(2020, 10, 25, tzinfo=UTC)
    moments = [start + timedelta(minutes=30 * number) for number in range(5)]
    rows = [Specimen.objects.create(datetime=each, uuid=uuid.uuid4()) for each in moments]
    for row in rows:
        assert_right(
            lambda: list(Specimen.objects.filter(datetime__lte=row.datetime).values("pk").order_by("pk"))
        )
        assert_right(lambda: list(Specimen.objects.filter(uuid=row.uuid).values("pk")))
    for fold in (0, 1):  # Python finds these two equal
        twice = datetime(2020, 10, 25, 2, 30, fold=fold, tzinfo=ZoneInfo("Europe/Berlin"))
        assert_right(lambda: Specimen.objects.filter(datetime__lte=twice).count())


@pytest.mark.once
def test_an_instance_is_compared_by_the_key_that_django_takes():
    Insured.objects.create()
    cars = [Car.objects.create() for _ in range(3)]
    for car in cars:
        assert car.pk != car.insured_ptr_id
        for given in (Car(vehicle_ptr_id=car.pk, id=car.pk), car):
            assert_right(lambda: list(Car.objects.filter(insured_ptr=given)))
    for pk in (1, 2, 3):
        Restaurant.objects.create(pk=pk)
        for place in (Restaurant(pk=pk), Restaurant(place_ptr_id=pk), Place(pk=pk)):
            assert_right(lambda: list(Restaurant.objects.filter(place_ptr=place)))
