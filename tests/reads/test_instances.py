"""A hit may skip `Model.__init__` only where nobody could tell."""

from functools import partial
from unittest import mock

import pytest
from django.db.models import F, Model
from django.db.models.signals import post_init, pre_init
from django.db.models.sql import Query

from cacheguard.adapters.instances import Maker
from tests.app.models import Book, Item, Restaurant, Shelf
from tests.helpers import cached

pytestmark = [pytest.mark.once, pytest.mark.usefixtures("serving")]


@pytest.fixture
def pk():
    pk = Item.objects.create(shelf=Shelf.objects.create()).pk
    Item.objects.get(pk=pk)
    return pk


def contents(instance):
    state = instance._state
    held = [(name, value) for name, value in vars(instance).items() if name != "_state"]
    return type(instance), held, state.adding, state.db, state.fields_cache


@pytest.mark.parametrize("model", [Book, Item, Restaurant])
def test_the_short_cut_is_taken_and_makes_the_same_instance(model):
    pk = model.objects.create().pk
    model.objects.get(pk=pk)
    with mock.patch.object(Maker, "from_db", autospec=True, side_effect=Maker.from_db) as short_cut:
        served = cached(lambda: model.objects.get(pk=pk))
    assert short_cut.call_count == 1
    assert contents(served) == contents(model.objects.uncached().get(pk=pk))


def test_related_rows_take_the_short_cut_too():
    pk = Book.objects.create(shelf=Shelf.objects.create(name="top")).pk
    chosen = Book.objects.select_related("shelf").annotate(twice=F("stock") * 2).filter(pk=pk)
    chosen.get()
    made, from_db = [], Maker.from_db

    def spy(maker, alias, attnames, row, fetch_mode=None):
        made.append(from_db(maker, alias, attnames, row))
        return made[-1]

    with mock.patch.object(Maker, "from_db", spy):
        served = cached(chosen.get)
    assert made[-2:] == [served, served.shelf]
    plain = chosen.uncached().get()
    assert (contents(served), contents(served.shelf)) == (contents(plain), contents(plain.shelf))


@pytest.mark.parametrize("signal", [pre_init, post_init])
def test_a_receiver_that_connects_later_is_called(pk, signal):
    reads = [
        partial(Item.objects.get, pk=pk),
        partial(Item.objects.in_bulk, [pk]),
        Item.objects.select_related("shelf").filter(pk=pk).get,
    ]
    for read in reads:
        read()
    seen = []

    def receiver(sender, **_):
        seen.append(sender)

    signal.connect(receiver, sender=Item)
    try:
        cached(lambda: [read() for read in reads])
    finally:
        signal.disconnect(receiver, sender=Item)
    assert seen == [Item] * 3


def test_an_init_that_is_patched_later_is_called(pk):
    with mock.patch.object(Model, "__init__", autospec=True, side_effect=Model.__init__) as init:
        cached(lambda: Item.objects.get(pk=pk))
    assert init.call_count == 1


def test_a_descriptor_with_a_setter_is_called():
    seen = []
    with mock.patch.object(Shelf, "name", property(lambda _: "", lambda _, value: seen.append(value))):
        Maker(Shelf, ["id", "name"]).make([(1, "top")], "default")
    assert seen == ["top"]


def test_a_filter_by_key_alone_is_answered_without_another_query_being_built(pk):
    for _ in range(2):  # a call is remembered once it has come twice
        Item.objects.filter(pk=pk).get()
    chosen = Item.objects.filter(pk=pk)
    with mock.patch.object(Query, "clone", side_effect=AssertionError):
        assert cached(chosen.get).pk == pk


@pytest.mark.parametrize(
    "change",
    [
        lambda rows: rows.filter(stock=9),
        lambda rows: rows.exclude(pk__gt=0),
        lambda rows: rows[1:],
        lambda rows: rows.none(),
        lambda rows: rows.extra(where=["1 = 0"]),
        lambda rows: rows.query.where.negate() or rows,
    ],
)
def test_anything_more_than_a_filter_by_key_is_honoured(pk, change):
    with pytest.raises(Item.DoesNotExist):
        change(Item.objects.filter(pk=pk)).get()
