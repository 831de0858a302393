"""Gives every queryset and manager of a guarded model the methods of `GuardedQuerySet`."""

from collections.abc import Callable, Iterable
from functools import wraps
from types import MethodType
from typing import Any

from django.apps import apps
from django.db.models import Manager, Model, QuerySet
from django.db.models.manager import BaseManager

from cacheguard.schema.tables import registry


class _IfGuarded:
    """A method that exists only for guarded models, so that no other code can notice it."""

    def __init__(self, name: str, function: Callable[..., object]) -> None:
        self._name = name
        self._function = function

    def __get__(self, owner: QuerySet[Model] | Manager[Model] | None, kind: type) -> MethodType:
        if owner is None or (apps.ready and owner.model not in registry().served):
            raise AttributeError(f"{kind.__name__!r} object has no attribute {self._name!r}")
        return MethodType(self._function, owner)


def add_to_django(queryset_class: type, names: Iterable[str]) -> None:
    for name in names:
        method = getattr(queryset_class, name)
        setattr(QuerySet, name, _IfGuarded(name, method))
        setattr(BaseManager, name, _IfGuarded(name, through_queryset(method)))


def through_queryset(method: Callable[..., object]) -> Callable[..., object]:
    """Return a manager's method that calls its queryset's, which may be the project's own of that name."""

    @wraps(method)
    def call(manager: Manager[Model], /, *args: object, **kwargs: object) -> object:
        return getattr(manager.get_queryset(), method.__name__)(*args, **kwargs)

    return call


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
