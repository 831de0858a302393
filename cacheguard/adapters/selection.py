"""What a compiled query selects, and how its rows become values and instances."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

from django.db import connections
from django.db.models import Model
from django.db.models.expressions import Col, ColPairs
from django.db.models.sql import Query
from django.db.models.sql.compiler import SQLCompiler

from cacheguard.adapters.instances import Maker
from cacheguard.databases.base.connections import thread_connection
from cacheguard.schema.stock import is_djangos
from cacheguard.schema.types import Field, ModelClass

Row = Sequence[object]


class Part(NamedTuple):
    """The selected columns of the queried model, or of one that `select_related` reaches."""

    model: ModelClass
    # Each selected field, by its position in the query's rows.
    fields: dict[int, Field]
    # The number of the part that it is joined to, and how its instance is found on that part's.
    parent: int
    find: Callable[[Model], Model | None]


class Selection:
    """What compiling a query leaves in its compiler, so that Django's own code can go on from cached rows."""

    def __init__(self, compiler: SQLCompiler) -> None:
        self._alias: str = compiler.using  # type: ignore[assignment]
        self._names = list(compiler.query.annotation_select)
        self._state: dict[str, Any] = {
            name: getattr(compiler, name)
            for name in ("select", "klass_info", "annotation_col_map", "col_count")
        }
        # An aggregate over a subquery has no list of its own.
        selected = compiler.select or [(each,) for each in compiler.query.annotation_select.values()]
        self._expressions = [each[0] for each in selected][: compiler.col_count]
        self.has_composite_values = any(isinstance(each, ColPairs) for each in self._expressions)
        self._converters: dict[int, tuple[Any, Any]] | None = None
        self.width: int = sum(len(each) if isinstance(each, ColPairs) else 1 for each in self._expressions)

    def is_like(self, other: "Selection") -> bool:
        """Return whether one can stand for the other, given that their queries have the same SQL."""
        return len(self._expressions) == len(other._expressions) and all(
            type(ours) is type(theirs) is Col and ours.target is theirs.target and ours.field is theirs.field
            for ours, theirs in zip(self._expressions, other._expressions, strict=True)
        )

    @cached_property
    def parts(self) -> list[Part]:
        """For a query that gives instances. The first is the queried model's."""
        parts: list[Part] = []
        self._add_parts(parts, self._state["klass_info"], 0)
        return parts

    def _add_parts(self, parts: list[Part], info: dict[str, Any], parent: int) -> None:
        fields = {position: self._expressions[position].target for position in info["select_fields"]}
        number = len(parts)
        parts.append(Part(info["model"], fields, parent, partial(_related_instance, info)))
        for related in info.get("related_klass_infos", ()):
            self._add_parts(parts, related, number)

    def restore(self, compiler: SQLCompiler, with_makers: bool = False) -> None:
        """Leave the compiler as executing its query would have, perhaps with a `Maker` for each model."""
        state = vars(compiler)
        state.update(self._state)
        state["get_converters"] = self._get_converters
        if not self.has_composite_values:
            state["has_composite_fields"] = _never
        if with_makers and all(map(Maker.can_stand_in, self.makers)):
            state["klass_info"] = self._klass_info_with_makers

    @cached_property
    def makers(self) -> list[Maker]:
        return [Maker(part.model, [each.attname for each in part.fields.values()]) for part in self.parts]

    @cached_property
    def _klass_info_with_makers(self) -> dict[str, Any]:
        return _with_makers(self._state["klass_info"], iter(self.makers))

    def _get_converters(self, _expressions: object = None) -> dict[int, tuple[Any, Any]]:
        """Django would ask every column for them again, which takes longer than a hit does."""
        if (converters := self._converters) is None:
            connection = connections[self._alias]
            compiler = connection.ops.compiler("SQLCompiler")(Query(None), connection, self._alias)
            converters = dict(compiler.get_converters(self._expressions))
            fields = [each.output_field for each in self._expressions]
            if all(is_djangos(each, "get_db_converters") for each in (*fields, *self._expressions)):
                self._converters = converters = {
                    position: (list(map(_late_bound, functions)), expression)
                    for position, (functions, expression) in converters.items()
                }
        return converters

    def converted(self, rows: Sequence[Row], alias: str) -> Sequence[Row]:
        """Return the driver's rows as the model's fields hold them."""
        if not (by_position := self._get_converters()):
            return rows
        connection, converted = thread_connection(alias), []
        for row in rows:
            converted.append(values := [*row])
            for position, (converters, expression) in by_position.items():
                for converter in converters:
                    values[position] = converter(values[position], expression, connection)
        return converted

    def aggregates(self, rows: Sequence[Row], alias: str) -> dict[str, object]:
        return dict(zip(self._names, self.converted(rows, alias)[0], strict=True))

    @cached_property
    def attnames(self) -> list[str]:
        """Those of the queried model's columns."""
        return [each.attname for each in self.parts[0].fields.values()]

    def instances(self, rows: Sequence[Row], alias: str, fetch_mode: object) -> list[Model]:
        """Do as Django's loop over rows does, for a query that selects no relation."""
        if not rows:
            return []
        maker, attnames, instances = self.makers[0], self.attnames, []
        from_db = maker.from_db if maker.can_stand_in() else maker.by_django
        is_whole = len(attnames) == self.width
        for row in rows if self._converters == {} else self.converted(rows, alias):
            if is_whole:
                instances.append(from_db(alias, attnames, row, fetch_mode))
                continue
            start = min(self.parts[0].fields)
            instances.append(
                instance := from_db(alias, attnames, row[start : start + len(attnames)], fetch_mode)
            )
            for name, position in self._state["annotation_col_map"].items():
                setattr(instance, name, row[position])
        return instances

    def parts_of(self, instance: Model) -> Iterator[tuple[int, Model]]:
        """Yield the instance and those that `select_related` gave it, each with the number of its part."""
        found: dict[int, Model] = {0: instance}
        for number, part in enumerate(self.parts[1:], 1):
            if part.parent in found and (related := part.find(found[part.parent])) is not None:
                found[number] = related
        return iter(found.items())


def _with_makers(info: dict[str, Any], makers: Iterator[Maker]) -> dict[str, Any]:
    maker = next(makers)
    related = [_with_makers(each, makers) for each in info.get("related_klass_infos", ())]
    return {**info, "model": maker, "related_klass_infos": related}


def _late_bound(converter: Any) -> Any:
    """A field's `from_db_value` is looked up at each use, so that a later patch of it is called."""
    if getattr(converter, "__name__", "") != "from_db_value" or not hasattr(converter, "__self__"):
        return converter
    field = converter.__self__
    return lambda *arguments: field.from_db_value(*arguments)  # noqa: PLW0108


def _never(_: object) -> bool:
    return False


def _related_instance(info: dict[str, Any], parent: Model) -> Model | None:
    setter, key = info["remote_setter"], info["field"]
    if isinstance(setter, partial):  # that of a FilteredRelation, which sets an attribute of its name
        return vars(parent).get(setter.args[0])
    related: Model | None = (key.remote_field if info["reverse"] else key).get_cached_value(parent, None)
    return related
