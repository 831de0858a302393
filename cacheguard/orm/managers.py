from collections.abc import Callable, Mapping
from copy import copy
from functools import cache, wraps
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from django.apps import apps
from django.core.checks import CheckMessage, Error
from django.db.models import Manager, Model

from cacheguard.orm.internals.queryset import GuardedQuerySet, for_a_write, guard, guarded_class
from cacheguard.orm.reads.by_query import Want
from cacheguard.orm.reads.shortcuts import get_by_key

M = TypeVar("M", bound=Model)


class ServingManager(Manager[M]):
    """Hands out guarded querysets. Whether they are served is up to their model."""

    _is_stock: ClassVar[bool] = True

    if TYPE_CHECKING:
        _hints: dict[str, Any]
        _queryset_class: Any

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        others = [base for base in cls.__mro__ if base not in ServingManager.__mro__]
        overridden = any({"get", "get_queryset"} & vars(base).keys() for base in others)
        cls._is_stock = not overridden and guarded_class(cls._queryset_class)._is_stock
        if cls.get_queryset is not ServingManager.get_queryset:
            _guard_querysets(cls)
        if cls.__module__.startswith("django."):  # a related manager
            for name in vars(cls).keys() & {"clear", "remove", "set"}:
                setattr(cls, name, _reading_for_a_write(vars(cls)[name]))

    @classmethod
    def _get_queryset_methods(cls, queryset_class: Any) -> dict[str, Any]:
        """A queryset's own pin() or invalidate() comes before ours."""
        methods, ours = Manager._get_queryset_methods(queryset_class), vars(ServingManager)
        return {name: each for name, each in methods.items() if getattr(cls, name, None) is ours.get(name)}

    def get_queryset(self) -> GuardedQuerySet[M]:
        return guard(super().get_queryset())

    def get(self, *args: Any, **kwargs: Any) -> M:
        if self._is_stock and len(kwargs) == 1 and not args:
            ((name, value),) = kwargs.items()
            found: M | str | None = get_by_key(self.model, self._db, self._hints, name, value)
            if isinstance(found, str):
                return self.get_queryset()._bypassing(found).get(**kwargs)
            if found is not None:
                return found
        return super().get(*args, **kwargs)

    def count(self, *args: Any, **kwargs: Any) -> int:
        counted: int | None = _ask_relation(self, "count")
        return super().count(*args, **kwargs) if counted is None else counted

    def exists(self, *args: Any, **kwargs: Any) -> bool:
        found: bool | None = _ask_relation(self, "exists")
        return super().exists(*args, **kwargs) if found is None else found

    get.__doc__ = Manager.get.__doc__
    count.__doc__ = Manager.count.__doc__
    exists.__doc__ = Manager.exists.__doc__

    def uncached(self) -> GuardedQuerySet[M]:
        return self.get_queryset().uncached()

    def warm(self, progress: Callable[[int], object] | None = None) -> int:
        return self.get_queryset().warm(progress)

    def invalidate(self) -> None:
        self.get_queryset().invalidate()

    def pin(self) -> int:
        return self.get_queryset().pin()

    def unpin(self) -> int:
        return self.get_queryset().unpin()

    warm.alters_data = invalidate.alters_data = pin.alters_data = unpin.alters_data = True  # type: ignore[attr-defined]


def _ask_relation(manager: Any, want: Want) -> Any:
    """Django answers for a many-to-many relation from its link table alone, but only under a plain Manager.

    Ours filter nothing either, so they do the same when the cache has no answer. None for any other manager.
    """
    kind: Any = type(manager)
    if not hasattr(kind, "constrained_target") or kind.__base__ not in (
        GuardedManager,
        _serving_class(Manager),
    ):
        return None
    if manager.get_prefetch_cache() is not None or (links := manager.constrained_target) is None:
        return None
    answer = manager.get_queryset()._evaluate(want)
    return getattr(links, want)() if answer is None else answer


def _reading_for_a_write(method: Callable[..., Any]) -> Callable[..., Any]:
    """A related manager lists its members to work out which rows to change."""

    @wraps(method)
    def change(self: Any, *args: Any, **kwargs: Any) -> Any:
        manager = copy(self)
        manager.get_queryset = lambda: for_a_write(self.get_queryset())
        return method(manager, *args, **kwargs)

    return change


def _guard_querysets(cls: Any) -> None:
    """An override of get_queryset() may build its queryset without calling ours."""
    own = vars(cls).get("get_queryset")

    @wraps(cls.get_queryset)
    def get_queryset(self: Any, *args: Any, **kwargs: Any) -> Any:
        return guard(own(self, *args, **kwargs) if own else super(cls, self).get_queryset(*args, **kwargs))

    cls.get_queryset = get_queryset


class GuardedManager(ServingManager[M]):
    """Guards its model. Keyword arguments set the model's policy, and are validated by a system check."""

    policy_options: Mapping[str, Any] = {}

    def __init__(self, **policy: Any) -> None:
        super().__init__()
        self.policy_options = policy

    def check(self, **kwargs: Any) -> list[CheckMessage]:
        """The other checks are registered by the app, so they can't tell that it is missing."""
        errors: list[CheckMessage] = super().check(**kwargs)
        if not apps.is_installed("cacheguard"):
            hint = 'Add "cacheguard" to INSTALLED_APPS, and run migrate.'
            errors.append(Error("The cacheguard app is not installed.", hint, self.model, "cacheguard.E008"))
        return errors


@cache
def _serving_class(cls: type[Manager[Any]]) -> type[Manager[Any]]:
    """Passes for `cls` in migrations, so that guarding a third-party model causes none."""

    def __eq__(self: Any, other: Any) -> bool:  # noqa: N807
        return isinstance(other, cls) and self._constructor_args == other._constructor_args  # type: ignore[attr-defined]

    def __reduce_ex__(self: Any, protocol: int) -> Any:  # noqa: N807
        # A related manager is a subclass, and must stay one when it is copied.
        return (
            (_revive, (cls,), vars(self)) if type(self) is serving else object.__reduce_ex__(self, protocol)
        )

    methods = {"__eq__": __eq__, "__hash__": cls.__hash__, "__reduce_ex__": __reduce_ex__}
    bases = (ServingManager,) if cls is Manager else (cls, ServingManager)
    serving = type(cls.__name__, bases, {"__module__": cls.__module__, **methods})
    return serving


def _revive(cls: Any) -> Manager[Any]:
    return object.__new__(_serving_class(cls))


def serve_through_own_managers(model: Any) -> None:
    """For a model in `CACHEGUARD["MODELS"]`."""
    declared = [
        manager for base in model.__mro__ if hasattr(base, "_meta") for manager in base._meta.local_managers
    ]
    for manager in (*declared, *model._meta.managers):
        if not isinstance(manager, ServingManager):
            manager.__class__ = _serving_class(manager.__class__)
