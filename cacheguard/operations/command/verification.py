"""Compares what Redis would serve with the database, beside live writers.

A writer drops a slot's value before it commits. So a value that has the same fill token before and after
our SELECT must equal what the SELECT saw. The exception is a writer that did not lock in Redis, such as
psql, which the audit makes up for within two seconds: a difference counts only if it outlasts them.
"""

from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from time import sleep
from typing import NamedTuple

from cacheguard.core.clock import monotonic
from cacheguard.core.slots.inspection import ServedValue, describe, served
from cacheguard.core.slots.source import SENTINEL, CodecError, Source, Value, Verdict
from cacheguard.reads.results import StoredQuery
from cacheguard.reads.rows import CachedModel, Index
from cacheguard.schema import codec

HEALED_WITHIN = 2.0
MAX_LISTED = 100
BATCH = 500


class Difference(NamedTuple):
    model: str
    key: str
    # Names fields, never their values.
    what: str


@dataclass
class Report:
    # By kind: "rows", "sentinels", "unique misses" and "results".
    compared: Counter[str] = field(default_factory=Counter)
    differing: int = 0
    differences: list[Difference] = field(default_factory=list)
    repaired: bool = False
    # The models with results whose query can't be run again, as when a parameter of it can't be stored.
    results_not_compared: list[str] = field(default_factory=list)


def _load(index: Index, keys: Sequence[str]) -> dict[str, Value | Verdict]:
    """Load those that exist. A loader may be unsure of a batch of text keys, but never of one key alone."""
    size = min(BATCH, index.limit)
    found: dict[str, Value | Verdict] = {}
    if 0 < len(keys) <= size:
        loaded = dict(index.load(keys, {}))
        if len(keys) == 1:
            return loaded
        found |= {key: value for key, value in loaded.items() if not isinstance(value, Verdict)}
        keys = [key for key in loaded if key not in found]
        size = size if found else len(keys) // 2 or 1
    for start in range(0, len(keys), size):
        found |= _load(index, keys[start : start + size])
    return found


def _load_stored(index: Index, values: dict[str, ServedValue]) -> dict[str, Value | Verdict]:
    """Load the rows that these slots stand for, and return them under the same names."""
    keys = {index.key_stored_in(name, stored.payload): name for name, stored in values.items()}
    loaded = _load(index, [key for key in keys if key is not None])
    return {keys[key]: row for key, row in loaded.items()}


class Check(ABC):
    """One model's slots of one kind. A slot goes by the end of its name, which may be a digest of its key."""

    def __init__(self, cached: CachedModel, source: Source) -> None:
        self.cached = cached
        self.source = source.by_suffix()

    def served(self, keys: Sequence[str]) -> dict[str, ServedValue]:
        return served(self.cached.runtime.slots, self.source, keys)

    @abstractmethod
    def kind(self, stored: ServedValue) -> str: ...

    @abstractmethod
    def key(self, key: str, stored: ServedValue) -> str: ...

    @abstractmethod
    def compare(self, values: dict[str, ServedValue]) -> dict[str, str]:
        """Return what is wrong, for the values that differ from the database."""


class Rows(Check):
    def kind(self, stored: ServedValue) -> str:
        return "sentinels" if stored.payload.startswith(SENTINEL) else "rows"

    def key(self, key: str, stored: ServedValue) -> str:
        return f"pk={self.cached.primary.key_stored_in(key, stored.payload)}"

    def compare(self, values: dict[str, ServedValue]) -> dict[str, str]:
        rows = _load_stored(self.cached.primary, values)
        faults = ((key, self._fault(key, stored.payload, rows.get(key))) for key, stored in values.items())
        return {key: fault for key, fault in faults if fault}

    def _fault(self, key: str, payload: bytes, row: Value | Verdict | None) -> str:
        if payload.startswith(SENTINEL):
            return "" if row is None else "cached as missing, but it exists"
        if row is None or isinstance(row, Verdict):
            return "cached, but it no longer exists"
        if _encoded(row) == _encoded(cached := self.source.unpack(key, payload)):
            return ""
        pairs = zip(self.cached.fields, cached, row, strict=True)
        names = [each.name for each, old, new in pairs if _encoded((old,)) != _encoded((new,))]
        return f"differs in {', '.join(names)}" if names else ""


def _encoded(value: Value) -> bytes | None:
    """Bytes, unlike values, tell 1.0 from 1.00, and find NaN equal to itself."""
    with suppress(CodecError):
        return codec.encode(value)
    return None


class UniqueMisses(Check):
    """A pointer is checked against its row by every read, so only its sentinel can be wrong by itself."""

    def __init__(self, cached: CachedModel, index: Index) -> None:
        super().__init__(cached, index.source)
        self.index = index

    def served(self, keys: Sequence[str]) -> dict[str, ServedValue]:
        found = super().served(keys)
        return {key: stored for key, stored in found.items() if stored.payload.startswith(SENTINEL)}

    def kind(self, stored: ServedValue) -> str:
        return "unique misses"

    def key(self, key: str, stored: ServedValue) -> str:
        return f"by {','.join(each.name for each in self.index.key.fields)}"

    def compare(self, values: dict[str, ServedValue]) -> dict[str, str]:
        return dict.fromkeys(_load_stored(self.index, values), "cached as missing, but it exists")


class Results(Check):
    """Each result holds its own query and generations, so each costs a few round trips and one SELECT."""

    has_skipped = False

    def served(self, keys: Sequence[str]) -> dict[str, ServedValue]:
        runtime, source = self.cached.runtime, self.source
        found: dict[str, ServedValue] = {}
        for key in keys:
            payload = describe(runtime.link, source.slot(key), source.variant).payload
            with suppress(CodecError):  # then it is not served either
                if query := StoredQuery.of(source.unpack(key, payload or b"")):
                    found |= served(
                        runtime.slots, replace(source, generations=tuple(query.generations)), [key]
                    )
                else:
                    self.has_skipped = True
        return found

    def kind(self, stored: ServedValue) -> str:
        return "results"

    def key(self, key: str, stored: ServedValue) -> str:
        return f"result {key[:8]}"

    def compare(self, values: dict[str, ServedValue]) -> dict[str, str]:
        faults = {}
        for key, stored in values.items():
            if query := StoredQuery.of(value := self.source.unpack(key, stored.payload)):
                rows = self.cached.execute(query.sql, query.params, self.cached.tables, {})
                if difference := query.difference(value, rows):
                    faults[key] = difference
        return faults


def _checks_of(cached: CachedModel) -> Iterator[Check]:
    yield Rows(cached, cached.rows)
    yield from (UniqueMisses(cached, index) for index in cached.uniques)
    yield Results(cached, cached.results)


class Verification:
    """Holds one batch of slots at a time, and the suspects of the last two seconds."""

    def __init__(self, models: Sequence[CachedModel], repair: bool) -> None:
        self._runtime = models[0].runtime
        # A proxy shares its model's slots and variant.
        self._checks = {
            (check.source.prefix, check.source.variant): check
            for cached in sorted(models, key=lambda each: not each.model._meta.proxy)
            for check in _checks_of(cached)
        }
        self._suspects: deque[tuple[float, Check, dict[str, bytes]]] = deque()
        self._report = Report(repaired=repair)

    def run(self, progress: Callable[[int], object]) -> Report:
        for names in self._runtime.link.scan():
            for (prefix, _), check in self._checks.items():
                if keys := [name.removeprefix(prefix) for name in names if name.startswith(prefix)]:
                    self._screen(check, keys)
            while self._suspects and self._suspects[0][0] <= monotonic():
                self._judge(*self._suspects.popleft())
            progress(len(names))
        while self._suspects:
            self._judge(*self._suspects.popleft())
        skipped = [
            each.cached for each in self._checks.values() if isinstance(each, Results) and each.has_skipped
        ]
        self._report.results_not_compared = sorted(each.label for each in skipped)
        if self._report.repaired:
            self._drop({each.database.slots.generation(each.tables[0]) for each in skipped})
            # A process may still hold a value that Redis has evicted. This has all read from Redis again.
            models = {each.cached for each in self._checks.values()}
            tables = {each.database.slots.generation(each.tables[0]) for each in models}
            self._runtime.log.post(tables, {})
            self._runtime.local.revoke(tables)
        return self._report

    def _screen(self, check: Check, keys: Sequence[str]) -> None:
        values = check.served(keys)
        self._report.compared.update(map(check.kind, values.values()))
        if faults := check.compare(values):
            fills = {key: values[key].fill for key in faults}
            self._suspects.append((monotonic() + HEALED_WITHIN, check, fills))

    def _judge(self, due: float, check: Check, fills: dict[str, bytes]) -> None:
        sleep(max(0, due - monotonic()))
        self._await_audit(check.cached)
        values = {i: stored for i, stored in check.served(list(fills)).items() if stored.fill == fills[i]}
        faults = check.compare(values)
        wrong = [i for i, stored in check.served(list(faults)).items() if stored.fill == fills[i]]
        report = self._report
        report.differing += len(wrong)
        for key in wrong[: MAX_LISTED - len(report.differences)]:
            report.differences.append(
                Difference(check.cached.label, check.key(key, values[key]), faults[key])
            )
        if report.repaired and wrong:
            self._drop([check.source.slot(key) for key in wrong])

    def _await_audit(self, cached: CachedModel) -> None:
        """Have the records replayed, as a reader would. In a fleet with no traffic, nobody else does that."""
        audit = cached.database.audit
        audit.used = now = monotonic()
        if now >= audit.trusted_until:
            self._runtime.heartbeat.require(audit, now)

    def _drop(self, names: Iterable[str]) -> None:
        lock = self._runtime.write_lock(list(names))
        try:
            lock.acquire()
        finally:
            lock.release()
