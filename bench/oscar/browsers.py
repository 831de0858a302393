"""The journey over HTTP, with several shoppers at a time."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import partial
from http.client import HTTPConnection
from time import monotonic
from typing import Any

from django.http import HttpResponse
from django.test import Client

from bench.journeys.measuring import Step
from bench.oscar.journey import VOLATILE, Journey
from bench.oscar.shop import LISTINGS

AT_ONCE = 4
# Requests that are not measured, in which each of the server's workers loads its templates.
SETTLING = 100
CSRF_TOKEN = "b" * 32
LISTING_SECONDS = 3

# Pages a second, and the different pages that came, each with its name.
Listed = tuple[float, set[tuple[str, str]]]


class Browser(Client):
    """Django's test client, with its requests sent to a real server."""

    def __init__(self, port: int) -> None:
        super().__init__()
        self._port = port
        self.cookies["csrftoken"] = CSRF_TOKEN

    def generic(
        self, method: str, path: object, data: Any = None, content_type: Any = "", *_: Any, **__: Any
    ) -> Any:
        cookies = "; ".join(f"{name}={each.coded_value}" for name, each in self.cookies.items() if each.value)
        headers = {"Host": "testserver", "Cookie": cookies, "X-CSRFToken": CSRF_TOKEN}
        with closing(HTTPConnection("127.0.0.1", self._port, timeout=120)) as connection:
            connection.request(method, str(path), data, headers | {"Content-Type": content_type})
            reply = connection.getresponse()
            for cookie in reply.headers.get_all("Set-Cookie", ()):
                self.cookies.load(cookie)
            return HttpResponse(reply.read(), status=reply.status)


def shop(port: int, requests: int) -> tuple[Listed, tuple[float, list[float]]]:
    """Return how warm listings went, and the seconds of the mixed traffic with those of each request."""
    journey = Journey(partial(Browser, port))
    journey.warm_up()
    listings = list(journey.pages(LISTINGS))
    _repeat(listings)
    listed = _repeat(listings)
    steps = journey.mixed(SETTLING + requests)
    _take(steps[:SETTLING])
    began = monotonic()
    latencies = _take(steps[SETTLING:])
    return listed, (monotonic() - began, latencies)


def _repeat(steps: Sequence[Step]) -> Listed:
    """Ask for each page over and over, all at once."""

    def repeat(step: Step) -> list[tuple[str, str]]:
        (name, call), pages = step, []
        while monotonic() < began + LISTING_SECONDS:
            pages.append((name, VOLATILE.sub("", call())))
        return pages

    began = monotonic()
    with ThreadPoolExecutor(len(steps)) as pool:
        pages = [page for each in pool.map(repeat, steps) for page in each]
    return len(pages) / (monotonic() - began), set(pages)


def _take(steps: Sequence[Step]) -> list[float]:
    def take(call: Callable[[], str], previous: Future[float] | None) -> float:
        if previous:
            previous.result()  # one shopper's steps stay in order
        began = monotonic()
        call()
        return monotonic() - began

    latest: dict[object, Future[float]] = {}
    taken = []
    with ThreadPoolExecutor(AT_ONCE) as pool:
        for _, call in steps:
            shopper = call.args[0]
            latest[shopper] = pool.submit(take, call, latest.get(shopper))
            taken.append(latest[shopper])
    return [each.result() for each in taken]
