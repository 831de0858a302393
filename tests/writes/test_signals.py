"""Projects send the save signals by hand, as after bulk_create(), with only what their own receivers need."""

import pytest
from django.db.models.signals import post_save, pre_save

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
