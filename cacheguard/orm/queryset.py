"""The manager and the queryset by which a model asks to be guarded. Django's own classes do the serving."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Self, TypeVar

from django.apps import apps
from django.core.checks import CheckMessage, Error
from django.db.models import Manager, Model, QuerySet

from cacheguard.adapters.querysets import links_of, manager_for, uncached
from cacheguard.orm import maintenance

__all__ = ["GuardedManager", "GuardedQuerySet", "uncached"]

M = TypeVar("M", bound=Model)


class GuardedQuerySet(QuerySet[M]):
    """Every queryset of a guarded model has these methods, whatever its class."""

    def __repr__(self) -> str:
        return super().__repr__().replace("<GuardedQuerySet ", "<QuerySet ", type(self) is GuardedQuerySet)

    @classmethod
    def as_manager(cls, **policy: object) -> Any:
        return manager_for(GuardedManager, cls, **policy)

    as_manager.__func__.queryset_only = True  # type: ignore[attr-defined]

    def uncached(self) -> Self:
        """Return a queryset that always asks the database."""
        return uncached(self)  # type: ignore[return-value]

    def warm(self, progress: Callable[[int], object] | None = None) -> int:
        """Put these rows into Redis, and return how many are there. `progress` gets each batch's size."""
        return maintenance.warm(uncached(self), progress)

    def invalidate(self) -> None:
        """Drop these rows from the cache, after a write that it did not see."""
        maintenance.invalidate(uncached(self))

    def pin(self) -> int:
        """Keep these rows cached and refreshed until `unpin`, and return how many they are."""
        return maintenance.pin(uncached(self))

    def unpin(self) -> int:
        return maintenance.unpin(uncached(self))

    warm.alters_data = invalidate.alters_data = pin.alters_data = unpin.alters_data = True  # type: ignore[attr-defined]


class GuardedManager(Manager[M]):
    """Guards its model. Keyword arguments set the model's policy, and are validated by a system check."""

    policy_options: Mapping[str, object] = {}

    def __init__(self, **policy: object) -> None:
        super().__init__()
        self.policy_options = policy

    if TYPE_CHECKING:

        def uncached(self) -> GuardedQuerySet[M]: ...
        def warm(self, progress: Callable[[int], object] | None = None) -> int: ...
        def invalidate(self) -> None: ...
        def pin(self) -> int: ...
        def unpin(self) -> int: ...

    def count(self, *args: object, **kwargs: object) -> int:
        links = links_of(self, GuardedManager)
        return super().count(*args, **kwargs) if links is None else links.count()

    def exists(self, *args: object, **kwargs: object) -> bool:
        links = links_of(self, GuardedManager)
        return super().exists(*args, **kwargs) if links is None else links.exists()

    def check(self, **kwargs: Any) -> list[CheckMessage]:
        """The other checks are registered by the app, so they can't tell that it is missing."""
        errors: list[CheckMessage] = super().check(**kwargs)
        if not apps.is_installed("cacheguard"):
            hint = 'Add "cacheguard" to INSTALLED_APPS, and run migrate.'
            errors.append(Error("The cacheguard app is not installed.", hint, self.model, "cacheguard.E008"))
        return errors


def _revive(kind: type[QuerySet[M]]) -> QuerySet[M]:
    """Querysets that were pickled into the cache under format version 1 name this function."""
    return object.__new__(kind)
