"""A query that only the database can evaluate. Its slot holds primary keys, or a count.

The slot is stamped with the generations of its tables' membership and of the columns that it filters,
joins or orders by. So no writer has to know of it.

A writer that is cut off from Redis can change a row a moment before those generations. So the keys come
with a digest of the values that the rows were chosen by, and rows that have other values are not returned.
"""

import hashlib
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from django.core.exceptions import EmptyResultSet
from django.db.models.expressions import Col, ColPairs, Ref
from msgspec import msgpack

from cacheguard.core.errors import Bypass, Contended
from cacheguard.core.local.tier import unshared
from cacheguard.core.read.read_through import ReadThrough
from cacheguard.core.slots.source import Source, Value, Verdict
from cacheguard.orm.dependencies import ReadSet, TableRead
from cacheguard.orm.internals.select import columns_in, fingerprint, operand
from cacheguard.orm.reads.plans import Plan
from cacheguard.orm.reads.routing import policy_of
from cacheguard.orm.reads.rows import CachedModel
from cacheguard.orm.reads.shapes import Shape, follows_plainly, shape_of
from cacheguard.orm.schema import codec
from cacheguard.orm.schema.tables import Table, registry, table_name

Want = Literal["rows", "count", "exists"]


class _Compiled(NamedTuple):
    sql: str
    params: Sequence[object]
    tables: list[Table]
    source: Source
    key: str
    # The positions of the selected columns that the query filters or orders by.
    tested: list[int]


class Result(Plan):
    def __init__(self, cached: CachedModel, query: Any, want: Want) -> None:
        if want != "rows" and query.is_sliced and query.distinct:
            raise Bypass("unsupported query")
        self.cached = cached
        self.shape = shape_of(cached, query if want == "rows" else None)
        self._query = query
        self._want = want
        self._key = (self.shape, want, fingerprint(query, ordered=want == "rows" or query.is_sliced))
        plans = cached.plans
        compiled: _Compiled | None = plans.get(self._key)
        if compiled is None:
            compiled = _compile(cached, self.shape, query, want)
            plans.put(self._key, compiled, size=3000 + 10 * len(repr(compiled[:2])))
        self._compiled = compiled

    def assemble(self, reading: ReadThrough) -> list[Value]:
        compiled = self._compiled
        self.cached.database.refuse_known(compiled.tables)
        value = reading.get(compiled.source, [compiled.key], self._load).get(compiled.key)
        if value is None:
            raise Bypass("uncacheable value")
        if self._want != "rows":
            return [value]
        rows = self.shape.assemble(reading, self._rows(reading, list(map(str, value[1:]))))
        if value[:1] != (self._digest(rows),):
            raise Contended("concurrent write")
        return rows

    def _rows(self, reading: ReadThrough, keys: list[str]) -> list[Value]:
        wanted = list(dict.fromkeys(keys))
        found = self.cached.primary.find(reading, wanted) if wanted else {}
        if len(found) < len(wanted):
            raise Contended("concurrent write")
        rows = [found[key] for key in keys]
        return rows if len(rows) == len(wanted) else list(map(unshared, rows))

    def _digest(self, rows: list[Value]) -> bytes:
        values = [row[position] for position in self._compiled.tested for row in rows]
        return hashlib.blake2b(msgpack.encode(values, enc_hook=str), digest_size=8).digest()

    def _load(self, row_keys: Sequence[str], stamp: Sequence[str]) -> dict[str, Value | Verdict]:
        sql, params, tables, source, key, _ = self._compiled
        rows = self.cached.execute(sql, params, tables, dict(zip(source.generations, stamp, strict=True)))
        if self._want != "rows":
            return {key: self._scalar(rows)}
        index, positions = self.cached.primary, self.shape.key_positions
        keys = [index.key.spell([row[position] for position in positions]) for row in rows]
        if len(keys) > index.limit or None in keys:
            return {key: Verdict.UNCACHEABLE}
        return {key: (self._digest(rows), *keys)}

    def _scalar(self, rows: list[Value]) -> Value:
        return (rows[0][0] if self._want == "count" else bool(rows),)

    def select(self) -> list[Value]:
        sql, params, tables = self._compiled[:3]
        if self._want != "rows":
            return [self._scalar(self.cached.execute(sql, params, tables, {}))]
        return self._select_whole(self._query, tables)

    def key(self) -> Hashable:
        return self._key

    def describe(self) -> str:
        return f"{'list' if self._want == 'rows' else self._want} {self._compiled.key[:8]}"


def _compile(cached: CachedModel, shape: Shape, query: Any, want: Want) -> _Compiled:
    try:
        asked = _query_for(cached, query, want)
        sql, params = asked.clone().get_compiler(cached.alias).as_sql()
        tested = _positions_tested(cached, asked.clone()) if want == "rows" else []
        asked.select_related = False  # those joins choose no rows
        read = _columns_read(asked, _ordering(asked.get_compiler(cached.alias)))
    except EmptyResultSet:
        raise Bypass("empty query") from None
    except Bypass:
        raise
    except Exception:
        raise Bypass("invalid query") from None
    if want == "count":
        sql = f"SELECT COUNT(*) FROM ({sql}) subquery"
    # Not the parameters' own repr(): a driver's wrapper may shorten it, or show only its address.
    spelled = repr((want, sql, operand(params))).encode(errors="backslashreplace")
    tables = list(dict.fromkeys([*shape.tables, *read]))
    key = hashlib.sha256(spelled).hexdigest()[:32]
    return _Compiled(sql, params, tables, _source(cached, read), key, tested)


def _query_for(cached: CachedModel, query: Any, want: Want) -> Any:
    if want == "exists":
        return query.exists()
    asked = query.clone()
    if want == "count":
        asked.set_values([each.attname for each in cached.model._meta.pk_fields])
        asked.clear_ordering()  # a slice keeps it, as in Django: its joins can add rows
    else:
        # Not the keys alone: the database would read them from an index, in another order than usual.
        asked.set_limits(high=cached.primary.limit + 1)
    return asked


def _ordering(compiler: Any) -> list[Any]:
    """The columns that a query is ordered by. This adds their joins to the query."""
    terms = [term.expression for term, _ in compiler.pre_sql_setup()[1]]
    terms = [term.get_source_expressions()[0] if isinstance(term, Ref) else term for term in terms]
    if any(type(term) not in (Col, ColPairs) for term in terms):
        raise Bypass("unsupported ordering")
    return terms


def _positions_tested(cached: CachedModel, query: Any) -> list[int]:
    compiler = query.get_compiler(cached.alias)
    tested = {(each.alias, each.target.column) for each in columns_in([query.where, _ordering(compiler)])}
    return [
        at for at, (each, _, _) in enumerate(compiler.select) if (each.alias, each.target.column) in tested
    ]


def _source(cached: CachedModel, read: dict[Table, set[str]]) -> Source:
    """One for each set of generations, so that a slot keeps its place in the local tier."""
    names = cached.database.slots
    read_set = ReadSet(tuple(TableRead(table, frozenset(columns)) for table, columns in read.items()))
    generations = tuple(dict.fromkeys([*cached.rows.generations, *names.read_by(read_set)]))
    return cached.result_sources.get(generations) or cached.result_sources.put(
        generations,
        cached.derive(
            names.result_prefix(cached.tables[0]),
            decode=codec.decoder(None),
            generations=generations,
            absence=(),
            is_result=True,
        ),
    )


def _columns_read(query: Any, ordering: list[Any]) -> dict[Table, set[str]]:
    joins = {alias: join for alias, join in query.alias_map.items() if query.alias_refcount[alias]}
    tables = {alias: _served_table(join.table_name) for alias, join in joins.items()}
    read: dict[Table, set[str]] = defaultdict(set, {table: set() for table in tables.values()})
    for alias, field in _fields_read(query, joins, ordering):
        table = tables[alias]
        read[table] |= table.columns if field.generated else {field.column}
    return read


def _fields_read(query: Any, joins: dict[str, Any], ordering: list[Any]) -> Iterator[tuple[str, Any]]:
    for alias, join in joins.items():
        if join.parent_alias:
            if not follows_plainly(getattr(join.join_field, "field", join.join_field)):
                raise Bypass("unsupported query")
            for parent_field, field in join.join_fields:
                yield from ((join.parent_alias, parent_field), (alias, field))
    for column in columns_in([query.where, ordering]):
        yield column.alias, column.target


def _served_table(db_table: str) -> Table:
    """A table that only has its writes tracked may be written by code that doesn't track them yet."""
    table = registry().tables.get(table_name(db_table))
    if table is None or table.db_table != db_table:
        raise Bypass("unguarded table")
    if not all(policy_of(owner).serve for owner in table.owners):
        raise Bypass("not serving")
    return table
