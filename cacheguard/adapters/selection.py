"""What a compiled query selects, and how its rows become values and instances."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from types import SimpleNamespace
from typing import Any, NamedTuple

from django.db import connections
from django.db.models import ForeignKey, Model, QuerySet
from django.db.models.expressions import Col, ColPairs
from django.db.models.query import ModelIterable
from django.db.models.sql import Query
from django.db.models.sql.compiler import SQLCompiler

from cacheguard.adapters.context import is_restricted
from cacheguard.adapters.instances import Maker
from cacheguard.databases.base.connections import thread_connection
from cacheguard.schema.types import Field, ModelClass

Row = Sequence[object]

DEFAULT_FETCH_MODE = getattr(QuerySet(), "_fetch_mode", None)
# Django's own, from before it is patched.
iterate_models = ModelIterable.__iter__


class Part(NamedTuple):
    """The selected columns of the queried model, or of one that `select_related` reaches."""

    model: ModelClass
    # Each selected field, by its position in the query's rows.
    fields: dict[int, Field]
    # The number of the part that it is joined to, and by which field of whose.
    parent: int = 0
    key: Field | None = None
    is_reverse: bool = False

    @property
    def is_joined_plainly(self) -> bool:
        """Whether the join compares a foreign key with its target, and can't drop a row of the query."""
        key = self.key
        return (
            isinstance(key, ForeignKey)
            and not is_restricted(key)
            and (key.null or (key.db_constraint and key.model._meta.managed))  # type: ignore[attr-defined]
        )


class Selection:
    """Stands in for the query's compiler, so that Django's own code can go on from cached rows."""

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

        def add(info: dict[str, Any], parent: int) -> None:
            fields = {position: self._expressions[position].target for position in info["select_fields"]}
            parts.append(Part(info["model"], fields, parent, info.get("field"), info.get("reverse", False)))
            number = len(parts) - 1
            for related in info.get("related_klass_infos", ()):
                add(related, number)

        add(self._state["klass_info"], 0)
        return parts

    def restore(self, compiler: SQLCompiler) -> None:
        """Leave the compiler as executing its query would have."""
        vars(compiler).update(self._state)

    @cached_property
    def _converters(self) -> list[tuple[int, tuple[Any, Any]]]:
        connection = connections[self._alias]
        compiler = connection.ops.compiler("SQLCompiler")(Query(None), connection, self._alias)
        return list(compiler.get_converters(self._expressions).items())

    def _converted(self, rows: Sequence[Row], alias: str) -> Sequence[Row]:
        connection, converted = thread_connection(alias), []
        for row in rows:
            converted.append(values := [*row])
            for position, (converters, expression) in self._converters:
                for converter in converters:
                    values[position] = converter(values[position], expression, connection)
        return converted

    def aggregates(self, rows: Sequence[Row], alias: str) -> dict[str, object]:
        return dict(zip(self._names, self._converted(rows, alias)[0], strict=True))

    @cached_property
    def _makers(self) -> list[Maker]:
        return [Maker(part.model, [each.attname for each in part.fields.values()]) for part in self.parts]

    @cached_property
    def _maker(self) -> Maker | None:
        """None if the rows hold more than one model's columns."""
        return self._makers[0] if len(self.parts[0].fields) == self.width and not self.parts[1:] else None

    @cached_property
    def _state_with_makers(self) -> dict[str, Any]:
        """The compiler's state, with a `Maker` in place of each model that one can stand in for."""
        makers = iter(self._makers)

        def replaced(info: dict[str, Any]) -> dict[str, Any]:
            maker = next(makers)
            related = [replaced(each) for each in info.get("related_klass_infos", ())]
            return {
                **info,
                "model": maker if maker.is_plain else info["model"],
                "related_klass_infos": related,
            }

        return {**self._state, "klass_info": replaced(self._state["klass_info"])}

    def instances(
        self, rows: Sequence[Row], alias: str, queryset: QuerySet[Any] | None = None
    ) -> list[Model]:
        """`queryset` is None for a manager's read that never made one."""
        if not rows:
            return []
        if self._converters:
            rows = self._converted(rows, alias)
        maker = self._maker
        if maker is not None and (queryset is None or adds_nothing(queryset)):
            instances = maker.make(rows, alias)
            if instances is not None:
                return instances
        return list(
            self._iterate(rows, alias, QuerySet(self.parts[0].model) if queryset is None else queryset)
        )

    def _iterate(self, rows: Sequence[Row], alias: str, queryset: Any) -> Iterator[Model]:
        fetch_mode = getattr(queryset, "_fetch_mode", None)
        can_stand_in = fetch_mode is DEFAULT_FETCH_MODE and all(
            each.can_stand_in() for each in self._makers if each.is_plain
        )
        state = self._state_with_makers if can_stand_in else self._state
        compiler = SimpleNamespace(**state, execute_sql=lambda **_: rows, results_iter=iter)
        stand_in = SimpleNamespace(
            db=alias,
            model=queryset.model,
            query=SimpleNamespace(get_compiler=lambda using: compiler),
            _known_related_objects=queryset._known_related_objects,
            _fetch_mode=fetch_mode,
        )
        return iterate_models(ModelIterable(stand_in))  # type: ignore[arg-type]

    def with_related(self, instance: Model) -> list[Model]:
        """Return the instance and those that `select_related` gave it, but none that its caller attached."""
        found: dict[int, Model] = {0: instance}
        for number, part in enumerate(self.parts[1:], 1):
            relation: Any = part.key.remote_field if part.key and part.is_reverse else part.key
            if part.parent in found and (related := relation.get_cached_value(found[part.parent], None)):
                found[number] = related
        return list(found.values())


def adds_nothing(queryset: Any) -> bool:
    """Return whether the queryset leaves its instances as `from_db` makes them."""
    return (
        not queryset._known_related_objects and getattr(queryset, "_fetch_mode", None) is DEFAULT_FETCH_MODE
    )
