"""Serves any SELECT at the point where Django's compiler would execute it."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import Any, TypeVar

from django.db import connections
from django.db.models import Model
from django.db.models.sql import Query, RawQuery
from django.db.models.sql.compiler import SQLCompiler
from django.db.models.sql.constants import GET_ITERATOR_CHUNK_SIZE, MULTI, SINGLE

from cacheguard.adapters.determinism import require_stock
from cacheguard.adapters.obstacles import obstacles_in
from cacheguard.adapters.querysets import UNCACHED
from cacheguard.adapters.select import Empty, Select
from cacheguard.core.errors import Bypass
from cacheguard.core.trace import tracing
from cacheguard.profiling.profiler import note_select
from cacheguard.profiling.shadow import Forecast
from cacheguard.reads import fallbacks
from cacheguard.reads.admission import Admission, bypassing
from cacheguard.reads.executor import Served, answer
from cacheguard.reads.explain import listeners
from cacheguard.reads.forecast import Bypassed, forecast
from cacheguard.reads.plans import Plan
from cacheguard.reads.reporting import report_bypass
from cacheguard.reads.routing import admitted, require_serving, through_replica
from cacheguard.reasons import Reason
from cacheguard.recipes import aggregates
from cacheguard.recipes.deferred import DeferredQuery
from cacheguard.recipes.plans import plan_of
from cacheguard.recipes.state import own_attributes
from cacheguard.schema.stock import foreign_methods
from cacheguard.schema.tables import registry
from cacheguard.schema.types import Hints
from cacheguard.shortcuts import QUICK_HITS, RECIPES, SERVING

T = TypeVar("T")

_SELECTS = ("SQLCompiler", "SQLAggregateCompiler")
# A smaller chunk_size says that the rows are too large to hold many of them.
_USUAL_CHUNK_SIZE = 2000


@dataclass(slots=True)
class Evaluation:
    """A queryset that is being evaluated. Django tells a compiler nothing of it."""

    queryset: Any
    # Whether Django's own loop makes instances of the rows. Only then can they be marked as cached or stale.
    makes_instances: bool = False
    # What the cache has answered, if it has.
    served: Served | None = None
    # The reason and the culprit, if the cache has been asked already and has refused.
    refusal: tuple[str, str] | None = None


evaluating: ContextVar[Evaluation | None] = ContextVar("cacheguard_evaluating", default=None)
# The model whose get_or_create() is running.
getting_or_creating: ContextVar[type[Model] | None] = ContextVar("cacheguard_getting", default=None)


def execute_sql(
    execute: Callable[..., object], compiler: SQLCompiler, /, *args: Any, **kwargs: Any
) -> object:
    query = compiler.query
    if getattr(query, "compiler", None) not in _SELECTS or not query.model or query.explain_info:
        return execute(compiler, *args, **kwargs)
    aggregates.stop_dry_run(compiler)
    try:
        return _execute_in_cache(compiler, *args, **kwargs)
    except Bypass as bypass:  # not handled here, or it would show in the traceback of Django's own errors
        reason, culprit = bypass.reason, bypass.culprit
    return _ask_database(compiler, partial(execute, compiler, *args, **kwargs), Bypass(reason, culprit))


def _execute_in_cache(
    compiler: SQLCompiler,
    result_type: str = MULTI,
    chunked_fetch: bool = False,
    chunk_size: int = GET_ITERATOR_CHUNK_SIZE,
    *more: object,
    **options: object,
) -> object:
    query = compiler.query
    if query.model not in registry().served:
        raise Bypass(Reason.UNGUARDED_TABLE, query.get_meta().label)
    if not SERVING.is_on():
        raise Bypass(Reason.SHORTCUT_OFF, SERVING.cause)
    if more or options or result_type not in (MULTI, SINGLE):
        raise Bypass(Reason.UNSUPPORTED_QUERY, "an argument of execute_sql()")
    require_stock(type(compiler))
    if "as_sql" in vars(compiler):
        raise Bypass(Reason.UNSUPPORTED_QUERY, "a compiler whose as_sql() was replaced")
    elide_empty = vars(compiler)["elide_empty"]
    served = serve(
        query, compiler.connection.alias, evaluating.get(), elide_empty, chunk_size if chunked_fetch else None
    )
    served.selection.restore(compiler, _selects_instances(query) and not QUICK_HITS.cause)
    return [[*served.rows]] if result_type == MULTI else next(iter(served.rows), None)


def serve(
    query: Query,
    alias: str,
    evaluation: Evaluation | None,
    elide_empty: bool = True,
    chunk_size: int | None = None,
) -> Served:
    """Return the query's rows, or raise `Bypass`. `chunk_size` is given for an iterator."""
    model: Any = query.model
    if evaluation is not None and evaluation.queryset.model is not model:
        evaluation = None
    queryset: Any = evaluation and evaluation.queryset
    _refuse_by_options(query, chunk_size)
    is_for_write = queryset is not None and queryset._for_write
    if is_for_write and getting_or_creating.get() is not model:
        raise Bypass(Reason.FOR_A_WRITE)
    is_marked = evaluation is not None and evaluation.makes_instances and queryset.query is query
    if evaluation is not None and is_marked and evaluation.refusal:
        raise Bypass(*evaluation.refusal)
    if not is_marked and _selects_instances(query):
        raise Bypass(Reason.UNSUPPORTED_QUERY, "rows that Django doesn't make instances of")
    try:
        cached, admission = admitted(model, alias, None if queryset is None else hints_of(queryset))
    except fallbacks.DATABASE_DOWN as error:
        _refuse_unsent(query, alias)
        fallbacks.without_database(model, error, Select(query, alias).primary_key() if is_marked else None)
    except AssertionError:  # a SimpleTestCase forbids the connection
        _refuse_unsent(query, alias)
        raise
    limit = chunk_size and cached.policy.max_rows + 1
    try:
        plan = plan_of(cached, query, elide_empty, limit)
    except Empty as empty:
        return Served((), empty.selection)
    served = answer_for(alias, plan, admission, allows_stand_ins=is_marked)
    if is_for_write and not served.rows:  # only the database can say that a row has to be created
        raise Bypass(Reason.FOR_A_WRITE)
    if evaluation is not None and is_marked:
        evaluation.served = served
    return served


def _selects_instances(query: Query) -> bool:
    return query.default_cols and query.compiler == "SQLCompiler"


def answer_for(alias: str, plan: Plan, admission: Admission, allows_stand_ins: bool = True) -> Served:
    """Answer a read that Django would send to `alias`, which may be a replica."""
    if alias == plan.cached.alias:
        return answer(plan, admission, allows_stand_ins)
    with through_replica(plan.cached, alias):
        return answer(plan, admission, allows_stand_ins, True)


def bypass_for(reason: str, method: Callable[..., T], /, *args: object, **kwargs: object) -> T:
    """Call the method, and leave all of its reads to the database."""
    token = bypassing.set(reason)
    try:
        return method(*args, **kwargs)
    finally:
        bypassing.reset(token)


def hints_of(queryset: Any) -> Hints | None:
    """Return what the routers are told of a queryset, or None if it has chosen its database by itself."""
    return None if queryset._db or "db" in foreign_methods(type(queryset)) else queryset._hints


def _refuse_by_options(query: Query, chunk_size: int | None) -> None:
    if reason := bypassing.get():
        raise Bypass(reason)
    if UNCACHED in own_attributes(query):
        raise Bypass(Reason.UNCACHED)
    if query.select_for_update:
        raise Bypass(Reason.FOR_UPDATE)
    if type(query) is not DeferredQuery:  # only a model that is served has those
        require_serving(query.get_meta().model)
    # An iterator's rows are limited, and Django compiles a union differently once it has a limit.
    if chunk_size is not None and (chunk_size < _USUAL_CHUNK_SIZE or query.combinator):
        raise Bypass(Reason.TOO_LARGE, "iterator()")


def _refuse_unsent(query: Query, alias: str) -> None:
    """Django needs no database for a query that is empty or invalid."""
    with suppress(*fallbacks.DATABASE_DOWN):
        Select(query, alias).compile()


def _ask_database(compiler: SQLCompiler, run: Callable[[], object], refusal: Bypass) -> object:
    """Have Django execute the caller's own query, and report what it sends."""
    sent: list[tuple[str, Sequence[object]]] = []

    def watch(execute: Callable[..., object], sql: object, params: Any, *args: object) -> object:
        sent.append((str(sql), params or ()))
        return execute(sql, params, *args)

    began, wrappers = perf_counter(), compiler.connection.execute_wrappers
    result: object = NotImplemented
    wrappers.append(watch)
    try:
        result = run()
        if sent and (trace := tracing.get()):
            trace.bypassed(result)
        return result
    finally:
        wrappers.remove(watch)  # not the last one: connecting may have added another
        if sent or refusal.reason == Reason.ASYNC:
            _report(compiler, *(sent[-1] if sent else ("", ())), perf_counter() - began, refusal, result)


def _report(
    compiler: SQLCompiler, sql: str, params: Sequence[object], seconds: float, refusal: Bypass, result: object
) -> None:
    meta, known, alias = compiler.query.get_meta(), registry(), compiler.connection.alias
    if meta.model in known.served or (listeners.get() and known.mentioned_in(sql.lower())):
        report_bypass(meta.label, sql, refusal, is_counted=meta.model in known.served)

    def foresee() -> Forecast:
        require_stock(type(compiler))
        select = Select(compiler.query, alias, vars(compiler)["elide_empty"])
        read = Bypassed(select, compiler.connection, sql, params, result, refusal)
        return forecast(read, obstacles_in(compiler.query))

    note_select(meta.label, sql, params, seconds, refusal.reason, refusal.culprit, forecast=foresee)


def execute_raw(
    execute: Callable[..., object], query: RawQuery, /, *args: object, **kwargs: object
) -> object:
    if listeners.get() and (tables := registry().mentioned_in(str(query.sql).lower())):
        label = min(table.label for table in tables)
        report_bypass(label, str(query.sql), Bypass(Reason.RAW_SQL, "raw()"), is_counted=False)
    return execute(query, *args, **kwargs)


def get_aggregation(
    aggregate: Callable[..., Mapping[str, object]], query: Query, /, *args: Any, **kwargs: Any
) -> Mapping[str, object]:
    """Answer by the recipe of the query that Django made for the same calls before."""
    by_django = partial(aggregate, query, *args, **kwargs)
    if (
        type(query) is not DeferredQuery
        or kwargs
        or len(args) != 2
        or hasattr(query, UNCACHED)
        or not RECIPES.is_on()
    ):
        return by_django()
    alias = args[0]
    if (final := aggregates.final_query(aggregate, query, *args)) is None:
        return by_django()
    try:
        require_stock(connections[alias].ops.compiler(final.compiler))
        served = serve(final, alias, evaluating.get(), getattr(final, aggregates.ELIDE_EMPTY))
        if served.rows and not served.selection.has_composite_values:
            return served.selection.aggregates(served.rows, alias)
    except Bypass as bypass:
        if not bypass.culprit:  # one that has a culprit is found again without asking Redis
            by_django = partial(bypass_for, bypass.reason, by_django)
    return by_django()
