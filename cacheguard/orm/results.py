"""Any other query, under `queries=True`. Its slot holds primary keys, or a count.

The slot is stamped with the generations of its tables' membership and of the columns that it filters,
joins or orders by. So no writer has to know of it.
"""

import hashlib
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from django.core.exceptions import EmptyResultSet
from django.db.models.expressions import Col, ColPairs, Ref

from cacheguard.core.errors import Bypass, Contended
from cacheguard.core.local import unshared
from cacheguard.core.reading import Reading
from cacheguard.core.source import Source, Value, Verdict
from cacheguard.orm import codec
from cacheguard.orm.plans import Plan
from cacheguard.orm.queries import columns_in, fingerprint, operand
from cacheguard.orm.routing import policy_of
from cacheguard.orm.rows import CachedModel
from cacheguard.orm.shapes import follows_plainly, shape_of
from cacheguard.orm.tables import Table, registry, table_name

Want = Literal["rows", "count", "exists"]


class _Compiled(NamedTuple):
    sql: str
    params: Sequence[object]
    tables: list[Table]
    source: Source
    ident: str


class Result(Plan):
    def __init__(self, cached: CachedModel, query: Any, want: Want) -> None:
        if want != "rows" and query.is_sliced:
            raise Bypass("unsupported query")
        self.cached = cached
        self.shape = shape_of(cached, query if want == "rows" else None)
        self._query = query
        self._want = want
        self._key = (cached, want, fingerprint(query, ordered=want == "rows"))
        plans = cached.process.plans
        compiled: _Compiled | None = plans.get(self._key)
        if compiled is None:
            compiled = _compile(cached, query, want)
            plans.put(self._key, compiled, size=3000 + 10 * len(repr(compiled[:2])))
        self._compiled = compiled

    def assemble(self, reading: Reading) -> list[Value]:
        compiled, primary = self._compiled, self.cached.primary
        self.cached.database.refuse_known(compiled.tables)
        value = reading.get(compiled.source, [compiled.ident], self._load).get(compiled.ident)
        if value is None:
            raise Bypass("uncacheable value")
        if self._want != "rows":
            return [value]
        idents = list(map(str, value))
        wanted = list(dict.fromkeys(idents))
        found = primary.find(reading, wanted) if wanted else {}
        if len(found) < len(wanted):
            raise Contended("concurrent write")
        rows = [found[ident] for ident in idents]
        return self.shape.assemble(reading, rows if len(rows) == len(wanted) else list(map(unshared, rows)))

    def _load(self, idents: Sequence[str], stamp: Sequence[str]) -> dict[str, Value | Verdict]:
        sql, params, tables, source, ident = self._compiled
        rows = self.cached.execute(sql, params, tables, dict(zip(source.generations, stamp, strict=True)))
        if self._want != "rows":
            return {ident: self._scalar(rows)}
        index = self.cached.primary
        keys = tuple(map(index.ident_in, rows))
        return {ident: Verdict.UNCACHEABLE if len(keys) > index.limit or None in keys else keys}

    def _scalar(self, rows: list[Value]) -> Value:
        return (rows[0][0] if self._want == "count" else bool(rows),)

    def select(self) -> list[Value]:
        sql, params, tables, _, _ = self._compiled
        if self._want != "rows":
            return [self._scalar(self.cached.execute(sql, params, tables, {}))]
        return self._select_whole(self._query, [*tables, *self.shape.tables])

    def key(self) -> Hashable:
        return self.shape, self._key

    def describe(self) -> str:
        return f"{'list' if self._want == 'rows' else self._want} {self._compiled.ident[:8]}"


def _compile(cached: CachedModel, query: Any, want: Want) -> _Compiled:
    keys = query.clone()
    try:
        if want == "rows":
            # Whole rows, or the database would read some index, and give them in another order than usual.
            keys.select_related = False
            keys.clear_deferred_loading()
        else:
            keys.set_values([each.attname for each in cached.model._meta.pk_fields])
            keys.clear_ordering(force=True)
        if want != "count":
            keys.set_limits(high=1 if want == "exists" else cached.primary.limit + 1)
        sql, params = keys.clone().get_compiler(cached.alias).as_sql()
        _, order_by, _ = keys.get_compiler(cached.alias).pre_sql_setup()
    except EmptyResultSet:
        raise Bypass("empty query") from None
    except Exception:
        raise Bypass("invalid query") from None
    if want == "count":
        sql = f"SELECT COUNT(*) FROM ({sql}) subquery"
    read = _columns_read(keys, [term.expression for term, _ in order_by])
    # Not the parameters' own repr(): a driver's wrapper may shorten it, or show only its address.
    spelled = repr((want, sql, operand(params))).encode(errors="backslashreplace")
    tables = list(dict.fromkeys([*cached.tables, *read]))
    return _Compiled(sql, params, tables, _source(cached, read), hashlib.sha256(spelled).hexdigest()[:32])


def _source(cached: CachedModel, read: dict[Table, set[str]]) -> Source:
    """One for each set of generations, so that a slot keeps its place in the local tier."""
    names, found = cached.database.slots, list(cached.rows.generations)
    for table, columns in read.items():
        found += [names.generation(table), names.membership(table), *names.changing(table, columns)]
    generations = tuple(dict.fromkeys(found))
    return cached.result_sources.get(generations) or cached.result_sources.put(
        generations,
        cached.derive(
            names.result_stem(cached.tables[0]),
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
    terms = [term.get_source_expressions()[0] if isinstance(term, Ref) else term for term in ordering]
    if any(type(term) not in (Col, ColPairs) for term in terms):
        raise Bypass("unsupported ordering")
    for column in columns_in([query.where, terms]):
        yield column.alias, column.target


def _served_table(db_table: str) -> Table:
    """A table that only has its writes tracked may be written by code that doesn't track them yet."""
    table = registry().tables.get(table_name(db_table))
    if table is None or table.db_table != db_table:
        raise Bypass("unguarded table")
    if not all(policy_of(owner).serve for owner in table.owners):
        raise Bypass("not serving")
    return table
