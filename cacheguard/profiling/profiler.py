"""Counts and times each shape of query that reaches the database, and samples a few reads of each.

A cache hit never comes here. A query pays for a dictionary lookup and a checksum, and Redis is called only
from a background thread.
"""

import threading
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import lru_cache
from time import monotonic
from zlib import crc32

from cacheguard.core.errors import RedisAway, Unserved
from cacheguard.core.runtime import Runtime
from cacheguard.core.threads import Loop
from cacheguard.databases.process import current
from cacheguard.databases.test_runner import tests
from cacheguard.dependencies import part_of
from cacheguard.profiling import samples
from cacheguard.profiling.callers import caller
from cacheguard.profiling.samples import (
    CALLER,
    CALLS,
    DROPPED,
    FOLLOWED,
    MICROSECONDS,
    REFUSED,
    UNCHANGED,
    Select,
    Subject,
    Write,
)
from cacheguard.profiling.shadow import Footprint, changes_since_last_read
from cacheguard.profiling.unobserved import is_observed

REPORT_EVERY = 5.0
# Between two reports: how many subjects are counted, and how many reads of each are all sampled.
MAX_SUBJECTS = 500
ALWAYS_SAMPLED = 4
# Sampled reads that wait for the background thread, how many it takes at once, and the slots of each.
MAX_WAITING = 256
BATCH = 32
MAX_SLOTS_FOLLOWED = 200
MAX_SQL_EXAMINED = 20_000

_without_values = lru_cache(maxsize=512)(samples.without_values)


class Profiler:
    """One process's measurements since its last report."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self._counts: dict[Subject, Counter[str]] = defaultdict(Counter)
        self._waiting: deque[tuple[Select, Footprint, int]] = deque(maxlen=MAX_WAITING)
        self._following = threading.Lock()
        self._reported = monotonic()
        self._loop = Loop("profiler", self._step, REPORT_EVERY)

    def count(self, subject: Subject, seconds: float) -> Counter[str] | None:
        """Count one call, and return the subject's counts unless too many others are being counted."""
        if subject not in self._counts:
            if len(self._counts) >= MAX_SUBJECTS:
                return None
            self._loop.start()
        counts = self._counts[subject]
        counts[CALLS] += 1
        counts[MICROSECONDS] += int(seconds * 1e6)
        return counts

    def follow(self, select: Select, footprint: Footprint, weight: int) -> None:
        if len(footprint.depends_on) <= MAX_SLOTS_FOLLOWED:
            self._waiting.append((select, footprint, weight))
            if footprint.stamp is None:  # its slots have to be looked at before they are written again
                self._loop.wake()

    def report(self) -> None:
        """Send the measurements to Redis. They are only samples, so an outage loses them."""
        self._follow_waiting()
        counted, self._counts, self._reported = self._counts, defaultdict(Counter), monotonic()
        if counted:
            with suppress(RedisAway):  # copied, since a query may still be adding to them
                samples.store(self.runtime, {each: Counter(dict(n)) for each, n in counted.copy().items()})

    def stop(self) -> None:
        self._loop.stop()

    def _step(self) -> None:
        if self.runtime.closed:
            self.stop()
        elif monotonic() - self._reported >= REPORT_EVERY:
            self.report()
        else:
            self._follow_waiting()

    def _follow_waiting(self) -> None:
        with self._following, suppress(RedisAway):
            while batch := [self._waiting.popleft() for _ in range(min(BATCH, len(self._waiting)))]:
                changes = changes_since_last_read(self.runtime, [footprint for _, footprint, _ in batch])
                for (select, _, weight), changed in zip(batch, changes, strict=True):
                    counts = self._counts[select]
                    counts[FOLLOWED] += weight
                    if changed == []:
                        counts[UNCHANGED] += weight
                    for part in _parts(changed or ()):
                        counts[DROPPED + part] += weight


def _parts(slots: Collection[str]) -> set[str]:
    return {"\n".join(part) for part in map(part_of, slots) if part}


def _weight(calls: int) -> int:
    """Return how many calls a sample stands for: 1 at first, and doubling as the calls do."""
    return 1 << ((calls - 1) // ALWAYS_SAMPLED).bit_length()


_profilers: list[Profiler] = []


def profiler() -> Profiler | None:
    """Return this process's profiler, or None if it has no Redis or is running a project's tests."""
    process = current()
    if process.runtime is None or (process.under_tests and not tests.serving):
        return None
    if not _profilers or _profilers[0].runtime is not process.runtime:
        _profilers[:] = [Profiler(process.runtime)]
    return _profilers[0]


def note_select(
    model: str,
    sql: str,
    params: Sequence[object],
    seconds: float,
    reason: str,
    culprit: str = "",
    footprint: Callable[[], Footprint] | None = None,
) -> None:
    """Count a SELECT that the database has answered.

    `footprint` is given for a miss, and for a read that only `serve=False` kept from the cache. It is called
    for sampled reads alone, and raises `Unserved` if the read would not have been served anyway.
    """
    if not is_observed.get() or (active := profiler()) is None:
        return
    select = Select(model, _without_values(sql[:MAX_SQL_EXAMINED]), str(reason), culprit)
    if (counts := active.count(select, seconds)) is None:
        return
    # The more often a shape runs, the fewer of its parameters are sampled. Choosing by a checksum keeps every
    # read of those, in every process, which is what a hit rate has to be measured on.
    weight = _weight(counts[CALLS])
    if weight > 1 and crc32(repr(params[:8]).encode(errors="replace")) % weight:
        return
    counts[CALLER + caller()] += weight
    if footprint is not None:
        try:
            active.follow(select, footprint(), weight)
        except Unserved as unserved:
            counts[f"{REFUSED}{unserved.reason}\n{unserved.culprit}"] += weight
        except Exception as error:  # with serving switched off, no fault of the read path may fail a query
            active.runtime.warn(f"A query on {model} is left out of the forecast: {type(error).__name__}.")


def note_commit(models: Collection[str], slots: Collection[str], seconds: float) -> None:
    """Count a commit that wrote these models and locked these slots. `seconds` is what that added to it."""
    if (active := profiler()) is None:
        return
    for model in models:
        counts = active.count(Write(model), seconds / len(models))
        if counts is not None and counts[CALLS] % (weight := _weight(counts[CALLS])) == 0:
            line = caller()
            for part in _parts(slots):
                counts[f"{CALLER}{part}\n{line}"] += weight
            slots = ()  # they are those of all the models
