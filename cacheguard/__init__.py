"""A Django ORM cache on Redis that stays fresh after every write."""

from cacheguard.computed.functions import computed
from cacheguard.exceptions import StaleInstanceError, Unavailable
from cacheguard.orm.queryset import GuardedManager, GuardedQuerySet
from cacheguard.reads.explain import Read, explain
from cacheguard.writes.staleness import is_stale

__all__ = [
    "GuardedManager",
    "GuardedQuerySet",
    "Read",
    "StaleInstanceError",
    "Unavailable",
    "computed",
    "explain",
    "is_stale",
]
