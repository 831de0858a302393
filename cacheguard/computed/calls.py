"""Finds a block's output in this process's memory, or traces its run and decides whether to keep it.

A call's *key* holds the inputs that are known before the run, such as a URL. Under it are listed the
*shapes*: the sets of further inputs that runs have read, such as cookies. An entry lies under the key, a
shape and those inputs' values, so only a caller for whom every input that it read is the same finds it.

Two runs that had one trace and gave one output *prove* their shape and holes for their key, and their kinds
of read for their block. Output is kept only if all of those are proven.

With other values than in the proof, output with a CSRF token might also show it in a form that we can't find.
So until two runs with those values agree, it goes only to the token's *owner*.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Hashable, Iterator
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from hmac import compare_digest
from typing import Any

from asgiref.sync import sync_to_async
from msgspec import Struct
from msgspec.structs import replace

from cacheguard.computed import clock
from cacheguard.computed.blocks import OFF_FOR, Block, Store
from cacheguard.computed.causes import Cause, Why
from cacheguard.computed.reads import Check, Read, Select
from cacheguard.computed.surroundings import State, differences, first_of
from cacheguard.computed.trace import Trace, running, under
from cacheguard.core.clock import monotonic
from cacheguard.core.local.sizes import size_of

MAX_SHAPES = 16
# Each is run again for every hit.
MAX_SELECTS = 200
# One output and its trace may take this share of the local tier.
MAX_SHARE = 1 / 16
# About what a read costs in memory, with its plan.
READ_BYTES = 700
# How long a caller waits for another's run, and for how many runs. Cold output needs two.
WAIT, MAX_WAITS = 5.0, 3

# The runs that the caller is inside of, and so must not wait for.
_leading: ContextVar[tuple[Hashable, ...]] = ContextVar("cacheguard_leading", default=())


class Output(Struct):
    value: Any
    size: int
    # Equal for equal output.
    digest: Hashable
    holes: frozenset[str] = frozenset()
    # What filled its holes. Only runs in which that differs show that the output holds no other form of it.
    fillings: Hashable = None
    # The CSRF secret that its holes were filled from, if that is all they were filled from.
    owner: bytes = b""


class _Listing(Struct):
    block: Block
    shapes: tuple[tuple[Hashable, ...], ...] = ()
    # A hash of each shape that is proven, with its holes.
    proven: tuple[int, ...] = ()
    was_refused: bool = False
    off_until: float = 0.0

    def is_off(self) -> bool:
        return self.block.is_off() or (bool(self.off_until) and monotonic() < self.off_until)


class _Entry(Struct, eq=False):
    """One run. It keeps its trace and its output only if its patterns are proven."""

    block: Block
    # Of the trace, and of the output.
    signature: int
    digest: Hashable
    fillings: Hashable
    # A caller has to have the same surroundings, apart from those that the block sets by itself.
    state: State
    sets: set[str]
    began: float
    finished: float
    seconds: float
    # How many runs in a row have had a new trace.
    tries: int = 1
    trace: Trace | None = None
    check: Check | None = None
    value: Any = None
    # If there is one, the output is only for callers with this CSRF secret.
    owner: bytes = b""


class Call(ABC):
    """One call of a page, a fragment or a function."""

    # Whether the block may set the language, a tenant and the like by itself, as a page's middleware does.
    # If not, they are part of the key.
    sets_surroundings = False
    # Whether it may use a request that is none of its inputs. See `Trace`.
    has_stand_ins = False
    # The inputs that the run has read, with their values.
    inputs: dict[Any, Hashable]
    trace: Trace

    def __init__(self, store: Store, key: Hashable, timeout: float | None = None) -> None:
        self.store, self.inputs = store, {}
        self.began = monotonic()
        # The seconds that went into looking for output, and into keying inputs during the run. Of both,
        # `evaluating` went into lazy inputs, which the plain code would have loaded too.
        self._looking = self.keying = self.evaluating = 0.0
        self._timeout = store.project.computed_timeout if timeout is None else timeout
        self._state: State = {} if self.sets_surroundings else store.surroundings.now(evaluates=True)
        self._key = (store, key, *self._state.items())
        self._why = Why(Cause.FIRST_RUN)
        self._suspect: Hashable = None
        # What other callers must want, to wait for this run.
        self._run_key: Hashable = None
        self._run: Future[None] | None = None

    @abstractmethod
    def block(self) -> Block:
        """Return what was called. Asked after the run."""

    def value_of(self, name: Any) -> Hashable:
        """Return this caller's value of an input."""
        raise NotImplementedError

    def watching(self) -> AbstractContextManager[None]:
        """Fill `inputs` while the block runs."""
        return nullcontext()

    @abstractmethod
    def output_of(self, result: Any) -> Output | None:
        """Return what to keep of a result, or tell the trace why nothing can be kept."""

    @abstractmethod
    def result_of(self, value: Any) -> Any:
        """Return the caller's own result, from the value of an `Output`."""

    def csrf_secret(self) -> bytes:
        """Return the caller's, if it is known."""
        return b""

    def tokens(self) -> str:
        """Return a text with those inputs that may be tokens which expire."""
        return ""

    def result(self, run: Callable[[], Any]) -> Any:
        entry, result = self._look(), None
        for _ in range(MAX_WAITS):
            if entry or not (other := self._join()) or not wait([other], WAIT).done:
                break
            entry = self._look()
        if entry:
            return self.result_of(entry.value)
        try:
            with self._running():
                result = run()
        finally:
            with self._leaving():
                self._finish(result)
        return result

    async def aresult(self, run: Callable[[], Awaitable[Any]]) -> Any:
        """Waits on the event loop, since the other run may need the very thread that a wait would block."""
        entry, result = await sync_to_async(self._look)(), None
        for _ in range(MAX_WAITS):
            if entry or not (other := self._join()):
                break
            if not (await asyncio.wait([asyncio.wrap_future(other)], timeout=WAIT))[0]:
                break
            entry = await sync_to_async(self._look)()
        if entry:
            return self.result_of(entry.value)
        try:
            with self._running():
                result = await run()
        finally:
            with self._leaving():
                await sync_to_async(self._finish)(result)
        return result

    # Before the run

    def _look(self) -> _Entry | None:
        store, key = self.store, self._key
        if self.sets_surroundings:
            self._state = store.surroundings.now(evaluates=False)
        listing: _Listing | None = store.peek(key)
        if listing is None:
            self._run_key = key
            return None
        may_wait, nearest = not listing.was_refused, None
        for shape in () if listing.is_off() else listing.shapes:
            place = (key, shape, tuple(map(self.value_of, shape)))
            nearest = nearest or place
            if (entry := store.peek(place)) is None:
                continue
            if self._holds(entry):
                store.touch(key)
                store.touch(place)
                return entry  # type: ignore[no-any-return]
            nearest, may_wait = place, may_wait and entry.tries < MAX_WAITS
        self._run_key = nearest if may_wait and self._why.cause != Cause.SAMPLE else None
        return None

    def _holds(self, entry: _Entry) -> bool:
        trace, started, parent = entry.trace, monotonic(), running()
        if trace is None or entry.check is None:
            self._why = Why(Cause.SECOND_RUN)
        elif trace.why_not is not None:
            self._why = trace.why_not
        elif started >= trace.expires or clock.now() >= trace.ends:
            self._why = Why(Cause.EXPIRED)
        elif others := differences(entry.state, self._state) - entry.sets:
            self._why = Why(Cause.SURROUNDINGS, first_of(others))
        elif changed := _first_change(entry.check, parent):
            self._why, self._suspect = Why(Cause.CHANGED, changed.name), changed.question
        elif entry.owner and not self._may_use_as_owner(entry.owner, parent):
            self._why = Why(Cause.SECOND_RUN)
        elif entry.block.is_due_for_sample(entry.seconds):
            self._why = Why(Cause.SAMPLE)
        else:
            if parent is not None:
                parent.include(trace)
            entry.block.hit(entry.seconds - (monotonic() - self.began - self.evaluating))
            return True
        return False

    def _may_use_as_owner(self, owner: bytes, parent: Trace | None) -> bool:
        """Inside another block, the output would be the same in two runs, and so seem fit for everyone."""
        return not (parent and parent.is_recording) and compare_digest(owner, self.csrf_secret())

    def _join(self) -> Future[None] | None:
        """Return another caller's run that is worth waiting for, or else announce our own."""
        key, runs = self._run_key, self.store.runs
        self._looking = self._looking or monotonic() - self.began
        if key is None or key in _leading.get():
            return None
        with self.store.lock:
            if (other := runs.get(key)) is None:
                self._run = runs[key] = Future()
        return other

    @contextmanager
    def _running(self) -> Iterator[None]:
        self._before = self._state if self.sets_surroundings else self.store.surroundings.now(evaluates=False)
        self.trace = trace = Trace(self._timeout, self.has_stand_ins, self._suspect)
        leading = _leading.set((*_leading.get(), self._run_key))
        try:
            with under(trace), self.watching():
                yield
        except BaseException as error:
            trace.decline(Cause.EXCEPTION, type(error).__name__)
            raise
        finally:
            _leading.reset(leading)
            self._seconds = max(monotonic() - trace.started - self.keying - trace.reading, 0)

    # After the run

    @contextmanager
    def _leaving(self) -> Iterator[None]:
        """Then let those who wait for this run look again."""
        try:
            yield
        finally:
            if self._run is not None:
                del self.store.runs[self._run_key]
                self._run.set_result(None)

    def _finish(self, result: Any) -> None:
        trace, store, block, ended = self.trace, self.store, self.block(), monotonic()
        output = self.output_of(result) if trace.why_not is None else None
        sets = self._set_by_run() if trace.why_not is None else set()
        if trace.is_recording:
            trace.ends = min(trace.ends, clock.end_of_tokens(self.tokens(), trace.began))
        trace.end()
        before: _Listing | None = store.peek(self._key)
        listing = replace(before, block=block) if before else _Listing(block)
        if trace.why_not is None and output is not None and not listing.is_off():
            shape = tuple(self.inputs)
            listing.shapes = (shape, *(each for each in listing.shapes if each != shape))[:MAX_SHAPES]
            self._keep(listing, (self._key, shape, tuple(self.inputs.values())), output, sets)
        listing.was_refused = trace.why_not is not None
        if listing.is_off():
            listing.proven = ()
        if listing != before:
            store.put(self._key, listing, size_of((listing.shapes, listing.proven)))
        why = Why(Cause.DIFFERS) if listing.is_off() else self._why._replace(line=trace.suspect_line)
        if why.cause == Cause.FIRST_RUN and not self.sets_surroundings:
            why = block.first_run_in(self._state)
        block.ran(trace.why_not or why)
        block.refusal, trace.rows = trace.why_not, []
        block.gain(self.evaluating - self._looking - self.keying - (monotonic() - ended))

    def _set_by_run(self) -> set[str]:
        """Return the surroundings that the run has given new values. One that it cleared may be an input."""
        after = self.store.surroundings.now(evaluates=False)
        changed = differences(self._before, after)
        if changed and not self.sets_surroundings:
            self.trace.decline(Cause.CHANGES_INPUT, first_of(changed))
        return changed & after.keys()

    def _keep(self, listing: _Listing, place: Hashable, output: Output, sets: set[str]) -> None:
        trace, store, state = self.trace, self.store, self._state
        signature = hash(frozenset([read.gist() for read in trace.reads]))
        times = trace.began, monotonic(), self._seconds
        entry = _Entry(listing.block, signature, output.digest, output.fillings, state, sets, *times)
        last: _Entry | None = store.peek(place)
        is_proof, size = last is not None and self._agrees(listing, entry, last), size_of(state)
        is_repeat = last is not None and last.check and not last.owner and last.signature == signature
        is_for_all = is_proof or is_repeat or not (output.holes or output.fillings)
        entry.owner = b"" if is_for_all else output.owner
        if (is_proof or listing.proven) and (is_for_all or entry.owner) and not listing.is_off():
            # A read that gave two answers stays twice, so that no check passes.
            trace.reads = list({read.identity(): read for read in trace.reads}.values())
            if self._is_proven(listing, output, is_proof):
                size += output.size + self._make_reusable(entry, output)
        if size > store.project.local_bytes * MAX_SHARE:
            trace.decline(Cause.TOO_LARGE)
        if trace.why_not is None:
            store.put(place, entry, size)

    def _is_proven(self, listing: _Listing, output: Output, is_proof: bool) -> bool:
        """Return whether a proof covers this run. `is_proof` says that the run is one itself."""
        form, known = hash((listing.shapes[0], output.holes)), self.store.proven_reads
        patterns = {hash((listing.block, read.pattern())) for read in self.trace.reads}
        if not is_proof:
            return form in listing.proven and all(map(known.get, patterns))
        listing.proven = (form, *(each for each in listing.proven if each != form))[:MAX_SHAPES]
        for pattern in patterns:
            known.put(pattern, True)
        return True

    def _agrees(self, listing: _Listing, entry: _Entry, last: _Entry) -> bool:
        """Return whether this run and the last one for the same inputs prove each other."""
        entry.tries, entry.seconds = last.tries + 1, min(entry.seconds, last.seconds)
        if others := differences(last.state, entry.state) - entry.sets - last.sets:
            self._why = Why(Cause.SURROUNDINGS, first_of(others))
            return False
        entry.sets |= last.sets
        if last.signature != entry.signature:
            if entry.tries > MAX_WAITS:
                self._why = Why(Cause.OTHER_READS)
            return False
        if last.digest != entry.digest:
            # Many pages show the time of day, so a difference across the turn of a minute proves nothing.
            if last.began // 60 == clock.now() // 60:
                # Only a proof that has turned out false puts those of the block's other keys in doubt.
                listing.off_until = monotonic() + OFF_FOR
                if last.check:
                    entry.block.turn_off()
            return False
        return last.finished <= self.trace.started and not (
            entry.fillings and entry.fillings == last.fillings
        )

    def _make_reusable(self, entry: _Entry, output: Output) -> int:
        """Give the entry its output and its trace, and return the size of the trace."""
        trace = self.trace
        selects = [read for read in trace.reads if isinstance(read, Select)]
        if len(selects) > MAX_SELECTS:
            trace.decline(Cause.TOO_MANY_READS)
        trace.ends = min(trace.ends, clock.next_change(trace.rows, trace.began))
        entry.trace, entry.check, entry.value = trace, Check(trace.reads, trace.expires), output.value
        entry.tries = 0
        questions = sum(READ_BYTES + 2 * size_of(read.question) for read in trace.reads)
        return questions + sum(size_of(read.params) for read in selects)


def _first_change(check: Check, parent: Trace | None) -> Read | None:
    if parent is None:
        return check.first_change()
    with under(None):
        return check.first_change()
