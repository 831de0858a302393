"""What one run of a block read, and whatever it did that forbids keeping its output."""

import math
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from typing import Any, TypeVar

from django.core.cache.backends.base import BaseCache
from django.db import connections
from django.utils import timezone

from cacheguard.computed import clock, reads
from cacheguard.computed.causes import Cause, Why
from cacheguard.computed.contents import Contents, Unkeyable
from cacheguard.computed.reads import CacheRead, Read, Select, ServedRead
from cacheguard.core.clock import monotonic
from cacheguard.core.errors import Bypass
from cacheguard.core.trace import tracing
from cacheguard.profiling.callers import caller
from cacheguard.reads.admission import Admission
from cacheguard.reads.instants import moment_of
from cacheguard.reads.plans import Plan
from cacheguard.reasons import Reason
from cacheguard.schema.types import Connection

T = TypeVar("T")
Rows = Sequence[Sequence[object]]

MAX_READS = 20_000


def running() -> "Trace | None":
    """Return the innermost block's trace."""
    return tracing.get()  # type: ignore[return-value]


@contextmanager
def under(trace: "Trace | None") -> Iterator[None]:
    token = tracing.set(trace)
    try:
        yield
    finally:
        tracing.reset(token)


class Trace:
    def __init__(self, timeout: float, has_stand_ins: bool, suspect: Hashable) -> None:
        """`suspect` is the question whose answer ended the last output. The line that asks it is noted."""
        # Weak, since a trace is kept with its output.
        self._parent = weakref.ref(parent) if (parent := running()) else lambda: None
        self.began, self.started = clock.now(), monotonic()
        # When the output ends: by the monotonic clock, and by the time of day.
        self.expires, self.ends = self.started + timeout, math.inf
        self.reads: list[Read] = []
        # What the reads gave, each with its database's alias.
        self.rows: list[tuple[Rows, str]] = []
        self.why_not: Why | None = None
        # Whether the request is accounted for: the block is a page, or its caller said what stands for it.
        self.has_stand_ins = has_stand_ins
        self.suspect, self.suspect_line = suspect, ""
        # False once neither this block nor any around it can be kept, and after the run.
        self.is_recording = True
        # The seconds that its served reads took. Once they are cached, a plain run hardly spends those.
        self.reading = 0.0
        self._has_ended = False
        self._dormant: Plan | None = None

    @property
    def parent(self) -> "Trace | None":
        return self._parent()

    def end(self) -> None:
        if parent := self.parent:
            parent.include(self)
            parent.reading += self.reading
        self.is_recording, self._has_ended = False, True

    def wants_reads(self) -> bool:
        """Ask at each read. One by a task that has outlived the block would be missing from every trace."""
        if self._has_ended:
            self.refuse(Cause.THREAD, "a task that outlived its block")
        return self.is_recording

    @property
    def is_spent(self) -> bool:
        """Whether nothing that happens from now on can matter."""
        return not (self.is_recording or self._has_ended)

    def refuse(self, reason: str, culprit: str = "") -> None:
        """Keep nothing of this block, or of any block around it.

        A task that the block left running may call this later. The output is then no longer reused.
        """
        trace: Trace | None = self
        why = None
        while trace is not None:
            if trace.why_not is None:
                trace.why_not = why = why or Why(reason, culprit, caller())
            trace.is_recording, trace = False, trace.parent

    @contextmanager
    def refusing_on_error(self, culprit: str) -> Iterator[None]:
        """Surround the recording of a read, which has had its answer and must not fail now."""
        try:
            yield
        except Exception as error:
            self.refuse(
                Cause.UNKEYABLE, f"{culprit} ({error if type(error) is Unkeyable else type(error).__name__})"
            )

    def decline(self, cause: Cause, culprit: str = "", with_line: bool = False) -> None:
        """Keep nothing of this block. One around it can still be kept."""
        if self.why_not is None:
            self.why_not = Why(cause, culprit, caller() if with_line else "")
        if self.parent is None or not self.parent.is_recording:
            self.is_recording = False

    def note_request(self) -> None:
        """A request was used by a way that no fragment or function has among its inputs."""
        trace: Trace | None = self
        while trace is not None and not trace.has_stand_ins:
            trace.decline(Cause.HIDDEN_REQUEST, with_line=True)
            trace = trace.parent

    def include(self, inner: "Trace") -> None:
        """Take on the trace of a block inside this one."""
        if self.is_recording:
            self.reads += inner.reads
            self.rows += inner.rows
            self.expires, self.ends = min(self.expires, inner.expires), min(self.ends, inner.ends)
            if len(self.reads) > MAX_READS:
                self.refuse(Cause.TOO_MANY_READS)

    def _add(self, read: Read) -> None:
        self.reads.append(read)
        if self.suspect is not None and read.question == self.suspect and not self.suspect_line:
            self.suspect_line = caller()
        if len(self.reads) > MAX_READS:
            self.refuse(Cause.TOO_MANY_READS)

    def bypassed(self, result: object) -> None:
        """Hear what Django's compiler made of a SELECT that the database answered. `selected` records it."""

    def served(self, answer: Callable[..., T], plan: Plan, admission: Admission, /, *args: Any) -> T:
        """Return `answer(plan, admission, *args)`, and record it."""
        cached, token = plan.cached, tracing.set(None)  # a miss's own SELECT is no further read
        began = monotonic()
        try:
            served: Any = answer(plan, admission, *args)
        except Bypass as bypass:  # Django's cursor is asked next
            self._dormant = plan if bypass.reason == Reason.DORMANT else None
            raise
        except BaseException:
            self.refuse(Cause.FAILED_READ, cached.label)
            raise
        finally:
            tracing.reset(token)
        if served.is_stale:
            self.refuse(Cause.STALE, cached.label)
        elif served.stamp is None:
            self.refuse(Cause.UNCACHED, cached.label)
        elif self.wants_reads() and (digest := self._digest(served.rows, cached.alias)) is not None:
            place = admission.viewpoint, admission.tenant
            self._add(ServedRead(plan.key, digest, cached.label, not served.rows, plan, *place, self.began))
        self.reading += monotonic() - began
        return served  # type: ignore[no-any-return]

    def _digest(self, rows: Rows, alias: str) -> int | None:
        try:
            digest = reads.digest_of_rows(rows)
        except Exception:
            self.refuse(Cause.UNKEYABLE, "a value from the database")
            return None
        if rows:
            self.rows.append((rows, alias))
        return digest

    def selected(self, connection: Connection, sql: str, params: Any, rows: Rows) -> None:
        """Record a SELECT that went to the database."""
        name = reads.table_in(sql)
        if len(rows) > reads.MAX_ROWS:
            return self.refuse(Cause.TOO_MANY_READS, name)
        if connection.alias not in connections or connections[connection.alias] is not connection:
            return self.refuse(Cause.SQL, name)
        params = list(params) if isinstance(params, list | tuple) else params and dict(params)
        instants = self._instants_in(params, connection) if isinstance(params, list) else {}
        fixed = [None if at in instants else each for at, each in enumerate(params)] if instants else params
        keyed = Contents(fixed).digest
        if (digest := self._digest(rows, connection.alias)) is not None:
            place = reads.place_of(connection)
            question = (connection.alias, place, sql, keyed, *instants.items())
            read = Select(question, digest, name, not rows, connection.alias, place, sql, params, instants)
            read.dormant, self._dormant = self._dormant, None
            self._add(read)
        return None

    def _instants_in(self, params: list[object], connection: Connection) -> dict[int, int]:
        """Find the parameters that are a moment of this run, plus whole minutes.

        A fixed moment may look so by chance, but not with the same minutes in the next run.
        """
        found = {}
        for position, param in enumerate(params):
            if isinstance(param, str | datetime) and (moment := moment_of(param)):
                present = timezone.now()
                now = moment_of(connection.ops.adapt_datetimefield_value(present))
                if now is not None and (now.tzinfo is None) == (moment.tzinfo is None):
                    minutes, age = divmod((now - moment).total_seconds(), 60)
                    if age <= present.timestamp() - self.began:
                        found[position] = -int(minutes)
        return found

    def fetched(self, cache: BaseCache, key: str, version: int | None, value: object) -> None:
        """Record a read of the cache API. `value` is `ABSENT` if the key is."""
        if not self.wants_reads():
            return None
        alias = getattr(cache, "cacheguard_alias", None)
        if alias is None or type(key) not in (str, int):
            return self.refuse(Cause.CACHE_CALL, "get()")
        with self.refusing_on_error("a value in the cache"):
            digest, tenant = reads.digest_of_value(value), str(cache.make_key(""))
            question, name = (alias, tenant, version, key), f"the cache {alias!r}"
            self._add(CacheRead(question, digest, name, value is reads.ABSENT, alias, version, key, tenant))
        return None
