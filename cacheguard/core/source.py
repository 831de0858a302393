"""What the core is told about the values that it keeps."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum

from cacheguard.conf import Policy

Value = tuple[object, ...]

SENTINEL = b"<>"
UNCACHEABLE = b"!"


class Verdict(Enum):
    """What a loader may say of an ident, in place of a value."""

    UNSURE = "not found this time, but that can't be stored"
    UNCACHEABLE = "only the database can answer"


# Takes idents, and the values of the source's generations. An ident left out does not exist.
Loader = Callable[[Sequence[str], Sequence[str]], Mapping[str, Value | Verdict]]


class CodecError(ValueError):
    """A value that can't be encoded, or bytes that don't decode."""


@dataclass(frozen=True, eq=False, slots=True)
class Source:
    """A family of slots, named `stem + ident`, that are read under one variant and one policy."""

    stem: str
    variant: str
    policy: Policy
    encode: Callable[[Value], bytes]
    decode: Callable[[bytes], Value]
    # A value is good while all of these generations are those that were read before it was loaded.
    generations: tuple[str, ...] = ()
    # A sentinel depends on these too, where a writer can't name the sentinel's own slot.
    absence: tuple[str, ...] = ()
    label: str = ""
    # The name under which the fleet counts reads. Empty: not counted.
    fleet_name: str = ""
    # Whether a thread other than the caller's can run the loader.
    background: bool = True
    # Whether values count against the quota of results.
    is_result: bool = False
    copies: dict[int, "Source"] = field(default_factory=dict, init=False)
