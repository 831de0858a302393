"""Stands in for Solr: it gives primary keys, which Haystack loads.

Haystack's simple backend finds nothing for Oscar 4.
"""

from collections.abc import Container
from functools import cache

from haystack.backends import simple_backend as simple
from haystack.models import SearchResult
from oscar.core.loading import get_model


@cache
def index() -> list[tuple[int, int]]:
    return list(
        get_model("catalogue", "ProductCategory").objects.order_by("pk").values_list("product", "category")
    )


class Backend(simple.SimpleSearchBackend):  # type: ignore[misc]
    def update(self, *args: object, **kwargs: object) -> None:
        pass

    def search(
        self,
        categories: Container[int] | None,
        start_offset: int = 0,
        end_offset: int | None = None,
        **_: object,
    ) -> dict[str, object]:
        keys = [product for product, category in index() if not categories or category in categories]
        results = [SearchResult("catalogue", "product", key, 0) for key in keys[start_offset:end_offset]]
        return {"results": results, "hits": len(keys)}


class Query(simple.SimpleSearchQuery):  # type: ignore[misc]
    def build_query(self) -> object:
        filters: list[tuple[str, object]] = [
            each for each in self.query_filter.children if type(each) is tuple
        ]
        return dict(filters).get("category__in")


class Engine(simple.SimpleEngine):  # type: ignore[misc]
    backend, query = Backend, Query
