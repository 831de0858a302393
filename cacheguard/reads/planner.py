"""Chooses how a query is answered, and remembers the choice for the calls that built it."""

from collections.abc import Hashable

from cacheguard.adapters.select import Select
from cacheguard.core.errors import Bypass
from cacheguard.core.local.sizes import size_of
from cacheguard.memo import Memo
from cacheguard.profiling.shadow import Footprint
from cacheguard.reads.by_key import lookup_for
from cacheguard.reads.by_query import Result
from cacheguard.reads.plans import Plan
from cacheguard.reads.routing import enter, require_serving_tables
from cacheguard.reads.rows import CachedModel
from cacheguard.reasons import Reason

# The memory of all plans together. One is estimated by the values in its key.
MAX_BYTES = 32 * 2**20
_PLAN_BYTES = 1200

# By the calls that built a query, their values, and who asked. A refusal is kept as its reason and culprit.
plans: Memo[Plan | tuple[str, str]] = Memo(MAX_BYTES)


def plan_for(cached: CachedModel, select: Select) -> Plan:
    plan = _choose(cached, select)
    require_serving_tables(plan.tables)
    return plan


def _choose(cached: CachedModel, select: Select) -> Plan:
    if select.limit is None and (plan := lookup_for(cached, select)):
        return plan
    if not cached.policy.queries:
        raise Bypass(Reason.NOT_A_KEY_LOOKUP)
    return Result(cached, select)


def new_plan(key: Hashable, cached: CachedModel, select: Select) -> Plan:
    """Choose a plan, and keep it in `plans` if it holds for every caller and is likely to be used again."""
    size = _PLAN_BYTES + 2 * size_of(key)
    try:
        plan = plan_for(cached, select)
    except Bypass as bypass:
        if bypass.reason != Reason.INVALID and select.is_repeatable():
            plans.put(key, (bypass.reason, bypass.culprit), size)
        raise
    if plan.context is not None and plan.comes_again and not plan.instants and select.is_repeatable():
        plans.put(key, plan, size)
    return plan


def forecast(select: Select, alias: str) -> Footprint:
    """Return where the answer would be cached but for `serve=False`, or raise why it would not be."""
    return _choose(enter(select.model, alias, {})[0], select).footprint()
