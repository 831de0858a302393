"""Temporary: import GuardedQuerySet from cacheguard.orm.queryset."""

from cacheguard.orm.queryset import GuardedQuerySet

__all__ = ["GuardedQuerySet", "guard"]


def guard(queryset):
    return queryset
