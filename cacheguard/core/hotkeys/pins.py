"""Pinned rows, by hand or by heat. One process at a time refreshes those that are due."""

from collections.abc import Callable
from time import time
from typing import NamedTuple

from redis.exceptions import ResponseError

from cacheguard.conf import Policy
from cacheguard.core.client.link import Link
from cacheguard.core.client.node import Command
from cacheguard.core.clock import monotonic
from cacheguard.core.errors import RedisAway
from cacheguard.core.hotkeys.heat import Heat
from cacheguard.core.hotkeys.names import decode_row, encode_row
from cacheguard.core.threads import Workers
from cacheguard.reasons import Reason

MAX_PINS = 1000
ABSTAIN = 10.0
# A pin that this process can't read is removed once no other has refreshed it for this long.
ABANDONED_AFTER = 86400
_TTL = 30 * 86400


class Pinnable(NamedTuple):
    policy: Policy
    refresh: Callable[[list[str]], object]


class Pin(NamedTuple):
    by: str  # "hand" or "heat"
    database: str
    model: str
    pk: str

    @property
    def member(self) -> str:
        return f"{self.by}\n" + encode_row(f"{self.database}\n{self.model}", self.pk)


class Pins:
    """A sorted set in Redis, scored by when each pin is next due."""

    # Set by the ORM layer: from a database alias and a model's label to the way to refresh its rows.
    resolve: Callable[[str, str], Pinnable | None] = staticmethod(lambda database, model: None)

    def __init__(self, link: Link, fleet: str, heat: Heat, workers: Workers) -> None:
        self._link = link
        self._heat = heat
        self._workers = workers
        self.name = f"{fleet}:pins"
        self._key = link.key(self.name)
        self._tending = False
        self._abstains_until = 0.0
        self.exist = False

    def _call(self, *commands: Command) -> list[object]:
        replies = self._link.pipeline(self.name, commands)
        if any(isinstance(reply, ResponseError) for reply in replies):
            raise RedisAway(Reason.REDIS_FULL)
        return replies

    def all(self) -> dict[Pin, float]:
        """Return when each pin is next due. One that was stored under another spelling is stored anew."""
        (flat,) = self._link.pipeline(self.name, [("ZRANGE", self._key, 0, -1, "WITHSCORES")])
        pins: dict[Pin, float] = {}
        commands: list[Command] = []
        for member, due in zip(map(bytes.decode, flat[::2]), flat[1::2], strict=True):
            by, _, name = member.partition("\n")
            if row := decode_row(name):
                pins[pin := Pin(by, *row)] = float(due)
                if pin.member != member:
                    commands += [("ZADD", self._key, "NX", due, pin.member), ("ZREM", self._key, member)]
            elif float(due) < time() - ABANDONED_AFTER:
                commands.append(("ZREM", self._key, member))
        if commands:
            self._call(*commands)
        return pins

    def add(self, pins: list[Pin]) -> None:
        by_hand = {pin for pin in [*self.all(), *pins] if pin.by == "hand"}
        if len(by_hand) > MAX_PINS:
            raise ValueError(f"At most {MAX_PINS} rows can be pinned, and this would make {len(by_hand)}.")
        due = int(time()) - 1
        self._call(*(("ZADD", self._key, "NX", due, pin.member) for pin in pins), ("EXPIRE", self._key, _TTL))
        self.exist = True

    def remove(self, pins: list[Pin]) -> None:
        if pins:
            self._call(("ZREM", self._key, *(pin.member for pin in pins)))

    def _hot(self) -> set[Pin]:
        return {Pin("heat", row.database, row.model, row.pk) for row in self._heat.hot_rows}

    def _earned(self) -> set[Pin]:
        return {
            pin
            for pin in self._hot()
            if (pinnable := self.resolve(pin.database, pin.model)) and pinnable.policy.pin_hot
        }

    @property
    def due(self) -> bool:
        is_free = not self._tending and monotonic() > self._abstains_until
        return is_free and (self.exist or bool(self._earned()))

    def hear(self, exist: bool, our_turn: bool) -> None:
        self.exist = exist
        if our_turn:
            self._tending = True
            if not self._workers.submit(self._tend):
                self._tending = False

    def _tend(self) -> None:
        try:
            pins, earned, hot = self.all(), self._earned(), self._hot()
            unknown = {pin for pin in (*pins, *hot) if self.resolve(pin.database, pin.model) is None}
            if unknown:  # leave the turn to a process whose code has those models
                self._abstains_until = monotonic() + ABSTAIN
            kept = earned | (unknown & hot)
            cooled = [pin for pin in pins if pin.by == "heat" and pin not in kept]
            self.remove(cooled)
            if new := earned - pins.keys():
                self.add(list(new))
            due = [pin for pin in {*pins, *new}.difference(cooled) if pins.get(pin, 0) <= time()]
            for database, model in {(pin.database, pin.model) for pin in due}:
                self._refresh([pin for pin in due if (pin.database, pin.model) == (database, model)])
        finally:
            self._tending = False

    def _refresh(self, pins: list[Pin]) -> None:
        if pinnable := self.resolve(pins[0].database, pins[0].model):
            next_due = str(time() + pinnable.policy.pin_refresh)
            self._call(*(("ZADD", self._key, "XX", next_due, pin.member) for pin in pins))
            pinnable.refresh(list({pin.pk for pin in pins}))
