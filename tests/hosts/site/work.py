"""What every host does, in a request or in a job."""

import os

import django
from django.core.cache import cache
from django.db import connections

from cacheguard import explain

django.setup()

from tests.app.models import Item  # noqa: E402


def visit(pk, stock=None):
    """Write the stock if one is given, and read it often enough for the row to be kept in memory."""
    if stock is not None:
        item = Item.objects.get(pk=pk)
        item.stock = stock
        item.save()
    with explain() as reads:
        stocks = {Item.objects.get(pk=pk).stock for _ in range(20)}
    assert cache.get_or_set(f"row{pk}", lambda: pk) == pk
    return {"pid": os.getpid(), "stocks": sorted(stocks), "tier": reads[-1].tier}


def warm_up():
    """Before a fork. As with plain Django, the parent has to close its own database connections."""
    for pk in Item.objects.values_list("pk", flat=True):
        visit(pk)
    connections.close_all()
