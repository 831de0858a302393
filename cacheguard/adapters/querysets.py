"""What `GuardedQuerySet` and `GuardedManager` need of Django's beyond their public API."""

from typing import Any, TypeVar

from django.db.models import Manager, Model, QuerySet

M = TypeVar("M", bound=Model)

# An attribute of a query, which its clones inherit.
UNCACHED = "_cacheguard_bypass"


def uncached(queryset: QuerySet[M]) -> QuerySet[M]:
    """Return a queryset like this one that always asks the database."""
    clone: QuerySet[M] = queryset._clone()  # type: ignore[attr-defined]
    # A related manager's next filter() has to share the joins of its own, and cloning forgets that.
    clone.query.filter_is_sticky = queryset.query.filter_is_sticky
    setattr(clone.query, UNCACHED, True)
    return clone


def manager_for(manager_class: type[Manager[Any]], queryset_class: type, **options: object) -> Manager[Any]:
    """Do as `QuerySet.as_manager` does, with another kind of manager."""
    manager = manager_class.from_queryset(queryset_class)(**options)
    vars(manager)["_built_with_as_manager"] = True
    return manager


def links_of(manager: Manager[Model], plain_class: type) -> QuerySet[Model] | None:
    """Return a many-to-many manager's link rows, if counting them is the same as counting its members.

    Django does that only under a plain Manager. `plain_class` filters nothing either.
    """
    related: Any = manager
    is_plain = hasattr(type(manager), "constrained_target") and type(manager).__base__ is plain_class
    return related.constrained_target if is_plain and related.get_prefetch_cache() is None else None
