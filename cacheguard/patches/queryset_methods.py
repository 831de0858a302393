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

    def __init__(self, owner: type, name: str, function: Callable[..., object]) -> None:
        self._owner = owner
        self._name = name
        self._function = function

    def __get__(self, owner: QuerySet[Model] | Manager[Model] | None, kind: type) -> object:
        # A mixin that comes after Django's class may have a method of this name.
        for base in kind.__mro__[kind.__mro__.index(self._owner) + 1 :]:
            if (found := vars(base).get(self._name)) is not None:
                return found.__get__(owner, kind) if hasattr(found, "__get__") else found
        if owner is None or (apps.ready and owner.model not in registry().served):
            raise AttributeError(f"{kind.__name__!r} object has no attribute {self._name!r}")
        return MethodType(self._function, owner)


def add_to_django() -> None:
    for name in ("uncached", "warm", "invalidate", "pin", "unpin"):
        method = getattr(GuardedQuerySet, name)
        for owner, function in ((QuerySet, method), (BaseManager, _through_queryset(method))):
            if name not in vars(owner):
                setattr(owner, name, _IfGuarded(owner, name, function))


def _through_queryset(method: Callable[..., object]) -> Callable[..., object]:
    """Return a manager's method that calls its queryset's, which may be the project's own of that name."""

    @wraps(method)
    def call(manager: Manager[Model], /, *args: object, **kwargs: object) -> object:
        return getattr(manager.get_queryset(), method.__name__)(*args, **kwargs)

    return call
