"""Another process commits between two steps of one read."""

from contextlib import contextmanager
from itertools import count
from unittest import mock

import pytest
from django.db import connection, transaction

from cacheguard.core.read.read_through import ReadThrough
from cacheguard.reads import executor
from cacheguard.reads.rows import Index
from tests.app.models import Book, Item, Shelf
from tests.helpers import be_patient, keep_in_memory, runtime
from tests.processes import Child
from tests.reads.oracle import outcome, truth


@pytest.fixture(scope="module")
def writer(zoo):
    with Child() as child:
        child.call(be_patient)
        yield child


@pytest.fixture
def instant_reads():
    """Not here, where the writer may sit a lease out."""


def start_over():
    with transaction.atomic():
        Shelf.objects.all().delete()
        Shelf.objects.bulk_create([Shelf(pk=1, name="top"), Shelf(pk=2, name="low")])
        Book.objects.bulk_create(Book(pk=pk, slug=f"s{pk}", rank=pk, shelf_id=1) for pk in (1, 2, 3))


def switch_off():
    Book.objects.filter(pk=2).update(active=False)


def move_to_the_front():
    Book.objects.filter(pk=3).update(rank=0)


def delete_book():
    Book.objects.filter(pk=2).delete()


@transaction.atomic
def move_and_rename():
    Book.objects.filter(pk=1).update(shelf=2)
    Shelf.objects.filter(pk=1).update(name="emptied")


@transaction.atomic
def hand_over_slug():
    Book.objects.filter(pk=1).update(slug="old")
    Book.objects.filter(pk=2).update(slug="s1")


@transaction.atomic
def transfer_stock():
    Book.objects.filter(pk=1).update(stock=-1)
    Book.objects.filter(pk=2).update(stock=1)


def listing():
    return list(Book.objects.filter(active=True).order_by("rank"))


RACES = [
    (listing, switch_off),
    (listing, move_to_the_front),
    (listing, delete_book),
    (lambda: Book.objects.select_related("shelf").get(pk=1), move_and_rename),
    (
        lambda: list(Book.objects.filter(shelf__name="top").select_related("shelf").order_by("pk")),
        move_and_rename,
    ),
    (lambda: Book.objects.get(slug="s1"), hand_over_slug),
    (lambda: Book.objects.in_bulk(["s1", "s2"], field_name="slug"), hand_over_slug),
]


@contextmanager
def after_step(number, action):
    """Run `action` once a read has had that many answers from slots. Yields whether it ran."""
    get, steps, action = ReadThrough.get_many, count(1), mock.Mock(side_effect=action)

    def step(*args):
        found = get(*args)
        if next(steps) == number:
            action()
        return found

    # An answer that is ready in memory takes no steps.
    with (
        mock.patch.object(ReadThrough, "get_many", step),
        mock.patch.object(executor, "recall", return_value=None),
    ):
        yield action


def in_redis(read):
    read()
    runtime().local.clear()


@pytest.mark.parametrize(
    "warm_up", [lambda read: None, in_redis, keep_in_memory], ids=["cold", "redis", "memory"]
)
def test_a_read_of_several_slots_is_the_database_at_one_moment(writer, warm_up):
    for read, write in RACES:
        for number in (1, 2):
            start_over()
            before = truth(read)
            warm_up(read)
            with after_step(number, lambda: writer.call(write)) as raced:
                seen = outcome(read)
            assert raced.called
            assert seen in (before, truth(read)), (write, number)
            assert outcome(read) == truth(read) != before


@contextmanager
def after_select(action):
    """Run `action` once this thread's next SELECT has its answer."""
    action = mock.Mock(side_effect=action)

    def select(execute, *args):
        result = execute(*args)
        if not action.called:
            action()
        return result

    with connection.execute_wrapper(select):
        yield
    assert action.called


def test_rows_from_two_tiers_are_the_database_at_one_moment(writer):
    start_over()
    Book.objects.get(pk=1)
    load = Index.load

    def load_late(*args):
        writer.call(transfer_stock)
        return load(*args)

    with mock.patch.object(Index, "load", load_late):
        assert [book.stock for book in Book.objects.in_bulk([1, 2]).values()] == [-1, 1]


def create(model, **fields):
    model.objects.create(**fields)


def test_a_row_created_while_a_reader_finds_none_is_found_next_time(writer):
    for model, fields in [(Item, {"pk": 7}), (Item, {"id": 8, "slug": "a"}), (Book, {"rank": 1})]:
        lookup = dict([fields.copy().popitem()])
        with after_select(lambda: writer.call(create, model, **fields)):
            list(model.objects.filter(**lookup))
        assert model.objects.get(**lookup)


def rename_shelf(is_by_key):
    Shelf.objects.filter(**{"pk": 1} if is_by_key else {}).update(name="new")


@pytest.mark.parametrize("is_by_key", [True, False])
@pytest.mark.parametrize("lookup", [{"pk": 1}, {"slug": "s1"}])
def test_a_joined_row_that_changed_after_its_select_is_not_stored(writer, lookup, is_by_key):
    start_over()
    with after_select(lambda: writer.call(rename_shelf, is_by_key)):
        Book.objects.select_related("shelf").get(**lookup)
    for _ in range(3):
        assert Book.objects.select_related("shelf").get(**lookup).shelf.name == "new"
        assert Shelf.objects.get(pk=1).name == "new"
