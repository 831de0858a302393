"""The save signals keep a saved row in the cache. Projects also send them by hand, as after bulk_create()."""

import pytest
from django.db.models.signals import post_save, pre_save

from shop.models import Category
from tests.app.models import Item, Sale
from tests.helpers import cached


@pytest.mark.once
@pytest.mark.parametrize("signal", [pre_save, post_save])
def test_a_save_signal_sent_by_hand_needs_none_of_djangos_arguments(items, signal):
    item = Item.objects.get(pk=1)
    for sender, arguments in [
        (Item, {"instance": item}),
        (Item, {"instance": item, "created": True}),
        (Sale, {"instance": Sale(item=item), "created": True}),
        (Item, {}),
        (list, {"instance": [item], "created": False, "using": "default", "update_fields": None}),
    ]:
        signal.send(sender, **arguments)
    assert cached(lambda: Item.objects.get(pk=1).stock) == 10


def test_an_admin_edit_leaves_the_new_row_in_the_cache(serving, admin_client):
    category = Category.objects.create(name="Lamps", slug="lamps")
    Category.objects.get(pk=category.pk)
    response = admin_client.post(
        f"/admin/shop/category/{category.pk}/change/", {"name": "Lights", "slug": "lamps"}
    )
    assert response.status_code == 302
    assert cached(lambda: Category.objects.get(pk=category.pk)).name == "Lights"
