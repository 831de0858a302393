"""Compiles the UPDATE of a `save()` once for each model and set of fields, and afterwards only fills it in.

Building and compiling that statement is most of what a `save()` costs Django. Sparing it pays for a part of
the write lock.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from django.core.exceptions import EmptyResultSet
from django.db import connections
from django.db.models.sql import UpdateQuery
from django.db.models.sql.compiler import SQLCompiler, SQLUpdateCompiler

from cacheguard.adapters import analysis
from cacheguard.adapters.where import Values
from cacheguard.databases.base.statement import Write
from cacheguard.memo import Memo
from cacheguard.patches.dml import naming
from cacheguard.recipes.freezing import RECIPE, VALUES
from cacheguard.recipes.parameters import Template
from cacheguard.recipes.recipe import Recipe
from cacheguard.recipes.resolving import prepares_plainly
from cacheguard.schema.policies import is_djangos
from cacheguard.schema.tables import registry
from cacheguard.schema.types import Connection, Field
from cacheguard.writes.tracker import tracker_of

# A statement is another for each set of fields that are NULL.
MAX_STATEMENTS = 2000

# Each field, its model, and its new value.
Assignments = Sequence[tuple[Field, object, object]]


class _Statement(NamedTuple):
    # As it was described for one row, without its new values, and the parameters of its WHERE clause for any.
    write: Write
    where: Template
    # Whether NULL is in the SQL, rather than among the parameters.
    spells_null: bool


_statements: Memo[_Statement | bool] = Memo(MAX_STATEMENTS)


def update(
    by_django: Callable[..., object], queryset: Any, assignments: Assignments, *returning: object
) -> object:
    """Stands around `QuerySet._update`. Since Django 6.0 that is also told which fields to return."""
    state = vars(queryset.query)
    if len(state.get(VALUES, ())) == 1 and not any(returning):
        connection = connections[queryset.db]
        if write := _write_for(state[RECIPE], state[VALUES], assignments, connection):
            tracker_of(connection).named = write
            with connection.cursor() as cursor:
                cursor.execute(write.sql, write.params)  # type: ignore[arg-type]
                count: int = cursor.rowcount
            return count if returning in ((), (None,)) else [()] * count
    return by_django(queryset, assignments, *returning)


def _write_for(recipe: Recipe, key: Values, assignments: Assignments, connection: Connection) -> Write | None:
    """Return None for a statement that Django has to compile."""
    methods = (SQLUpdateCompiler.as_sql, SQLUpdateCompiler.execute_sql, SQLCompiler.execute_sql)
    kind = (recipe, connection.alias, registry(), methods, *[id(each[0]) for each in assignments])
    if (is_plain := _statements.get(kind)) is None:
        is_plain = _statements.put(
            kind, all(map(_is_unpatched, methods)) and all(_is_plain(each[0]) for each in assignments)
        )
    if not is_plain:
        return None
    params = []
    for field, _, value in assignments:
        if hasattr(value, "resolve_expression") or hasattr(value, "prepare_database_save"):
            return None
        params.append(param := field.get_db_prep_save(value, connection=connection))
        if hasattr(param, "as_sql"):
            return None
    statement = _statements.get(name := (kind, *[each is None for each in params]))
    if statement is None:
        statement = _statements.put(name, _compile(recipe, key, assignments, connection) or False)
    if isinstance(statement, bool) or (where := statement.where.params_for(key, connection)) is None:
        return None
    if statement.spells_null:
        params = [each for each in params if each is not None]
    return statement.write.for_row((*params, *where), where)


def _compile(
    recipe: Recipe, key: Values, assignments: Assignments, connection: Connection
) -> _Statement | None:
    query = recipe.build(key).chain(UpdateQuery)
    query.add_update_fields(assignments)  # type: ignore[attr-defined]
    query.annotations = {}
    compiler, tracker = query.get_compiler(connection=connection), tracker_of(connection)
    is_stock = type(compiler) is naming("SQLUpdateCompiler", analysis.stock_class(type(compiler)))
    if not is_stock or query.count_active_tables() > 1:
        return None
    tracker.named = None
    with suppress(EmptyResultSet):  # the key doesn't fit its column
        compiler.as_sql()
    write, tracker.named = tracker.named, None
    if write is None or write.table is None or write.where is None or len(write.where.params) != 1:
        return None
    if write.keys is not None and list(write.keys) != [write.table.key.spell(write.where.params)]:
        return None
    where = Template(compiler.compile(recipe.build_template().where)[1], connection)
    return _Statement(write.for_row((), write.where.params), where, len(write.params) <= len(assignments))


def _is_plain(field: Field) -> bool:
    """Return whether its value is one parameter, and may be prepared again if Django has to take over."""
    has_placeholder = any("get_placeholder" in name for name in dir(field))
    is_pure = is_djangos(field, "get_db_prep_save") and prepares_plainly(field)
    return is_pure and not (field.generated or has_placeholder)


def _is_unpatched(method: Any) -> bool:
    """A package that has patched the compiler has to see it run."""
    module: str = getattr(method, "__globals__", {}).get("__name__", "")
    if module.startswith("cacheguard."):
        return _is_unpatched(method.__wrapped__)
    return module.startswith("django.")
