"""Visitors who follow a fixed plan, and check every page that they get."""

import re
from bisect import bisect_right
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from decimal import Decimal
from http.client import HTTPConnection, HTTPException
from threading import Event
from time import monotonic
from typing import NamedTuple

from tools.demo_web import CROWD, QUERIES_HEADER

TIMEOUT = 10
_PRICE = re.compile(rb'class="price">\$([\d.]+)<')


class Visit(NamedTuple):
    at: float
    pk: int


class Page(NamedTuple):
    seconds: float
    queries: int = 0
    failed: bool = False
    # How long before the request its price had been replaced, if it had.
    stale_for: float | None = None
    # Whether the price was edited from outside Django, or by an editor who had lost Redis about then.
    may_lag: bool = False


@dataclass
class Prices:
    """What the database holds. A product's price only rises, so a lower one is an older one."""

    # For each product that exists: its prices, each with a time by which it was committed.
    history: dict[int, list[tuple[Decimal, float]]] = field(default_factory=dict)

    def note(self, pk: int, price: Decimal) -> None:
        self.history.setdefault(pk, []).append((price, monotonic()))

    def stale_for(self, pk: int, shown: Decimal, asked: float) -> float | None:
        prices = self.history[pk]
        newer = bisect_right(prices, shown, key=lambda each: each[0])
        return asked - prices[newer][1] if newer < len(prices) and prices[newer][1] < asked else None


def browse(port: int, visits: Sequence[Visit], began: float, prices: Prices, stop: Event) -> list[Page]:
    """One visitor. One who falls behind the plan skips nothing, so both shops get the same requests."""
    pages = []
    with closing(HTTPConnection("127.0.0.1", port, timeout=TIMEOUT)) as connection:
        for at, pk in visits:
            if stop.wait(max(0, began + at - monotonic())):
                break
            pages.append(_fetch(connection, pk, prices))
    return pages


def _fetch(connection: HTTPConnection, pk: int, prices: Prices) -> Page:
    asked = monotonic()
    try:
        connection.request("GET", f"/products/{pk}/", headers={"User-Agent": CROWD})
        response = connection.getresponse()
        shown = _PRICE.search(response.read())
    except (OSError, HTTPException):
        connection.close()
        return Page(monotonic() - asked, failed=True)
    page = Page(monotonic() - asked, int(response.getheader(QUERIES_HEADER, "0")))
    if pk not in prices.history:
        return page._replace(failed=response.status != 404)
    if response.status != 200 or not shown:
        return page._replace(failed=True)
    return page._replace(stale_for=prices.stale_for(pk, Decimal(shown[1].decode()), asked))
