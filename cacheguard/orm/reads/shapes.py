"""What a query selects: how its rows are put together from slots, and how they become instances."""

from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

from django.db import connections
from django.db.models import ForeignKey, QuerySet
from django.db.models.query import ModelIterable
from django.db.models.sql import Query

from cacheguard.core.errors import Bypass, Contended
from cacheguard.core.local.tier import unshared
from cacheguard.core.read.read_through import ReadThrough
from cacheguard.core.slots.source import Value
from cacheguard.orm.internals.instances import Maker
from cacheguard.orm.reads.routing import cached_model
from cacheguard.orm.reads.rows import CachedModel, Index

MAX_SHAPES = 200
# Refusals that are about one caller, and not about the shape.
_PASSING = ("async context", "broken transaction")
DEFAULT_FETCH_MODE = getattr(QuerySet(), "_fetch_mode", None)


class _Joined(NamedTuple):
    """A model that select_related() reaches: `index` finds the value at `position` of the part `parent`."""

    cached: CachedModel
    index: Index  # type: ignore[assignment]
    parent: int
    position: int
    # Whether a foreign key promises that the row exists.
    is_certain: bool


class Shape:
    """Stands in for the query's compiler, so that Django's own code builds the instances."""

    def __init__(self, cached: CachedModel, query: Any) -> None:
        self._cached = cached
        compiler = query.get_compiler(cached.alias)
        try:
            compiler.setup_query()
        except Exception:
            raise Bypass("invalid query") from None
        self.select, self.klass_info = compiler.select, compiler.klass_info
        self._converters = list(compiler.get_converters([column for column, _, _ in self.select]).items())
        self.maker = Maker(cached.model, [column.target.attname for column, _, _ in self.select])
        self.joined: list[_Joined] = []
        # For each selected column: its part (0 is the queried model), and its position in that part's row.
        places: dict[int, tuple[int, int]] = {}
        self._place(cached, self.klass_info, 0, places)
        self._columns = [places[index] for index in range(len(self.select))]
        self.tables = list(
            {
                table: None
                for part in (cached, *(each.cached for each in self.joined))
                for table in part.tables
            }
        )
        # Whether the parts' rows, end to end, are the query's rows.
        parts = [cached, *(each.cached for each in self.joined)]
        self._is_whole = self._columns == [
            (at, n) for at, part in enumerate(parts) for n in range(len(part.fields))
        ]

    def _place(self, cached: CachedModel, info: Any, part: int, places: dict[int, tuple[int, int]]) -> None:
        positions = {id(field): position for position, field in enumerate(cached.fields)}
        cached.is_read_in_part |= len(info["select_fields"]) < len(positions)
        for index in info["select_fields"]:
            if index not in places:  # a multi-table child borrows its parent's columns
                places[index] = (part, positions[id(self.select[index][0].target)])
        for related in info.get("related_klass_infos", ()):
            self.joined.append(_join(cached, part, related))
            self._place(self.joined[-1].cached, related, len(self.joined), places)

    @property
    def key_positions(self) -> list[int]:
        """Where the query's rows hold the queried model's primary key."""
        return [self._columns.index((0, position)) for position in self._cached.primary.positions]

    def assemble(self, reading: ReadThrough, rows: list[Value]) -> list[Value]:
        """The query's rows, from those of the queried model."""
        if not rows or (self._is_whole and not self.joined):
            return rows
        parts = [rows]
        for joined in self.joined:
            parts.append(_follow(reading, joined, [row[joined.position] for row in parts[joined.parent]]))
        if self._is_whole:
            return [sum(each, ()) for each in zip(*parts, strict=True)]
        return [
            tuple(each[part][position] for part, position in self._columns)
            for each in zip(*parts, strict=True)
        ]

    def instances(self, rows: Sequence[Value], alias: str, queryset: Any = None) -> list[Any]:
        """`queryset` is None for a read that never built one."""
        converted = self._converted(rows, connections[alias]) if self._converters else rows
        if not self.joined and self.maker.is_stock and (queryset is None or adds_nothing(queryset)):
            return self.maker.make(converted, alias)
        return self._by_django(
            converted, alias, QuerySet(self._cached.model) if queryset is None else queryset
        )

    def _by_django(self, converted: Sequence[Sequence[object]], alias: str, queryset: Any) -> list[Any]:
        compiler = SimpleNamespace(
            select=self.select,
            klass_info=self.klass_info,
            annotation_col_map={},
            execute_sql=lambda **_: converted,
            results_iter=iter,
        )
        stand_in = SimpleNamespace(
            db=alias,
            model=queryset.model,
            query=SimpleNamespace(get_compiler=lambda using: compiler),
            _known_related_objects=queryset._known_related_objects,
            _fetch_mode=getattr(queryset, "_fetch_mode", None),
        )
        built: Iterator[Any] = iter(ModelIterable(stand_in))  # type: ignore[arg-type]
        return list(built)

    def _converted(self, rows: Sequence[Value], connection: object) -> list[list[object]]:
        converted = list(map(list, rows))
        for values in converted:
            for position, (converters, expression) in self._converters:
                for converter in converters:
                    values[position] = converter(values[position], expression, connection)
        return converted


def adds_nothing(queryset: Any) -> bool:
    """Whether the queryset leaves its instances as `from_db` makes them."""
    return (
        not queryset._known_related_objects and getattr(queryset, "_fetch_mode", None) is DEFAULT_FETCH_MODE
    )


def follows_plainly(field: Any) -> bool:
    """Whether a join along this field compares one column with another, and nothing else."""
    return (
        isinstance(field, ForeignKey)
        and type(field).get_extra_restriction is ForeignKey.get_extra_restriction
    )


def _join(cached: CachedModel, part: int, related: Any) -> _Joined:
    field, is_forward = related["field"], not related["reverse"]
    # An inner join drops a row whose key leads nowhere, and so shifts a slice.
    if follows_plainly(field) and (field.null or (field.db_constraint and field.model._meta.managed)):
        other = cached_model(cached.process, related["model"], cached.alias)
        near, far = (field, field.target_field) if is_forward else (field.target_field, field)
        index = other.index_on(far) if id(near) in cached.positions and id(far) in other.positions else None
        # Under a collation, a row that seems to be missing may just be spelled otherwise.
        if index is not None and (is_forward or index.key.exact):
            return _Joined(other, index, part, cached.positions[id(near)], is_forward)
    raise Bypass("unsupported select_related")


def _follow(reading: ReadThrough, joined: _Joined, keys: list[object]) -> list[Value]:
    cached, index = joined.cached, joined.index
    row_keys = {key: index.key.spell([key]) for key in keys if key is not None}
    wanted = list(dict.fromkeys(row_key for row_key in row_keys.values() if row_key is not None))
    if len(wanted) < len(row_keys):
        raise Bypass("unsupported key")
    cached.database.refuse_known(cached.tables)
    found = index.find(reading, wanted) if wanted else {}
    if joined.is_certain and len(found) < len(wanted):
        raise Contended("concurrent write")
    nulls = (None,) * len(cached.fields)
    rows: dict[object, Value] = {
        key: found.get(row_key, nulls) for key, row_key in zip(row_keys, wanted, strict=True)
    }
    return [unshared(rows.get(key, nulls)) for key in keys]


def shape_of(cached: CachedModel, query: Any = None) -> Shape:
    key: object = None
    if query is not None and (query.select_related or query.deferred_loading[0]):
        names, defer = query.deferred_loading
        key = (repr(query.select_related), query.max_depth, frozenset(names), defer)
    shape: Shape | str | None = cached.shapes.get(key)
    if shape is None:
        if len(cached.shapes) >= MAX_SHAPES:
            cached.shapes.clear()
        shape = cached.shapes[key] = (
            _shape_or_refusal(cached, query) if key else Shape(cached, Query(cached.model))
        )
    if isinstance(shape, str):
        raise Bypass(shape)
    return shape


def _shape_or_refusal(cached: CachedModel, query: Any) -> Shape | str:
    bare = Query(cached.model)
    bare.select_related, bare.max_depth = query.select_related, query.max_depth
    bare.deferred_loading = query.deferred_loading
    try:
        return Shape(cached, bare)
    except Bypass as bypass:
        if bypass.reason in _PASSING:
            raise
        return bypass.reason
