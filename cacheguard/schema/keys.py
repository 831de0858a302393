"""How the values of a key's columns are spelled in a slot's name, and which of them a WHERE clause names.

A key is spelled from the values as the database takes or gives them, so `"7"` and `7` agree.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from datetime import UTC, date, datetime
from decimal import Decimal
from itertools import product
from typing import Any
from uuid import UUID

from msgspec import json

from cacheguard.core.slots.seal import public_digest
from cacheguard.schema.conditions import Column, Comparison, Condition
from cacheguard.schema.types import Connection, Field

MAX_KEY_LENGTH = 250
# Django answers for a larger integer by itself, or else the driver raises.
BIGINT = range(-(2**63), 2**63)

_INTEGERS = frozenset(
    size + kind for size in ("", "Small", "Big") for kind in ("AutoField", "IntegerField")
) | {"PositiveIntegerField", "PositiveSmallIntegerField", "PositiveBigIntegerField"}
# How a part of a key becomes a query's parameter. Any other stays text, which every database casts.
_READERS: dict[str, Callable[[str], int | str]] = {
    **dict.fromkeys(_INTEGERS, int),
    "BooleanField": lambda part: bool(int(part)),
}


def innermost(field: Any) -> Field:
    """The field that a foreign key's column takes its type from."""
    while field.is_relation:
        field = field.target_field
    return field  # type: ignore[no-any-return]


def is_integer(field: Field) -> bool:
    return innermost(field).get_internal_type() in _INTEGERS


def integers_of(field: Field, connection: Connection) -> range | None:
    """Return the values that fit an integer field's column, or None for another field."""
    if not is_integer(field):
        return None
    low, high = connection.ops.integer_field_range(innermost(field).get_internal_type())
    return range(low, min(high + 1, BIGINT.stop))


def _spell_integer(value: object) -> str | None:
    return int.__repr__(value) if isinstance(value, int) and BIGINT.start <= value < BIGINT.stop else None


def _spell_other(value: object) -> str | None:
    if isinstance(value, str):
        text = str.__str__(value)
        is_unicode = text.isascii() or text == text.encode(errors="replace").decode()
        return text if is_unicode and "\0" not in text else None  # a driver may refuse the others
    if isinstance(value, datetime) and value.tzinfo:
        return str(value.astimezone(UTC))
    return str(value) if isinstance(value, UUID | date | Decimal) else None


class Key:
    """The columns of a primary key or of a unique constraint."""

    def __init__(self, fields: Sequence[Field]) -> None:
        self.fields = tuple(fields)
        kinds = [innermost(field).get_internal_type() for field in fields]
        self._readers = [_READERS.get(kind, str) for kind in kinds]
        self._spellers = [_spell_integer if kind in _READERS else _spell_other for kind in kinds]
        # Whether values that the database finds equal are spelled alike. Text is not: think of collations.
        self.exact = all(kind in _INTEGERS or kind == "UUIDField" for kind in kinds)
        # Whether reads and writes can be told apart by this key's value.
        self.is_scope = self.exact and len(kinds) == 1
        # Whether it can be shown to anyone. Any other key may be a secret, such as an API token.
        self.is_numeric = all(kind in _READERS for kind in kinds)
        # Whether an int is its own database value.
        self.plain_integer = (
            len(kinds) == 1
            and kinds[0] in _INTEGERS
            and all(type(each).__module__.startswith("django.") for each in (fields[0], innermost(fields[0])))
        )

    def encode_key(self, values: Sequence[object]) -> str | None:
        """None for values that have no spelling."""
        if len(values) == 1:
            key = self._spellers[0](values[0])
        else:
            parts = [spell(value) for spell, value in zip(self._spellers, values, strict=True)]
            key = None if None in parts else json.encode(parts).decode()
        return key if key is None or len(key) <= MAX_KEY_LENGTH else None

    def in_slot(self, key: str) -> str:
        """Return what stands for the key in the name of its row's slot."""
        return key if self.is_numeric else public_digest(key)

    def params(self, key: str) -> list[int | str]:
        parts = [key] if len(self.fields) == 1 else json.decode(key)
        return [read(part) for read, part in zip(self._readers, parts, strict=True)]

    def key_of(self, value: Any, connection: Connection) -> str | None:
        """From a value as a model holds it."""
        parts = value if len(self.fields) > 1 else [value]
        return self.encode_key(
            [
                field.get_db_prep_value(part, connection)
                for field, part in zip(self.fields, parts, strict=True)
            ]
        )

    def named_in(
        self,
        conditions: Sequence[Condition],
        own: Sequence[Hashable],
        identify: Callable[[Column], Hashable],
        limit: int,
    ) -> tuple[list[str], list[Comparison]] | None:
        """Return the keys that the conditions confine these columns to, and the comparisons that do so.

        `own` is what `identify` calls these columns. There is no answer for more than `limit` keys.
        """
        equalities = [each for each in conditions if isinstance(each, Comparison) and each.operator == "in"]
        by_columns = {tuple(map(identify, each.columns)): each for each in equalities}
        whole = by_columns.get(tuple(own))
        used = [whole] if whole else [by_columns[column,] for column in own if (column,) in by_columns]
        if (not whole and len(used) < len(own)) or math.prod(len(each.values) for each in used) > limit:
            return None
        rows = whole.values if whole else [sum(row, ()) for row in product(*(each.values for each in used))]
        keys = dict.fromkeys([self.encode_key(row) for row in rows if None not in row])
        return None if None in keys else ([key for key in keys if key is not None], used)
