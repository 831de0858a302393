"""Reads some fields of rows as the database has them now, and turns a driver's value into a field's."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from django.db.models import Model
from django.db.models.sql import Query

from cacheguard.schema.types import Connection, Field, ModelClass


class CurrentRows:
    def __init__(self, model: ModelClass, alias: str, attnames: tuple[str, ...]) -> None:
        """A name that the model no longer has is left out."""
        meta = model._meta
        self.fields = {each.attname: each for each in meta.concrete_fields if each.attname in attnames}
        self.key_fields: Sequence[Field] = meta.pk_fields
        query = Query(model)
        query.clear_ordering(force=True)
        query.add_immediate_loading([each.name for each in self.fields.values()])
        compiler = query.get_compiler(alias)
        self._sql, self._params = compiler.as_sql()
        self._cols: dict[str, Any] = {col.target.attname: col for col, _, _ in compiler.select}
        self._key_columns = [compiler.compile(self._cols[each.attname])[0] for each in self.key_fields]
        # The attnames of the SELECT's columns, in order.
        self.selected = tuple(self._cols)

    def select(self, instances: Sequence[Model], connection: Connection) -> tuple[str, list[object]]:
        """Return the SELECT of these instances' rows."""
        keys = [
            each.get_db_prep_value(getattr(instance, each.attname), connection)
            for instance in instances
            for each in self.key_fields
        ]
        if len(self._key_columns) == 1:
            where = f"{self._key_columns[0]} IN ({', '.join(['%s'] * len(keys))})"
        else:
            one = " AND ".join(f"{column} = %s" for column in self._key_columns)
            where = " OR ".join([f"({one})"] * len(instances))
        return f"{self._sql} WHERE {where}", [*self._params, *keys]

    def value_of(self, attname: str, value: object, connection: Connection) -> object:
        col = self._cols[attname]
        for converter in connection.ops.get_db_converters(col) + col.get_db_converters(connection):
            value = converter(value, col, connection)
        return value

    def assign(self, instance: Model, attname: str, value: object, connection: Connection) -> None:
        """Set a field from the driver's value, as `refresh_from_db` would."""
        setattr(instance, attname, self.value_of(attname, value, connection))


current_rows = lru_cache(1024)(CurrentRows)
