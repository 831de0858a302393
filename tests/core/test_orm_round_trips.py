"""What the ORM's reads cost in round trips to Redis and in SELECTs."""

import pytest

from tests.app.models import Book, Shelf
from tests.core.support import get_acquainted, settle
from tests.helpers import queries, redis_trips, runtime

pytestmark = [
    pytest.mark.databases("sqlite", "postgresql"),
    pytest.mark.usefixtures("long_trust", "long_lease"),
]

READS = {
    "primary key": lambda: Book.objects.get(pk=1),
    "slug": lambda: Book.objects.get(slug="1"),
    "missing slug": lambda: Book.objects.filter(slug="none").first(),
    "select_related": lambda: Book.objects.select_related("shelf").get(pk=1),
    "listing": lambda: list(Book.objects.filter(active=True).order_by("title")),
    "listing with select_related": lambda: list(Book.objects.select_related("shelf").order_by("title")),
    "count": lambda: Book.objects.filter(shelf=1).count(),
}


@pytest.fixture
def books(configure):
    settle()
    shelf = Shelf.objects.create(pk=1)
    Book.objects.bulk_create(Book(pk=pk, slug=str(pk), shelf=shelf) for pk in range(1, 31))
    get_acquainted()


def cost(read):
    with redis_trips() as trips, queries() as selects:
        read()
    return len(trips), len(selects)


@pytest.mark.parametrize("name", READS)
def test_a_miss_takes_two_trips_and_a_select_and_a_hit_in_redis_two_trips_at_most(books, name):
    miss = cost(READS[name])
    runtime().local.clear()
    trips, selects = cost(READS[name])
    assert (miss, trips in (1, 2), selects, cost(READS[name])) == ((2, 1), True, 0, (0, 0))


def test_a_miss_by_slug_stores_the_rows_that_it_joins(books):
    assert cost(lambda: Book.objects.select_related("shelf").get(slug="1")) == (2, 1)
    assert cost(lambda: (Book.objects.get(pk=1), Shelf.objects.get(pk=1))) == (0, 0)


def test_a_listing_stores_no_row_again_that_is_in_memory(books):
    list(Book.objects.order_by("title"))
    with redis_trips() as trips:
        assert len(Book.objects.order_by("slug")) == 30
    assert [b":row:" in sent for sent in trips] == [False, False]


@pytest.mark.parametrize(("count", "trips"), [(10, 0), (11, 1)])
def test_a_lookup_of_many_keys_is_held_from_its_second_read(books, count, trips):
    def read():
        assert len(Book.objects.order_by().in_bulk(range(1, count + 1))) == count

    assert [cost(read) for _ in range(3)] == [(2, 1), (trips, 0), (0, 0)]


def test_a_warm_page_of_thirty_reads_takes_one_trip_once_the_lease_has_run_out(books):
    def page():
        for read in READS.values():
            read()
        for pk in range(1, 31 - len(READS)):
            Book.objects.get(pk=pk)

    page(), page()
    runtime().lease.lapse()
    assert cost(page) == (1, 0)
