"""Finds the query that Django executes for `aggregate()` or `count()`. No method only makes it."""

from collections.abc import Callable

from django.db.models.sql import Query
from django.db.models.sql.compiler import SQLCompiler

from cacheguard.recipes.copying import Copier
from cacheguard.recipes.deferred import derived
from cacheguard.recipes.freezing import Unfreezable, freeze
from cacheguard.recipes.state import own_attributes

# On the query that is found: the option of its compiler.
ELIDE_EMPTY = "_cacheguard_elide_empty"

# On the copy that is only being looked at.
_DRY_RUN = "_cacheguard_dry_run"


class _Unsent(Exception):
    """Ends a dry run, with the compiler that was about to execute."""


def stop_dry_run(compiler: SQLCompiler) -> None:
    if _DRY_RUN in own_attributes(compiler.query):
        raise _Unsent(compiler)


def final_query(aggregate: Callable[..., object], query: Query, alias: str, given: object) -> Query | None:
    """Return the query that `aggregate` would execute, or None if Django has to make it."""

    def dry_run(copy: Query, copier: Copier) -> Query:
        setattr(copy, _DRY_RUN, True)
        try:
            aggregate(copy, alias, copier.copy(given))
        except _Unsent as unsent:
            (compiler,) = unsent.args
            final: Query = compiler.query
            del own_attributes(final)[_DRY_RUN]
            # A deferred query has no class of its own to name its compiler.
            vars(final).update({ELIDE_EMPTY: compiler.elide_empty, "compiler": final.compiler})
            return final
        raise Unfreezable

    try:
        return derived(query, ("aggregate", freeze(given)), dry_run)
    except Exception:  # if the arguments are at fault, Django raises it again, in its own place
        return None
