"""Serves any SELECT at the point where Django's compiler would execute it."""

from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from time import perf_counter
from typing import Any

from django.core.exceptions import EmptyResultSet
from django.db.models import QuerySet
from django.db.models.sql import Query, RawQuery
from django.db.models.sql.compiler import SQLCompiler
from django.db.models.sql.constants import GET_ITERATOR_CHUNK_SIZE, MULTI, SINGLE

from cacheguard.adapters.context import is_current
from cacheguard.adapters.select import Select
from cacheguard.core.errors import Bypass
from cacheguard.patches.patching import patch, wrap
from cacheguard.profiling.profiler import note_select
from cacheguard.reads import fallbacks
from cacheguard.reads.admission import Admission
from cacheguard.reads.executor import answer
from cacheguard.reads.explain import listeners
from cacheguard.reads.planner import forecast, new_plan, plan_for, plans
from cacheguard.reads.plans import Plan
from cacheguard.reads.reporting import report_bypass
from cacheguard.reads.routing import enter, require_serving
from cacheguard.reasons import Reason
from cacheguard.recipes.deferred import DeferredQuery, deferred, query_for_get
from cacheguard.recipes.freezing import RECIPE, VALUES, Unfreezable, freeze
from cacheguard.schema.tables import registry
from cacheguard.schema.types import Hints

# Attributes of a query, which its clones inherit: why it must go to the database, and what is at fault.
BYPASS, CULPRIT = "_cacheguard_bypass", "_cacheguard_culprit"
# Marks the query of an aggregate that is only being looked at. See `_query_of_aggregate`.
_DRY_RUN = "_cacheguard_dry_run"
# On the query that such a run gives: the option of its compiler.
_ELIDE_EMPTY = "_cacheguard_elide_empty"
_SELECTS = ("SQLCompiler", "SQLAggregateCompiler")
# A smaller chunk_size says that the rows are too large to hold many of them.
_USUAL_CHUNK_SIZE = 2000

# The queryset that is being evaluated, where a compiler could not tell how it was routed.
evaluating: ContextVar[QuerySet[Any] | None] = ContextVar("cacheguard_evaluating", default=None)


class _Unsent(Exception):
    """Ends a dry run, with the compiler that was about to execute."""


def install() -> None:
    execute = SQLCompiler.execute_sql

    def execute_sql(
        compiler: SQLCompiler,
        result_type: str = MULTI,
        chunked_fetch: bool = False,
        chunk_size: int = GET_ITERATOR_CHUNK_SIZE,
    ) -> object:
        query = compiler.query
        if _DRY_RUN in vars(getattr(query, "inner_query", query)):
            raise _Unsent(compiler)
        run = partial(execute, compiler, result_type, chunked_fetch, chunk_size)
        if (
            query.compiler not in _SELECTS
            or result_type not in (MULTI, SINGLE)
            or query.explain_info
            or not query.model
        ):
            return run()
        try:
            rows = _serve(compiler, chunk_size if chunked_fetch else None)
        except Bypass as bypass:  # not handled here, or it would show in the traceback of Django's own errors
            refusal = Bypass(bypass.reason, bypass.culprit)
        else:
            return [rows] if result_type == MULTI else next(iter(rows), None)
        return _ask_database(compiler, run, refusal)

    patch(SQLCompiler, "execute_sql", execute_sql)
    wrap(RawQuery, "_execute_query", _execute_raw)
    DeferredQuery.get_aggregation = _get_aggregation  # type: ignore[assignment,method-assign]
    DeferredQuery.get_count = _get_count  # type: ignore[assignment,method-assign]


def mark_bypass(query: Query, bypass: Bypass) -> None:
    setattr(query, BYPASS, str(bypass.reason))
    setattr(query, CULPRIT, bypass.culprit)


def begin(
    query: Query,
    using: str | None,
    hints: Hints,
    elide_empty: bool = True,
    chunk_size: int | None = None,
    is_get: bool = False,
) -> tuple[Plan, str, Admission]:
    """Return the query's plan, the alias that Django would read from, and the caller's state.

    `chunk_size` is given for an iterator, which can't hold any number of rows. With `is_get`, the plan is
    for `get()` of the query.
    """
    state = query.__dict__
    marks = vars(state["inner_query"]) if "inner_query" in state else state
    if BYPASS in marks:
        raise Bypass(marks[BYPASS], marks[CULPRIT])
    if query.select_for_update:
        raise Bypass(Reason.FOR_UPDATE)
    model, recipe = query.model, state.get(RECIPE)
    assert model is not None
    if recipe is None:  # only a model that is served has recipes
        require_serving(model)
    # An iterator's rows are limited, and Django compiles a union differently once it has a limit.
    if chunk_size is not None and (chunk_size < _USUAL_CHUNK_SIZE or query.combinator):
        raise Bypass(Reason.TOO_LARGE, "iterator()")
    try:
        cached, alias, admission = enter(model, using, hints)
    except fallbacks.DATABASE_DOWN as error:
        _refuse_unsent(query, using)
        fallbacks.without_database(model, error)
        raise
    except AssertionError:  # a SimpleTestCase forbids the connection
        _refuse_unsent(query, using)
        raise
    limit = chunk_size and cached.policy.max_rows + 1
    key = recipe and (recipe, state[VALUES], cached, limit, is_get)
    plan = plans.get(key)
    if plan is None or (not isinstance(plan, tuple) and plan.context and not is_current(plan.context)):
        select = Select(query_for_get(query) if is_get else query, cached.alias, elide_empty, limit)
        plan = new_plan(key, cached, select) if key else plan_for(cached, select)
    if isinstance(plan, tuple):
        raise Bypass(*plan)
    return plan, alias, admission


def _refuse_unsent(query: Query, using: str | None) -> None:
    """Django needs no database for a query that is empty or invalid."""
    with suppress(*fallbacks.DATABASE_DOWN):
        Select(query, using or "default").compile()


def _routing(query: Query, alias: str) -> tuple[str | None, Hints]:
    queryset: Any = evaluating.get()
    if queryset is None or queryset.model is not query.model:
        return alias, {}
    if queryset._for_write:
        raise Bypass(Reason.FOR_A_WRITE)
    return queryset._db, queryset._hints


def _serve(compiler: SQLCompiler, chunk_size: int | None) -> list[tuple[object, ...]]:
    query = compiler.query
    assert query.model is not None
    if query.model not in registry().served:
        raise Bypass(Reason.UNGUARDED_TABLE, query.model._meta.label)
    routing = _routing(query, compiler.connection.alias)
    plan, _, admission = begin(query, *routing, vars(compiler)["elide_empty"], chunk_size)
    # Whoever makes instances of these rows would not mark stale ones.
    rows = answer(
        plan, admission, allows_stale=not query.default_cols or query.compiler != "SQLCompiler"
    ).rows
    plan.selection.restore(compiler)
    return list(rows)


def _ask_database(compiler: SQLCompiler, run: Callable[[], object], refusal: Bypass) -> object:
    try:
        sql, params = compiler.as_sql()
    except EmptyResultSet:
        sql, params = "", ()
    run = partial(_run_compiled, compiler, run, (sql, params))
    if not sql:
        return run()
    model, known = compiler.query.model, registry()
    assert model is not None
    if model in known.served or (listeners.get() and known.mentioned_in(sql.lower())):
        report_bypass(model._meta.label, sql, refusal, is_counted=model in known.served)
    began = perf_counter()
    result = run()
    alias, footprint = compiler.connection.alias, None
    if refusal.reason == Reason.NOT_SERVING:
        footprint = partial(forecast, Select(compiler.query, alias, vars(compiler)["elide_empty"]), alias)
    note_select(
        model._meta.label, sql, params, perf_counter() - began, refusal.reason, refusal.culprit, footprint
    )
    return result


def _run_compiled(compiler: SQLCompiler, run: Callable[[], object], compiled: object) -> object:
    """Keep Django from compiling the query again."""
    vars(compiler)["as_sql"] = lambda: compiled
    try:
        return run()
    finally:
        del vars(compiler)["as_sql"]


def _execute_raw(execute: Callable[[RawQuery], None], query: RawQuery) -> None:
    if listeners.get() and (tables := registry().mentioned_in(str(query.sql).lower())):
        label = min(table.label for table in tables)
        report_bypass(label, str(query.sql), Bypass(Reason.RAW_SQL, "raw()"), is_counted=False)
    execute(query)


def _get_count(query: Query, using: str) -> object:
    return _aggregate(query, using, "count", lambda built: {"__count": Query.get_count(built, using)})[
        "__count"
    ]


def _get_aggregation(query: Query, using: str, aggregates: dict[str, object]) -> Mapping[str, object]:
    try:
        step = freeze(aggregates)
    except Unfreezable:
        step = None
    return _aggregate(query, using, step, lambda built: Query.get_aggregation(built, using, aggregates))


def _aggregate(
    query: Query, alias: str, step: Hashable, by_django: Callable[[Query], Mapping[str, object]]
) -> Mapping[str, object]:
    """Answer by the recipe of the query that Django made for the same calls before."""
    state = vars(query)
    if RECIPE not in state:
        return by_django(query)
    recipe, values, refusal = state[RECIPE], state[VALUES], None
    may_serve = step is not None and BYPASS not in state
    if may_serve and (found := recipe.derived(step, partial(_query_of_aggregate, by_django))):
        try:
            final = deferred(found.state_with(values))
            plan, alias, admission = begin(final, *_routing(query, alias), found.state[_ELIDE_EMPTY])
            if not plan.selection.has_composite_values:
                return plan.selection.aggregates(answer(plan, admission).rows, alias)
        except Bypass as bypass:
            refusal = Bypass(bypass.reason, bypass.culprit)
    built = recipe.build(values)
    if refusal is not None:
        mark_bypass(built, refusal)
    return by_django(built)


def _query_of_aggregate(by_django: Callable[[Query], object], query: Query) -> Query | None:
    """Return the query that Django would execute. It has no method that only makes it."""
    vars(query)[_DRY_RUN] = True
    try:
        by_django(query)
    except _Unsent as unsent:
        (compiler,) = unsent.args
        final: Query = compiler.query
        del vars(getattr(final, "inner_query", final))[_DRY_RUN]
        vars(final)[_ELIDE_EMPTY] = compiler.elide_empty
        return final
    except Exception:  # Django raises it again, in its own place
        return None
    return None
