"""Finds the query that Django executes for `aggregate()` or `count()`. No method only makes it."""

from collections.abc import Callable
from contextvars import ContextVar

from django.db.models.sql import Query
from django.db.models.sql.compiler import SQLAggregateCompiler, SQLCompiler

from cacheguard.recipes.copying import Copier
from cacheguard.recipes.deferred import derived
from cacheguard.recipes.freezing import Unfreezable, freeze

# On the query that is found: the option of its compiler.
ELIDE_EMPTY = "_cacheguard_elide_empty"

_is_dry_run: ContextVar[bool] = ContextVar("cacheguard_is_dry_run", default=False)


class _Unsent(Exception):
    """Ends a dry run, with the compiler that was about to execute."""


def stop_dry_run(compiler: SQLCompiler) -> None:
    # A query for instances is not the aggregate's own. Django may be looking up a content type.
    if _is_dry_run.get() and (isinstance(compiler, SQLAggregateCompiler) or not compiler.query.default_cols):
        raise _Unsent(compiler)


def final_query(aggregate: Callable[..., object], query: Query, alias: str, given: object) -> Query | None:
    """Return the query that `aggregate` would execute, or None if Django has to make it."""

    def dry_run(copy: Query, copier: Copier) -> Query:
        token = _is_dry_run.set(True)
        try:
            aggregate(copy, alias, copier.copy(given))
        except _Unsent as unsent:
            (compiler,) = unsent.args
            final: Query = compiler.query
            # A deferred query has no class of its own to name its compiler.
            vars(final).update({ELIDE_EMPTY: compiler.elide_empty, "compiler": final.compiler})
            return final
        finally:
            _is_dry_run.reset(token)
        raise Unfreezable

    try:
        return derived(query, ("aggregate", freeze(given)), dry_run)
    except Exception:  # if the arguments are at fault, Django raises it again, in its own place
        return None
