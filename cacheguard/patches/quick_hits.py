"""Answers `get()` of one key without making its query, and makes a hit's instances without a compiler.

This and `adapters/instances.py` are the only shortcuts that imitate Django's methods. So they run only on
Djangos whose source of those is known, and only where no class overrides them.
"""

import hashlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, lru_cache, partial
from operator import attrgetter
from typing import Any

from django.db import DEFAULT_DB_ALIAS, connections, router
from django.db.models import Model, Q, QuerySet
from django.db.models.manager import BaseManager
from django.db.models.query import ModelIterable

from cacheguard.core.errors import Bypass
from cacheguard.patches.compilers import Evaluation, answer_for, bypass_for, serve
from cacheguard.patches.patching import Decorator
from cacheguard.patches.querysets import blanks, marked
from cacheguard.reads import fallbacks
from cacheguard.reads.admission import bypassing
from cacheguard.reads.by_key import RowLookup
from cacheguard.reads.routing import admitted
from cacheguard.reads.rows import CachedModel, Index
from cacheguard.recipes.contents import prepares_plainly
from cacheguard.recipes.deferred import DeferredQuery
from cacheguard.recipes.state import state_of
from cacheguard.schema.policies import has_stock_lookups
from cacheguard.schema.stock import is_djangos, is_stock
from cacheguard.schema.tables import registry
from cacheguard.shortcuts import KEY_HITS, QUICK_HITS

SKIPPED = (
    *("__init__", "__len__", "_chain", "_clone", "_fetch_all", "_filter_or_exclude"),
    *("_filter_or_exclude_inplace", "db", "filter", "get", "order_by", "query"),
)
# What `source_digest()` gives on each Django that has been read.
KNOWN_SOURCES = {
    "e3b23164",  # 5.2 to 5.2.7
    "99f5dc4c",  # 5.2.8 to 5.2.20
    "63f1c7bf",  # 6.0 to 6.0.11
    "fb77f8c1",  # 6.1
    "adff015c",  # 6.1.1
    "b15e1a31",  # 6.1.2 to 6.1.4
}
# The attributes of a queryset that may be anything.
_OWN = ("model", "_db", "_hints", "_query")

_skipped_of = attrgetter(*SKIPPED)


class _Stock:
    """Django's code with our own patches in place, and a queryset that has had no call."""

    # These stay as they are on a Django whose source is not known.
    get_queryset: object = None
    fetch_mode: object = None

    def learn(self) -> None:
        self.methods, self.iterate = _skipped_of(QuerySet), ModelIterable.__iter__
        self.from_db = inspect.unwrap(vars(Model)["from_db"])
        self.get_queryset = inspect.unwrap(BaseManager.get_queryset)
        blank = object.__new__(QuerySet)
        inspect.unwrap(QuerySet.__init__)(blank)
        options = {name: value for name, value in vars(blank).items() if name not in _OWN}
        self.options_of, self.options = attrgetter(*options), tuple(options.values())
        self.size = len(vars(blank))
        self.fetch_mode = options.get("_fetch_mode")


_stock = _Stock()


def source_digest() -> str:
    methods: list[Any] = [ModelIterable.__iter__, BaseManager.get_queryset, Model.__init__, Model.from_db]
    sources = (inspect.getsource(getattr(each, "fget", each)) for each in (*methods, *_skipped_of(QuerySet)))
    return hashlib.sha256("".join(sources).encode()).hexdigest()[:8]


def prepare() -> None:
    try:
        if source_digest() not in KNOWN_SOURCES:
            QUICK_HITS.faults.append("this Django's QuerySet.get() or Model.__init__() is new")
        else:
            _stock.learn()
    except (OSError, TypeError):
        QUICK_HITS.faults.append("the source of QuerySet.get() can't be read")


@Decorator
def manager_get(method: Callable[..., Model]) -> Callable[..., Model]:
    """Making the queryset would take a third of the hit's time."""

    def call(manager: Any, /, *args: object, **kwargs: object) -> Model:
        if (
            blanks.get(manager.model) is None
            or not KEY_HITS.is_on()
            or getattr(manager.get_queryset, "__func__", None) is not _stock.get_queryset
        ):
            return method(manager, *args, **kwargs)
        return _get(method, manager, manager._queryset_class, args, kwargs)

    return call


@Decorator
def get(method: Callable[..., Model]) -> Callable[..., Model]:
    def call(queryset: Any, /, *args: object, **kwargs: object) -> Model:
        blank = blanks.get(queryset.model)
        if (
            blank is None
            or state_of(queryset._query) is not blank.state
            or not KEY_HITS.is_on()
            or _stock.options_of(queryset) != _stock.options
            or len(queryset.__dict__) != _stock.size
        ):
            return method(queryset, *args, **kwargs)
        return _get(method, queryset, type(queryset), args, kwargs)

    return call


def _get(
    method: Callable[..., Model],
    source: Any,
    kind: type,
    args: Sequence[object],
    kwargs: Mapping[str, object],
) -> Model:
    """`source` is a manager or a queryset that has had no call, and `kind` is the queryset's class."""
    lookups, model, found = _lookups_in(args, kwargs) if args else kwargs, source.model, None
    if (
        len(lookups) == 1
        and _skipped_of(kind) == _stock.methods
        and ModelIterable.__iter__ is _stock.iterate
        and getattr(model.from_db, "__func__", None) is _stock.from_db
        and not bypassing.get()
    ):
        ((name, value),) = lookups.items()
        try:
            found = _find(source, name, value)
        except fallbacks.StandIns as stand_ins:
            found = stand_ins.instances
        except Bypass as bypass:  # not handled here, or it would show in the traceback of Django's own errors
            if not bypass.culprit:  # one that has a culprit is found again, and then reported with it
                method = partial(bypass_for, bypass.reason, method)
    if found is None:
        return method(source, *args, **kwargs)
    if not found:
        raise model.DoesNotExist(f"{model._meta.object_name} matching query does not exist.")
    return found[0]


def _lookups_in(args: Sequence[object], kwargs: Mapping[str, object]) -> Mapping[str, object]:
    """Return the lookup in a lone `Q` that has just one, as a foreign key's descriptor passes it."""
    condition = args[0]
    if len(args) > 1 or kwargs or type(condition) is not Q or condition.negated or len(condition) != 1:
        return {}
    (child,) = condition.children
    return dict([child]) if type(child) is tuple and len(child) == 2 and type(child[0]) is str else {}


def _find(source: Any, name: str, value: object) -> Sequence[Model] | None:
    """Return the key's instance, if it has one. Return None for a read that is not ours to answer here."""
    model, hints = source.model, None if source._db else source._hints
    alias = source._db or (
        router.db_for_read(model, **source._hints) if hints or router.routers else DEFAULT_DB_ALIAS
    )
    try:
        cached, admission = admitted(model, alias, hints)
    except fallbacks.DATABASE_DOWN as error:
        fallbacks.without_database(model, error, value if name in ("pk", model._meta.pk.name) else None)
    if (plan := (plan_by_number if type(value) is int else _plan)(cached, name, value)) is None:
        return None
    served = answer_for(alias, plan, admission)
    found = served.selection.instances(served.rows, alias, _stock.fetch_mode)
    if found:
        served.mark(found[0], served.rows[0])
    return found


def _plan(cached: CachedModel, name: str, value: object) -> RowLookup | None:
    if (index := index_named(cached, name)) is None or (key := index.key_for(value)) is None:
        return None
    return RowLookup(index, [key])


# Other values may be large, or equal although their keys differ.
plan_by_number = lru_cache(maxsize=4096)(_plan)


@lru_cache(maxsize=20_000)
def index_named(cached: CachedModel, name: str) -> Index | None:
    """Return the key of this name, if only Django's own code would compare a value with it."""
    index = cached.named_indexes.get(name)
    fields = index.key.fields if index else ()
    is_plain = all(
        has_stock_lookups(each) and prepares_plainly(each) and is_djangos(each, "get_lookup")
        for each in fields
    )
    return index if is_plain and compiles_plainly(cached.alias) else None


@cache
def compiles_plainly(alias: str) -> bool:
    operations = connections[alias].ops
    return is_djangos(operations, "compiler") and is_stock(operations.compiler("SQLCompiler"))


def iterate(
    method: Callable[..., Iterator[Model]], iterable: Any, /, *args: object, **kwargs: object
) -> Iterator[Model]:
    """Stands around `ModelIterable.__iter__`. Django's own loop makes the instances of any other query."""
    queryset = iterable.queryset
    if queryset.model not in registry().served:
        return method(iterable, *args, **kwargs)
    by_django = method(iterable, *args, **kwargs)  # a generator, which has not begun
    if (
        QUICK_HITS.cause
        or bypassing.get()
        or type(query := queryset.query) is not DeferredQuery
        or type(iterable) is not ModelIterable
        or iterable.chunked_fetch
        or queryset._known_related_objects
        or getattr(queryset, "_fetch_mode", None) is not _stock.fetch_mode
        or state_of(query).get("select_related")
        or not query.default_cols
        or getattr(queryset.model.from_db, "__func__", None) is not _stock.from_db
    ):
        return marked(by_django, Evaluation(queryset, makes_instances=True))
    return _instances(by_django, Evaluation(queryset, makes_instances=True))


def _instances(by_django: Iterator[Model], evaluation: Evaluation) -> Iterator[Model]:
    queryset, served = evaluation.queryset, None
    try:
        if QUICK_HITS.is_on() and compiles_plainly(alias := queryset.db):
            served = serve(queryset.query, alias, evaluation)
    except fallbacks.StandIns as stand_ins:
        yield from stand_ins.instances
        return
    except Bypass as bypass:  # not handled here, or it would show in the traceback of Django's own errors
        evaluation.refusal = bypass.reason, bypass.culprit
    if served is None or served.selection.has_composite_values:
        yield from marked(by_django, evaluation)
        return
    made = served.selection.instances(served.rows, alias, _stock.fetch_mode)
    for instance, row in zip(made, served.rows, strict=True):
        served.mark(instance, row)
        yield instance
