"""One of Django's SELECT queries, as far as the cache needs to know it."""

from collections.abc import Collection, Hashable, Sequence
from contextlib import suppress
from typing import NamedTuple

from django.core.exceptions import EmptyResultSet
from django.db import InterfaceError, OperationalError, connections
from django.db.models import OneToOneField, OrderBy, Subquery
from django.db.models.query import MAX_GET_RESULTS
from django.db.models.sql import Query
from django.db.models.sql.compiler import SQLCompiler
from django.db.models.sql.datastructures import Join

from cacheguard.adapters import analysis
from cacheguard.adapters.context import Context, capture, is_current
from cacheguard.adapters.selection import Selection
from cacheguard.adapters.where import Values, conditions_of, walk
from cacheguard.core.errors import Bypass
from cacheguard.reasons import Reason
from cacheguard.recipes.copying import copy_to_compile
from cacheguard.recipes.freezing import RECIPE, VALUES
from cacheguard.recipes.parameters import Template
from cacheguard.recipes.recipe import Recipe
from cacheguard.recipes.resolving import is_resolved_alike_again
from cacheguard.schema.conditions import Condition
from cacheguard.schema.policies import is_djangos
from cacheguard.schema.types import Field, ModelClass
from cacheguard.schema.uses import Analysis


class SimpleQuery(NamedTuple):
    """A query for a model's rows that filters and orders them by their own columns alone."""

    conditions: list[Condition]
    # Each column's attname or "pk", and whether it descends. None if an ordering is of any other kind.
    ordering: list[tuple[str, bool]] | None
    start: int
    stop: int | None
    # Equal for queries that select the same columns and relations. None is the whole row, and no relation.
    shape: Hashable


class Compiled(NamedTuple):
    sql: str
    params: Sequence[object]
    selection: Selection


class Select:
    """Never changes the query that it is given."""

    def __init__(self, query: Query, alias: str, elide_empty: bool = True, limit: int | None = None) -> None:
        """`limit` is for a caller that could not hold any number of rows."""
        assert query.model is not None
        self.model: ModelClass = query.model
        self.limit = limit
        # A deferred query would be built by every look inside it.
        state = vars(query)
        self._recipe: Recipe | None = state.get(RECIPE)
        self._values: Values = state.get(VALUES, ())
        self._query = self._recipe.query if self._recipe else query
        self._alias = alias
        self._elide_empty = elide_empty

    @property
    def gives_instances(self) -> bool:
        """Whether each of its rows is a row of the model, perhaps with annotations and related rows."""
        query = self._query
        return query.default_cols and not query.combinator and query.compiler == "SQLCompiler"

    @property
    def is_stock(self) -> bool:
        """Whether no other package has a say in its SQL."""
        compiler = connections[self._alias].ops.compiler(self._query.compiler)
        return (
            type(self._query).__module__.startswith("django.") and analysis.stock_class(compiler) is compiler
        )

    def as_simple(self) -> SimpleQuery | None:
        query = self._query
        if not self.gives_instances or not self._joins_only_parents() or query.distinct or query.group_by:
            return None
        if query.annotations or query.extra or query.extra_tables or query.extra_order_by:
            return None
        if not analysis.KNOWN_ATTRIBUTES.issuperset(name for name in vars(query) if "cacheguard" not in name):
            return None
        terms = _ordering_of(query)
        ordering = [
            (term.removeprefix("-"), term.startswith("-") == query.standard_ordering)
            for term in terms
            if type(term) is str
        ]
        names, is_deferring = query.deferred_loading
        is_whole = not (query.select_related or names)
        return SimpleQuery(
            conditions_of(query, connections[self._alias], self._values),
            ordering if len(ordering) == len(terms) else None,
            query.low_mark,
            query.high_mark,
            None
            if is_whole
            else (repr(query.select_related), query.max_depth, frozenset(names), is_deferring),
        )

    def _joins_only_parents(self) -> bool:
        """Return whether every table in the query holds a part of the queried row itself."""
        query = self._query
        return not vars(query)["_filtered_relations"] and all(
            _is_to_parent(join)
            for alias, join in query.alias_map.items()
            if isinstance(join, Join) and query.alias_refcount[alias]
        )

    def unfiltered(self) -> Compiled:
        """Return a simple query's SELECT of all rows, in no order, also of those whose relation dangles."""
        bare = Query(self.model)
        bare.select_related, bare.max_depth = self._query.select_related, self._query.max_depth
        bare.deferred_loading = self._query.deferred_loading
        bare.clear_ordering(force=True)
        self._compile(bare)  # which adds the joins, and the next compile uses them again
        own = {bare.base_table}
        for alias, join in bare.alias_map.items():
            if isinstance(join, Join) and join.parent_alias in own and _is_to_parent(join):
                own.add(alias)
            elif isinstance(join, Join):
                bare.alias_map[alias] = join.promote()
        return self._compile(bare)

    def compile(self) -> Compiled:
        if self._recipe and (known := self._recipe.memo.get(self._variant)):
            sql, template, selection, context = known
            params = template.params_for(self._values, connections[self._alias])
            if params is not None and is_current(context):
                return Compiled(sql, params, selection)
        return self._compile(self._built())

    def reuse(self, compiled: Compiled, context: Context) -> None:
        """Have `compile` give this SQL for the same calls with other values, if Django would."""
        recipe, connection = self._recipe, connections[self._alias]
        if recipe is None or not self._values or self._variant in recipe.memo or not self.is_repeatable():
            return
        with suppress(Bypass):
            sql, params, _ = self._compile(recipe.build_template())
            template = Template(params, connection)
            if (sql, template.params_for(self._values, connection)) == (compiled.sql, tuple(compiled.params)):
                recipe.memo[self._variant] = sql, template, compiled.selection, context

    @property
    def _variant(self) -> Hashable:
        return self._alias, self._elide_empty, self.limit

    def _compile(self, query: Query) -> Compiled:
        try:
            compiler = self._finished(query).get_compiler(self._alias, elide_empty=self._elide_empty)
            sql, params = compiler.as_sql()
        except EmptyResultSet:
            raise Bypass(Reason.EMPTY) from None
        except (OperationalError, InterfaceError):
            raise
        except Exception:  # Django raises it again, in its own place
            raise Bypass(Reason.INVALID) from None
        return Compiled(sql, params, Selection(compiler))

    def analyse(self, sql: str, from_slots: bool) -> Analysis:
        query, connection = self._finished(self._built()), connections[self._alias]
        found = analysis.analyse(query, connection, self._elide_empty, sql, from_slots)
        if self._recipe:
            self._recipe.memo[Analysis, self._variant] = sql, found.getters
        return found

    def context(self, sql: str, from_slots: bool) -> Context | None:
        """Return what must stay the same for these calls to compile alike, or None if that is unknown."""
        if self._recipe is None:
            return None
        analysed, getters = self._recipe.memo.get((Analysis, self._variant), ("", None))
        if analysed != sql:
            getters = self.analyse(sql, from_slots).getters
        return None if getters is None else capture(getters)

    def is_repeatable(self) -> bool:
        """Return whether the same calls would give the same SQL and parameters to any other caller."""
        memo = self._recipe.memo if self._recipe else {}
        if self._alias not in memo:
            memo[self._alias] = self._is_repeatable()
        return bool(memo[self._alias])

    def _is_repeatable(self) -> bool:
        vendor_method = f"as_{connections[self._alias].vendor}"
        terms = [self._query, *_ordering_of(self._query)]
        return self.is_stock and all(
            is_resolved_alike_again(node)
            and not (
                isinstance(node, Subquery)
                and (hasattr(node, vendor_method) or not is_djangos(node, "as_sql"))
            )
            for term in terms
            for node in walk(term)
        )

    def _built(self) -> Query:
        return self._recipe.build(self._values) if self._recipe else copy_to_compile(self._query)

    def _finished(self, query: Query) -> Query:
        # DISTINCT ON sorts by its own columns, which leave no ties, and refuses any other before them.
        if query.is_sliced and not query.extra_order_by and not query.distinct_fields:
            _break_ties(query)
        if self.limit is not None:
            query.set_limits(high=self.limit)
        return query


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
