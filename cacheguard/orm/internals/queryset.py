from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar

from django.core.exceptions import SynchronousOnlyOperation
from django.db.models import Model, Q, QuerySet
from django.db.models.query import ModelIterable

from cacheguard.core.errors import Bypass
from cacheguard.orm import maintenance
from cacheguard.orm.internals.select import is_blank, sole_integer_key
from cacheguard.orm.reads import planner, shortcuts
from cacheguard.orm.reads.by_query import Want
from cacheguard.orm.reads.executor import report_bypass
from cacheguard.orm.reads.shapes import adds_nothing

M = TypeVar("M", bound=Model)

# What get() and in_bulk() run through. A class that overrides any of these gets no short cut.
_GET_PATH = frozenset(
    "__init__ __iter__ __len__ _chain _clone _fetch_all _filter_or_exclude _filter_or_exclude_inplace"
    " aget db filter get in_bulk order_by query".split()
)
_EVALUATION = frozenset({"_fetch_all", "count", "exists"})


class GuardedQuerySet(QuerySet[M]):
    """Answers from the cache where that can be shown to be what the database would say."""

    _is_stock: ClassVar[bool] = True
    # Why this queryset goes to the database.
    _bypass = ""

    if TYPE_CHECKING:
        _db: str | None
        _hints: dict[str, Any]
        _for_write: bool
        _prefetch_related_lookups: tuple[object, ...]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        others = [base for base in cls.__mro__ if base not in GuardedQuerySet.__mro__]
        cls._is_stock = all(_GET_PATH.isdisjoint(vars(base)) for base in others)
        after_us = cls.__mro__[cls.__mro__.index(GuardedQuerySet) :]
        if any(not _EVALUATION.isdisjoint(vars(base)) for base in others if base in after_us):
            cls._bypass = "custom iteration"  # a hit would skip that base's code
        if any("db" in vars(base) for base in others):
            cls._bypass = "custom routing"

    def __repr__(self) -> str:
        return super().__repr__().replace("<GuardedQuerySet ", "<QuerySet ", type(self) is GuardedQuerySet)

    @classmethod
    def as_manager(cls, **policy: Any) -> Any:
        from cacheguard.orm.managers import GuardedManager

        manager: Any = GuardedManager.from_queryset(cls)(**policy)
        manager._built_with_as_manager = True
        return manager

    as_manager.__func__.queryset_only = True  # type: ignore[attr-defined]

    def uncached(self) -> Self:
        """A queryset that always asks the database."""
        return self._bypassing("uncached")

    def warm(self, progress: Callable[[int], object] | None = None) -> int:
        """Put these rows into Redis, and return how many are there. `progress` gets each batch's size."""
        return maintenance.warm(self.uncached(), progress)

    def invalidate(self) -> None:
        """Drop these rows from the cache, after a write that Django did not see."""
        maintenance.invalidate(self.uncached())

    def pin(self) -> int:
        """Keep these rows cached and refreshed until `unpin`. Returns how many."""
        return maintenance.pin(self.uncached())

    def unpin(self) -> int:
        return maintenance.unpin(self.uncached())

    warm.alters_data = invalidate.alters_data = pin.alters_data = unpin.alters_data = True  # type: ignore[attr-defined]

    def get(self, *args: Any, **kwargs: Any) -> M:
        if key := self._sole_condition(args, kwargs):
            found: M | str | None = shortcuts.get_by_key(self.model, self._db, self._hints, *key)
            if isinstance(found, str):
                return self._bypassing(found).get(*args, **kwargs)
            if found is not None:
                return found
        return super().get(*args, **kwargs)

    async def aget(self, *args: Any, **kwargs: Any) -> M:
        if key := self._sole_condition(args, kwargs):
            with suppress(SynchronousOnlyOperation):  # building the instance ran a query
                instance: M | None = shortcuts.get_without_thread(self.model, self._db, self._hints, *key)
                if instance is not None:
                    return instance
        return await super().aget(*args, **kwargs)

    def in_bulk(self, id_list: Any = None, *, field_name: str = "pk") -> dict[Any, M]:
        is_by_key = field_name == "pk" and type(id_list) in (list, tuple, set, range) and id_list
        if is_by_key and not self.model._meta.ordering and self._has_no_options() and is_blank(self.query):
            found = shortcuts.bulk_by_key(self.model, self._db, self._hints, id_list)
            if isinstance(found, str):
                return self._bypassing(found).in_bulk(id_list)
            if found is not None:
                return {instance.pk: instance for instance in found}
        return super().in_bulk(id_list, field_name=field_name)

    def count(self) -> int:
        counted: int | None = self._evaluate("count") if self._result_cache is None else None
        return super().count() if counted is None else counted

    def exists(self) -> bool:
        found: bool | None = self._evaluate("exists") if self._result_cache is None else None
        return super().exists() if found is None else found

    def _fetch_all(self) -> None:
        if self._result_cache is None:
            own: Any = self._iterable_class
            if own is ModelIterable:
                self._result_cache = self._evaluate("rows")
            elif not self._bypass and (iterable := _served_iterable(own)):
                self._result_cache = list(iterable(self))
            else:
                report_bypass(self.model, self._bypass or "values or custom iteration")
        super()._fetch_all()

    def _clone(self) -> Self:
        clone: Self = super()._clone()  # type: ignore[misc]
        if self._bypass:
            clone._bypass = self._bypass
        return clone

    def _bypassing(self, reason: str) -> Self:
        clone: Self = self._chain()  # type: ignore[attr-defined]
        clone._bypass = reason
        return clone

    def _evaluate(self, want: Want) -> Any:
        reason = self._bypass
        if not reason:
            try:
                return planner.evaluate(self, want)
            except Bypass as bypass:
                reason = bypass.reason
        report_bypass(self.model, reason)
        return None

    def _has_no_options(self) -> bool:
        """Whether nothing has been asked of this queryset, other than through its query."""
        return (
            self._is_stock
            and not (self._bypass or self._for_write or self._prefetch_related_lookups)
            and self._iterable_class is ModelIterable
            and adds_nothing(self)
        )

    def _sole_condition(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[str, object] | None:
        """The name and value of a get()'s only condition, if nothing else was asked of this queryset."""
        if len(args) + len(kwargs) > 1 or not self._has_no_options():
            return None
        if not args and not kwargs:
            pk = sole_integer_key(self.query) if self.query.model is self.model else None
            return None if pk is None else ("pk", pk)
        if not is_blank(self.query):
            return None
        if kwargs:
            return next(iter(kwargs.items()))
        condition = args[0]
        if type(condition) is Q and not condition.negated and len(condition) == 1:
            return child if type(child := condition.children[0]) is tuple else None
        return None


class _ServedIterable(ModelIterable):  # type: ignore[type-arg]
    def __iter__(self) -> Iterator[Any]:
        queryset = self.queryset
        instances = queryset._evaluate("rows") if isinstance(queryset, GuardedQuerySet) else None
        return super().__iter__() if instances is None else iter(instances)


@lru_cache(maxsize=100)
def _served_iterable(cls: Any) -> type | None:
    """A queryset's own iteration, such as django-polymorphic's, with the cache where it calls Django's."""
    if isinstance(cls, type) and issubclass(cls, ModelIterable):
        return type(cls.__name__, (cls, _ServedIterable), {})
    return None


@cache
def guarded_class(cls: type[QuerySet[Any]]) -> type[GuardedQuerySet[Any]]:
    if issubclass(cls, GuardedQuerySet):
        return cls
    if cls is QuerySet:
        return GuardedQuerySet

    def __reduce_ex__(self: QuerySet[Any], protocol: int) -> tuple[object, ...]:  # noqa: N807
        return _revive, (cls,), self.__getstate__()

    return type(
        cls.__name__, (cls, GuardedQuerySet), {"__module__": cls.__module__, "__reduce_ex__": __reduce_ex__}
    )


def _revive(cls: type[QuerySet[Any]]) -> QuerySet[Any]:
    return object.__new__(guarded_class(cls))


def guard(queryset: QuerySet[M]) -> GuardedQuerySet[M]:
    """Make a new queryset of any class a guarded one. Its own methods come before ours."""
    if not isinstance(queryset, GuardedQuerySet) and isinstance(queryset, QuerySet):
        queryset.__class__ = guarded_class(type(queryset))
    return queryset  # type: ignore[return-value]


def for_a_write(queryset: Any) -> Any:
    """For rows that decide a write: neither `max_stale` nor a fallback may answer."""
    return queryset._bypassing("read for a write") if isinstance(queryset, GuardedQuerySet) else queryset
