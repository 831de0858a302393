from collections import Counter

import pytest

from cacheguard.dependencies import Change, ReadSet, SlotNames, TableRead, part_of
from cacheguard.schema.tables import registry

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


def test_a_generations_name_tells_its_table_and_part():
    names, book = SlotNames("a:b"), registry().tables["app_book"]
    change = Change(book, ["7", "rows", "x:column:y"], ["stock"], scopes={"shelf_id": ["1"]})
    parts = Counter(map(part_of, names.locked_by(change) | names.locked_by(Change(book))))
    assert parts == {
        None: 3,
        ("app_book", "rows"): 5,
        ("app_book", "column:stock"): 5,
        ("app_book", "table"): 1,
    }
