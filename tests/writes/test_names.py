import pytest

from cacheguard.orm.names import SlotNames
from cacheguard.orm.tables import registry

pytestmark = pytest.mark.once


def test_slots_keep_their_names_so_that_releases_invalidate_each_other():
    names, child = SlotNames("shop"), registry().tables["app_restaurant"]
    assert [
        names.row_stem(child),
        names.generation(child),
        names.membership(child),
        names.whole_rows(child),
        names.column(child, "stars"),
        names.pointer_stem(child, ["a", "b"]),
        names.result_stem(child),
    ] == [
        "shop:app_place:row:",
        "shop:app_place:generation",
        "shop:app_restaurant:rows",
        "shop:app_restaurant:columns",
        "shop:app_restaurant:column:stars",
        "shop:app_place:by:a,b:",
        "shop:app_place:result:",
    ]
