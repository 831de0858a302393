"""The read-through algorithm: memory, then Redis, then the loader under the fill token."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from time import monotonic
from typing import Any, NamedTuple

from cacheguard.core import copies
from cacheguard.core.audit import Audit
from cacheguard.core.errors import Bypass, Contended, Unserved
from cacheguard.core.filling import Fill
from cacheguard.core.local import LEASE_USED, Copy, unshared
from cacheguard.core.runtime import Runtime
from cacheguard.core.slots import REFRESH_DUE, Mode, State
from cacheguard.core.source import SENTINEL, UNCACHEABLE, CodecError, Loader, Source, Value

MEMORY, REDIS, DATABASE = range(3)

# A waiter looks again this often, in case its wake-up was lost.
POLL = 0.1
# A leased generation is used to stamp other reads while it has this long to run.
GENERATION_MARGIN = 0.45

_REASONS = {State.LOCKED: "write lock", State.OVERRUN: "slow rebuild", State.FULL: "redis full"}


class Answer(NamedTuple):
    """One read of slots."""

    token: str
    asked: float
    stamp: Sequence[str]
    # Until when this process holds leases on all of the generations.
    leased_until: float
    # The copies that the generations were taken from, if Redis was not asked for them.
    held: Sequence[Copy]
    # Three for each ident: see lua/read.lua.
    replies: list[Any]


class _Step(NamedTuple):
    source: Source
    generations: Sequence[str]
    stamp: Sequence[str]
    fills: dict[str, bytes]
    held: Sequence[Copy] = ()


class Reading:
    """One call's reads. It may take several steps, and `confirm` shows that they held at one moment."""

    _excused: Sequence[_Step] = ()
    _rejected: Mapping[Source, Mapping[str, bytes]] = {}

    def __init__(
        self,
        runtime: Runtime,
        audit: Audit,
        written: Collection[str] | None = None,
        patience: float | None = None,
    ) -> None:
        """`written` is the slots that the caller's transaction changed; with it, nothing is filled."""
        self.runtime = runtime
        self.written = written
        self.patience = patience
        self.began = monotonic()
        self.tier = MEMORY
        self._audit = audit
        self._copies: list[Copy] = []
        self._steps: list[_Step] = []
        # The step that saw all its values at once, after every other value was in hand.
        self._instant: _Step | None = None
        self._parts = 0

    def get(self, source: Source, idents: Sequence[str], load: Loader) -> dict[str, Value]:
        """The values of those idents that exist."""
        if self.written:
            self._refuse_written([*source.generations, *(source.stem + ident for ident in idents)])
        self._parts += len(idents)
        found: dict[str, Value] = {}
        missed = self._from_memory(source, idents, found)
        if missed:
            self._from_redis(source, missed, load, found, dict(self._rejected.get(source, ())))
        return found

    def excuse(self) -> None:
        """The caller checks what was read so far by itself, so `confirm` need not."""
        self._excused, self._steps, self._copies = self._steps, [], []
        self._instant, self._parts = None, 0

    def reject(self, source: Source, idents: Sequence[str]) -> None:
        """Begin again, and take the values that were read for these idents as misses."""
        local = self.runtime.local
        fills = {ident: copy.fill for ident in idents if (copy := local.copies.get((source, ident)))}
        for step in (*self._excused, *self._steps):
            if step.source is source:
                fills |= {ident: step.fills[ident] for ident in idents if ident in step.fills}
        for ident in idents:
            local.drop((source, ident))
        self._rejected = {source: fills}
        self.excuse()

    def fill(self, source: Source, idents: Sequence[str], load: Loader, mode: Mode = "fill") -> int:
        """Fill the slots that nobody else is filling or writing. Returns how many are cached."""
        answer = self._ask(source, idents, ["v"] * len(idents), mode)
        states, leases = answer.replies[::3], answer.replies[2::3]
        ours = [
            ident
            for ident, state, lease in zip(idents, states, leases, strict=True)
            if state == State.FILL or lease == REFRESH_DUE
        ]
        cached = sum(
            type(state) is bytes and lease != REFRESH_DUE for state, lease in zip(states, leases, strict=True)
        )
        return cached + (len(self._fill(source, ours, answer).run(load).stored) if ours else 0)

    def confirm(self) -> None:
        """Raise unless the values were current together: each is unchanged after the last was read."""
        if self._parts <= 1:
            return
        steps = [step for step in self._steps if step is not self._instant]
        for source, generations, stamp, fills, _ in steps:
            answer = self._ask(source, list(fills), ["v"] * len(fills), "peek", generations)
            if answer.stamp != stamp or answer.replies[::3] != list(fills.values()):
                raise Contended("concurrent write")
        now = monotonic()
        for copy in (*self._copies, *(self._instant.held if self._instant else ())):
            if copy.expires <= now:
                raise Contended("concurrent write")

    def _refuse_written(self, names: Sequence[str]) -> None:
        if self.written and any(name in self.written for name in names):
            raise Bypass("written in this transaction")

    def _from_memory(self, source: Source, idents: Sequence[str], found: dict[str, Value]) -> list[str]:
        local, now, missed = self.runtime.local, monotonic(), []
        for ident in idents:
            copy = local.get((source, ident), now)
            if copy is None:
                missed.append(ident)
                continue
            if copy.plain:
                found[ident] = copy.value
            elif type(copy.value) is not bytes:
                found[ident] = unshared(copy.value)
            elif not self._is_missing(source, copy.value):
                missed.append(ident)
                continue
            self._copies.append(copy)
            if copy.since > self.began:
                self._instant = None
        return missed

    def _from_redis(
        self,
        source: Source,
        idents: Sequence[str],
        load: Loader,
        found: dict[str, Value],
        ignored: dict[str, bytes],
    ) -> None:
        runtime = self.runtime
        leased = self._worth_leasing(source, idents)
        if (
            source.policy.copies > 1
            and len(idents) == 1
            and self._from_copy(source, idents[0], leased, found)
        ):
            return
        mode: Mode = "fill" if self.written is None else "peek"
        deadline = monotonic() + source.policy.wait
        while True:
            rings = runtime.bell.rings
            kinds = ["V" if ident in leased else "v" for ident in idents] if leased else ["v"] * len(idents)
            if ignored:
                kinds = [
                    kind + ignored.get(ident, b"").decode() for ident, kind in zip(idents, kinds, strict=True)
                ]
            answer = self._ask(source, idents, kinds, mode)
            try:
                states, due = self._take(source, idents, answer, found, ignored)
            except Unserved:
                self._fill(source, list(idents), answer).give_up()
                raise
            if not states and not due:
                return
            idents = self._settle(source, states, due, answer, load, found)
            if not idents:
                return
            if monotonic() > deadline + (0 if State.FILLING in states.values() else 1):
                raise Contended("slow rebuild")
            if all(states[ident] == State.FILLING for ident in idents):
                runtime.tally.counts[source.label, "fill_wait"] += 1
                runtime.bell.wait(rings, min(POLL, deadline - monotonic()))

    def _worth_leasing(self, source: Source, idents: Sequence[str]) -> set[str]:
        runtime = self.runtime
        heat = runtime.heat
        often = [ident for ident in idents if heat.note((source, ident)) or heat.is_hot(source, ident)]
        if not often or not source.policy.local or monotonic() > runtime.listener.alive_until:
            return set()
        return set(often)

    def _from_copy(
        self, source: Source, ident: str, leased: Collection[str], found: dict[str, Value]
    ) -> bool:
        if not self.runtime.heat.is_hot(source, ident):
            return False
        number, copy = copies.pick(self.runtime, source, ident)
        answer = self._ask(copy, [ident], ["V" if leased else "v"], "fill")
        if answer.replies[0] == State.FILL:
            copies.seed(self.runtime, source, ident, number, answer.token, "".join(answer.stamp))
        return not self._take(source, [ident], answer, found, {}, copy)[0]

    def _take(
        self,
        source: Source,
        idents: Sequence[str],
        answer: Answer,
        found: dict[str, Value],
        ignored: dict[str, bytes],
        origin: Source | None = None,
    ) -> tuple[dict[str, int], list[str]]:
        """Put the hits in `found`. Returns the others' states (0: ask again), and the hits due a refresh."""
        origin = origin or source
        states: dict[str, int] = {}
        due: list[str] = []
        fills: dict[str, bytes] = {}
        decode, replies = source.decode, iter(answer.replies)
        for ident, fill, payload, lease in zip(idents, replies, replies, replies, strict=False):
            if type(fill) is int:
                states[ident] = fill
                continue
            if lease == REFRESH_DUE:
                due.append(ident)
            try:
                found[ident] = value = decode(payload)
            except CodecError:
                if payload == UNCACHEABLE:
                    states[ident] = State.FILL if lease == REFRESH_DUE else State.ABSENT
                    continue
                if not self._is_missing(source, payload):
                    states[ident], ignored[ident] = State.FILL if lease == REFRESH_DUE else 0, fill
                    continue
                value = payload
            fills[ident] = fill
            if lease > 0 and answer.leased_until:
                copy = Copy(value, fill, (origin.stem + ident, *source.generations))
                expires = min(answer.asked + lease / 1000 * LEASE_USED, answer.leased_until)
                hot = self.runtime.heat.is_hot(source, ident)
                self.runtime.local.keep((source, ident), copy, answer.asked, expires, hot)
                if ident in found:
                    found[ident] = unshared(value)
        if fills:
            step = _Step(origin, source.generations, answer.stamp, fills, answer.held)
            self._steps.append(step)
            self._instant = None if len(idents) > 1 and self.runtime.link.topology.sharded else step
        return states, due

    def _settle(
        self,
        source: Source,
        states: dict[str, int],
        due: list[str],
        answer: Answer,
        load: Loader,
        found: dict[str, Value],
    ) -> list[str]:
        """Act on the fill tokens that a read was granted, and return the idents that must be read again."""
        ours = [ident for ident, state in states.items() if state == State.FILL]
        due = [ident for ident in due if ident not in ours]
        if due and source.background:
            fill = Reading(self.runtime, self._audit)._fill(source, due, answer)
            if not self.runtime.workers.submit(partial(fill.run, load)):
                fill.give_up()
        else:
            ours += due
        stuck = next((state for state in states.values() if state > State.FILLING), None)
        if stuck is not None:
            self._fill(source, ours, answer).give_up()
            if stuck == State.ABSENT:
                raise Bypass("uncacheable value" if self.written is None else "transaction has written")
            raise Contended(_REASONS[State(stuck)])
        if ours:
            self._load(source, ours, answer, load, found)
        return [ident for ident, state in states.items() if state != State.FILL]

    def _load(
        self, source: Source, idents: list[str], answer: Answer, load: Loader, found: dict[str, Value]
    ) -> None:
        fill = self._fill(source, idents, answer).run(load)
        self.tier = DATABASE
        if fill.refused:
            raise Bypass("uncacheable value")
        for ident in idents:
            found.pop(ident, None)
        found.update(fill.values)
        self._instant = _Step(
            source, source.generations, answer.stamp, dict.fromkeys(idents, answer.token.encode())
        )
        self._steps.append(self._instant)

    def _fill(self, source: Source, idents: list[str], answer: Answer) -> Fill:
        sentinel = partial(self._sentinel, source)
        return Fill(self.runtime, source, idents, answer.token, answer.stamp, sentinel, self.patience)

    def _sentinel(self, source: Source) -> bytes:
        """What says, at this moment, that an ident does not exist."""
        if not source.absence:
            return SENTINEL
        self._refuse_written(source.absence)
        return SENTINEL + " ".join(self._ask(source, [], [], "peek", source.absence).stamp).encode()

    def _is_missing(self, source: Source, payload: bytes) -> bool:
        if not payload.startswith(SENTINEL) or payload != self._sentinel(source):
            return False
        if source.absence:
            self._steps.append(
                _Step(source, source.absence, payload.removeprefix(SENTINEL).decode().split(), {})
            )
        self.runtime.tally.counts[source.label, "sentinel"] += 1
        return True

    def _ask(
        self,
        source: Source,
        idents: Sequence[str],
        kinds: list[str],
        mode: Mode,
        generations: Sequence[str] | None = None,
    ) -> Answer:
        """Read slots, and their generations in the same round trip unless this process holds them."""
        runtime, audit = self.runtime, self._audit
        if generations is None:
            generations = source.generations
        asked = monotonic()
        held, stamp, leased_until = [], [], asked + 1
        for name in generations:
            copy = runtime.local.copies.get((None, name))
            if copy is None or copy.expires < asked + GENERATION_MARGIN:
                break
            copy.hits += 1
            held.append(copy)
            stamp.append(copy.value)
            leased_until = min(leased_until, copy.expires)
        all_held = len(held) == len(generations)
        if all_held and not idents:
            return Answer("", asked, stamp, leased_until, held, [])
        audit.used = asked
        if asked >= audit.trusted_until:
            runtime.heartbeat.require(audit, asked)
        self.tier = self.tier or REDIS
        slots, token, stem = runtime.slots, runtime.slots.new_token(), source.stem
        names = [stem + ident for ident in idents]
        if all_held:
            replies = slots.read(source, names, kinds, token, mode, "".join(stamp))
            return Answer(token, asked, stamp, leased_until, held, replies)
        asking = self._generation_kinds(source, generations, kinds)
        if runtime.link.topology.sharded:
            replies = slots.read(source, generations, asking, token, mode)
        else:
            replies = slots.read(source, [*generations, *names], asking + kinds, token, mode)
        stamp, leased_until = self._take_generations(generations, replies, asked)
        if runtime.link.topology.sharded and names:
            replies += slots.read(source, names, kinds, token, mode, "".join(stamp))
        return Answer(token, asked, stamp, leased_until, (), replies[3 * len(generations) :])

    def _generation_kinds(self, source: Source, generations: Sequence[str], kinds: list[str]) -> list[str]:
        runtime = self.runtime
        often = [runtime.heat.note((None, name)) for name in generations]
        wanted = all(often) or any(kind[0] == "V" for kind in kinds)
        leased = wanted and source.policy.local and monotonic() < runtime.listener.alive_until
        return ["G" if leased else "g"] * len(generations)

    def _take_generations(
        self, names: Sequence[str], replies: list[Any], asked: float
    ) -> tuple[list[str], float]:
        stamp, leased_until, parts = [], asked + 1, iter(replies)
        for name, fill, value, lease in zip(names, parts, parts, parts, strict=False):
            if type(fill) is int:
                raise Contended(_REASONS[State(fill)])
            stamp.append(value.decode())
            expires = asked + lease / 1000 * LEASE_USED if lease else 0.0
            if lease:
                self.runtime.local.keep(
                    (None, name), Copy(stamp[-1], fill, (name,)), asked, expires, hot=True
                )
            leased_until = min(leased_until, expires)
        return stamp, leased_until
