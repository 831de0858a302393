"""What the core is told about the values that it keeps."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum

from msgspec import Raw, msgpack

from cacheguard.conf import Policy
from cacheguard.core.errors import CodecError as CodecError  # noqa: PLC0414
from cacheguard.core.slots.seal import Seal, project_seal

Value = tuple[object, ...]

SENTINEL = b"<>"
UNCACHEABLE = b"!"

# A value of a table without triggers is served at most this long past its logical expiry.
GRACE = 5.0


class Verdict(Enum):
    """What a loader may say of a key, in place of a value."""

    UNSURE = "not found this time, but that can't be stored"
    UNCACHEABLE = "only the database can answer"


# Takes keys, and the value of each generation that was read for them. A key left out does not exist.
Loader = Callable[[Sequence[str], Mapping[str, str]], Mapping[str, Value | Verdict]]


@dataclass(frozen=True, eq=False, slots=True)
class Source:
    """A family of slots, one for each key, that are read under one variant and one policy."""

    prefix: str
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
    # Whether the values are results, which have a quota of their own and are never written.
    is_result: bool = False
    # What stands for a key in its slot's name, after the prefix. A key that may be secret has a digest.
    in_slot: Callable[[str], str] = str
    seal: Seal = field(default_factory=project_seal)
    copies: dict[int, "Source"] = field(default_factory=dict, init=False)
    # The policy as lua/values.lua describes it, ready packed.
    options: Raw = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "options", _pack(self.variant, self.policy, self.is_result))

    def slot(self, key: str) -> str:
        """Return the name of a key's slot."""
        return self.prefix + self.in_slot(key)

    def by_suffix(self) -> "Source":
        """Return the same slots, keyed by what follows the prefix in their names, as a scan finds them."""
        return replace(self, in_slot=str)

    def pack(self, key: str, value: Value) -> bytes:
        """Return the value as it is stored in this key's slot, or raise `CodecError`."""
        return self.seal.encrypt(self.encode(value), self.variant + self.slot(key))

    def unpack(self, key: str, payload: bytes) -> Value:
        """Return the value that `pack` stored in this key's slot, or raise `CodecError`."""
        return self.decode(self.seal.decrypt(payload, self.variant + self.slot(key)))

    def sentinel(self, key: str, stamp: str) -> bytes:
        """Return the marker of a missing row. If the slot's name hides the key, the marker has it, sealed."""
        tail = "" if self.in_slot(key) == key else f"\n{self.seal.conceal(key)}"
        return SENTINEL + (stamp + tail).encode()


def _pack(variant: str, policy: Policy, is_result: bool) -> Raw:
    expiries = (policy.expiry, policy.expiry_jitter, policy.missing_expiry, policy.missing_jitter)
    grace, missing_refresh_after = 0.0, policy.refresh_after
    if not policy.triggers:  # then only a reload shows what was written from outside
        grace, missing_refresh_after = GRACE, min(policy.refresh_after, policy.missing_expiry)
    options = (
        variant,
        *map(milliseconds, (*expiries, policy.cold_expiry or 0)),
        policy.hot_after,
        policy.local_after,
        *map(milliseconds, (policy.wait, grace, policy.refresh_after, missing_refresh_after)),
        is_result,
    )
    return Raw(msgpack.encode(options))


def milliseconds(seconds: float) -> int:
    return int(seconds * 1000)
