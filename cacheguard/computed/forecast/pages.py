"""Works out, from a sample of GETs, what the page middleware or a fragment would save.

Nothing is reused here, and the request, the cursors and the caches are left as they are. So a sample gives
only checksums: of its output, and of the rows that the ORM gave it.
"""

import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextvars import ContextVar, Token
from itertools import chain
from time import perf_counter
from typing import Any, NamedTuple

from django.conf import settings
from django.http import HttpHeaders, parse_cookie

from cacheguard.computed import holes
from cacheguard.computed.blocks import OFF_FOR, Store
from cacheguard.computed.calls import MAX_SELECTS, MAX_SHARE
from cacheguard.computed.causes import Cause, Why
from cacheguard.computed.checks import PAGES
from cacheguard.computed.forecast.templates import TemplateForecast
from cacheguard.computed.pages import cause_against_keeping
from cacheguard.computed.reads import digest_of_rows
from cacheguard.computed.trace import MAX_READS, Rows, T, Trace, running
from cacheguard.computed.watching import headers_in
from cacheguard.core.trace import tracing
from cacheguard.memo import Memo
from cacheguard.profiling.profiler import Profiler, select_seconds
from cacheguard.profiling.samples import REFUSED, REPEATED, SAMPLED, Need, PageViews, Remedy, saved_by
from cacheguard.reads.admission import Admission
from cacheguard.reads.plans import Plan
from cacheguard.reasons import in_words

MAX_RUNS = 20_000
# About what the middleware adds to a page that it traces and can't reuse, as a share of its time.
TRACING_SHARE = 0.04
_SAVED = saved_by([Need(Remedy.PAGES)])


class _Run(NamedTuple):
    # Checksums: of its reads, its output, and all of its request's headers.
    reads: int
    output: int
    headers: int = 0
    at: float = 0.0
    is_kept: bool = False

    def is_like(self, other: "_Run") -> bool:
        """Whether they had one trace. With other headers and other output, one of those was read."""
        return self.reads == other.reads and (self.output == other.output or self.headers == other.headers)


# By the hash of a block and its inputs.
_last_runs: Memo[_Run] = Memo(MAX_RUNS)
# By the hash of a block: whether two runs have agreed, and until when it is off since two have not.
_proofs: Memo[tuple[bool, float]] = Memo(MAX_RUNS)


def _is_off(block: Hashable) -> bool:
    return perf_counter() < (_proofs.get(hash(block)) or (False, 0.0))[1]


def _would_be_hit(block: Hashable, inputs: Hashable, run: _Run, timeout: float) -> bool:
    """Follow the rules of `calls.py`, for a run that has just ended."""
    now, place = perf_counter(), hash((block, inputs))
    is_proven, off_until = _proofs.get(hash(block)) or (False, 0.0)
    if now < off_until:
        return False
    if (last := _last_runs.get(place)) is not None and last.is_like(run):
        is_recent = now - last.at < timeout
        if is_recent and last.is_kept:
            return True
        if is_recent or last.output == run.output:
            is_proven = last.output == run.output
            _proofs.put(hash(block), (is_proven, 0.0 if is_proven else now + OFF_FOR))
    _last_runs.put(place, run._replace(at=now, is_kept=is_proven))
    return False


class _Listener(Trace):
    """A trace that records no read. It hears of whatever forbids keeping output, and of the ORM's rows."""

    def __init__(self, wants_rows: bool) -> None:
        super().__init__(timeout=0, has_stand_ins=True, suspect=None)
        self.is_recording, self.wants_rows = False, wants_rows
        # A checksum of each query that gave rows, with those, and how many queries the database answered.
        self.answers: set[int] = set()
        self.bypasses = 0

    @property
    def is_spent(self) -> bool:
        return self.why_not is not None

    def served(self, answer: Callable[..., T], plan: Plan, admission: Admission, /, *args: Any) -> T:
        served: Any = super().served(answer, plan, admission, *args)
        self._hear(plan.key, served.rows)
        return served  # type: ignore[no-any-return]

    def bypassed(self, result: object) -> None:
        """The result is one row, a list of lists of rows, or else an iterator, which is left alone."""
        self.bypasses += 1
        if self.wants_rows and isinstance(result, list | tuple):
            rows = [result] if isinstance(result, tuple) else list(chain.from_iterable(result))
            self._hear(self.bypasses, rows)

    def include(self, inner: Trace) -> None:
        if self.wants_rows and self.why_not is None:
            self._note((read.question, read.digest) for read in inner.reads if not read.is_empty)

    def _hear(self, question: Hashable, rows: Rows) -> None:
        if rows and self.wants_rows and self.why_not is None:
            with self.refusing_on_error("a value from the database"):
                self._note([(question, digest_of_rows(rows))])

    def _note(self, answers: Iterable[Hashable]) -> None:
        self.answers.update(map(hash, answers))
        if len(self.answers) > MAX_READS or self.bypasses > MAX_SELECTS:
            self.decline(Cause.TOO_MANY_READS)


class Visit:
    """One GET. The caller sets `response`."""

    response: Any = None

    def __init__(self, request: Any, active: Profiler, found: Store) -> None:
        self._request, self._active, self._project = request, active, found.project
        self._has_middleware = PAGES in (settings.MIDDLEWARE or ())
        # How many pages it stands for, as a sample of templates and of whole pages. 0 if it is none.
        self._of_templates, self._of_pages = active.weight_of_templates(), 0
        if not self._has_middleware:  # which counts its own hits and reasons
            self._url = request.META.get("HTTP_HOST"), request.path, request.META.get("QUERY_STRING")
            self._credentials = (
                # `request.COOKIES` would keep its value, though a middleware may yet rewrite the header.
                parse_cookie(request.META.get("HTTP_COOKIE", "")).get(settings.SESSION_COOKIE_NAME),
                request.META.get("HTTP_AUTHORIZATION"),
            )
            self._of_pages = active.weight_of_page((self._url, self._credentials))
        self.selects: list[float] = []
        self.is_over = False
        self.templates = TemplateForecast(weakref.proxy(self))  # so that the response is freed at once

    def __enter__(self) -> None:
        self._tokens: list[Token[Any]] = []
        if self._of_templates or self._of_pages:
            self.trace = _Listener(wants_rows=bool(self._of_pages))
            self._tokens += [select_seconds.set(self.selects), tracing.set(self.trace)]
        if self._of_templates:
            self._tokens.append(sampled.set(self))
        self._began = perf_counter()

    def __exit__(self, *_: object) -> None:
        seconds, match = perf_counter() - self._began, self._request.resolver_match
        self.is_over = True  # a task that it left running still sees it
        for token in self._tokens:
            token.var.reset(token)
        if self.response is not None and match and "admin" not in match.app_names:  # a hit has no match
            self._count(match._func_path, seconds - self.templates.own_seconds)
        if self._of_pages:
            self.trace.wants_rows = False

    def _count(self, view: str, seconds: float) -> None:
        if (counts := self._active.count(PageViews(view), seconds)) is None:
            return
        try:
            for name, amount in self._outcomes(seconds * 1e6) if self._of_pages else ():
                counts[name] += round(amount * self._of_pages)
            for name, saved in self.templates.gains:
                counts[REPEATED + name] += round(saved * 1e6 * self._of_templates)
        except Exception as error:  # the page is made, and no fault of ours may fail it now
            self._active.runtime.warn(f"{view} is left out of the forecast: {type(error).__name__}.")

    def _outcomes(self, microseconds: float) -> Iterator[tuple[str, float]]:
        """Yield the names of counts, and what to add to each: a call for a refusal, and otherwise time."""
        yield SAMPLED, microseconds
        why = self.trace.why_not or self._why_not()
        if not why and self._is_hit():
            yield _SAVED, microseconds * (1 - TRACING_SHARE) - 1e6 * sum(self.selects)
            return
        if why := why or (Why(Cause.DIFFERS) if _is_off(self._url) else None):
            yield f"{REFUSED}{in_words(str(why.cause), why.culprit)}\n{why.line}", 1
        yield _SAVED, -microseconds * TRACING_SHARE

    def _why_not(self) -> Why | None:
        if cause := cause_against_keeping(self._request, self.response):
            return Why(*cause)
        is_large = len(self.response.content) > self._project.local_bytes * MAX_SHARE
        return Why(Cause.TOO_LARGE) if is_large else None

    def _is_hit(self) -> bool:
        """Of the headers that the page has read, only those are known that `Vary` names."""
        request, (session, authorization) = self._request, self._credentials
        has_session = getattr(vars(request).get("session"), "accessed", False)
        varying = {name.strip().lower() for name in self.response.get("Vary", "").split(",")} - {"cookie"}
        named = [request.META.get(HttpHeaders.to_wsgi_name(name)) for name in sorted(varying)]
        reads, headers = frozenset(self.trace.answers), repr(headers_in(request.META))
        run = _Run(hash(reads), self._checksum(self.response.content), hash(headers))
        visitor = has_session and session, authorization, *named
        return _would_be_hit(self._url, visitor, run, self._project.computed_timeout)

    def is_template_hit(self, name: str, inputs: Hashable, content: bytes) -> bool:
        """Its output stands for its reads. What is seen only in samples comes again less often."""
        output, timeout = self._checksum(content), self._project.computed_timeout * self._of_templates
        return _would_be_hit(name, (inputs, output), _Run(output, output), timeout)

    def _checksum(self, content: bytes) -> int:
        secret = str(dict.get(self._request.META, "CSRF_COOKIE", "")).encode()
        return hash(holes.cut(content, dict.fromkeys(holes.tokens_in(content, secret), "token")))

    def is_in_fragment(self) -> bool:
        trace = running()
        is_in_page = self._has_middleware and trace is not None and trace.parent is self.trace
        return trace is not self.trace and not is_in_page


# The page whose templates are being sampled.
sampled: ContextVar[Visit | None] = ContextVar("cacheguard_sampled_page", default=None)
