import pytest

from cacheguard.orm.dependencies import ReadSet, SlotNames, TableRead
from cacheguard.orm.schema.tables import registry

pytestmark = pytest.mark.once


def test_slots_keep_their_names_so_that_releases_invalidate_each_other():
    names, child = SlotNames("shop"), registry().tables["app_restaurant"]
    assert [
        names.row_prefix(child),
        *names.read_by(ReadSet((TableRead(child, frozenset({"stars"})),))),
        names.pointer_prefix(child, ["a", "b"]),
        names.result_prefix(child),
    ] == [
        "shop:app_place:row:",
        "shop:app_place:generation",
        "shop:app_restaurant:rows",
        "shop:app_restaurant:columns",
        "shop:app_restaurant:column:stars",
        "shop:app_place:by:a,b:",
        "shop:app_place:result:",
    ]
