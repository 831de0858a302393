"""The panel on each page that shows where its data came from. A real shop would leave this out."""

from collections import Counter
from collections.abc import Callable
from functools import wraps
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


def show_reads(view: Callable[..., HttpResponse]) -> Callable[..., HttpResponse]:
    @wraps(view)
    def explained_view(request: HttpRequest, **kwargs: Any) -> HttpResponse:
        queries = QueryCounter()
        with cacheguard.explain() as reads, connection.execute_wrapper(queries):
            response = view(request, **kwargs)
        # Filled in afterwards, because querysets are lazy: the template makes reads too.
        tiers = Counter(read.tier for read in reads).most_common()
        context = {"reads": reads, "tiers": tiers, "queries": queries.count}
        panel = render_to_string("shop/reads.html", context)
        response.content = response.content.replace(PLACEHOLDER, panel.encode())
        return response

    return explained_view
