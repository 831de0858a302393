"""A row as bytes: the driver's values in MessagePack. Whatever is not listed here is not cached."""

from collections.abc import Callable
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from importlib import import_module
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from msgspec import MsgspecError, msgpack

from cacheguard.core.slots.source import CodecError, Value

# Part of every variant. Change it with any change to the bytes.
FORMAT = 1

DECIMAL, DATE, UUID_, DATETIME, TIME, TIMEDELTA, BIG_INTEGER, TUPLE, MEMORYVIEW, RANGE = range(10)

_NATIVE = frozenset({type(None), bool, float, str, bytes})
_RANGE_MODULES = ("psycopg.types.range", "psycopg2._range")


def _zone(zone: tzinfo | None) -> str | float | None:
    if zone is None:
        return None
    if type(zone) is ZoneInfo and zone.key:
        return zone.key
    if type(zone) is timezone:
        return zone.utcoffset(None).total_seconds()
    raise CodecError(f"the codec doesn't know the time zone {zone!r}.")


def _with_zone(kind: type[datetime] | type[time], text: str, zone: str | float | None, fold: int) -> object:
    info = (
        ZoneInfo(zone)
        if isinstance(zone, str)
        else None
        if zone is None
        else timezone(timedelta(seconds=zone))
    )
    return kind.fromisoformat(text).replace(tzinfo=info, fold=fold)


def _parts(code: int, *parts: object) -> msgpack.Ext:
    return msgpack.Ext(code, msgpack.encode([_plain(part) for part in parts]))


def _moment(code: int, value: datetime | time) -> msgpack.Ext:
    return _parts(code, value.replace(tzinfo=None).isoformat(), _zone(value.tzinfo), value.fold)


def _mapping(value: dict[object, object]) -> dict[object, object]:
    if any(type(key) is not str for key in value):
        raise CodecError("the codec only knows dicts whose keys are text.")
    return {key: _plain(part) for key, part in value.items()}


_ENCODERS: dict[type, Callable[[Any], object]] = {
    int: lambda value: value if -(2**63) <= value < 2**64 else msgpack.Ext(BIG_INTEGER, b"%x" % value),
    Decimal: lambda value: msgpack.Ext(DECIMAL, str(value).encode()),
    date: lambda value: msgpack.Ext(DATE, value.isoformat().encode()),
    UUID: lambda value: msgpack.Ext(UUID_, value.bytes),
    datetime: lambda value: value if value.tzinfo is UTC else _moment(DATETIME, value),
    time: lambda value: _moment(TIME, value),
    timedelta: lambda value: _parts(TIMEDELTA, value.days, value.seconds, value.microseconds),
    list: lambda value: [_plain(part) for part in value],
    dict: _mapping,
    tuple: lambda value: _parts(TUPLE, *value),
    memoryview: lambda value: _parts(MEMORYVIEW, value.tobytes(), value.format),
}


def _plain(value: Any) -> object:
    kind = type(value)
    if kind in _NATIVE:
        return value
    if kind in _ENCODERS:
        return _ENCODERS[kind](value)
    if kind.__module__ in _RANGE_MODULES:
        bounds = ("[" if value.lower_inc else "(") + ("]" if value.upper_inc else ")")
        return _parts(RANGE, kind.__module__, kind.__name__, value.lower, value.upper, bounds, value.isempty)
    raise CodecError(f"the codec doesn't know {kind.__module__}.{kind.__qualname__}.")


def _range(module: str, name: str, lower: object, upper: object, bounds: str, empty: bool) -> object:
    if module not in _RANGE_MODULES or not name.endswith("Range"):
        raise CodecError("not a range")
    return getattr(import_module(module), name)(lower, upper, bounds, empty)


_DECODERS: dict[int, Callable[[Any], object]] = {
    DECIMAL: lambda data: Decimal(str(data, "ascii")),
    DATE: lambda data: date.fromisoformat(str(data, "ascii")),
    UUID_: lambda data: UUID(bytes=bytes(data)),
    DATETIME: lambda data: _with_zone(datetime, *_decode(data)),
    TIME: lambda data: _with_zone(time, *_decode(data)),
    TIMEDELTA: lambda data: timedelta(*_decode(data)),
    BIG_INTEGER: lambda data: int(bytes(data), 16),
    TUPLE: lambda data: tuple(_decode(data)),
    MEMORYVIEW: lambda data: memoryview((parts := _decode(data))[0]).cast(parts[1]),
    RANGE: lambda data: _range(*_decode(data)),
}
_decode: Callable[[bytes], tuple[Any, ...]] = msgpack.Decoder(
    tuple, ext_hook=lambda code, data: _DECODERS[code](data)
).decode


def encode(value: Value) -> bytes:
    try:
        return msgpack.encode([_plain(part) for part in value])
    except UnicodeError as error:
        raise CodecError("its text is not valid Unicode.") from error


def decoder(length: int | None) -> Callable[[bytes], Value]:
    """A decoder for values of this length, or of any."""

    def decode(payload: bytes) -> Value:
        try:
            value = _decode(payload)
        except (
            MsgspecError,
            ValueError,
            TypeError,
            LookupError,
            ArithmeticError,
            AttributeError,
            ImportError,
        ) as error:
            raise CodecError from error
        if length is not None and len(value) != length:
            raise CodecError
        return value

    return decode
