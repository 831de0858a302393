"""The values in a filter that change nothing but a query's parameters, as 5 does in `filter(basket=5)`.

A recipe's query has a `Parameter` in place of each. So one recipe, and one compile, serve for any values.
"""

from __future__ import annotations

import secrets
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any, NamedTuple
from uuid import UUID

from django.db.models import Lookup, lookups
from django.db.models.expressions import Col

from cacheguard.adapters.where import Parameter, Values, operator_of, rhs_of
from cacheguard.schema.keys import innermost, integers_of, is_integer
from cacheguard.schema.types import Connection, Field

# Turns an argument into one of the `Values`, as from "5" to 5. It may raise ValueError.
Conversion = Callable[[Any], object]

# Django takes any value of these types as it is, in a plain comparison with such a field.
_TYPES = {"CharField": str, "SlugField": str, "TextField": str, "UUIDField": UUID, "DateTimeField": datetime}
# Each has 32 digits, so that its text is also a valid integer and a valid UUID.
_FIRST_MARKER = 10**31 + secrets.randbelow(10**31)
_FIRST_MOMENT = datetime(1000, 1, 1, tzinfo=UTC) + timedelta(microseconds=secrets.randbits(53))


class Markers:
    """Finds out where a call's values end up, by giving Django unmistakable ones in their place."""

    def __init__(self, known: int, new: Sequence[object]) -> None:
        """`known` is the number of parameters that the query has already, and `new` is the call's values."""
        self.unused = deque(enumerate(new, known))
        self._indexes: dict[tuple[type, object], tuple[int, Conversion | None]] = {}
        self._missing: set[int] = set()
        self.conversions: dict[int, Conversion] = {}

    def parameter(self, value: object) -> Parameter:
        """Return the parameter of the next value. A subquery's needs no marker, since it has its place."""
        index, expected = self.unused.popleft()
        if value is not expected:
            raise ValueError("The values come in another order than they were collected in.")
        return Parameter(index)

    def marker(self, value: object) -> object:
        """Return the marker of the next value, which has the same type."""
        index, kind = self.parameter(value).index, type(value)
        number = _FIRST_MARKER + index
        marker = {
            int: number,
            str: str(number),
            UUID: UUID(int=number),
            datetime: _FIRST_MOMENT + timedelta(microseconds=index),
        }[kind]
        self._missing.add(index)
        self._indexes[kind, marker] = index, None
        for convert in (int, UUID) if kind is str else ():
            self._indexes[convert, convert(str(number))] = index, convert
        return marker

    def replace_in(self, nodes: Iterable[object]) -> bool:
        """Put parameters in place of the markers. Return whether each was in a plain comparison."""
        for node in nodes:
            if isinstance(node, Lookup) and (kind := _type_compared_by(node)):
                given = node.rhs if type(node.rhs) is list else [node.rhs]
                found = [self._indexes.get((kind, each)) if type(each) is kind else None for each in given]
                if places := [each for each in found if each] if all(found) else []:
                    parameters = [Parameter(index) for index, _ in places]
                    node.rhs = parameters if type(node.rhs) is list else parameters[0]
                    self._missing.difference_update(index for index, _ in places)
                    self.conversions.update((index, convert) for index, convert in places if convert)
        return not (self._missing or self.unused)


def _type_compared_by(lookup: Lookup[object]) -> type | None:
    """Return the type of the values for which the lookup's SQL is always the same, if there is one."""
    is_plain = operator_of(lookup) not in (None, "isnull") or type(lookup) is lookups.Range
    if not is_plain or type(lookup.lhs) is not Col:
        return None
    field = innermost(lookup.lhs.output_field)
    return int if is_integer(field) else _TYPES.get(field.get_internal_type())


def with_values(values: Values, lookup: Lookup[object]) -> None:
    lookup.rhs = rhs_of(lookup, values)


@dataclass(frozen=True)
class _Placeholder:
    """A parameter as it comes out of a compiler."""

    index: int
    field: Field
    # The parameters of the list that it is in, from which Django would drop a value that is there twice.
    listed: tuple[int, ...]


def with_placeholders(lookup: Lookup[object]) -> None:
    """Have the lookup compile to parameters that a `Template` can fill in."""
    vars(lookup)["get_db_prep_lookup"] = partial(_placeholders, innermost(lookup.lhs.output_field))


def _placeholders(field: Field, given: Any, connection: Connection) -> tuple[str, list[_Placeholder]]:
    indexes = (given.index,) if type(given) is Parameter else tuple(each.index for each in given)
    return "%s", [_Placeholder(index, field, indexes) for index in indexes]


class _Blank(NamedTuple):
    position: int
    index: int  # type: ignore[assignment]
    field: Field
    # The integers that fit the column. For any other, Django writes other SQL.
    fitting: range | None


class Template:
    """The parameters of a query that was compiled with placeholders."""

    def __init__(self, params: Sequence[object], connection: Connection) -> None:
        self._params = params
        self._blanks = [
            _Blank(position, each.index, each.field, integers_of(each.field, connection))
            for position, each in enumerate(params)
            if isinstance(each, _Placeholder)
        ]
        self._lists = {each.listed for each in params if isinstance(each, _Placeholder) and each.listed[1:]}

    def params_for(self, values: Values, connection: Connection) -> tuple[object, ...] | None:
        """Return None for values that only Django's compiler can deal with."""
        for listed in self._lists:
            if len({values[index] for index in listed}) < len(listed):
                return None
        params = list(self._params)
        for position, index, field, fitting in self._blanks:
            if fitting is not None and values[index] not in fitting:
                return None
            try:
                params[position] = field.get_db_prep_value(values[index], connection, prepared=True)
            except ValueError:  # as for an aware datetime without USE_TZ
                return None
        return tuple(params)
