"""The readers' side of `writes/dormancy.py`: what tables gain by the cache, and what dormant ones would."""

from collections.abc import Iterable

from cacheguard.core.clock import monotonic
from cacheguard.core.errors import Bypass
from cacheguard.core.runtime import Runtime
from cacheguard.reads.plans import Plan
from cacheguard.reasons import Reason
from cacheguard.schema.tables import Table

# A hit counts as this many commits, so that a table in doubt stays cached.
HIT = 4
# For this many seconds after Redis has said that a table is dormant, it is not asked again.
TRUSTED_FOR = 0.5


def note_hit(runtime: Runtime, tables: Iterable[Table]) -> None:
    balance = runtime.stats.balance
    for table in tables:
        balance[table.root] += HIT


def note_dormant(plan: Plan) -> None:
    plan.cached.dormant_until[tuple(plan.tables)] = monotonic() + TRUSTED_FOR


def refuse_dormant(plan: Plan) -> None:
    if monotonic() < plan.cached.dormant_until.get(tuple(plan.tables), 0.0):
        raise Bypass(Reason.DORMANT)


def note_bypass(plan: Plan) -> None:
    """A read that comes again might have been a hit, though a write may as well have come in between."""
    runtime = plan.cached.runtime
    if runtime.local.come_again([plan.key]):
        for table in plan.tables:
            runtime.stats.balance[table.root] += 1
