"""Gives every queryset and manager of a guarded model the methods of `GuardedQuerySet`."""

from collections.abc import Callable
from functools import wraps
from types import MethodType

from django.apps import apps
from django.db.models import Manager, Model, QuerySet
from django.db.models.manager import BaseManager

from cacheguard.orm.queryset import GuardedQuerySet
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


def add_to_django() -> None:
    for name in ("uncached", "warm", "invalidate", "pin", "unpin"):
        method = getattr(GuardedQuerySet, name)
        setattr(QuerySet, name, _IfGuarded(name, method))
        setattr(BaseManager, name, _IfGuarded(name, _through_queryset(method)))


def _through_queryset(method: Callable[..., object]) -> Callable[..., object]:
    """Return a manager's method that calls its queryset's, which may be the project's own of that name."""

    @wraps(method)
    def call(manager: Manager[Model], /, *args: object, **kwargs: object) -> object:
        return getattr(manager.get_queryset(), method.__name__)(*args, **kwargs)

    return call
