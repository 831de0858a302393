"""The rows of a run, and the queries that are asked of them."""

from dataclasses import dataclass
from typing import Any, Literal

SHELVES = range(4)
ITEMS = range(160)
# Half of all writes go to these, to make races. The others rest for seconds, so a lost invalidation shows.
BUSY = range(8)
# These are read as often as the busy ones, and so stay in memory.
POPULAR = range(8, 24)
# These are deleted and created again.
SEASONAL = range(160, 164)
# Stock moves only within a group of items, so each group keeps its sum.
GROUP = 4
STOCK = 3
PAGE = 8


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

    how: Literal["get", "in_bulk", "list", "count"]
    where: dict[str, Any]
    related: bool = False
    order: tuple[str, ...] = ("id",)
    start: int = 0
    stop: int | None = None


_SOME = [*range(3 * GROUP), *SEASONAL]
_CHEAPEST = ("price", "id")

BY_KEY = [Query("get", {"id": pk}) for pk in (*ITEMS, *SEASONAL)]
LOOKUPS = [
    *(Query("get", {"slug": slug}) for pk in _SOME[::GROUP] for slug in slugs_of(pk)),
    *(Query("get", {"id": pk}, related=True) for pk in _SOME),
    *(Query("get", {"slug": slug, "active": True}, related=True) for slug in slugs_of(0)),
    *(Query("in_bulk", {"id__in": list(group_of(pk))}) for pk in ITEMS[: 10 * GROUP : GROUP]),
    Query("in_bulk", {"id__in": [*BUSY, SEASONAL[0]]}),
]
LISTINGS = [
    *(Query("list", {"shelf_id": pk, "active": True}, order=_CHEAPEST, stop=PAGE) for pk in SHELVES),
    *(Query("count", {"shelf_id": pk, "active": True}) for pk in SHELVES[:2]),
    Query("list", {"active": True}, order=("-price", "id"), start=PAGE, stop=2 * PAGE),
    Query("list", {"stock__gt": 0}, stop=PAGE),
    Query("list", {"shelf__open": True, "active": True}, related=True, stop=PAGE),
]
QUERIES = [*BY_KEY, *LOOKUPS, *LISTINGS]
