"""Answers a queryset whose query has been built."""

from typing import Any

from django.core.exceptions import EmptyResultSet

from cacheguard.core.errors import Bypass
from cacheguard.orm.internals.select import refuse_unknown
from cacheguard.orm.reads.by_key import lookup_for
from cacheguard.orm.reads.by_query import Result, Want
from cacheguard.orm.reads.conditions import Undecided
from cacheguard.orm.reads.executor import DATABASE_DOWN, answer, fail_without_database
from cacheguard.orm.reads.plans import Plan
from cacheguard.orm.reads.routing import locate
from cacheguard.orm.reads.rows import CachedModel


def evaluate(queryset: Any, want: Want) -> Any:
    """The queryset's instances, its count, or whether it has any. May raise `Bypass`."""
    if queryset._for_write:
        raise Bypass("read for a write")
    if queryset._fields is not None:
        raise Bypass("annotations or values")
    query = queryset.query
    if query.model is not queryset.model:
        raise Bypass("unsupported query")
    refuse_unknown(query)
    try:
        cached, alias = locate(queryset.model, queryset._db, queryset._hints)
    except DATABASE_DOWN as error:
        _refuse_unsent(queryset)
        fail_without_database(queryset.model, error)
    except AssertionError:  # a SimpleTestCase forbids the connection
        _refuse_unsent(queryset)
        raise
    return _carry_out(cached, alias, queryset, want)


def _carry_out(cached: CachedModel, alias: str, queryset: Any, want: Want) -> Any:
    query = queryset.query
    if want == "rows" and (lookup := lookup_for(cached, query)):
        try:
            return _instances(lookup, alias, queryset)
        except Undecided:
            if not cached.policy.queries:
                raise
    if not cached.policy.queries:
        raise Bypass("not a key lookup")
    plan = Result(cached, query, want)
    if want == "rows":
        return _instances(plan, alias, queryset)
    return answer(plan, alias, lambda rows: rows[0][0])


def _instances(plan: Plan, alias: str, queryset: Any) -> Any:
    return answer(plan, alias, lambda rows: plan.shape.instances(rows, alias, queryset))


def _refuse_unsent(queryset: Any) -> None:
    """Django needs no database for a query that is empty or invalid."""
    try:
        queryset.query.clone().get_compiler(queryset.db).as_sql()
    except DATABASE_DOWN:
        return
    except Exception as error:
        raise Bypass("empty query" if isinstance(error, EmptyResultSet) else "invalid query") from None
