from collections.abc import Callable, Mapping
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from django.db.models import Manager, Model

from cacheguard.core.errors import Bypass
from cacheguard.orm.queryset import GuardedQuerySet, guard, guarded_class
from cacheguard.orm.serving import get_by_key

M = TypeVar("M", bound=Model)


class ServingManager(Manager[M]):
    """Hands out guarded querysets. Whether they are served is up to their model."""

    _is_stock: ClassVar[bool] = True

    if TYPE_CHECKING:
        _hints: dict[str, Any]
        _queryset_class: Any

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        others = [base for base in cls.__mro__ if base not in ServingManager.__mro__]
        overridden = any({"get", "get_queryset"} & vars(base).keys() for base in others)
        cls._is_stock = not overridden and guarded_class(cls._queryset_class)._is_stock

    def get_queryset(self) -> GuardedQuerySet[M]:
        return guard(super().get_queryset())

    def get(self, *args: Any, **kwargs: Any) -> M:
        if self._is_stock and len(kwargs) == 1 and not args:
            ((name, value),) = kwargs.items()
            try:
                instance: M | None = get_by_key(self.model, self._db, self._hints, name, value)
            except Bypass as bypass:
                return self.get_queryset()._bypassing(bypass.reason).get(**kwargs)
            if instance is not None:
                return instance
        return super().get(*args, **kwargs)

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


class GuardedManager(ServingManager[M]):
    """Guards its model. Keyword arguments set the model's policy, and are validated by a system check."""

    policy_options: Mapping[str, Any] = {}

    def __init__(self, **policy: Any) -> None:
        super().__init__()
        self.policy_options = policy


@cache
def _serving_class(cls: type[Manager[Any]]) -> type[Manager[Any]]:
    """Passes for `cls` in migrations, so that guarding a third-party model causes none."""

    def __eq__(self: Any, other: Any) -> bool:  # noqa: N807
        return isinstance(other, cls) and self._constructor_args == other._constructor_args  # type: ignore[attr-defined]

    bases = (ServingManager,) if cls is Manager else (ServingManager, cls)
    return type(
        cls.__name__, bases, {"__module__": cls.__module__, "__eq__": __eq__, "__hash__": cls.__hash__}
    )


def serve_through_own_managers(model: Any) -> None:
    """For a model in `CACHEGUARD["MODELS"]`."""
    declared = [
        manager for base in model.__mro__ if hasattr(base, "_meta") for manager in base._meta.local_managers
    ]
    for manager in (*declared, *model._meta.managers):
        if not isinstance(manager, ServingManager):
            manager.__class__ = _serving_class(manager.__class__)
