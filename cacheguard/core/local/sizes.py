"""What a value costs in memory, and how callers are kept from sharing its mutable parts."""

from copy import deepcopy
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from sys import getsizeof
from uuid import UUID

from cacheguard.core.slots.source import Value

_IMMUTABLE = frozenset(
    {type(None), bool, int, float, str, bytes, memoryview, Decimal, UUID, date, datetime, time, timedelta}
)
_FLAT = _IMMUTABLE - {memoryview}


def is_immutable(value: Value) -> bool:
    return _IMMUTABLE.issuperset(map(type, value))


def unshared(value: Value) -> Value:
    """Return the value, such that nothing a caller does to it reaches another caller."""
    if is_immutable(value):
        return value
    return tuple(part if type(part) in _IMMUTABLE else _copy(part) for part in value)


def _copy(part: object) -> object:
    """As `deepcopy`, but several times as fast for JSON and arrays."""
    if type(part) in _IMMUTABLE:
        return part
    if type(part) is dict:
        return {name: _copy(each) for name, each in part.items()}
    return list(map(_copy, part)) if type(part) is list else deepcopy(part)


def size_of(value: object) -> int:
    """Estimate the bytes of a row, or of a list or tuple of rows."""
    if type(value) is tuple and _FLAT.issuperset(map(type, value)):
        return getsizeof(value) + sum(map(getsizeof, value))
    if isinstance(value, dict):
        return getsizeof(value) + sum(map(size_of, value.items()))
    if isinstance(value, tuple | list):
        return getsizeof(value) + sum(map(size_of, value))
    return value.nbytes if isinstance(value, memoryview) else getsizeof(value)
