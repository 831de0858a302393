"""The slot scripts as Python calls. lua/shared.lua describes a slot."""

import itertools
from collections import deque
from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import Any, Literal, NamedTuple

from msgspec.msgpack import encode

from cacheguard.conf import Policy
from cacheguard.core.client.link import Link
from cacheguard.core.errors import RedisAway
from cacheguard.core.rng import random
from cacheguard.core.slots import scripts
from cacheguard.core.slots.source import Source

# fill: a miss may get the fill token. refresh: a hit may too. peek: nothing does.
Mode = Literal["fill", "refresh", "peek"]

REFRESH_DUE = -1


class State(IntEnum):
    """Why a read returned no value."""

    FILL = 1
    FILLING = 2
    LOCKED = 3
    OVERRUN = 4
    ABSENT = 5
    FULL = 6


REASONS: dict[int, str] = {
    State.LOCKED: "write lock",
    State.OVERRUN: "slow rebuild",
    State.FULL: "redis full",
}


class Revoked(NamedTuple):
    had_rows: set[str]
    # For each slot that other processes hold leases on, the longest, in seconds.
    leased: dict[str, float]
    # The slots that were changed: those asked for, and their copies.
    names: list[str]


def copy_prefix(number: int | str) -> str:
    return f"copy:{number}:"


def _ms(seconds: float) -> int:
    return int(seconds * 1000)


class Slots:
    def __init__(self, link: Link, process: str) -> None:
        self._link = link
        self._process = process
        self._serial = itertools.count(1)
        self._unanswered: deque[tuple[Source, Sequence[str], str]] = deque(maxlen=1000)
        self.channel = f"{link.prefix}to:{process}"

    def new_token(self) -> str:
        return f"{self._process}{next(self._serial):x}"

    def read(
        self,
        source: Source,
        names: Sequence[str],
        kinds: Sequence[str],
        token: str,
        mode: Mode,
        known: str = "",
        copy: int | None = None,
    ) -> list[Any]:
        """`known` is the generations that the caller has already. See lua/read.lua for the rest."""
        holder = self.channel if copy is None else f"#{copy}"
        options = encode((token, holder, mode, known, random(), source.read_options))
        was_closed = not self._link.breaker.is_open
        try:
            return self._link.each(scripts.READ, names, options, kinds)
        except RedisAway:
            if was_closed and mode != "peek":
                self._unanswered.append((source, names, token))
            raise

    def claim(self, name: str, token: str, wait: float) -> State:
        """Ask for the fill token of a slot that holds no value. Its holder is given `wait` seconds."""
        source = Source("", "", Policy(wait=wait), encode=lambda _: b"", decode=lambda _: ())
        return State(self.read(source, [name], ["v"], token, "fill")[0])

    def versions(self, names: Sequence[str]) -> list[bytes]:
        """Return a token for each slot, which stays the same until a writer locks that slot."""
        return self._link.each(scripts.VERSIONS, names, self.new_token())

    def give_up_unanswered(self) -> None:
        """A read that timed out may have run later, and been granted fill tokens that nobody holds."""
        while self._unanswered:
            source, names, token = self._unanswered[0]
            if keys := [name.removeprefix(source.prefix) for name in names if name.startswith(source.prefix)]:
                self.store(source, dict.fromkeys(keys, b""), token, "")
            self._unanswered.popleft()

    def store(
        self, source: Source, payloads: dict[str, bytes], token: str, stamp: str, life: float = 0
    ) -> list[str]:
        """End these fills, and return the keys that were stored. An empty payload stores nothing."""
        policy = source.policy
        cold = policy.cold_expiry
        ttls = (
            (_ms(cold), _ms(cold / 6)) if cold else (_ms(policy.expiry), _ms(policy.expiry_jitter)),
            (_ms(policy.missing_expiry), _ms(policy.missing_jitter)),
        )
        refresh_after = _ms(policy.refresh_after * (1 - random() / 10))
        options = encode((token, source.variant, stamp, refresh_after, _ms(life), ttls))
        names = [source.prefix + key for key in payloads]
        stored = self._link.each(scripts.STORE, names, options, list(payloads.values()))
        return list(itertools.compress(payloads, stored))

    def lock(self, names: Iterable[str], token: str) -> Revoked:
        return self._revoke(scripts.LOCK, names, token)

    def unlock(self, names: Iterable[str], token: str) -> Revoked:
        """With a token that holds no lock, this only drops the slots' values and tells their holders."""
        return self._revoke(scripts.UNLOCK, names, token)

    def _revoke(self, script: scripts.Script, names: Iterable[str], token: str) -> Revoked:
        revoked = Revoked(set(), {}, list(names))
        options = encode((token, self.channel))
        done = 0
        while batch := revoked.names[done : done + 1000]:
            done += len(batch)
            replies = iter(self._link.each(script, batch, options))
            for name, had_row, leased, copies in zip(batch, replies, replies, replies, strict=False):
                if had_row:
                    revoked.had_rows.add(name)
                if leased:
                    revoked.leased[name] = leased / 1000
                if copies:
                    revoked.names.extend(
                        copy_prefix(number) + name for number in copies.decode().split("#")[1:]
                    )
        return revoked

    def still_leased(self, names: Sequence[str]) -> list[str]:
        return list(itertools.compress(names, self._link.each(scripts.LEASES, names, self.channel)))

    def give_back(self, leases: dict[str, str]) -> None:
        """`leases` maps a slot to the token that its lease was granted to."""
        self._link.each(scripts.GIVE_BACK, list(leases), self.channel, list(leases.values()))

    def enrol(
        self, quota: Literal["missing", "results"], names: Sequence[str], limit: int, ttl: float
    ) -> None:
        """Keep the slots of a quota to `limit`, by evicting the oldest."""
        oldest = self._link.run(scripts.ENROL, [f"quota:{quota}"], (limit, _ms(ttl), *names))
        if oldest:
            evicted = [name.decode() for name in oldest]
            self._link.each(scripts.EVICT, evicted, "all" if quota == "results" else "")
