"""Queries that name their rows by a primary key or a unique one. They need no slot of their own."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from cacheguard.adapters.select import Compiled, Select, SimpleQuery
from cacheguard.core.errors import Bypass, Contended
from cacheguard.core.read.read_through import ReadThrough
from cacheguard.core.slots.source import Value
from cacheguard.memo import Memo
from cacheguard.profiling.shadow import Footprint
from cacheguard.reads.assembly import Assembly
from cacheguard.reads.by_query import Result
from cacheguard.reads.conditions import Order, Test, Undecided, fields_in, order_for, sort, test_for
from cacheguard.reads.plans import Answer, Plan
from cacheguard.reads.rows import CachedModel, Index, Joined
from cacheguard.reasons import Reason
from cacheguard.schema.conditions import Comparison, Condition, Junction
from cacheguard.schema.types import Field

MAX_SHAPES = 2000


class RowLookup(Plan):
    """Asks for nothing but some keys' rows, as `get(pk=)`, `get(slug=)` and `in_bulk` do."""

    may_be_stale = True

    def __init__(self, index: Index, keys: list[str]) -> None:
        self.cached = cached = index.cached
        self.selection = cached.selection
        self.tables = cached.tables
        self.key = (index.plan_prefix, *keys)
        self.is_one_slot = len(keys) == 1 and index is cached.primary
        self.bare_keys = keys if index is cached.primary else None
        self._index = index
        self._keys = keys

    def assemble(self, reading: ReadThrough) -> Answer:
        rows = list(self._index.find(reading, self._keys, first=True).values())
        if len(rows) > 1:
            sort(self.cached, rows, [], self._index.positions)
        return Answer(rows)

    def select(self, reason: str) -> list[Value]:
        return self._index.select(self._keys, {}, reason)

    def describe(self) -> tuple[str, str]:
        index, keys = self._index, self._keys
        name = "pk" if index is index.cached.primary else ",".join(each.name for each in index.key.fields)
        return f"{name}={keys[0]}" if len(keys) == 1 else f"{name} in {len(keys)} values", index.sql(
            len(keys)
        )

    def footprint(self) -> Footprint:
        source = self._index.source
        slots = [source.prefix + key for key in self._keys]
        return Footprint(
            " ".join(slots), [*source.generations, *(slots if self.bare_keys else source.absence)]
        )


class _Join(NamedTuple):
    """How `select_related` reaches a model: `index` finds the value at `position` in its parent's row."""

    index: Index  # type: ignore[assignment]
    parent: int
    position: int
    # Whether a foreign key promises that the row exists.
    is_certain: bool


class _Shape:
    """The columns and relations that a lookup selects."""

    def __init__(self, root: CachedModel, unfiltered: Compiled, also: Sequence[Field]) -> None:
        sql, params, selection = unfiltered
        self.selection = selection
        self.assembly = assembly = Assembly(root, selection, also)
        joins = [self._join(number) for number in range(1, len(selection.parts))]
        self.joins = [join for join in joins if join]
        self.can_follow = len(self.joins) == len(joins)
        self.joined = None
        if joins and assembly.has_whole_rows:
            names = {name: None for each in assembly.models[1:] for name in each.rows.generations}
            others = tuple(name for name in names if name not in root.rows.generations)
            self.joined = Joined(sql, params, assembly.tables, others, assembly.split)

    def _join(self, number: int) -> _Join | None:
        part, models = self.assembly.parts[number], self.assembly.models
        if part.key is None or not part.is_joined_plainly:
            return None
        target: Field = part.key.target_field  # type: ignore[attr-defined]
        near, far = (target, part.key) if part.is_reverse else (part.key, target)
        index, position = models[number].index_on(far), models[part.parent].positions.get(id(near))
        # Under a collation, a row that seems to be missing may just be spelled otherwise.
        if index is None or position is None or (part.is_reverse and not index.key.exact):
            return None
        return _Join(index, part.parent, position, not part.is_reverse)

    def complete(self, reading: ReadThrough, rows: list[Value]) -> list[Value]:
        """Return the query's rows, from those of the queried model."""
        columns = [rows]
        while rows and len(columns) <= len(self.joins):
            # All the joins that come next and whose parents are in hand take one round trip.
            waiting = self.joins[len(columns) - 1 :]
            ready = next((n for n, join in enumerate(waiting) if join.parent >= len(columns)), len(waiting))
            columns += _follow(reading, waiting[:ready], columns)
        return self.assembly.join(columns) if rows else rows


def _follow(reading: ReadThrough, joins: list[_Join], columns: list[list[Value]]) -> list[list[Value]]:
    spellings = []
    for join in joins:
        values = {row[join.position] for row in columns[join.parent]} - {None}
        spelled = {value: key for value in values if (key := join.index.key.spell([value])) is not None}
        if len(spelled) < len(values):
            raise Undecided
        spellings.append(spelled)
    wanted: dict[Index, set[str]] = {}
    for join, spelled in zip(joins, spellings, strict=True):
        wanted.setdefault(join.index, set()).update(spelled.values())
    found = Index.find_many(reading, {index: sorted(keys) for index, keys in wanted.items()})
    followed = []
    for join, spelled in zip(joins, spellings, strict=True):
        rows, nulls = found[join.index], (None,) * len(join.index.cached.fields)
        if join.is_certain and not rows.keys() >= set(spelled.values()):
            raise Contended(Reason.CONCURRENT_WRITE)
        by_value = {value: rows.get(key, nulls) for value, key in spelled.items()}
        followed.append([by_value.get(row[join.position], nulls) for row in columns[join.parent]])
    return followed


class KeyLookup(RowLookup):
    """A lookup by key that also tests, orders or slices its rows, or selects other columns than theirs."""

    def __init__(
        self,
        index: Index,
        keys: list[str],
        shape: _Shape,
        query: SimpleQuery,
        tests: list[Test],
        order: Order,
        result: Callable[[], Result],
    ) -> None:
        """`result` makes a plan of the same query, for when the database has to answer it."""
        super().__init__(index, keys)
        self.selection, self.tables = shape.selection, shape.assembly.tables
        self.may_be_stale = not shape.joins
        self._shape, self._tests, self._order = shape, tests, order
        self._slice = slice(query.start, query.stop)
        if tests or _is_cut(query, keys):
            self.bare_keys = None
        self.is_one_slot = False
        self.key = (shape, _spelled(query.conditions), *order, query.start, query.stop)
        kinds = {each.get_internal_type() for each in fields_in(query.conditions)}
        self.comes_again = "DateTimeField" not in kinds or not any(map(_compares, query.conditions))
        self._result = result

    def assemble(self, reading: ReadThrough) -> Answer:
        try:
            rows = list(self._index.find(reading, self._keys, True, self._shape.joined).values())
            rows = [row for row in rows if all(test(row) for test in self._tests)]
            if len(rows) > 1:
                sort(self.cached, rows, self._order, self._index.positions)
            return Answer(self._shape.complete(reading, rows[self._slice]))
        except Undecided:
            if not self.cached.policy.queries or not self.comes_again:
                raise
        return self._result().assemble(reading)

    def select(self, reason: str) -> list[Value]:
        return self._result().select(reason)


def _is_cut(query: SimpleQuery, keys: list[str]) -> bool:
    return query.start > 0 or (query.stop is not None and query.stop < len(keys))


def _compares(condition: Condition) -> bool:
    if isinstance(condition, Junction):
        return any(map(_compares, condition.parts))
    return condition is not None and condition.operator not in ("in", "isnull")


def _spelled(conditions: Sequence[Condition]) -> Hashable:
    return tuple(
        (_spelled(each.parts), each.is_or, each.negated)
        if isinstance(each, Junction)
        else each and (*(id(column.field) for column in each.columns), each.operator, each.values)
        for each in conditions
    )


_shapes: Memo[_Shape] = Memo(MAX_SHAPES)


def _shape_of(root: CachedModel, select: Select, query: SimpleQuery) -> _Shape:
    also: list[Field] = []
    if query.shape is not None:
        names = [name for name, _ in query.ordering or ()]
        also = [*fields_in(query.conditions), *(each for each in root.fields if each.attname in names)]
    key = (root, query.shape, *map(id, also))
    return _shapes.get(key) or _shapes.put(key, _Shape(root, select.unfiltered(), also))


def _named_keys(cached: CachedModel, query: SimpleQuery) -> tuple[Index, list[str], list[Condition]] | None:
    """Return the key that the query names its rows by, their keys, and its other conditions."""
    for index in (cached.primary, *cached.uniques):
        named = index.key.named_in(
            query.conditions,
            index.positions,
            lambda column: cached.positions.get(id(column.field)),
            index.limit,
        )
        if named is not None:
            keys, used = named
            if not keys or query.start == query.stop:  # only compiling it tells whether it is valid
                return None
            return index, keys, [each for each in query.conditions if not any(each is one for one in used)]
    return None


def lookup_for(root: CachedModel, select: Select) -> Plan | None:
    """Return the plan for a query that names its rows by key, or None for any other."""
    query = select.as_simple()
    if query is None:
        return None
    if any(
        isinstance(each, Comparison) and len(each.values) > root.policy.max_rows for each in query.conditions
    ):
        raise Bypass(Reason.TOO_MANY_VALUES)
    if (named := _named_keys(root, query)) is None:
        return None
    if not select.is_stock:
        return Result(root, select)
    shape = _shape_of(root, select, query)
    cached = shape.assembly.models[0]
    index, keys, rest = named if cached is root else _named_keys(cached, query) or named
    tests = [test for each in rest if (test := test_for(cached, each))]
    if len(tests) < len(rest) or index.cached is not cached:
        return None
    order = order_for(cached, query.ordering, several=len(keys) > 1)
    if order is None or not shape.can_follow:  # as by a name: the database's order is kept like a listing's
        return Result(root, select)
    if query.shape is None and not (tests or _is_cut(query, keys) or (order and len(keys) > 1)):
        return RowLookup(index, keys)
    return KeyLookup(index, keys, shape, query, tests, order, lambda: Result(root, select))
