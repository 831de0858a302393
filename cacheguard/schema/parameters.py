"""A query's parameters, which may be the driver's own wrappers, as plain values."""

import re
from collections.abc import Callable, Sequence
from ipaddress import IPv4Address, IPv6Address

from cacheguard.core.errors import Bypass, CodecError
from cacheguard.reasons import Reason
from cacheguard.schema import codec

# Where a time is wanted, databases take these words to mean the current one.
_RELATIVE_TIME = re.compile(r"[\s\d:]*(now|today|tomorrow|yesterday)\b", re.IGNORECASE)


def _plain(param: object) -> object:
    """Return a value that the driver would send to the same effect."""
    kind = type(param)
    if isinstance(param, str):  # also choices and safe strings
        return str.__str__(param)
    if isinstance(param, int) and kind is not bool:  # also choices and the driver's sized integers
        return int.__add__(param, 0)
    if isinstance(param, list | tuple) and kind in (list, tuple):
        return kind(map(_plain, param))
    if isinstance(param, memoryview | bytearray):
        return bytes(param)
    if isinstance(param, IPv4Address | IPv6Address):
        return str(param)
    if kind.__name__ in ("Binary", "Json", "Jsonb") and kind.__module__.startswith(("psycopg", "django.")):
        wrapped = getattr(param, "adapted" if hasattr(param, "adapted") else "obj")
        dumps: Callable[[object], str] | None = getattr(param, "dumps", None)
        return _plain(dumps(wrapped) if dumps else wrapped) if dumps or kind.__name__ == "Binary" else param
    return param


def pack_parameters(params: Sequence[object]) -> bytes:
    return codec.encode(tuple(map(_plain, params)))


def unpack_parameters(packed: bytes) -> Sequence[object]:
    return codec.decoder(None)(packed)


def encode_parameters(params: Sequence[object]) -> bytes:
    """Return bytes that are equal, in every process, only for parameters that the database is sent alike."""
    for param in params:
        if isinstance(param, str) and (word := _RELATIVE_TIME.match(param)):
            raise Bypass(Reason.UNKNOWN, f'The text "{word[1].lower()}"')
    try:
        return pack_parameters(params) + " ".join([type(param).__name__ for param in params]).encode()
    except (CodecError, TypeError, ValueError):
        raise Bypass(Reason.UNSUPPORTED_VALUE) from None
