from cacheguard.orm import maintenance
from tests.app.models import Item
from tests.writes.support import SERVING, is_cached, warm

pytestmark = SERVING


def test_invalidating_a_union_drops_the_rows_of_all_its_parts(items):
    warm(Item, [7])
    by_key = Item.objects.filter(pk=1).union(Item.objects.filter(pk=2))
    assert maintenance.invalidate(by_key)
    assert [is_cached(Item, pk) for pk in (1, 2, 7)] == [False, False, True]

    Item.objects.filter(pk=1).union(Item.objects.filter(name="item 2")).invalidate()
    assert [is_cached(Item, pk) for pk in (1, 2, 7)] == [False, False, False]
