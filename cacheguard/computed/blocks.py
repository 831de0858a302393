"""A block is one view, template fragment or function. The store is what one process knows of them all."""

import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any

from django.core.signals import setting_changed
from django.utils.autoreload import file_changed

from cacheguard import conf, shortcuts
from cacheguard.computed.causes import Cause, Why
from cacheguard.computed.surroundings import State, Surroundings, differences, first_of
from cacheguard.core.clock import monotonic
from cacheguard.core.local.sizes import size_of
from cacheguard.core.runtime import Runtime
from cacheguard.databases.process import Process, current
from cacheguard.memo import Memo
from cacheguard.profiling.callers import caller
from cacheguard.reads.explain import Read, listeners, tell_of
from cacheguard.reasons import in_words

# For how many seconds a key or a whole block is not reused once its output has differed.
OFF_FOR = 300
# One hit in so many runs anyway. A slow block gets more, so that the samples add about this much to a hit.
FEWEST_HITS, MOST_HITS, SAMPLE_SECONDS = 100, 5000, 20e-6
# A block's credit is the seconds by which keying and tracing may yet exceed what its hits save. One call
# takes no more than MOST_LOST from it, since a pause of the whole process is no cost of the block's.
FIRST_CREDIT, MOST_CREDIT, MOST_LOST = 0.25, 2.0, 0.025
# A fragment without credit runs as if it had no tag, and earns this share of that time for another try.
RETRY_SHARE = 0.03
# How many different culprits and lines are counted for one block.
MAX_CAUSES = 20
MAX_BLOCKS, MAX_PROVEN_READS = 5000, 50_000


class Block:
    """Counts its hits and runs, and can be turned off.

    Its events in `core.stats` are "hit", "run:<cause>|<culprit>|<line>", and the microseconds that calls
    have "saved" or "lost" against running without it.
    """

    def __init__(self, runtime: Runtime, label: str) -> None:
        """`label` is "page:", "fragment:" or "function:", and a name."""
        self._runtime = runtime
        self.label = label.replace(" ", "_")
        self._off_until = 0.0
        self._hits = 0
        self.credit = FIRST_CREDIT
        # Why the last traced run could not be kept, if it could not.
        self.refusal: Why | None = None
        self._causes: set[Why] = set()
        self._last_state: State | None = None

    def is_off(self) -> bool:
        return bool(self._off_until) and monotonic() < self._off_until

    def turn_off(self) -> None:
        self._off_until = monotonic() + OFF_FOR

    def gain(self, seconds: float) -> None:
        """Hear how much sooner a call ended than it would have as plain code. A loss is negative."""
        seconds = max(seconds, -MOST_LOST)
        self.credit = min(self.credit + seconds, MOST_CREDIT)
        self._runtime.stats.counts[self.label, "saved" if seconds > 0 else "lost"] += int(abs(seconds) * 1e6)

    def run_plainly(self, run: Callable[[], str]) -> str:
        """Run a fragment that has no credit."""
        self.ran(self.refusal or Why(Cause.NO_GAIN))
        began = monotonic()
        try:
            return run()
        finally:
            self.credit += RETRY_SHARE * (monotonic() - began)

    def is_due_for_sample(self, seconds: float) -> bool:
        self._hits += 1
        if self._hits < FEWEST_HITS or self._hits < min(seconds / SAMPLE_SECONDS, MOST_HITS):
            return False
        self._hits = 0
        return True

    def first_run_in(self, state: State) -> Why:
        """Name a part of the surroundings that is new, since one such as a request's id allows no hit."""
        last, self._last_state = self._last_state, state
        others = None if last is None else differences(last, state)
        return Why(Cause.SURROUNDINGS, first_of(others)) if others else Why(Cause.FIRST_RUN)

    def hit(self, saved: float) -> None:
        self._runtime.stats.counts[self.label, "hit"] += 1
        self.gain(saved)
        if listeners.get():
            self._tell(Read("", "", "reused", f"saved {max(saved, 0) * 1000:.1f} ms", caller=caller()))

    def ran(self, why: Why) -> None:
        if len(self._causes) < MAX_CAUSES:
            self._causes.add(why)
        self._runtime.start()
        counted = why if why in self._causes else Why(why.cause)
        self._runtime.stats.counts[self.label, f"run:{'|'.join(counted)}"] += 1
        if listeners.get():
            self._tell(
                Read("", "", "run", in_words(str(why.cause), why.culprit), caller=why.line or caller())
            )

    def _tell(self, read: Read) -> None:
        kind, _, name = self.label.partition(":")
        tell_of(read._replace(model=kind, key=name))


class Store:
    """The output itself is in the local tier, and shares its budget."""

    def __init__(self, process: Process) -> None:
        assert process.runtime is not None
        self.process, self.runtime, self.project = process, process.runtime, process.project
        self.serves = conf.policy().serve
        self.surroundings = Surroundings(process, self.project.computed_ignore)
        # By the hash of a block and a pattern of read.
        self.proven_reads: Memo[bool] = Memo(MAX_PROVEN_READS)
        self.runs: dict[Hashable, Future[None]] = {}
        self.lock = threading.Lock()
        self._blocks: dict[str, Block] = {}

    def excludes(self, path: str) -> bool:
        return path.startswith(tuple(self.project.computed_exclude))

    def block(self, kind: str, name: str) -> Block:
        label = f"{kind}:{name}" if len(self._blocks) < MAX_BLOCKS else f"{kind}:others"
        known = self._blocks.get(f"{kind}:{name}") or self._blocks.get(label)
        return known or self._blocks.setdefault(label, Block(self.runtime, label))

    def peek(self, key: Hashable) -> Any:
        """Only a hit counts as a use, so output that is never reused displaces nothing."""
        entry = self.runtime.local.entries.get(key)
        return entry and entry.value

    def touch(self, key: Hashable) -> None:
        self.runtime.local.last_known(key)

    def put(self, key: Hashable, value: object, size: int) -> None:
        self.runtime.local.keep_stale(key, value, size + size_of(key), 0)


_store: Store | None = None


def store() -> Store | None:
    """Return None where nothing may be reused."""
    global _store  # noqa: PLW0603
    process, found = current(), _store
    if process.refusal or not shortcuts.COMPUTED.is_on():
        return None
    if found is None or found.process is not process:
        found = _store = Store(process)
    return found if found.serves else None


def _forget(**_: object) -> None:
    """Every key names its store, so all output ends, as it must when `runserver` sees a template change."""
    global _store  # noqa: PLW0603
    _store = None


file_changed.connect(_forget)
setting_changed.connect(_forget)
