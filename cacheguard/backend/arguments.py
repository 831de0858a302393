"""A function's arguments as text that is the same in every process, and differs whenever they do."""

import json
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from typing import Any
from uuid import UUID

from django.utils.safestring import SafeString


class UnkeyableArgument(TypeError):
    """An argument has no value that other processes would recognise."""


def _moment(value: datetime | time) -> str:
    return f"{value.isoformat()} {value.tzinfo} {value.fold}"


# By exact type: a subclass may have state of its own.
_SCALARS: dict[type, Callable[[Any], str]] = {
    **dict.fromkeys((type(None), bool, float, str, SafeString, Decimal, UUID, date, timedelta), str),
    int: hex,
    bytes: bytes.hex,
    datetime: _moment,
    time: _moment,
}


def canonical(value: object) -> str:
    """Every part is quoted or bracketed, so that no text can pass for structure."""
    kind = type(value)
    if kind in _SCALARS:
        return kind.__name__ + json.dumps(_SCALARS[kind](value))
    if isinstance(value, Enum):
        return f"{_class_name(kind)}({canonical(value.name or value.value)})"
    if isinstance(value, type):
        return f"class({_class_name(value)})"
    return f"{kind.__name__}[{','.join(_parts(value))}]"


def _parts(value: object) -> list[str]:
    if type(value) is list or type(value) is tuple:
        return [canonical(each) for each in value]
    if type(value) is set or type(value) is frozenset:
        return sorted(canonical(each) for each in value)
    if type(value) is dict:
        return sorted(canonical(each) for each in value.items())
    raise UnkeyableArgument(f"a {type(value).__qualname__} can't be part of a cache key")


def _class_name(kind: type) -> str:
    if "<locals>" in kind.__qualname__:
        raise UnkeyableArgument(f"the class {kind.__qualname__} is local, so its name is not its own")
    return json.dumps(f"{kind.__module__}:{kind.__qualname__}")
