"""Lists what in a query keeps it from being cached. It compiles nothing, so none of its code runs again."""

from collections.abc import Iterator

from django.db.models import Subquery
from django.db.models.sql import Query

from cacheguard.adapters.determinism import refusal_of, require_stock
from cacheguard.adapters.querysets import UNCACHED
from cacheguard.adapters.where import walk
from cacheguard.core.errors import Bypass
from cacheguard.reasons import Reason
from cacheguard.schema.stock import is_stock


def obstacles_in(query: Query) -> Iterator[Bypass]:
    """Yield every reason, where serving stops at the first. An unknown class is named by its dotted path."""
    # An ordering is not resolved yet, so the ORM's own nodes in it say nothing.
    ordering = (node for term in query.order_by for node in walk(term) if not _is_the_orms(type(node)))
    for node in (*walk(query), *ordering):
        kind = type(node)
        if isinstance(node, Query):
            require_stock(node.__class__)
            yield from _in_options(node)
        elif not isinstance(node, str | Subquery) and (bypass := refusal_of(node)):
            # Django's own Func is never named, since vouching for that would cover any SQL.
            is_named = not kind.__module__.startswith("django.db.") and "." not in kind.__qualname__
            if bypass.reason == Reason.UNKNOWN and is_named:
                bypass.culprit = f"{kind.__module__}.{kind.__qualname__}"
            yield bypass


def _is_the_orms(kind: type) -> bool:
    return kind.__module__.startswith("django.db.") and is_stock(kind)


def _in_options(query: Query) -> Iterator[Bypass]:
    if UNCACHED in vars(query):
        yield Bypass(Reason.UNCACHED)
    if query.select_for_update:
        yield Bypass(Reason.FOR_UPDATE)
    if "?" in query.order_by:
        yield Bypass(Reason.NOT_DETERMINISTIC, "Random()")
    if query.extra_tables or any(not name.startswith("_prefetch_related_val_") for name in query.extra):
        yield Bypass(Reason.RAW_SQL, "extra()")
