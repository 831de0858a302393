"""Counts and times each shape of query that reaches the database, and samples a few calls of each.

A cache hit never comes here. A query pays for a dictionary lookup and a checksum, and Redis is called only
from a background thread.
"""

import atexit
import os
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from contextvars import ContextVar
from datetime import datetime
from functools import lru_cache
from zlib import crc32

from cacheguard.core.clock import monotonic
from cacheguard.core.errors import RedisAway, Unserved
from cacheguard.core.rng import random
from cacheguard.core.runtime import Runtime
from cacheguard.core.threads import Loop
from cacheguard.databases.process import current
from cacheguard.databases.test_runner import tests
from cacheguard.dependencies import part_of
from cacheguard.profiling import samples
from cacheguard.profiling.callers import caller, is_migrating
from cacheguard.profiling.samples import CALLER, CALLS, DROPPED, MICROSECONDS, REFUSED, SAMPLED, Subject
from cacheguard.profiling.shadow import Footprint, Forecast, changes_since_last_read
from cacheguard.profiling.unobserved import is_observed
from cacheguard.reasons import Reason, in_words

REPORT_EVERY = 5.0
# How many subjects are counted between two reports.
MAX_SUBJECTS = 500
# A sample costs more than its query. So only this many calls of a subject are all sampled in so many seconds.
ALWAYS_SAMPLED, THINNED_FOR = 4, 120.0
# A page whose templates are sampled can take a quarter longer, and one whose rows are, a few percent. So only
# a process's first pages all are. After this many, it is one in 32 at most, and one in 8.
TEMPLATES_ALWAYS_SAMPLED, PAGES_ALWAYS_TRACED, PAGES_UNTIL_THINNED = 16, 64, 256
# Which pages are traced is drawn anew after so many seconds.
DRAWN_FOR = 600
# Sampled reads that wait for the background thread, how many it takes at once, and the slots of each.
MAX_WAITING = 256
BATCH = 32
MAX_SLOTS_FOLLOWED = 200
MAX_SQL_EXAMINED = 20_000
# For one page. A task that it leaves running may go on making them.
MAX_SELECTS = 10_000

_OUTAGES = frozenset({Reason.REDIS_AWAY, Reason.NEW_PRIMARY, Reason.NOT_AUDITED, Reason.DATABASE_DOWN})

# While a sampled page is made: the seconds of each SELECT, which a reuse of its output would not save.
select_seconds: ContextVar[list[float] | None] = ContextVar("cacheguard_selects", default=None)

_without_values = lru_cache(maxsize=512)(samples.without_values)


class Profiler:
    """One process's measurements since its last report."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime, self.pid = runtime, os.getpid()
        self._counts: dict[Subject, Counter[str]] = defaultdict(Counter)
        self._waiting: deque[tuple[Subject, Forecast, int]] = deque(maxlen=MAX_WAITING)
        self._pages = 0
        # Each subject's calls since the sampling last began anew, and when that was.
        self._calls: Counter[Subject] = Counter()
        self._began = monotonic()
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
        self._calls[subject] += 1
        counts[MICROSECONDS] += int(seconds * 1e6)
        return counts

    def calls_of(self, subject: Subject) -> int:
        """Return the number by which a subject that has just been counted is sampled."""
        return self._calls[subject] or 1  # the report's thread may just have begun anew

    def has_counted(self, subject: Subject) -> bool:
        return subject in self._counts

    def weight_of_templates(self) -> int:
        """Count a page that is about to be made. Return how many it stands for, or 0 if it is no sample."""
        self._pages += 1
        weight = _weight(self._pages, TEMPLATES_ALWAYS_SAMPLED)
        return weight if random() * weight < 1 else 0

    def weight_of_page(self, question: object) -> int:
        """The same for the page as a whole. A hit needs the run before it, so all of one question count."""
        draw = self.pid, monotonic() // DRAWN_FOR
        return _weight_if_chosen((question, draw), self._pages, PAGES_ALWAYS_TRACED)

    def follow(self, shape: Subject, forecast: Forecast, weight: int) -> None:
        if len(forecast.footprint.depends_on) <= MAX_SLOTS_FOLLOWED:
            self._waiting.append((shape, forecast, weight))
            # Without a stamp, its slots have to be looked at before they are written again.
            if forecast.footprint.stamp is None or len(self._waiting) >= MAX_WAITING // 2:
                self._loop.wake()

    def report(self) -> None:
        """Send the measurements to Redis. They are only samples, so an outage loses them."""
        self._follow_waiting()
        counted, self._counts, self._reported = self._counts, defaultdict(Counter), monotonic()
        self._pages = min(self._pages, PAGES_UNTIL_THINNED)
        if self._reported - self._began > THINNED_FOR or len(self._calls) > 4 * MAX_SUBJECTS:
            self._calls, self._began = Counter(), self._reported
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
                changes = changes_since_last_read(self.runtime, [each.footprint for _, each, _ in batch])
                for (shape, forecast, weight), changed in zip(batch, changes, strict=True):
                    counts = self._counts[shape]
                    counts[SAMPLED] += weight
                    if changed == [] and forecast.needs:
                        counts[samples.saved_by(forecast.needs)] += weight
                    for part in _parts(changed or ()):
                        counts[DROPPED + part] += weight


def _parts(slots: Collection[str]) -> set[str]:
    return {"\n".join(part) for part in map(part_of, slots) if part}


def _weight(calls: int, always: int) -> int:
    """Return how many calls a sample stands for: 1 at first, and doubling as the calls do."""
    return 1 << ((calls - 1) // always).bit_length()


def _weight_if_chosen(question: object, calls: int, always: int) -> int:
    """Return the weight of a call that is sampled, and 0 for any other.

    The more calls there are, the fewer questions are sampled. Choosing by a checksum keeps every call that
    asks one of those, in every process, which is what a hit rate has to be measured on.
    """
    weight = _weight(calls, always)
    return 0 if weight > 1 and crc32(repr(question).encode(errors="replace")) % weight else weight


_profilers: list[Profiler] = []


@atexit.register
def _report_at_exit() -> None:
    """This runs before the runtimes are closed, which was registered earlier."""
    for each in _profilers:
        if each.pid == os.getpid() and not each.runtime.closed:
            each.report()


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
    forecast: Callable[[], Forecast] | None = None,
) -> None:
    """Count a SELECT that the database has answered.

    A miss has a `footprint`, and a bypass a `forecast`, which raises `Unserved` if no change would help.
    They are called for sampled reads alone.
    """
    if not is_observed.get() or (active := profiler()) is None:
        return
    if (selects := select_seconds.get()) is not None and len(selects) < MAX_SELECTS:
        selects.append(seconds)
    if reason in _OUTAGES:
        active.count(samples.OUTAGE, seconds)
        return
    shape = samples.QueryShape(model, _without_values(sql[:MAX_SQL_EXAMINED]), str(reason), culprit)
    if (counts := active.count(shape, seconds)) is None:
        return
    question = [each for each in params[:8] if type(each) is not datetime]  # which may be the current time
    if not (weight := _weight_if_chosen(question, active.calls_of(shape), ALWAYS_SAMPLED)):
        return
    counts[CALLER + caller()] += weight
    try:
        if forecast is not None:
            active.follow(shape, forecast(), weight)
        elif footprint is not None:
            active.follow(shape, Forecast((), footprint()), weight)
    except Unserved as unserved:
        counts[SAMPLED] += weight
        counts[REFUSED + in_words(unserved.reason, unserved.culprit)] += weight
    except Exception as error:  # the query has had its answer, and no fault of ours may fail it now
        active.runtime.warn(f"A query on {model} is left out of the forecast: {type(error).__name__}.")


def note_commit(models: Collection[str], slots: Collection[str], seconds: float) -> None:
    """Count a commit that wrote these models and locked these slots. `seconds` is what that added to it."""
    if not models or (active := profiler()) is None:
        return
    commits = samples.Commits(tuple(sorted(set(models))))
    if not active.has_counted(commits) and is_migrating():  # which says nothing of the site's traffic
        return
    counts, calls = active.count(commits, seconds), active.calls_of(commits)
    if counts is not None and calls % (weight := _weight(calls, ALWAYS_SAMPLED)) == 0:
        line = caller()
        for part in _parts(slots):
            counts[f"{CALLER}{part}\n{line}"] += weight
