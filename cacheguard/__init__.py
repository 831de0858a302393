"""A Django ORM cache on Redis that stays fresh after every write."""

from cacheguard.exceptions import StaleInstanceError, Unavailable
from cacheguard.orm.explaining import Read, explain
from cacheguard.orm.manager import GuardedManager
from cacheguard.orm.queryset import GuardedQuerySet
from cacheguard.orm.staleness import is_stale

__all__ = [
    "GuardedManager",
    "GuardedQuerySet",
    "Read",
    "StaleInstanceError",
    "Unavailable",
    "explain",
    "is_stale",
]
