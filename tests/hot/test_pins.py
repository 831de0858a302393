import pytest

from tests.app.models import Item, Tag
from tests.helpers import runtime


@pytest.mark.once
def test_a_deleted_row_can_be_unpinned_by_its_key(configure):
    Tag.objects.bulk_create([Tag("gone"), Tag("kept")])
    assert Tag.objects.pin() == 2
    Tag.objects.filter(pk="gone").delete()
    assert Tag.objects.filter(pk="gone").unpin() == 1
    assert [each.pk for each in runtime().pins.all()] == ["kept"]


@pytest.mark.once
@pytest.mark.parametrize(
    "choose",
    [
        lambda: Item.objects.order_by("stock")[:1],
        lambda: Item.objects.filter(stock__lt=2).order_by("stock")[:1],
        lambda: Item.objects.filter(stock=0).union(Item.objects.filter(stock=7)),
    ],
    ids=["slice", "filtered slice", "union"],
)
def test_unpin_takes_what_pin_takes(configure, choose):
    _, *others = (Item.objects.create(stock=number).pk for number in range(3))
    assert Item.objects.pin() == 3
    assert choose().unpin() == 1
    assert sorted(int(each.pk) for each in runtime().pins.all()) == others
