"""The read-through algorithm: memory, then Redis, then the loader under the fill token."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from time import monotonic

from cacheguard.core.audit import Audit
from cacheguard.core.errors import Bypass, Contended, Unserved
from cacheguard.core.hotkeys import copies
from cacheguard.core.local.tier import LEASE_USED, LocalEntry, unshared
from cacheguard.core.read.fill import Fill
from cacheguard.core.read.read_slots import Answer, ask, sentinel_now, worth_leasing
from cacheguard.core.read.replicas import read_replica
from cacheguard.core.read.validation import ReadValidation, Step
from cacheguard.core.runtime import Runtime
from cacheguard.core.slots.commands import REASONS, REFRESH_DUE, Mode, State
from cacheguard.core.slots.source import SENTINEL, UNCACHEABLE, CodecError, Loader, Source, Value

MEMORY, REDIS, DATABASE = range(3)

# A waiter looks again this often, in case its wake-up was lost.
POLL = 0.1
# A waiter stops queueing for the fill token once this many fills have stored nothing.
FUTILE_FILLS = 2
# The state of a slot whose value is of no use. The next read names it, to be ignored.
ASK_AGAIN = 0


def _state_of_unusable(payload: bytes, lease: int) -> int:
    if lease == REFRESH_DUE:
        return State.FILL
    return State.ABSENT if payload == UNCACHEABLE else ASK_AGAIN


def _kinds(keys: Sequence[str], leased: Collection[str], ignored: Mapping[str, bytes]) -> list[str]:
    if not (leased or ignored):
        return ["v"] * len(keys)
    return [("V" if key in leased else "v") + ignored.get(key, b"").decode() for key in keys]


class ReadThrough:
    """One call's reads. It may take several steps, and `confirm` shows that they held at one moment."""

    # Whether a replica may answer. `began` then moves back to when its rows were last known to be current.
    may_lag = False
    _skipped: ReadValidation | None = None
    _rejected: Mapping[Source, Mapping[str, bytes]] = {}

    def __init__(
        self,
        runtime: Runtime,
        audit: Audit,
        written: Collection[str] | None = None,
        timeout: float | None = None,
    ) -> None:
        """`written` is the slots that the caller's transaction changed; with it, nothing is filled."""
        self.runtime = runtime
        self.written = written
        self.timeout = timeout
        self.began = monotonic()
        self.tier = MEMORY
        self._audit = audit
        self._validation = ReadValidation()

    def get(self, source: Source, keys: Sequence[str], load: Loader) -> dict[str, Value]:
        """The values of those keys that exist."""
        if self.written:
            self._refuse_written([*source.generations, *(source.prefix + key for key in keys)])
        self._validation.parts += len(keys)
        found: dict[str, Value] = {}
        missed = self._from_memory(source, keys, found)
        if missed and self.may_lag and source.fleet_name:
            missed = self._from_replica(source, missed, found)
        if missed:
            self._from_redis(source, missed, load, found, dict(self._rejected.get(source, ())))
        return found

    def resume(self, source: Source, key: str, load: Loader, answer: Answer) -> dict[str, Value]:
        """As `get`, for a caller that has asked for the slot already, and may hold its fill token."""
        found: dict[str, Value] = {}
        self._from_redis(source, [key], load, found, {}, answer)
        return found

    def renew(self, source: Source, key: str, load: Loader) -> None:
        """Read past the local tier, which gets a new lease that way."""
        self._from_redis(source, [key], load, {}, {})

    def skip_validation(self) -> None:
        """The caller checks what was read so far by itself, so `confirm` need not."""
        self._skipped, self._validation = self._validation, ReadValidation()

    def reject(self, source: Source, keys: Sequence[str]) -> None:
        """Begin again, and take the values that were read for these keys as misses."""
        local = self.runtime.local
        fills = {key: copy.fill for key in keys if (copy := local.copies.get((source, key)))}
        for moment in filter(None, (self._skipped, self._validation)):
            fills |= moment.fills(source, keys)
        for key in keys:
            local.drop((source, key))
        self._rejected = {source: fills}
        self.skip_validation()

    def fill(self, source: Source, keys: Sequence[str], load: Loader, mode: Mode = "fill") -> int:
        """Fill the slots that nobody else is filling or writing. Returns how many are cached."""
        answer = ask(self.runtime, self._audit, source, source.generations, keys, ["v"] * len(keys), mode)
        states, leases = answer.replies[::3], answer.replies[2::3]
        ours = [
            key
            for key, state, lease in zip(keys, states, leases, strict=True)
            if state == State.FILL or lease == REFRESH_DUE
        ]
        cached = sum(
            type(state) is bytes and lease != REFRESH_DUE for state, lease in zip(states, leases, strict=True)
        )
        return cached + (len(self._fill(source, ours, answer).run(load).stored) if ours else 0)

    def confirm(self) -> None:
        """Raise unless all the values were current together."""
        if self._validation.parts > 1:
            self._validation.confirm(self.runtime, self._audit)

    def _refuse_written(self, names: Sequence[str]) -> None:
        if self.written and any(name in self.written for name in names):
            raise Bypass("written in this transaction")

    def _from_memory(self, source: Source, keys: Sequence[str], found: dict[str, Value]) -> list[str]:
        local, now, missed = self.runtime.local, monotonic(), []
        for key in keys:
            copy = local.get((source, key), now)
            if copy is None:
                missed.append(key)
                continue
            if copy.plain:
                found[key] = copy.value
            elif type(copy.value) is not bytes:
                found[key] = unshared(copy.value)
            elif not self._is_missing(source, copy.value):
                missed.append(key)
                continue
            self._validation.copies.append(copy)
            if copy.since > self.began:
                self._validation.instant = None
        return missed

    def _from_replica(self, source: Source, keys: Sequence[str], found: dict[str, Value]) -> list[str]:
        rows, as_of = read_replica(self.runtime, self._audit, source, keys)
        self.began, self.tier = min(self.began, as_of), self.tier or REDIS
        for key in rows:
            self.runtime.heat.note((source, key))
        found.update(rows)
        return [key for key in keys if key not in rows]

    def _from_redis(
        self,
        source: Source,
        keys: Sequence[str],
        load: Loader,
        found: dict[str, Value],
        ignored: dict[str, bytes],
        answer: Answer | None = None,
    ) -> None:
        """Read until each slot is a hit or this caller has filled it. `answer`: a first read, if made."""
        runtime, self.tier = self.runtime, self.tier or REDIS
        leased = () if answer else worth_leasing(runtime, source, keys)
        is_spread = source.policy.copies > 1 and len(keys) == 1
        if is_spread and not answer and self._from_copy(source, keys[0], leased, found):
            return
        mode: Mode = "fill" if self.written is None else "peek"
        deadline = monotonic() + source.policy.wait
        awaited: dict[str, set[bytes]] = {}
        while True:
            answer = answer or ask(
                runtime,
                self._audit,
                source,
                source.generations,
                keys,
                _kinds(keys, leased, ignored),
                mode,
            )
            try:
                states, due = self._take(source, keys, answer, found, ignored)
            except Unserved:
                self._fill(source, list(keys), answer).give_up()
                raise
            if not states and not due:
                return
            again = self._settle(source, states, due, answer, load, found)
            if not again:
                return
            if all(states[key] == State.FILLING for key in again):
                fills = awaited.setdefault(again[0], set())
                fills.add(answer.replies[3 * keys.index(again[0]) + 1])
                if monotonic() > deadline or len(fills) > FUTILE_FILLS:
                    raise Contended("slow rebuild")
                runtime.stats.counts[source.label, "fill_wait"] += 1
                runtime.fill_notifier.wait(answer.rings, min(POLL, deadline - monotonic()))
            elif monotonic() > deadline + 1:
                raise Contended("concurrent write")
            keys, answer = again, None

    def _from_copy(self, source: Source, key: str, leased: Collection[str], found: dict[str, Value]) -> bool:
        if not self.runtime.heat.is_hot(source, key):
            return False
        number, copy = copies.pick(self.runtime, source, key)
        answer = ask(
            self.runtime, self._audit, copy, copy.generations, [key], ["V" if leased else "v"], "fill"
        )
        if answer.replies[0] == State.FILL:
            copies.seed(self.runtime, source, key, number, answer.token, "".join(answer.stamp))
        return not self._take(source, [key], answer, found, {}, copy)[0]

    def _take(
        self,
        source: Source,
        keys: Sequence[str],
        answer: Answer,
        found: dict[str, Value],
        ignored: dict[str, bytes],
        origin: Source | None = None,
    ) -> tuple[dict[str, int], list[str]]:
        """Put the hits in `found`. Returns the others' states, and the hits due a refresh."""
        origin = origin or source
        states: dict[str, int] = {}
        due: list[str] = []
        fills: dict[str, bytes] = {}
        decode, replies = source.decode, iter(answer.replies)
        for key, fill, payload, lease in zip(keys, replies, replies, replies, strict=False):
            if type(fill) is int:
                states[key] = fill
                continue
            if lease == REFRESH_DUE:
                due.append(key)
            try:
                found[key] = value = decode(payload)
            except CodecError:
                if not self._is_missing(source, payload):
                    states[key], ignored[key] = _state_of_unusable(payload, lease), fill
                    continue
                value = payload
            if source.background or lease != REFRESH_DUE:  # otherwise the caller is about to load it anew
                fills[key] = fill
            if lease > 0 and answer.leased_until:
                self._keep(
                    source,
                    key,
                    LocalEntry(value, fill, (origin.prefix + key, *source.generations)),
                    answer,
                    lease,
                )
                if key in found:
                    found[key] = unshared(value)
        if fills:
            step = Step(origin, source.generations, answer.stamp, fills, answer.held)
            self._validation.steps.append(step)
            self._validation.instant = None if len(keys) > 1 and self.runtime.link.topology.sharded else step
        return states, due

    def _keep(self, source: Source, key: str, copy: LocalEntry, answer: Answer, lease: int) -> None:
        expires = min(answer.asked + lease / 1000 * LEASE_USED, answer.leased_until)
        hot = self.runtime.heat.is_hot(source, key)
        self.runtime.local.keep((source, key), copy, answer.asked, expires, hot)

    def _settle(
        self,
        source: Source,
        states: dict[str, int],
        due: list[str],
        answer: Answer,
        load: Loader,
        found: dict[str, Value],
    ) -> list[str]:
        """Act on the fill tokens that a read was granted, and return the keys that must be read again."""
        ours = [key for key, state in states.items() if state == State.FILL]
        due = [key for key in due if key not in ours]
        if due and source.background:
            fill = Fill(self.runtime, self._audit, source, due, answer)
            if not self.runtime.workers.submit(partial(fill.run, load)):
                fill.give_up()
        else:
            ours += due
        stuck = next((state for state in states.values() if state > State.FILLING), None)
        if stuck is not None:
            self._fill(source, ours, answer).give_up()
            if stuck == State.ABSENT:
                raise Bypass("uncacheable value" if self.written is None else "transaction has written")
            raise Contended(REASONS[stuck])
        if ours:
            self._load(source, ours, answer, load, found)
        return [key for key, state in states.items() if state != State.FILL]

    def _load(
        self, source: Source, keys: list[str], answer: Answer, load: Loader, found: dict[str, Value]
    ) -> None:
        fill = self._fill(source, keys, answer).run(load)
        self.tier = DATABASE
        if fill.refused:
            raise Bypass("uncacheable value")
        for key in keys:
            found.pop(key, None)
        found.update(fill.values)
        step = Step(source, source.generations, answer.stamp, dict.fromkeys(keys, answer.token.encode()))
        self._validation.steps.append(step)
        self._validation.instant = step

    def _fill(self, source: Source, keys: list[str], answer: Answer) -> Fill:
        return Fill(self.runtime, self._audit, source, keys, answer, self.timeout)

    def _is_missing(self, source: Source, payload: bytes) -> bool:
        if not payload.startswith(SENTINEL):
            return False
        self._refuse_written(source.absence)
        if payload != sentinel_now(self.runtime, self._audit, source):
            return False
        if source.absence:
            stamp = payload.removeprefix(SENTINEL).decode().split()
            self._validation.steps.append(Step(source, source.absence, stamp, {}))
        self.runtime.stats.counts[source.label, "sentinel"] += 1
        return True
