"""Reading and storing slots as Python calls. lua/slot.lua describes a slot."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from enum import IntEnum
from typing import Any, Literal, NamedTuple

from msgspec import Struct
from msgspec.msgpack import encode

from cacheguard.core.client.link import Call, Link
from cacheguard.core.clock import monotonic
from cacheguard.core.errors import RedisAway
from cacheguard.core.rng import random
from cacheguard.core.slots import scripts
from cacheguard.core.slots.log import LOG
from cacheguard.core.slots.quotas import Quotas
from cacheguard.core.slots.scripts import BATCH
from cacheguard.core.slots.source import Source, milliseconds
from cacheguard.core.slots.tokens import Tokens

# fill: a miss may get the fill token. refresh: a hit may too. peek: nothing does.
# look: nothing in Redis changes, and a hit's third reply is the time until its logical expiry.
Mode = Literal["fill", "refresh", "peek", "look"]

REFRESH_DUE = -1
# As a request's `cap`: reply with the fill tokens alone.
NO_VALUES = -1
# One script stores about this many bytes at most.
BATCH_BYTES = 1024 * 1024
# By then Redis has given the fill tokens of an unanswered read to others.
UNANSWERED_LIFE = 15.0


class State(IntEnum):
    """Why a read returned no value."""

    FILL = 1
    FILLING = 2
    LOCKED = 3
    OVERRUN = 4
    ABSENT = 5
    FULL = 6
    LARGE = 7
    DORMANT = 8


class SlotRead(Struct):
    source: Source
    keys: Sequence[str]
    mode: Mode = "peek"
    # For how many milliseconds the caller would like to hold what it gets.
    hold: int = 0
    # The size of the largest value to send, or 0 for any.
    cap: int = 0
    # Values that these tokens filled count as misses.
    ignored: Sequence[bytes] = ()
    # The values of the generations that the caller holds.
    known: dict[str, str] = {}
    # The same, where Redis has to confirm them because the process lease has lapsed. That needs no new hold.
    unconfirmed: dict[str, str] = {}
    # Who is to be listed, if not this process.
    holder: str = ""
    # Reads that count towards `local_after`, beside those that Redis has seen since the last write.
    earned: int = 0

    @property
    def generations(self) -> tuple[str, ...]:
        return self.source.generations + self.source.absence


class Reply(Struct):
    # Three for each key: see lua/read.lua.
    values: list[Any]
    # The value of each generation that Redis gave, and for how many milliseconds the caller may hold it.
    generations: dict[str, tuple[str, int]]
    # Whether one script saw all the values.
    is_atomic: bool = True
    # Where the log stood when the fill tokens were granted, if that server has the log.
    position: bytes = b""


class Prefill(NamedTuple):
    """Values to store without a fill token."""

    source: Source
    payloads: Mapping[str, bytes]
    # The values of the source's generations.
    stamp: Sequence[str]
    # The log's position before their SELECT, or None for values that every reader checks.
    position: bytes | None
    hold: int


# For each key that was stored: its fill token, and for how many milliseconds the caller may hold it.
Fills = dict[str, tuple[bytes, int]]


class Slots:
    def __init__(self, link: Link, tokens: Tokens, quotas: Quotas) -> None:
        self._link = link
        self._quotas = quotas
        self._channel = tokens.channel
        self._unanswered: deque[tuple[SlotRead, str, float]] = deque(maxlen=1000)
        self.new_token = tokens.new

    def read(self, requests: Sequence[SlotRead], token: str) -> list[Reply]:
        """Read slots with their generations. On one server that is one round trip, in the order given."""
        link, asked = self._link, monotonic()
        try:
            if not self.is_in_order(requests):
                return self._read_apart(requests, token)
            calls = [self._call(request, request.keys, request.known, token, True) for request in requests]
            replies = [link.run(*calls[0])] if len(calls) == 1 else link.run_all(calls)
        except RedisAway:
            if link.breaker.changed >= asked:
                self._unanswered += [
                    (each, token, asked) for each in requests if each.mode in ("fill", "refresh")
                ]
            raise
        return list(map(_parse, requests, calls, replies))

    def is_in_order(self, requests: Sequence[SlotRead]) -> bool:
        """Return whether each request would be one script, and all would run on one server."""
        return not self._link.sharded and all(len(request.keys) <= BATCH for request in requests)

    def _call(
        self, request: SlotRead, keys: Sequence[str], known: Mapping[str, str], token: str, with_log: bool
    ) -> Call:
        source = request.source
        names: list[str] = []
        parts: list[str | int] = []
        listed: dict[int, str] = {}
        for name in request.generations:
            if name in known:
                parts.append(known[name])
            else:
                names.append(name)
                parts.append(len(names))
                if name in request.unconfirmed:
                    listed[len(names)] = request.unconfirmed[name]
        first, stamped = len(names) + 1, len(source.generations)
        names += map(source.slot, keys)
        options = self._options(request, token, parts[:stamped], parts[stamped:], listed, first, len(names))
        if with_log:
            names.append(LOG)
        return scripts.READ, names, (options,)

    def _options(self, request: SlotRead, token: str, *layout: object) -> bytes:
        holder, policy = request.holder or self._channel, request.source.options
        return encode(
            (
                token,
                holder,
                request.hold,
                request.earned,
                request.mode,
                *layout,
                request.cap,
                [fill.decode(errors="replace") for fill in request.ignored] if request.ignored else (),
                random(),
                policy,
            )
        )

    def _read_apart(self, requests: Sequence[SlotRead], token: str) -> list[Reply]:
        """Read the generations that the caller lacks, and then the values in several scripts."""
        link = self._link
        lacking = {
            name: request for request in requests for name in request.generations if name not in request.known
        }
        calls: list[Call] = [
            (scripts.READ, [name], (self._options(request, token, [1], [], {}, 2, 1),))
            for name, request in lacking.items()
        ]
        read = dict(zip(lacking, link.run_all(calls) if calls else (), strict=True))
        given = {
            name: (value.decode(), hold) for name, (fill, value, hold) in read.items() if type(fill) is bytes
        }
        size, calls, owners = 1 if link.sharded else BATCH, [], []
        replies = [Reply([], given, len(request.keys) == 1) for request in requests]
        for request, reply in zip(requests, replies, strict=True):
            source, keys = request.source, request.keys
            known = {name: value for name, (value, _) in given.items()} | request.known
            if stopped := [read[name][0] for name in source.generations if name not in known]:
                reply.values = [stopped[0], 0, 0] * len(keys)
                continue
            known = dict.fromkeys(request.generations, "?") | known  # no sentinel matches a locked generation
            for at in range(0, len(keys), size):
                calls.append(self._call(request, keys[at : at + size], known, token, not link.sharded))
                owners.append(reply)
        for reply, values in zip(owners, link.run_all(calls) if calls else (), strict=True):
            if len(values) % 3:
                reply.position = values.pop()
            reply.values += values
        return replies

    def give_up_unanswered(self) -> None:
        """A read that timed out may have run later, and been granted fill tokens that nobody holds."""
        for _ in range(len(self._unanswered)):
            request, token, asked = unanswered = self._unanswered.popleft()
            try:
                self.store(request.source, dict.fromkeys(request.keys, b""), token, ())
            except RedisAway:
                if monotonic() - asked < UNANSWERED_LIFE:
                    self._unanswered.append(unanswered)

    def store(
        self,
        source: Source,
        payloads: Mapping[str, bytes],
        token: str,
        stamp: Sequence[str],
        hold: int = 0,
        prefills: Sequence[Prefill] = (),
        life: float = 0,
    ) -> list[Fills]:
        """End these fills in one round trip. An empty payload stores nothing.

        Returns what was stored of each prefill, and last of `payloads`.
        """
        # The prefills go first, so that those who wait for the fill find them.
        calls, parse = self._storing([*prefills, Prefill(source, payloads, stamp, None, hold)], token, life)
        return parse(self._link.run_all(calls))

    def start_store(
        self, source: Source, payloads: Mapping[str, bytes], token: str, stamp: Sequence[str], hold: int
    ) -> Callable[[], list[Fills]]:
        """As `store`, on a server that is not sharded, but return a function that waits for the result."""
        calls, parse = self._storing([Prefill(source, payloads, stamp, None, hold)], token, 0)
        receive = self._link.start_all(calls)
        return lambda: parse(receive())

    def _storing(
        self, parts: Sequence[Prefill], token: str, life: float
    ) -> tuple[list[Call], Callable[[list[Any]], list[Fills]]]:
        """Return the calls that store the parts, the last under the token, and a parser of their replies."""
        calls: list[Call] = []
        owners: list[tuple[Fills, list[str]]] = []
        stored: list[Fills] = [{} for _ in parts]
        for part, found in zip(parts, stored, strict=True):
            proof = "token" if part is parts[-1] else "checked" if part.position is None else "log"
            position, log = (part.position or b"").decode(), [LOG] * (proof == "log")
            options = encode(
                (
                    token,
                    self._channel,
                    part.hold,
                    part.stamp,
                    milliseconds(life),
                    proof,
                    position,
                    part.source.options,
                )
            )
            for keys in _batches(part.payloads, 1 if self._link.sharded else BATCH):
                names = [part.source.slot(key) for key in keys]
                calls.append((scripts.STORE, names + log, [options, *(part.payloads[key] for key in keys)]))
                owners.append((found, keys))
        enrolment = None if life else self._quotas.enrolment(part[:2] for part in parts)

        def parse(replies: list[Any]) -> list[Fills]:
            for (found, keys), reply in zip(owners, replies, strict=False):
                for key, fill, length in zip(keys, reply[::2], reply[1::2], strict=True):
                    if fill:
                        found[key] = (fill, length)
            if enrolment:
                with suppress(RedisAway):
                    self._quotas.evict(replies[-1])
            return stored

        return [*calls, enrolment] if enrolment else calls, parse

    def versions(self, names: Sequence[str]) -> list[bytes]:
        """Return a token for each slot, which stays the same until a writer locks that slot."""
        size, token = 1 if self._link.sharded else BATCH, self.new_token()
        calls = [(scripts.VERSIONS, names[at : at + size], [token]) for at in range(0, len(names), size)]
        return [version for reply in self._link.run_all(calls) for version in reply]


def _parse(request: SlotRead, call: Call, values: list[Any]) -> Reply:
    position = values.pop() if len(values) % 3 else b""
    start = len(values) - 3 * len(request.keys)
    if not start:
        return Reply(values, {}, True, position)
    read = zip(call[1], values[0:start:3], values[1:start:3], values[2:start:3], strict=False)
    generations = {name: (value.decode(), hold) for name, fill, value, hold in read if type(fill) is bytes}
    return Reply(values[start:], generations, True, position)


def _batches(payloads: Mapping[str, bytes], size: int) -> Iterator[list[str]]:
    keys: list[str] = []
    total = 0
    for key, payload in payloads.items():
        if keys and (len(keys) == size or total + len(payload) > BATCH_BYTES):
            yield keys
            keys, total = [], 0
        keys.append(key)
        total += len(payload)
    if keys:
        yield keys
