"""A Django ORM cache on Redis that stays fresh after every write."""

from cacheguard.exceptions import StaleInstanceError, Unavailable
from cacheguard.orm.internals.queryset import GuardedQuerySet
from cacheguard.orm.managers import GuardedManager
from cacheguard.orm.reads.explain import Read, explain
from cacheguard.orm.reads.staleness import is_stale

__all__ = [
    "GuardedManager",
    "GuardedQuerySet",
    "Read",
    "StaleInstanceError",
    "Unavailable",
    "explain",
    "is_stale",
]
