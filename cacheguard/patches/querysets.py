"""Patches to `QuerySet`. They spare a hit the work that `compiler_hooks` alone would leave to Django.

Django's own classes are patched, and none is swapped for one of ours, so that other packages' querysets and
managers stay exactly what they are.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, TypeVar

from django.apps import apps
from django.db import router
from django.db.models import Manager, Model, Q, QuerySet
from django.db.models.manager import BaseManager
from django.db.models.query import MAX_GET_RESULTS, PROHIBITED_FILTER_KWARGS, ModelIterable
from django.db.models.sql import Query

from cacheguard.adapters.selection import adds_nothing
from cacheguard.core.errors import Bypass
from cacheguard.databases.test_runner import tests
from cacheguard.patches.compilers import BYPASS, begin, evaluating, mark_bypass
from cacheguard.patches.patching import patch, wrap
from cacheguard.reads import fallbacks
from cacheguard.reads.by_key import RowLookup
from cacheguard.reads.executor import Served, answer, recall
from cacheguard.reads.explain import listeners
from cacheguard.reads.plans import Plan
from cacheguard.reads.routing import enter, policy_of
from cacheguard.reasons import Reason
from cacheguard.recipes.deferred import DeferredQuery, deferred, recipe_of
from cacheguard.recipes.recipe import Recipe
from cacheguard.schema.tables import registry
from cacheguard.schema.types import Hints, ModelClass
from cacheguard.writes import staleness

T = TypeVar("T")
# A queryset, with its private attributes.
Rows = Any

# What reading runs through. A class that overrides any of these runs every step as Django does.
_READ_PATH = frozenset(
    """
    __bool__ __getitem__ __init__ __iter__ __len__ _chain _clone _fetch_all _filter_or_exclude
    _filter_or_exclude_inplace aggregate count db exists filter first get in_bulk last order_by query
    """.split()
)

# The recipe that each served model's querysets begin with. It is None for any other model.
_blanks: dict[ModelClass | None, Recipe | None] = {}
_stock_get_queryset = BaseManager.get_queryset


def install() -> None:
    initialise, manager_get = QuerySet.__init__, Manager.get

    def init(
        queryset: Rows,
        model: ModelClass | None = None,
        query: Query | None = None,
        using: str | None = None,
        hints: dict[str, Model] | None = None,
    ) -> None:
        if query is None and (blank := _blanks[model] if model in _blanks else _blank_of(model)):
            query = deferred(blank.state)
        initialise(queryset, model, query, using, hints)

    def get(manager: Rows, /, *args: object, **kwargs: object) -> object:
        kind, refusal = type(manager), None
        if (
            _blanks.get(manager.model)
            and kind.get_queryset is _stock_get_queryset
            and _is_stock(manager._queryset_class)
        ):
            try:
                found = _get_by_key(manager.model, manager._db, manager._hints, args, kwargs)
            except Bypass as bypass:
                found, refusal = None, bypass
            if found is not None:
                return found[0] if len(found) == 1 else _only(manager.model, found)
        return (
            bypassing(manager.get_queryset(), refusal).get(*args, **kwargs)
            if refusal
            else manager_get(manager, *args, **kwargs)
        )

    patch(QuerySet, "__init__", init)
    patch(Manager, "get", get)
    wrap(QuerySet, "get", _get)
    wrap(QuerySet, "get_or_create", _get_or_create)
    wrap(ModelIterable, "__iter__", _iterate)
    for name in ("_fetch_all", "aggregate", "count", "exists"):
        patch(QuerySet, name, _telling_its_route(getattr(QuerySet, name)))


def forget_models() -> None:
    """Call when the settings or the models have changed."""
    _blanks.clear()


def _blank_of(model: ModelClass | None) -> Recipe | None:
    if (
        model is None
        or not apps.ready
        or model._meta.apps is not apps
        or (tests.running and not tests.serving)
    ):
        return None
    blank = None
    with suppress(Bypass):
        blank = Recipe.blank(model) if policy_of(model).serve else None
    return _blanks.setdefault(model, blank)


def bypassing(queryset: Rows, bypass: Bypass) -> QuerySet[Any]:
    """Return a queryset like this one that always asks the database."""
    clone: QuerySet[Any] = queryset._clone()
    mark_bypass(clone.query, bypass)
    return clone


@lru_cache(maxsize=2000)
def _is_stock(kind: type) -> bool:
    return all(_READ_PATH.isdisjoint(vars(base)) for base in kind.__mro__ if base not in QuerySet.__mro__)


def _is_plain(queryset: Rows, query: Query) -> bool:
    """Return whether evaluating the queryset runs no code but Django's, and its query is still deferred."""
    return (
        type(query) is DeferredQuery
        and _is_stock(queryset.__class__)
        and queryset._iterable_class.__module__ == ModelIterable.__module__
        and not queryset._for_write
        and BYPASS not in query.__dict__
    )


def _instances(plan: Plan, served: Served, alias: str, queryset: Rows) -> list[Model]:
    instances = served.stand_ins or plan.selection.instances(served.rows, alias, queryset)
    for instance in instances if served.is_stale else ():
        for each in plan.selection.with_related(instance):
            staleness.mark(each)
    return instances


def _evaluate(
    queryset: Rows, query: Query, chunk_size: int | None = None, is_get: bool = False
) -> list[Model]:
    if queryset._for_write:
        raise Bypass(Reason.FOR_UPDATE if query.select_for_update else Reason.FOR_A_WRITE)
    plan, alias, admission = begin(query, queryset._db, queryset._hints, True, chunk_size, is_get)
    return _instances(plan, answer(plan, admission), alias, queryset)


def _iterate(iterate: Callable[[Rows], Iterator[Model]], iterable: Rows) -> Iterator[Model]:
    queryset = iterable.queryset
    query = queryset.query
    # The compiler's hook serves what is left out here, such as a queryset that chooses its own database.
    if query.model not in registry().served or not _takes_plain_steps(queryset, query):
        return iterate(iterable)
    return _iterate_served(iterate, iterable, query)


def _takes_plain_steps(queryset: Rows, query: Query) -> bool:
    kind = type(queryset)
    return (
        kind.db is QuerySet.db and type(query).get_compiler is Query.get_compiler and query.default_cols
    ) and not query.combinator


def _iterate_served(
    iterate: Callable[[Rows], Iterator[Model]], iterable: Rows, query: Query
) -> Iterator[Model]:
    chunked, chunk_size = iterable.chunked_fetch, iterable.chunk_size
    try:
        instances: Sequence[Model] | Iterator[Model] = _evaluate(
            iterable.queryset, query, chunk_size if chunked else None
        )
    except Bypass as bypass:
        if bypass.reason == Reason.EMPTY and query.is_empty():  # any other may be empty for some callers
            return
        instances = iterate(ModelIterable(bypassing(iterable.queryset, bypass), chunked, chunk_size))
    yield from instances


def _get(get: Callable[..., Model], queryset: Rows, /, *args: Q, **kwargs: object) -> Model:
    query = queryset.query
    if (
        not _is_plain(queryset, query)
        or queryset._iterable_class is not ModelIterable
        or (kwargs and not PROHIBITED_FILTER_KWARGS.isdisjoint(kwargs))
    ):
        return get(queryset, *args, **kwargs)
    if query.is_sliced or query.combinator or query.distinct_fields or queryset._prefetch_related_lookups:
        return get(queryset, *args, **kwargs)
    model, found = queryset.model, None
    try:
        if not (args or kwargs):
            found = _evaluate(queryset, query, None, True)
        else:
            if recipe_of(query) is _blanks.get(model) and adds_nothing(queryset):
                found = _get_by_key(model, queryset._db, queryset._hints, args, kwargs)
            if found is None and not _has_iterator(args, kwargs):
                (narrowed := query.chain()).add_q(Q(*args, **kwargs))
                found = _evaluate(queryset, narrowed, None, True)
    except Bypass as bypass:  # not handled here, or it would show in the traceback of Django's own errors
        queryset = bypassing(queryset, bypass)
    return get(queryset, *args, **kwargs) if found is None else _only(model, found)


def _has_iterator(args: Iterable[object], kwargs: dict[str, object]) -> bool:
    """Return whether an argument would be used up before Django could be given it after all."""
    for each in (*args, *kwargs.values()):
        if isinstance(each, Q):
            if _has_iterator((child[1] if type(child) is tuple else child for child in each.children), {}):
                return True
        elif hasattr(type(each), "__next__"):
            return True
    return False


def _get_by_key(
    model: ModelClass, using: str | None, hints: Hints, args: Sequence[object], kwargs: dict[str, object]
) -> list[Model] | None:
    """Answer `get()` of any one key on a queryset with no other calls. Return None for any other `get()`."""
    if len(kwargs) == 1 and not args:
        ((name, value),) = kwargs.items()
    elif (
        len(args) == 1
        and not kwargs
        and type(q := args[0]) is Q
        and len(q) == 1
        and not q.negated
        and type(q.children[0]) is tuple
    ):
        name, value = q.children[0]
    else:
        return None
    try:
        cached, alias, admission = enter(model, using, hints)
    except fallbacks.DATABASE_DOWN as error:
        found = fallbacks.without_database(
            model, error, value if name in ("pk", model._meta.pk.name) else None
        )
        for instance in found:
            staleness.mark(instance)
        return found
    index = cached.named_indexes.get(name)
    if index is None or (key := index.key_for(value)) is None:
        return None
    if not listeners.get() and (rows := recall(cached, (index.plan_prefix, key), admission)) is not None:
        cached.runtime.stats.counts[cached.label, "memory"] += 1
        return cached.selection.instances(rows, alias)
    plan = RowLookup(index, [key])
    return _instances(plan, answer(plan, admission), alias, None)


def _only(model: Any, found: list[Model]) -> Model:
    if len(found) == 1:
        return found[0]
    name = model._meta.object_name
    if not found:
        raise model.DoesNotExist(f"{name} matching query does not exist.")
    count = len(found) if len(found) < MAX_GET_RESULTS else f"more than {MAX_GET_RESULTS - 1}"
    raise model.MultipleObjectsReturned(f"get() returned more than one {name} -- it returned {count}!")


def _get_or_create(
    get_or_create: Callable[..., tuple[Model, bool]],
    queryset: Rows,
    /,
    defaults: object = None,
    **kwargs: object,
) -> tuple[Model, bool]:
    """Serve a row that exists. Only the database can say that one doesn't."""
    model = queryset.model
    if _blanks.get(model) and not queryset.query.select_for_update and BYPASS not in vars(queryset.query):
        policy = policy_of(model)
        if policy.queries and not (policy.max_stale or policy.fallback or _has_iterator((), kwargs)):
            reader = queryset.using(queryset._db or router.db_for_write(model, **queryset._hints))
            reader._for_write = False
            with suppress(model.DoesNotExist):
                return reader.get(**kwargs), False
    return get_or_create(queryset, defaults, **kwargs)


def _telling_its_route(method: Callable[..., T]) -> Callable[..., T]:
    def evaluate(queryset: Rows, /, *args: object, **kwargs: object) -> T:
        if not (queryset._for_write or (router.routers and type(queryset).db is QuerySet.db)):
            return method(queryset, *args, **kwargs)
        token = evaluating.set(queryset)
        try:
            return method(queryset, *args, **kwargs)
        finally:
            evaluating.reset(token)

    return evaluate
