"""The panel on each page that shows where its data came from. A real shop would leave this out."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from django.db import connection
from django.http import HttpRequest, HttpResponse
from django.template.loader import render_to_string

import cacheguard

PLACEHOLDER = b"<!-- reads -->"


class QueryCounter:
    def __init__(self) -> None:
        self.count = 0

    def __call__(self, execute: Callable[..., Any], *statement: Any) -> Any:
        self.count += 1
        return execute(*statement)


def show_reads(get_response: Callable[[HttpRequest], HttpResponse]) -> Callable[[HttpRequest], HttpResponse]:
    """It comes before `PageCacheMiddleware`, so that it also runs for a page that is reused."""

    def middleware(request: HttpRequest) -> HttpResponse:
        queries = QueryCounter()
        with cacheguard.explain() as reads, connection.execute_wrapper(queries):
            response = get_response(request)
        if not response.streaming and PLACEHOLDER in response.content:
            tiers = Counter(read.tier for read in reads).most_common()
            context = {"reads": reads, "tiers": tiers, "queries": queries.count}
            panel = render_to_string("shop/reads.html", context)
            response.content = response.content.replace(PLACEHOLDER, panel.encode())
            response["Content-Length"] = len(response.content)
        return response

    return middleware
