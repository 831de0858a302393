"""Asks the catalogue's queries through the ORM, as an application would."""

import random
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from io import BytesIO
from time import monotonic, sleep
from typing import Any

from asgiref.sync import async_to_sync
from django.core.handlers.wsgi import WSGIRequest
from django.db import transaction
from django.db.models import Count, F, OuterRef, Q, Subquery, Sum
from django.http import HttpRequest, HttpResponse
from msgspec import msgpack

from cacheguard.middleware import PageCacheMiddleware
from cacheguard.reads import admission
from chaos import tiers
from chaos.catalogue import BY_KEY, LISTINGS, LOOKUPS, OFTEN, QUERIES, Query
from chaos.history import Answer, ItemRow, Read, Row, ShelfRow
from chaos.models import Item, Shelf

# Of 100 reads, as many are of each kind. A read by key is some twenty times cheaper than the others.
_MIX = [(OFTEN, 89), (BY_KEY, 5), (LOOKUPS, 2), (LISTINGS, 4)]
_WEIGHTS = [sum(share / len(kind) for kind, share in _MIX if query in kind) for query in QUERIES]

# The threads whose view has run. A thread-local would count as part of the page.
_ran: set[int] = set()
_decode_answer = msgpack.Decoder(Answer).decode


def choose(count: int) -> list[int]:
    return random.choices(range(len(QUERIES)), _WEIGHTS, k=count)


def _count_from_shelf(query: Query, shelves: Any) -> int:
    shelf, active = shelves.filter(pk=query.where["shelf_id"]), query.where["active"]
    if query.through == "join":
        return int(shelf.aggregate(items=Count("item", filter=Q(item__active=active)))["items"])
    items = (
        Item.objects.filter(shelf=OuterRef("pk"), active=active).values("shelf").annotate(count=Count("pk"))
    )
    return int(shelf.annotate(items=Subquery(items.values("count"))).get().items or 0)


def _fetch(query: Query, items: Any) -> int | str | list[Item]:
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
    if query.how == "sum":
        return int(items.aggregate(total=Sum("price", default=0))["total"])
    page = items.order_by(*query.order)[query.start : query.stop]
    if query.how == "ids":
        return str(list(page.values_list("pk", flat=True)))
    if query.how == "annotated":
        return str([(item.pk, item.cost) for item in page.annotate(cost=F("price") + 0)])
    if query.how == "only":
        return str([(item.pk, item.mark) for item in page.only("mark")])
    return list(page)


def _row(item: Item) -> ItemRow:
    return ItemRow(item.pk, item.slug, item.shelf_id, item.price, item.stock, item.active, item.mark)


def ask(query: Query, *, uncached: bool = False) -> Answer:
    manager = Shelf.objects if query.through else Item.objects
    found = (_count_from_shelf if query.through else _fetch)(
        query, manager.uncached() if uncached else manager
    )
    if not isinstance(found, list):
        return found
    rows: list[Row] = []
    for item in found:
        rows.append(_row(item))
        if query.related:
            rows.append(ShelfRow(item.shelf.pk, item.shelf.open, item.shelf.mark))
    return tuple(rows)


def timed(numbers: Iterable[int]) -> Iterator[Read]:
    for number in numbers:
        tier, began = tiers.begin(), monotonic()
        answer = ask(QUERIES[number])
        yield Read(number, began, monotonic(), tier[0], answer)


def in_a_coroutine(numbers: Iterable[int]) -> Iterator[Read]:
    """Make those of the reads that are a plain get() or count()."""

    async def read(number: int, query: Query) -> Read:
        tier, began = tiers.begin(), monotonic()
        answer: Answer = ()
        if query.how == "count":
            answer = await Item.objects.filter(**query.where).acount()
        else:
            with suppress(Item.DoesNotExist):
                answer = (_row(await Item.objects.aget(**query.where)),)
        return Read(number, began, monotonic(), tier[0], answer)

    async def read_all() -> list[Read]:
        return [
            await read(number, query)
            for number in numbers
            if (query := QUERIES[number]).how in ("get", "count") and not query.related
        ]

    yield from async_to_sync(read_all)()


def _view(request: HttpRequest) -> HttpResponse:
    _ran.add(threading.get_ident())
    return HttpResponse(msgpack.encode(ask(QUERIES[int(request.path[1:])])))


_site = PageCacheMiddleware(_view)


def in_a_page(numbers: Iterable[int]) -> Iterator[Read]:
    for number in numbers:
        request = WSGIRequest({"REQUEST_METHOD": "GET", "PATH_INFO": f"/{number}", "wsgi.input": BytesIO()})
        _ran.discard(thread := threading.get_ident())
        tier, began = tiers.begin(), monotonic()
        response: Any = _site(request)
        ended, answer = monotonic(), _decode_answer(response.content)
        yield Read(number, began, ended, tier[0], answer, page="run" if thread in _ran else "reused")


def in_a_transaction(numbers: Iterable[int]) -> Iterator[Read]:
    with transaction.atomic():
        yield from timed(numbers)


@contextmanager
def serving(method: str | None) -> Iterator[None]:
    """Run the block as part of a request, or with None as a task."""
    token = admission.request.set(None if method is None else admission.Request(may_write=method != "GET"))
    try:
        yield
    finally:
        admission.request.reset(token)


def _owed_from_the_start(numbers: Iterable[int]) -> Iterator[Read]:
    began = monotonic()
    for read in timed(numbers):
        yield Read(read.query, began, read.ended, read.tier, read.answer, may_write=True)


def in_a_post(numbers: Iterable[int]) -> Iterator[Read]:
    with serving("POST"):
        yield from _owed_from_the_start(numbers)


def in_a_task(numbers: Iterable[int]) -> Iterator[Read]:
    sleep(1.1 * admission.PAUSE)
    with serving(None):
        yield from _owed_from_the_start(numbers)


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
        if read.answer != (expected := ask(query, uncached=True)):
            differences.append(f"{query} is {read.answer} in {read.tier}, and {expected} in the database")
    return differences
