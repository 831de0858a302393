"""The acts of the sale, and how one is played."""

import random
import sqlite3
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import dataclass
from decimal import Decimal
from threading import Event
from time import monotonic

from cacheguard.operations.targets import runtime
from shop.models import Category, Product
from tools import demo_state
from tools.flash_sale.crowd import Page, Prices, Visit, browse
from tools.servers import wait_until

VISITORS = 16
OTHER_PRODUCTS = 12
MISSING_IDS = 40
EDIT_EVERY = 0.5
# How far an act may run over its plan.
OVERRUN = 60


class Stopped(Exception):
    """The sale ended early. The message says why."""


@dataclass(frozen=True)
class Act:
    title: str
    # The shares of visits that go to other products, and to ids that don't exist.
    browsing: float = 0.2
    scanning: float = 0
    edits: bool = False
    # Whether the edits go straight to the database, as psql's or another service's would.
    outside: bool = False
    # Whether the demo's Redis is started or stopped as the act begins.
    redis: bool | None = None


ACTS = [
    Act("A cold product turns hot", browsing=0),
    Act("Missing ids are scanned", scanning=0.5),
    Act("The price is edited", edits=True),
    Act("It is edited outside Django", edits=True, outside=True),
    Act("Redis is stopped", edits=True, redis=False),
    Act("Redis is started", edits=True, redis=True),
]


def switch_redis(on: bool) -> None:
    def is_settled() -> bool:
        demo = demo_state.running()
        return demo is None or (demo.redis_pid is not None) == on

    if not is_settled() and (demo := demo_state.running()):
        (demo.start_redis if on else demo.stop_redis)()
        wait_until(is_settled, "the demo's Redis")


class Sale:
    def __init__(self, seconds: float, rate: float, stop: Event) -> None:
        self._seconds = seconds
        self._visits_each = max(1, round(seconds * rate / VISITORS))
        self._stop = stop
        products = Product.objects.uncached()
        self._stocked = list(products.filter(active=True, offers=None).order_by("pk")[: OTHER_PRODUCTS + 2])
        if len(self._stocked) < 3:
            raise Stopped("The shop needs at least three active products that have no offer.")
        self.product, self._spare, *self._others = self._stocked
        self._usual_price = self.product.price
        beyond = products.latest("pk").pk + 1_000_000
        self._missing = range(beyond, beyond + MISSING_IDS)
        self._prices = Prices()

    def open(self, port: int) -> None:
        """Each run starts alike: the usual price, the server's code loaded, and the sale's rows cold."""
        self.restore_price()
        self._prices = Prices()
        for product in self._stocked:
            self._prices.note(product.pk, product.price)
        browse(port, [Visit(0, self._spare.pk), Visit(0, 0)] * 3, monotonic(), self._prices, self._stop)
        Product.objects.filter(pk__in=[*self._prices.history, *self._missing]).invalidate()  # type: ignore[attr-defined]
        Category.objects.filter(pk__in={each.category_id for each in self._stocked}).invalidate()  # type: ignore[attr-defined]

    def restore_price(self) -> None:
        if self.product.price != self._usual_price:
            self._set_price(self._usual_price)

    def _set_price(self, price: Decimal, outside: bool = False) -> None:
        self.product.price = price
        if outside:
            with closing(sqlite3.connect(demo_state.path("shop.sqlite3"), timeout=20)) as database, database:
                database.execute(
                    "UPDATE shop_product SET price = ? WHERE id = ?", (str(price), self.product.pk)
                )
        else:
            self.product.save(update_fields=["price"])  # as the shop's admin does

    def _plan(self, act: Act, visitor: int) -> list[Visit]:
        """The same on every run. Everyone's first visit is at the same moment."""
        dice, gap = random.Random(f"{act.title} {visitor}"), self._seconds / self._visits_each
        visits = []
        for turn in range(self._visits_each):
            draw, pk = dice.random(), self.product.pk
            if draw < act.scanning:
                pk = dice.choice(self._missing)
            elif draw < act.scanning + act.browsing:
                pk = self._others[int(len(self._others) * dice.random() ** 2)].pk
            visits.append(Visit((turn + dice.random()) * gap if turn else 0, pk))
        return visits

    def play(self, act: Act, port: int, has_redis: bool) -> list[Page]:
        began, over = monotonic() + 0.05, Event()
        with ThreadPoolExecutor(VISITORS) as pool:
            try:
                crowd = [
                    pool.submit(browse, port, self._plan(act, visitor), began, self._prices, over)
                    for visitor in range(VISITORS)
                ]
                if has_redis and act.redis is not None:
                    switch_redis(act.redis)
                pages = self._edit(act, port, began) if act.edits else []
                while wait(crowd, timeout=0.1).not_done:
                    self._check(began)
            finally:
                over.set()
        self._check(began)
        pages += [page for visitor in crowd for page in visitor.result()]
        breaker = runtime().breaker
        may_lag = act.outside or breaker.is_open or breaker.changed > began - 1
        return [page._replace(may_lag=may_lag) for page in pages]

    def _edit(self, act: Act, port: int, began: float) -> list[Page]:
        """The editor looks at the page straight after each edit, which is when it would be stale."""
        pages = []
        for turn in range(max(1, int(self._seconds / EDIT_EVERY))):
            self._stop.wait(max(0, began + (turn + 0.5) * EDIT_EVERY - monotonic()))
            self._check(began)
            self._set_price(self.product.price + Decimal("0.01"), act.outside)
            self._prices.note(self.product.pk, self.product.price)
            pages += browse(port, [Visit(0, self.product.pk)], began, self._prices, self._stop)
        return pages

    def _check(self, began: float) -> None:
        if self._stop.is_set():
            raise Stopped("Interrupted.")
        if demo_state.running() is None:
            raise Stopped("The demo has stopped.")
        if monotonic() > began + self._seconds + OVERRUN:
            raise Stopped("The shop can't keep up. Try a smaller crowd: make flash-sale ARGS=--rate=20")
