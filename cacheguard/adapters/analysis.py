"""Finds what a SELECT depends on, by watching Django compile it.

Every expression and join that ends up in the SQL passes through `SQLCompiler.compile`, those of subqueries
and of orderings too. The outcome holds for the SQL whatever its parameters are, so it is worked out once for
each text. Only what it says of compiling the query again belongs to the query.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from django.apps import apps
from django.db.models import ForeignKey, Lookup, Subquery, lookups
from django.db.models.expressions import Col, RawSQL, Ref
from django.db.models.functions.datetime import TimezoneMixin
from django.db.models.sql import Query
from django.db.models.sql.constants import INNER
from django.db.models.sql.datastructures import BaseTable, Join
from django.utils import timezone

from cacheguard.adapters.context import Getter, is_generic, is_restricted
from cacheguard.adapters.determinism import is_known_class, refusal_of, require_stock
from cacheguard.adapters.where import children_of, conjuncts, operator_of
from cacheguard.core.errors import Bypass
from cacheguard.reasons import Reason
from cacheguard.schema import fragments
from cacheguard.schema.tables import registry, table_name
from cacheguard.schema.types import Connection, Field, ModelClass
from cacheguard.schema.uses import Analysis, Instant, TableUse

SQL = tuple[str, Sequence[object]]

# The attributes of a query that are accounted for. Any other of Django's own is a feature that we don't know.
KNOWN_ATTRIBUTES = frozenset(
    """
    alias_cols alias_map alias_prefix alias_refcount annotation_select_mask annotations base_table
    combinator combinator_all combined_queries compiler conditional contains_aggregate
    contains_column_references contains_over_clause contains_subquery convert_value default_cols
    default_ordering deferred_loading distinct distinct_fields external_aliases extra extra_order_by
    extra_select_mask extra_tables filter_is_sticky group_by high_mark inner_query low_mark max_depth
    model order_by select select_for_update select_related selected standard_ordering subq_aliases subquery
    table_map used_aliases values_select where _annotation_select_cache _db _extra_select_cache
    _filtered_relations _lookup_joins _output_field_or_none _output_field_resolved_to_none
    """.split()
)
_TAGGIT_RESTRICTION = "taggit.managers.ExtraJoinRestriction"
# It means the same column without its quotes.
_PLAIN_NAME = re.compile(r"[a-z_][a-z0-9_]*")
_DJANGOS_ATTRIBUTES = frozenset(dir(Query(None)))


@dataclass(frozen=True)
class _Marked:
    """A parameter that knows its lookup. Django still finds it equal to its like, as in GROUP BY."""

    value: object
    lookup: object = field(compare=False)


class _Level:
    """One SELECT: the outermost, a subquery, or a part of a union."""

    def __init__(self, query: Query, outer: _Level | None) -> None:
        self.query = query
        self.outer = outer
        self.fields: dict[str, set[Field]] = defaultdict(set)
        self.visited: dict[int, object] = {}

    def owner_of(self, alias: str) -> _Level | None:
        """Return the level whose FROM clause the alias refers to."""
        is_ours = alias in self.fields or self.query.alias_refcount.get(alias)
        return self if is_ours else self.outer and self.outer.owner_of(alias)


# A column of one use of a table.
_Place = tuple[_Level, str, str]


class _Recorder:
    def __init__(self, connection: Connection, from_slots: bool) -> None:
        self.connection = connection
        self.from_slots = from_slots
        self.levels: list[_Level] = []
        self.level: _Level | None = None
        self.is_muted = False
        self.last_sql: SQL = ("", ())
        self.whole_tables: list[str] = []
        self.instants: list[tuple[_Place, Lookup[object]]] = []
        self.is_static = True
        self.getters: set[Getter] = set()
        self.orderings: list[object] = []

    @contextmanager
    def entering(self, query: Query) -> Iterator[None]:
        require_stock(type(query))
        if query.select_for_update:
            raise Bypass(Reason.FOR_UPDATE)
        if query.extra_tables:
            raise Bypass(Reason.RAW_SQL, "extra(tables=)")
        if unknown := _DJANGOS_ATTRIBUTES.intersection(vars(query)) - KNOWN_ATTRIBUTES:
            raise Bypass(Reason.UNSUPPORTED_QUERY, f"Query.{min(unknown)}")
        outer, was_muted = self.level, self.is_muted
        self.level, self.is_muted = _Level(query, outer), False
        self.levels.append(self.level)
        self._note_ordering_of(query.model)
        try:
            yield
        finally:
            self.level, self.is_muted = outer, was_muted

    @contextmanager
    def taking_rows_from_slots(self) -> Iterator[bool]:
        """The columns of rows that come from their own slots are no dependency of the result."""
        self.is_muted = self.from_slots and self.level is self.levels[0]
        try:
            yield self.is_muted
        finally:
            self.is_muted = False

    def visit(self, node: object, is_ref: bool = False) -> None:
        level = self.level
        if level is None or self.is_muted or id(node) in level.visited or isinstance(node, Query):
            return
        level.visited[id(node)] = node
        if type(node) is RawSQL and self._visit_link_column(level, node):
            return
        if f"{type(node).__module__}.{type(node).__name__}" == _TAGGIT_RESTRICTION:
            self._visit_taggit_restriction(level, node)
            return
        if (refusal := refusal_of(node)) and not isinstance(node, Subquery):  # see check_template()
            raise refusal
        self.is_static &= is_known_class(type(node))
        if isinstance(node, TimezoneMixin):
            self.getters.add(timezone.get_current_timezone)
        if isinstance(node, Col):
            self._visit_column(level, node, is_ref)
        elif isinstance(node, BaseTable | Join):
            self._visit_table(level, node)
        elif _compares_an_instant(node) and (place := _place_of(level, node.lhs)):  # type: ignore[attr-defined]
            self.instants.append((place, node))  # type: ignore[arg-type]
        for child in children_of(node):  # Django compiles a few of them past compile()
            self.visit(child, is_ref or isinstance(node, Ref))

    def _visit_column(self, level: _Level, col: Col, is_ref: bool) -> None:
        if owner := level.owner_of(col.alias):
            owner.fields[col.alias].add(col.target)
        elif is_ref:  # an aggregate over a subquery, whose own SELECT names the column again
            del level.visited[id(col)]
        else:
            raise Bypass(Reason.UNSUPPORTED_QUERY, "a column of no known table")

    def _visit_table(self, level: _Level, table: BaseTable | Join) -> None:
        own = level.fields[str(table.table_alias)]
        if isinstance(table, Join):
            self._note_ordering_of(_joined_model(table))
            if is_generic(key := _key_of(table)):
                self.getters.add(key.get_content_type)
            else:
                self.is_static &= _is_plain_key(table)
            for parent_field, own_field in vars(table)["join_fields"]:
                level.fields[table.parent_alias].add(parent_field)
                own.add(own_field)

    def _visit_taggit_restriction(self, level: _Level, restriction: Any) -> None:
        """It compares one column of the link table with parameters."""
        join = level.query.alias_map.get(restriction.alias)
        models = (each for each in apps.get_models() if join and each._meta.db_table == join.table_name)
        fields = [each for model in models for each in model._meta.fields if each.column == restriction.col]
        if not fields:
            raise Bypass(Reason.UNSUPPORTED_QUERY, "a column of no known table")
        level.fields[restriction.alias].update(fields)
        self.is_static = False

    def _note_ordering_of(self, model: ModelClass | None) -> None:
        """Django uses a model's own ordering by default, and for an ordering by a relation to it."""
        self.orderings.append(model and model._meta.ordering)

    def _visit_link_column(self, level: _Level, raw: RawSQL) -> bool:
        """Recognise a joined table's column in `extra()`, as in a prefetch or in sortedm2m's ordering."""
        quote = self.connection.ops.quote_name
        for alias, join in level.query.alias_map.items():
            if isinstance(join, Join) and alias == join.table_name and level.query.alias_refcount[alias]:
                for each in _joined_model(join)._meta.local_concrete_fields:
                    name = str(each.column)
                    spellings = (quote(name), name) if _PLAIN_NAME.fullmatch(name) else (quote(name),)
                    if raw.sql in [f"{quote(alias)}.{column}" for column in spellings]:
                        level.fields[alias].add(each)
                        return True
        if level.query.extra or level.query.extra_order_by:
            raise Bypass(Reason.RAW_SQL, "extra()")
        return False

    def check_template(self, node: Subquery, sql: str, params: Sequence[object]) -> None:
        """Judge a subquery with SQL of its own by the SQL that it has just produced."""
        if refusal := refusal_of(node):
            inner_sql, inner_params = self.last_sql
            is_around = bool(inner_sql) and inner_sql in sql and len(params) == len(inner_params)
            tables = fragments.tables_in(sql.replace(inner_sql, fragments.HOLE)) if is_around else None
            if tables is None:
                raise refusal
            self.whole_tables += tables


def _compares_an_instant(node: object) -> bool:
    is_range = type(node) is lookups.Range
    return (
        isinstance(node, Lookup)
        and (is_range or operator_of(node) in ("gt", "gte", "lt", "lte"))
        and _has_constants(node)
        and node.lhs.target.get_internal_type() == "DateTimeField"
    )


def _has_constants(lookup: Lookup[object]) -> bool:
    return type(lookup.lhs) is Col and len(children_of(lookup)) == 1


def _place_of(level: _Level, col: object) -> _Place | None:
    if type(col) is Col and (owner := level.owner_of(col.alias)):
        return owner, col.alias, str(col.target.column)
    return None


def _joined_model(join: Join) -> ModelClass:
    return join.join_field.related_model  # type: ignore[attr-defined,no-any-return]


def _key_of(join: Join) -> Any:
    """Return the relation's field, whichever way the join follows it."""
    return getattr(join.join_field, "field", join.join_field)


def _is_plain_key(join: Join) -> bool:
    key = _key_of(join)
    return isinstance(key, ForeignKey) and not is_restricted(key)


@cache
def _recording(stock: type) -> type:
    require_stock(stock)

    class Recording(stock):  # type: ignore[misc]
        @property
        def recorder(self) -> _Recorder:
            recorder: _Recorder = self.connection.ops.cacheguard_recorder
            return recorder

        def as_sql(self, *args: object, **kwargs: object) -> SQL:
            with self.recorder.entering(self.query):
                self.recorder.last_sql = compiled = super().as_sql(*args, **kwargs)
            return compiled  # type: ignore[no-any-return]

        def compile(self, node: object) -> SQL:
            self.recorder.visit(node)
            sql, params = super().compile(node)
            if isinstance(node, Subquery):
                self.recorder.check_template(node, sql, params)
            elif isinstance(node, Lookup) and _has_constants(node):
                params = type(params)(_Marked(each, node) for each in params)
            return sql, params

        def get_select(self, *args: object, **kwargs: object) -> object:
            with self.recorder.taking_rows_from_slots() as is_muted:
                selected = super().get_select(*args, **kwargs)
            for expression, _, name in selected[0] if is_muted else ():
                if name in selected[2]:  # an annotation
                    self.recorder.visit(expression)
            return selected

        def get_group_by(self, *args: object) -> object:
            # Whole rows are grouped by their primary key. All else there is selected or ordered by too.
            with self.recorder.taking_rows_from_slots():
                return super().get_group_by(*args)

    return Recording


def analyse(query: Query, connection: Connection, elide_empty: bool, sql: str, from_slots: bool) -> Analysis:
    """Return what the query depends on, or raise `Bypass`. `sql` is what it really compiles to.

    `from_slots` says that the query selects model rows, which will be taken from their own slots.
    """
    recorder, operations = _Recorder(connection, from_slots), connection.ops
    find: Callable[[str], Any] = operations.compiler
    before = dict(vars(operations))
    # A connection belongs to one thread, so no other query is compiled meanwhile.
    vars(operations).update(cacheguard_recorder=recorder, compiler=lambda name: _recording(find(name)))
    try:
        compiler = query.get_compiler(connection.alias, elide_empty=elide_empty)
        recorded, params = compiler.as_sql()
    finally:
        for name in ("cacheguard_recorder", "compiler"):
            del vars(operations)[name]
        vars(operations).update(before)
    if not recorder.levels or recorded != sql:
        raise Bypass(Reason.UNSUPPORTED_QUERY, "SQL that differs each time it is compiled")
    analysis = _conclude(recorder, params, compiler.select or ())
    _check_against_text(analysis, sql)
    return analysis


def _check_against_text(analysis: Analysis, sql: str) -> None:
    """SQL can name a table past the compiler, as in an `output_field`'s type or a template."""
    known = registry()
    named = known.tables.keys() & known.mentions.findall(sql.lower())
    if unseen := named.difference(table_name(use.db_table) for use in analysis.uses):
        raise Bypass(Reason.UNSUPPORTED_QUERY, f"the SQL names {min(unseen)}, which the query doesn't show")


def _conclude(recorder: _Recorder, params: Sequence[object], select: Sequence[tuple[Any, ...]]) -> Analysis:
    positions: dict[int, list[int]] = defaultdict(list)
    for position, param in enumerate(params):
        if isinstance(param, _Marked):
            positions[id(param.lookup)].append(position)
    equalities: dict[_Place, tuple[int, ...]] = {}
    uses: dict[tuple[_Level, str], TableUse] = {}
    for level in recorder.levels:  # outer ones first
        _find_equalities(level, positions, equalities)
        for alias, fields in level.fields.items():
            uses[level, alias] = TableUse(
                db_table=level.query.alias_map[alias].table_name,
                columns=None
                if any(each.generated for each in fields)
                else {str(each.column) for each in fields},
                equalities={place[2]: at for place, at in equalities.items() if place[:2] == (level, alias)},
                membership=not _is_reached_by_enforced_key(level, alias),
            )
    top = recorder.levels[0].fields
    return Analysis(
        uses=[*uses.values(), *map(TableUse, recorder.whole_tables)],
        instants=[
            Instant(position, uses[place[:2]], place[2])
            for place, lookup in recorder.instants
            for position in positions[id(lookup)]
        ],
        tested=[
            at
            for at, (col, *_) in enumerate(select)
            if type(col) is Col and col.target in top.get(col.alias, ())
        ],
        getters=recorder.getters if recorder.is_static else None,
        nodes=[node for level in recorder.levels for node in level.visited.values()],
        orderings=recorder.orderings,
    )


def _find_equalities(
    level: _Level, positions: dict[int, list[int]], equalities: dict[_Place, tuple[int, ...]]
) -> None:
    """Add the columns that the WHERE clause confines to some parameters, also through joins and OuterRef."""
    equal: list[tuple[_Place, _Place]] = []
    for node in conjuncts(level.query.where):
        if isinstance(node, Lookup) and operator_of(node) == "in" and (place := _place_of(level, node.lhs)):
            if other := _place_of(level, node.rhs):
                equal.append((place, other))
            elif place[0] is level and positions[id(node)]:
                equalities.setdefault(place, tuple(positions[id(node)]))
    for alias, join in level.query.alias_map.items():
        if isinstance(join, Join) and alias in level.fields and _is_plain_key(join):
            ((theirs, ours),) = join.join_cols
            equal.append(((level, join.parent_alias, theirs), (level, alias, ours)))
    for _ in equal:  # as many rounds as the longest chain has links
        for known, other in (*equal, *(pair[::-1] for pair in equal)):
            if known in equalities and other[0] is level:
                equalities.setdefault(other, equalities[known])


def _is_reached_by_enforced_key(level: _Level, alias: str) -> bool:
    """Return whether the table's rows count only where a foreign key refers to them, as no new row's does."""
    for other, join in level.query.alias_map.items():
        if isinstance(join, Join) and other in level.fields and _is_plain_key(join):
            key = _key_of(join)
            is_forward = key is join.join_field
            refers = other == alias if is_forward else join.parent_alias == alias and join.join_type == INNER
            if refers and key.db_constraint and key.model._meta.managed and key.target_field.primary_key:
                return True
    return False
