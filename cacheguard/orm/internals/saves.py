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
from django.db.models.sql.compiler import SQLUpdateCompiler

from cacheguard.orm.internals import analysis
from cacheguard.orm.internals.dml import naming
from cacheguard.orm.internals.freezing import RECIPE, VALUES
from cacheguard.orm.internals.parameters import Template
from cacheguard.orm.internals.recipes import Recipe
from cacheguard.orm.internals.where import Values
from cacheguard.orm.memo import Memo
from cacheguard.orm.schema.tables import registry
from cacheguard.orm.types import Connection, Field
from cacheguard.orm.writes.tracker import tracker_of
from cacheguard.orm.writes.write import Write

# A statement is another for each set of fields that are NULL.
MAX_STATEMENTS = 2000

# Each field, its model, and its new value.
Assignments = Sequence[tuple[Field, object, object]]


class _Statement(NamedTuple):
    # As it was described for one row, and the parameters of its WHERE clause for any.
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
    params, shape = [], [recipe, connection.alias, registry()]
    for field, _, value in assignments:
        if hasattr(value, "resolve_expression") or hasattr(value, "prepare_database_save"):
            return None
        params.append(param := field.get_db_prep_save(value, connection=connection))
        if hasattr(param, "as_sql"):
            return None
        shape += id(field), param is None
    statement = _statements.get(name := tuple(shape))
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
    fields = [field for field, _, _ in assignments]
    if any(each.generated or any("get_placeholder" in name for name in dir(each)) for each in fields):
        return None
    query = recipe.build(key).chain(UpdateQuery)
    query.add_update_fields(assignments)  # type: ignore[attr-defined]
    query.annotations = {}
    compiler, tracker = query.get_compiler(connection=connection), tracker_of(connection)
    if not _is_stock(type(compiler)) or query.count_active_tables() > 1:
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
    return _Statement(write, where, spells_null=len(write.params) <= len(fields))


def _is_stock(compiler: type) -> bool:
    """Return whether no other package has replaced the compiler or patched it, and so has to see it run."""
    methods = (SQLUpdateCompiler.as_sql, SQLUpdateCompiler.execute_sql)
    stock = analysis.stock_class(compiler)
    return compiler is naming("SQLUpdateCompiler", stock) and all(
        each.__code__.co_qualname.startswith("SQLUpdateCompiler.") for each in methods
    )
