import pytest
from django.db import transaction

from tests.app.models import Item, Shelf
from tests.reads.oracle import assert_cached


def test_a_join_that_is_first_met_in_a_broken_transaction_is_served_afterwards():
    Shelf.objects.bulk_create([Shelf(pk=1)])
    pk = Item.objects.create(shelf_id=1).pk

    def read():
        return Item.objects.select_related("shelf").get(pk=pk)

    with transaction.atomic(), pytest.raises(transaction.TransactionManagementError):  # noqa: PT012
        transaction.set_rollback(True)
        read()
    assert_cached(read)
