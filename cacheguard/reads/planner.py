"""Chooses how a query is answered."""

from cacheguard.adapters.select import Select
from cacheguard.core.errors import Bypass
from cacheguard.profiling.shadow import Footprint
from cacheguard.reads.by_key import RowLookup, named_keys
from cacheguard.reads.by_query import Result
from cacheguard.reads.plans import Plan
from cacheguard.reads.routing import admitted, require_serving_tables
from cacheguard.reads.rows import CachedModel
from cacheguard.reasons import Reason


def plan_for(cached: CachedModel, select: Select) -> Plan:
    plan = _choose(cached, select)
    require_serving_tables(plan.tables)
    return plan


def _choose(cached: CachedModel, select: Select) -> Plan:
    query = select.as_simple() if select.limit is None else None
    named = query and named_keys(cached, query)
    if query is None or named is None:
        if not cached.policy.queries:
            raise Bypass(Reason.NOT_A_KEY_LOOKUP)
        return Result(cached, select)
    index, keys, asks_only_for_rows = named
    is_ordered_by_key = len(keys) == 1 or not query.ordering
    if asks_only_for_rows and query.is_whole_row and is_ordered_by_key and query.orders_by_own_columns:
        return RowLookup(index, keys)
    result = Result(cached, select)
    result.may_be_stale = result.tables == cached.tables
    result.bare_keys = keys if asks_only_for_rows and index is cached.primary else None
    return result


def footprint_if_served(select: Select, alias: str) -> Footprint:
    """Return where the answer would be cached but for `serve=False`, or raise why it would not be."""
    return _choose(admitted(select.model, alias, None)[0], select).footprint()
