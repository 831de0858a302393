"""One of Django's SELECT queries, as far as the cache needs to know it."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from django.core.exceptions import EmptyResultSet
from django.db import InterfaceError, OperationalError, connections
from django.db.models import Lookup, OneToOneField, OrderBy, Subquery
from django.db.models.query import MAX_GET_RESULTS
from django.db.models.sql import Query
from django.db.models.sql.compiler import SQLCompiler
from django.db.models.sql.datastructures import BaseTable, Join

from cacheguard.adapters import analysis
from cacheguard.adapters.context import is_restricted
from cacheguard.adapters.determinism import refusal_of, require_stock
from cacheguard.adapters.selection import Selection
from cacheguard.adapters.where import Values, conditions_of, conjuncts, operator_of, walk
from cacheguard.core.errors import Bypass
from cacheguard.reasons import Reason
from cacheguard.schema.conditions import Condition
from cacheguard.schema.stock import is_stock
from cacheguard.schema.types import Field, ModelClass
from cacheguard.schema.uses import Analysis


class SimpleQuery(NamedTuple):
    """A query for a model's rows that filters them by their own columns alone."""

    conditions: list[Condition]
    ordering: Sequence[object]
    # Whether its ordering names nothing but columns of the row. Any other may add joins, or be invalid.
    orders_by_own_columns: bool
    start: int
    stop: int | None
    # Whether it selects each of the model's columns, and no relation.
    is_whole_row: bool


class Compiled(NamedTuple):
    sql: str
    params: Sequence[object]
    selection: Selection


class Empty(Bypass):
    """The query is valid, and `none()` was called on it. So it has no rows, for any caller."""

    def __init__(self, selection: Selection) -> None:
        super().__init__(Reason.EMPTY)
        self.selection = selection


class Select:
    """Never changes the query that it is given."""

    def __init__(
        self,
        query: Query,
        alias: str,
        elide_empty: bool = True,
        limit: int | None = None,
        values: Values = (),
    ) -> None:
        """`limit` is for a caller that could not hold any number of rows. `values` is a recipe's."""
        assert query.model is not None
        self.model: ModelClass = query.model
        self.limit = limit
        self._query = query
        self._values = values
        self._alias = alias
        self._elide_empty = elide_empty

    @property
    def gives_instances(self) -> bool:
        """Whether each of its rows is a row of the model, perhaps with annotations and related rows."""
        query = self._query
        return query.default_cols and not query.combinator and query.compiler == "SQLCompiler"

    def as_simple(self) -> SimpleQuery | None:
        query = self._query
        require_stock(query.__class__)
        if not self.gives_instances or not self._joins_only_parents() or query.distinct or query.group_by:
            return None
        if query.annotations or query.extra or query.extra_tables or query.extra_order_by:
            return None
        if not analysis.KNOWN_ATTRIBUTES.issuperset(
            name for name in list(vars(query)) if "cacheguard" not in name
        ):
            return None
        terms = _ordering_of(query)
        own = {"pk", *(each.attname for each in self.model._meta.concrete_fields)}
        return SimpleQuery(
            conditions_of(query, connections[self._alias], self._values),
            terms,
            all(type(term) is str and term.removeprefix("-") in own for term in terms),
            query.low_mark,
            query.high_mark,
            is_whole_row=not (query.select_related or query.deferred_loading[0]),
        )

    def primary_key(self) -> object:
        """Return the value that the query's only condition compares the primary key with, or else None."""
        first, *others = [*conjuncts(self._query.where), None]
        if len(others) != 1 or not isinstance(first, Lookup) or not operator_of(first):
            return None
        return first.rhs if first.lookup_name == "exact" and first.lhs.target is self.model._meta.pk else None

    def _joins_only_parents(self) -> bool:
        """Return whether every table in the query holds a part of the queried row itself."""
        query = self._query
        return not vars(query)["_filtered_relations"] and all(
            _is_to_parent(each)
            if type(each) is Join
            else type(each) is BaseTable and each.table_name == self.model._meta.db_table
            for alias, each in query.alias_map.items()
            if query.alias_refcount[alias]
        )

    def compile(self) -> Compiled:
        """Raises `Bypass` before any of a project's own expressions is compiled, so that none runs twice."""
        for node in (each for term in (self._query, *_ordering_of(self._query)) for each in walk(term)):
            if isinstance(node, Query):
                require_stock(node.__class__)
            elif not (is_stock(type(node)) or isinstance(node, str | Subquery)) and (
                refusal := refusal_of(node)
            ):
                raise refusal
        return self._compile(self._built())

    def _compile(self, query: Query) -> Compiled:
        try:
            compiler = self._finished(query).get_compiler(self._alias, elide_empty=self._elide_empty)
            sql, params = compiler.as_sql()
        except EmptyResultSet:
            if _is_none(compiler):
                raise Empty(Selection(compiler)) from None
            raise Bypass(Reason.EMPTY) from None
        except (OperationalError, InterfaceError):
            raise
        except Exception:  # Django raises it again, in its own place
            raise Bypass(Reason.INVALID) from None
        return Compiled(sql, params, Selection(compiler))

    def analyse(self, sql: str, from_slots: bool) -> Analysis:
        query, connection = self._finished(self._built()), connections[self._alias]
        return analysis.analyse(query, connection, self._elide_empty, sql, from_slots)

    def _built(self) -> Query:
        return copy_to_compile(self._query)

    def _finished(self, query: Query) -> Query:
        # DISTINCT ON sorts by its own columns, which leave no ties, and refuses any other before them.
        if query.is_sliced and not query.extra_order_by and not query.distinct_fields:
            _break_ties(query)
        if self.limit is not None:
            query.set_limits(high=self.limit)
        return query


def copy_to_compile(query: Query) -> Query:
    """Return a clone with its own copy of the two parts which `clone()` shares and Django changes."""
    clone = query.clone()
    clone.table_map = {table: list(aliases) for table, aliases in clone.table_map.items()}
    if clone.selected:  # compiling a union adds the columns that it is ordered by
        clone.selected = dict(clone.selected)
    return clone


def _is_none(compiler: SQLCompiler) -> bool:
    """A join's own condition has to run for each caller, since it may raise."""
    query = compiler.query
    joins = (each for each in query.alias_map.values() if isinstance(each, Join))
    return (
        query.is_empty()
        and "col_count" in vars(compiler)
        and query.compiler == "SQLCompiler"
        and not query.combinator
        and not any(is_restricted(getattr(each.join_field, "field", each.join_field)) for each in joins)
    )


def _is_to_parent(join: Join) -> bool:
    return isinstance(join.join_field, OneToOneField) and join.join_field.remote_field.parent_link


def _ordering_of(query: Query) -> Sequence[object]:
    """As in Django, a grouped query leaves the model's own ordering out."""
    uses_models = query.default_ordering and query.group_by is None and query.model
    return query.order_by or (uses_models and query.get_meta().ordering) or ()


def _break_ties(query: Query) -> None:
    """Give a slice a total order.

    A database may order ties differently after any write. Pages that were cached at different times would
    then repeat some rows and skip others.
    """
    terms = _ordering_of(query)
    is_get = (
        not query.default_ordering and not terms and (query.low_mark, query.high_mark) == (0, MAX_GET_RESULTS)
    )
    selected = list(query.selected or [*query.values_select, *query.annotation_select])
    if is_get or not (query.default_cols or query.selected or query.select):  # the latter is exists()
        return
    meta = query.get_meta()
    if query.default_cols or not (query.distinct or query.group_by is not None or query.combinator):
        names = [each.attname for each in meta.pk_fields]
    else:
        names = selected
    ordered = {term.removeprefix("-") for term in terms if isinstance(term, str)}
    unique = {"pk", *(each.attname for each in meta.concrete_fields if each.unique and not each.null)}
    if not ordered.isdisjoint(unique) or ordered.issuperset(names):
        return
    # An index that gives the order is read backwards for a descending one, and then so are its ties.
    is_backwards = (
        bool(terms) and _is_indexed(query, terms[0]) and _descends(terms[-1]) == query.standard_ordering
    )
    sign = "-" if is_backwards == query.standard_ordering else ""
    query.order_by = (*terms, *(sign + name for name in names if name not in ordered))  # type: ignore[arg-type]


def _descends(term: object) -> bool:
    return term.startswith("-") if isinstance(term, str) else bool(getattr(term, "descending", False))


def _is_indexed(query: Query, term: object) -> bool:
    expression = term.expression if isinstance(term, OrderBy) else term
    name = str(getattr(expression, "name", expression)).removeprefix("-")
    meta = query.get_meta()
    return any(
        each.unique or vars(each)["db_index"] for each in meta.concrete_fields if each.attname == name
    ) or any(name in index.fields for index in meta.indexes)


class RowQuery(NamedTuple):
    """A SELECT of a model's columns that lacks only its WHERE clause."""

    sql: str
    params: Sequence[object]
    fields: list[Field]
    # How the SQL names each of them.
    columns: list[str]
    selection: Selection


def row_query(model: ModelClass, alias: str, only: Collection[Field] | None) -> RowQuery:
    query = Query(model)
    query.clear_ordering(force=True)
    if only is not None:
        query.add_immediate_loading([each.name for each in only])
    compiler: SQLCompiler = query.get_compiler(alias)
    sql, params = compiler.as_sql()
    cols = [col for col, _, _ in compiler.select]
    columns = [compiler.compile(col)[0] for col in cols]
    return RowQuery(sql, params, [col.target for col in cols], columns, Selection(compiler))
