"""Asks the catalogue's queries through the ORM, as an application would."""

import random
from collections.abc import Iterable, Iterator
from time import monotonic
from typing import Any

import cacheguard
from chaos.catalogue import BY_KEY, LISTINGS, LOOKUPS, POPULAR, QUERIES, Query
from chaos.history import Answer, ItemRow, Read, Row, ShelfRow
from chaos.models import Item

# Of 100 reads, as many are of each kind. A read by key is some twenty times cheaper than the others.
_MIX = [(BY_KEY[: POPULAR.stop], 92), (BY_KEY, 5), (LOOKUPS, 2), (LISTINGS, 1)]
_WEIGHTS = [sum(share / len(kind) for kind, share in _MIX if query in kind) for query in QUERIES]
_TIERS = ["memory", "redis", "database"]


def choose(count: int) -> list[int]:
    return random.choices(range(len(QUERIES)), _WEIGHTS, k=count)


def _fetch(query: Query, items: Any) -> int | list[Item]:
    if query.related:
        items = items.select_related("shelf")
    if query.how == "get":
        try:
            return [items.get(**query.where)]
        except Item.DoesNotExist:
            return []
    if query.how == "in_bulk":
        return [item for _, item in sorted(items.in_bulk(query.where["id__in"]).items())]
    items = items.filter(**query.where)
    if query.how == "count":
        return int(items.count())
    return list(items.order_by(*query.order)[query.start : query.stop])


def ask(query: Query, items: Any = Item.objects) -> Answer:
    found = _fetch(query, items)
    if isinstance(found, int):
        return found
    rows: list[Row] = []
    for item in found:
        rows.append(
            ItemRow(item.pk, item.slug, item.shelf_id, item.price, item.stock, item.active, item.mark)
        )
        if query.related:
            rows.append(ShelfRow(item.shelf.pk, item.shelf.open, item.shelf.mark))
    return tuple(rows)


def timed(numbers: Iterable[int]) -> Iterator[Read]:
    with cacheguard.explain() as told:
        for number in numbers:
            began = monotonic()
            answer = ask(QUERIES[number])
            ended = monotonic()
            tier = told[0].tier if len(told) == 1 else max((each.tier for each in told), key=_TIERS.index)
            told.clear()
            yield Read(number, began, ended, tier, answer)


def compare(patience: float) -> list[str]:
    """Ask each query until the cache answers it, and list what the database answers otherwise."""
    deadline = monotonic() + patience
    differences: list[str] = []
    for number, query in enumerate(QUERIES):
        (read,) = timed([number])
        while read.tier == "database" and monotonic() < deadline:
            (read,) = timed([number])
        if read.tier == "database":
            return [*differences, f"after {patience} s the cache still does not answer {query}"]
        if read.answer != (expected := ask(query, Item.objects.uncached())):
            differences.append(f"{query} is {read.answer} in {read.tier}, and {expected} in the database")
    return differences
