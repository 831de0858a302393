"""Corners that Django's own test suite holds the ORM to."""

import asyncio
from unittest import mock

import pytest
from django.core.exceptions import SynchronousOnlyOperation
from django.db import OperationalError
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import QuerySet
from django.test.testcases import DatabaseOperationForbidden

from tests.app.models import Book, Place, Restaurant, Shelf, Tag
from tests.helpers import queries
from tests.reads.oracle import assert_cached, outcome, truth

pytestmark = pytest.mark.once


def test_a_filter_on_a_reverse_relation_is_served_and_follows_writes():
    place, shelf = Place.objects.create(), Shelf.objects.create()
    book = Book.objects.create()
    reads = [
        lambda: list(Place.objects.filter(restaurant__isnull=False)),
        lambda: list(Shelf.objects.filter(books=book)),
    ]
    for read in reads:
        assert_cached(read)
    Restaurant(place_ptr=place).save()
    shelf.books.add(book)
    for read in reads:
        assert_cached(read)
        assert len(read()) == 1


def test_an_ordering_of_none_is_no_ordering(monkeypatch):
    monkeypatch.setattr(Book._meta, "ordering", None)
    Book.objects.create()
    assert_cached(lambda: list(Book.objects.all()))


def test_exists_sends_what_django_sends():
    with queries() as seen:
        Book.objects.distinct().exists()
        Book.objects.distinct().uncached().exists()
    assert seen == [seen[-1]] * 2


@pytest.mark.parametrize("want", ["count", "exists"])
def test_a_many_to_many_relation_is_counted_from_the_cache_or_else_without_a_join(want, configure):
    book = Book.objects.create()
    book.tags.add(Tag.objects.create(name="new"))
    read = getattr(book.tags, want)
    assert_cached(read)
    configure(SERVE=False)
    with queries() as seen:
        assert read() == 1
    (statement,) = seen
    assert "JOIN" not in statement


def test_get_keeps_its_docstring():
    assert Book.objects.get.__doc__ == QuerySet.get.__doc__


def test_refresh_from_db_names_itself_in_its_errors():
    with pytest.raises(TypeError, match=r"refresh_from_db\(\) got an unexpected keyword"):
        Book().refresh_from_db(unknown=1)


def unreachable(error):
    return mock.patch.object(BaseDatabaseWrapper, "ensure_connection", side_effect=error)


@pytest.mark.parametrize("error", [OperationalError, DatabaseOperationForbidden])
@pytest.mark.parametrize(
    "read",
    [
        lambda: list(Book.objects.none()),
        lambda: Book.objects.filter(pk__in=[]).count(),
        lambda: list(Book.objects.only("nonsense")),
        lambda: list(Book.objects.select_related("title")),
        lambda: list(Book.objects.filter(pk__in=[]).select_related("title")),
    ],
)
def test_a_first_read_that_django_would_not_send_needs_no_database(read, error):
    expected = truth(read)
    with unreachable(error):
        assert outcome(read) == expected


@pytest.mark.parametrize("error", [OperationalError, DatabaseOperationForbidden])
def test_any_other_first_read_tries_to_connect_once(error):
    with unreachable(error) as connect, pytest.raises(error):
        list(Book.objects.all())
    assert connect.call_count == 1


def test_a_first_read_on_an_event_loop_gets_djangos_error():
    async def read():
        return Book.objects.count()

    with unreachable(DatabaseOperationForbidden), pytest.raises(SynchronousOnlyOperation):
        asyncio.run(read())
