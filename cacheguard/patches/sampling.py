"""Forecasts what reusing pages or their templates would save.

Nothing is reused here, and the request and the context are left as they are. Every page has a checksum
taken, which shows whether it repeats. A sample is also watched as it is made, for whatever forbids reusing it
and for its templates.
"""

from collections.abc import Awaitable, Callable, Hashable, Iterator
from contextvars import ContextVar, Token
from time import perf_counter
from typing import Any, Literal

from django.conf import settings
from django.template import Context, Template

from cacheguard.computed import holes
from cacheguard.computed.blocks import MAX_BLOCKS, Store, store
from cacheguard.computed.calls import MAX_SELECTS, MAX_SHARE
from cacheguard.computed.causes import Cause, Why
from cacheguard.computed.checks import PAGES
from cacheguard.computed.fragments.forecast import TemplateForecast
from cacheguard.computed.pages import cause_against_keeping
from cacheguard.computed.trace import Trace, running
from cacheguard.core.trace import tracing
from cacheguard.memo import Memo
from cacheguard.profiling.profiler import Profiler, profiler, unserved_selects
from cacheguard.profiling.samples import REFUSED, REPEATED, SAMPLED, Need, PageViews, Remedy, saved_by
from cacheguard.reasons import in_words

MAX_OUTPUTS = 20_000
# About what the middleware adds to a page that it traces and can't reuse, as a share of its time.
TRACING_SHARE = 0.04
_SAVED = saved_by([Need(Remedy.PAGES)])

# By the hash of a block, or of a block and its output: when that would have been kept.
_kept: Memo[float] = Memo(MAX_OUTPUTS)
# For each view, what forbade keeping its last sample, or False if nothing did.
_refusals: Memo[Why | Literal[False]] = Memo(MAX_BLOCKS)


class _Listener(Trace):
    """A trace that records no read. It only hears of whatever forbids keeping output."""

    def __init__(self) -> None:
        super().__init__(timeout=0, has_stand_ins=True, suspect=None)
        self.is_recording = False

    @property
    def is_spent(self) -> bool:
        return self.why_not is not None


class _Visit:
    """One GET. The caller sets `response`."""

    response: Any = None

    def __init__(self, request: Any, active: Profiler, found: Store) -> None:
        self._request, self._active, self._project = request, active, found.project
        self._has_middleware = PAGES in (settings.MIDDLEWARE or ())
        # How many pages it stands for, or 0 if it is no sample.
        self._weight = active.weight_of_page()
        self.selects: list[float] = []
        self.is_over = False
        if self._weight:
            self.trace: Trace = _Listener()
            self.templates = TemplateForecast(self)

    def __enter__(self) -> None:
        self._tokens: list[Token[Any]] = [unserved_selects.set(self.selects)]
        if self._weight:
            self._tokens += [_sampled.set(self), tracing.set(self.trace)]
        self._began = perf_counter()

    def __exit__(self, *_: object) -> None:
        seconds, match = perf_counter() - self._began, self._request.resolver_match
        self.is_over = True  # a task that it left running still sees it
        for token in self._tokens:
            token.var.reset(token)
        if self.response is not None and match and "admin" not in match.app_names:  # a hit has no match
            self._count(match._func_path, seconds - (self.templates.own_seconds if self._weight else 0))

    def _count(self, view: str, seconds: float) -> None:
        if (counts := self._active.count(PageViews(view), seconds)) is None:
            return
        try:
            for name, amount in self._outcomes(view, seconds * 1e6):
                counts[name] += round(amount)
        except Exception as error:  # the page is made, and no fault of ours may fail it now
            self._active.runtime.warn(f"{view} is left out of the forecast: {type(error).__name__}.")

    def _outcomes(self, view: str, microseconds: float) -> Iterator[tuple[str, float]]:
        """Yield the names of counts, and what to add to each: a call for a refusal, and otherwise time."""
        request, response = self._request, self.response
        yield SAMPLED, microseconds
        if not self._has_middleware:  # which counts its own hits and reasons
            if self._weight:
                _refusals.put(view, self.trace.why_not or False)
            refusal = _refusals.get(view)
            if why := refusal or self._why_not():
                yield f"{REFUSED}{in_words(str(why.cause), why.culprit)}\n{why.line}", 1
            elif refusal is False and self.would_be_hit(_url_of(request), self._visitor(), response.content):
                yield _SAVED, microseconds - 1e6 * sum(self.selects)
                return
            yield _SAVED, -microseconds * TRACING_SHARE
        for name, saved in self.templates.gains if self._weight else ():
            yield REPEATED + name, saved * 1e6 * self._weight

    def _why_not(self) -> Why | None:
        if cause := cause_against_keeping(self._request, self.response):
            return Why(*cause)
        if len(self.response.content) > self._project.local_bytes * MAX_SHARE:
            return Why(Cause.TOO_LARGE)
        return Why(Cause.TOO_MANY_READS) if len(self.selects) > MAX_SELECTS else None

    def _visitor(self) -> Hashable:
        request = self._request
        has_session = getattr(vars(request).get("session"), "accessed", False)
        session = has_session and request.COOKIES.get(settings.SESSION_COOKIE_NAME)
        return session, request.META.get("HTTP_AUTHORIZATION")

    def would_be_hit(
        self, block: Hashable, inputs: Hashable, content: bytes, in_sample: bool = False
    ) -> bool:
        """As a real block, it is reused once two runs have agreed, and until its timeout.

        What is seen only in samples comes again less often, so it is given longer.
        """
        secret = str(dict.get(self._request.META, "CSRF_COOKIE", "")).encode()
        parts = holes.cut(content, dict.fromkeys(holes.tokens_in(content, secret), "token"))
        output, now = hash((block, inputs, parts)), perf_counter()
        timeout = self._project.computed_timeout * (self._weight if in_sample else 1)
        if (kept := _kept.get(output)) is not None and now - kept < timeout:
            if _kept.get(hash(block)):
                return True
            _kept.put(hash(block), now)
        _kept.put(output, now)
        return False

    def is_in_fragment(self) -> bool:
        trace = running()
        is_in_page = self._has_middleware and trace is not None and trace.parent is self.trace
        return trace is not self.trace and not is_in_page


_sampled: ContextVar[_Visit | None] = ContextVar("cacheguard_sampled_page", default=None)


def _url_of(request: Any) -> Hashable:
    return request.META.get("HTTP_HOST"), request.path, request.META.get("QUERY_STRING")


def _visit_of(request: Any) -> _Visit | None:
    active = profiler() if request.method == "GET" and running() is None else None
    if active is None or (found := store()) is None or found.excludes(request.path_info):
        return None
    return _Visit(request, active, found)


def around_respond(
    respond: Callable[..., object], handler: object, /, request: Any, *args: Any, **kwargs: Any
) -> object:
    if (visit := _visit_of(request)) is None:
        return respond(handler, request, *args, **kwargs)
    with visit:
        visit.response = respond(handler, request, *args, **kwargs)
    return visit.response


async def around_respond_async(
    respond: Callable[..., Awaitable[object]], handler: object, /, request: Any, *args: Any, **kwargs: Any
) -> object:
    if (visit := _visit_of(request)) is None:
        return await respond(handler, request, *args, **kwargs)
    with visit:
        visit.response = await respond(handler, request, *args, **kwargs)
    return visit.response


def around_render(
    render: Callable[..., str], template: Template, /, context: Any, *args: object, **kwargs: object
) -> str:
    page = _sampled.get()
    # Inside a fragment, a look at the context would count as a read of it.
    if page is None or page.is_over or page.is_in_fragment() or not isinstance(context, Context):
        return render(template, context, *args, **kwargs)
    return page.templates.render(template, context, lambda: render(template, context, *args, **kwargs))


def around_flatten(flatten: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    """A fragment that reads the whole context can't be keyed."""
    if (page := _sampled.get()) is not None:
        page.templates.flattened += 1
    return flatten(*args, **kwargs)
