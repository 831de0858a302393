"""A hit's instances are made as Django makes them."""

from functools import partial
from unittest import mock

import pytest
from django.db.models import Model
from django.db.models.signals import post_init, pre_init

from tests.app.models import Book, Item, Restaurant, Shelf
from tests.helpers import cached
from tests.reads.oracle import assert_served, djangos_calls, needs_recipes
from tools.servers import wait_until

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
def test_get_by_key_makes_the_same_instance(model):
    pk = model.objects.create().pk
    model.objects.get(pk=pk)
    served = cached(lambda: model.objects.get(pk=pk))
    assert contents(served) == contents(model.objects.uncached().get(pk=pk))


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


def test_a_descriptor_with_a_setter_that_is_added_later_is_called(pk):
    seen = []
    with mock.patch.object(Item, "name", property(lambda _: "", lambda _, value: seen.append(value))):
        wait_until(lambda: cached(lambda: Item.objects.get(pk=pk)) and seen, "the descriptor to be noticed")
    assert set(seen) == {"item"}


@needs_recipes
def test_a_hit_skips_djangos_init_where_nobody_could_tell(pk):
    for read in (partial(Item.objects.get, pk=pk), Item.objects.select_related("shelf").filter(pk=pk).get):
        assert_served(read)
        with djangos_calls(Model.__init__) as called:
            read()
        assert called == []


def test_an_init_that_is_patched_later_is_called(pk):
    with mock.patch.object(Model, "__init__", autospec=True, side_effect=Model.__init__) as init:
        cached(lambda: Item.objects.get(pk=pk))
    assert init.call_count == 1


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
