"""The rows of a run, and the queries that are asked of them."""

from dataclasses import dataclass
from typing import Any, Literal

SHELVES = range(8)
ITEMS = range(160)
# Half of all writes go to these, to make races. The others rest for seconds, so a lost invalidation shows.
BUSY = range(8)
# These are read as often as the busy ones, and so stay in memory.
POPULAR = range(8, 24)
# These are deleted and created again.
SEASONAL = range(160, 164)
# Only saved, with no lock, so that writers overtake each other.
FEATURED = 164
# Only written when a scenario says so, and then as fast as can be.
BESTSELLER = 165
# Only paid into, one at a time: the first under a lock on its shelf, the second under an advisory lock.
ACCOUNTS = range(166, 168)
# One service adds to its stock, and others then read and save it, with no lock.
ORDER = 168
VAULT = len(SHELVES)
SPECIAL = range(FEATURED, ORDER + 1)
# Stock moves only within a group of items, so each group keeps its sum.
GROUP = 4
STOCK = 3
PAGE = 8
# Each of the unrelated tables has ten rows for each of these.
PAGES = range(4)


def group_of(pk: int) -> range:
    first = pk - pk % GROUP
    return range(first, first + GROUP)


def slugs_of(pk: int) -> list[str]:
    """A group has one slug more than it has items, and passes them around."""
    return [f"item-{pk // GROUP}-{number}" for number in range(GROUP + 1)]


def first_slug(pk: int) -> str:
    return slugs_of(pk)[pk % GROUP]


@dataclass(frozen=True)
class Query:
    """Described as data, so that the ORM and the checker each work out the answer in their own way."""

    # "ids" lists the keys alone, "annotated" adds each price, and "only" each mark. "sum" is of the prices.
    how: Literal["get", "in_bulk", "list", "ids", "annotated", "only", "count", "sum"]
    where: dict[str, Any]
    related: bool = False
    order: tuple[str, ...] = ("id",)
    start: int = 0
    stop: int | None = None
    # How a count comes to the items, if it begins at their shelf.
    through: Literal["join", "subquery"] | None = None

    def __str__(self) -> str:
        return " ".join(filter(None, [self.how, str(self.where), "related" * self.related, self.through]))


_SOME = [*range(3 * GROUP), *SEASONAL]
_CHEAPEST = ("price", "id")

OFTEN = [Query("get", {"id": pk}) for pk in (*BUSY, *POPULAR, *SPECIAL)]
BY_KEY = [Query("get", {"id": pk}) for pk in (*ITEMS, *SEASONAL, *SPECIAL)]
LOOKUPS = [
    *(Query("only", {"id": pk}) for pk in (*BUSY, *SPECIAL)),
    *(Query("get", {"slug": slug}) for pk in _SOME[::GROUP] for slug in slugs_of(pk)),
    *(Query("get", {"id": pk}, related=True) for pk in _SOME),
    *(Query("get", {"slug": slug, "active": True}, related=True) for slug in slugs_of(0)),
    *(Query("in_bulk", {"id__in": list(group_of(pk))}) for pk in ITEMS[: 10 * GROUP : GROUP]),
    Query("in_bulk", {"id__in": [*BUSY, SEASONAL[0]]}),
]
LISTINGS = [
    *(Query("list", {"shelf_id": pk, "active": True}, order=_CHEAPEST, stop=PAGE) for pk in SHELVES),
    *(Query("count", {"shelf_id": pk, "active": True}) for pk in SHELVES[:2]),
    *(Query("count", {"shelf_id": pk, "active": True}, through="join") for pk in SHELVES[2:4]),
    *(Query("count", {"shelf_id": pk, "active": True}, through="subquery") for pk in SHELVES[4:6]),
    *(Query("ids", {"shelf_id": pk}) for pk in SHELVES),
    *(Query("sum", {"shelf_id": pk}) for pk in SHELVES[::2]),
    *(Query("annotated", {"shelf_id": pk}) for pk in SHELVES[1::4]),
    Query("ids", {"shelf_id__in": [0, 1], "stock__gt": STOCK}),
    Query("list", {"shelf_id": 2, "shelf__open": True}, related=True, order=_CHEAPEST, stop=PAGE),
    Query("list", {"active": True}, order=("-price", "id"), start=PAGE, stop=2 * PAGE),
    Query("list", {"stock__gt": 0}, stop=PAGE),
    Query("list", {"shelf__open": True, "active": True}, related=True, stop=PAGE),
]
QUERIES = [*BY_KEY, *LOOKUPS, *LISTINGS]
