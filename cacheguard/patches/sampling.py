"""Watches a sample of pages being made, to forecast what reusing them or their templates would save.

Nothing is reused here, and the request and the context are left as they are. A page that is no sample pays
for a checksum and a count, and each of its templates for one look at a context variable.
"""

import re
from collections.abc import Awaitable, Callable, Hashable, Iterator
from contextvars import ContextVar
from functools import lru_cache
from time import perf_counter
from typing import Any

from django.conf import settings
from django.template import Context, Template
from django.template.loader_tags import ExtendsNode

from cacheguard.computed import holes
from cacheguard.computed.blocks import Store, store
from cacheguard.computed.calls import MAX_SELECTS
from cacheguard.computed.causes import Cause, Why
from cacheguard.computed.checks import PAGES
from cacheguard.computed.fragments.tag import ComputedNode
from cacheguard.computed.pages import _why_not
from cacheguard.computed.trace import Trace, running
from cacheguard.core.trace import tracing
from cacheguard.memo import Memo
from cacheguard.profiling.profiler import Profiler, profiler, unserved_selects
from cacheguard.profiling.samples import REFUSED, REPEATED, SAMPLED, Need, PageViews, Remedy, saved_by
from cacheguard.reasons import in_words

# A quicker template gains nothing, since a hit has to key its variables.
SHORTEST_TEMPLATE = 0.001
MAX_OUTPUTS = 20_000
# A site can't override the first kind without another form renderer, and the admin is never served.
_DJANGOS_TEMPLATES = ("django/forms/", "admin/")

# By the hash of a block, or of a block and its output: when that would have been kept.
_kept: Memo[float] = Memo(MAX_OUTPUTS)


class _Listener(Trace):
    """A trace that records no read. It only hears of whatever forbids keeping output."""

    def __init__(self) -> None:
        super().__init__(timeout=0, has_stand_ins=True, suspect=None)
        self.is_recording = False

    @property
    def is_spent(self) -> bool:
        return self.why_not is not None


class _SampledPage:
    def __init__(self, request: Any, found: Store) -> None:
        self.request, self.timeout = request, found.project.computed_timeout
        self.has_middleware = PAGES in (settings.MIDDLEWARE or ())
        self.trace = _Listener()
        self.selects: list[float] = []
        self.flattened = self.request_readers = 0
        self.is_over = False
        # The templates that repeated their output, but for those inside such a one, with the seconds saved.
        self.templates: list[tuple[str, float]] = []

    def would_be_hit(self, block: Hashable, visitor: Hashable, content: bytes) -> bool:
        """As a real block, it is reused once two runs have agreed, and until its timeout."""
        secret = str(dict.get(self.request.META, "CSRF_COOKIE", "")).encode()
        parts = holes.cut(content, dict.fromkeys(holes.tokens_in(content, secret), "token"))
        output, now = hash((block, visitor, parts)), perf_counter()
        if (kept := _kept.get(output)) is not None and now - kept < self.timeout:
            if _kept.get(hash(block)):
                return True
            _kept.put(hash(block), now)
        _kept.put(output, now)
        return False

    def is_in_fragment(self) -> bool:
        trace = running()
        is_in_page = self.has_middleware and trace is not None and trace.parent is self.trace
        return trace is not self.trace and not is_in_page

    def render(self, template: Any, context: Any, render: Callable[[], str]) -> str:
        name = str(template.name or "")
        before, self.trace.why_not = self.trace.why_not, None
        inner, selects, flattened = len(self.templates), len(self.selects), self.flattened
        readers, names = self.request_readers, set(context.dicts[-1])
        self.request_readers += _reads_request(template.source)
        began = perf_counter()
        try:
            text = render()
        finally:
            why_not, self.trace.why_not = self.trace.why_not, before or self.trace.why_not
        saved = perf_counter() - began - sum(self.selects[selects:])
        if (
            saved >= SHORTEST_TEMPLATE
            and name
            and not (why_not or self.flattened > flattened or name.startswith(_DJANGOS_TEMPLATES))
            and not any(isinstance(node, ExtendsNode | ComputedNode) for node in template.nodelist)
            and self.would_be_hit(name, None, text.encode(errors="replace"))
        ):
            doubt = "it reads `request`, which may need a stand-in" * (self.request_readers > readers)
            if new := sorted(map(str, set(context.dicts[-1]) - names)):
                doubt = f"it sets `{new[0]}`, so put {{% with {new[0]}=None %}} just inside the tag"
            self.templates[inner:] = [(f"{name}\n{doubt}", saved)]
        return text

    def outcomes(self, response: Any, seconds: float) -> Iterator[tuple[str, float]]:
        """Yield the names of counts, and the seconds to add to each."""
        request = self.request
        yield SAMPLED, seconds
        if not self.has_middleware:  # which counts its own hits and reasons
            cause = _why_not(request, response) or (
                len(self.selects) > MAX_SELECTS and (Cause.TOO_MANY_READS, "")
            )
            if why := self.trace.why_not or (cause and Why(*cause)):
                yield f"{REFUSED}{in_words(str(why.cause), why.culprit)}\n{why.line}", seconds
            elif self.would_be_hit(_url_of(request), _visitor_of(request), response.content):
                yield saved_by([Need(Remedy.PAGES)]), seconds - sum(self.selects)
                return
        for name, saved in self.templates:
            yield REPEATED + name, saved


_sampled: ContextVar[_SampledPage | None] = ContextVar("cacheguard_sampled_page", default=None)


@lru_cache(maxsize=512)
def _reads_request(source: str) -> bool:
    return bool(re.search(r"{[{%][^}]*\brequest\b", source))


def _url_of(request: Any) -> Hashable:
    return request.META.get("HTTP_HOST"), request.path, request.META.get("QUERY_STRING")


def _visitor_of(request: Any) -> Hashable:
    has_session = getattr(vars(request).get("session"), "accessed", False)
    session = has_session and request.COOKIES.get(settings.SESSION_COOKIE_NAME)
    return session, request.META.get("HTTP_AUTHORIZATION")


class _Visit:
    """Times one GET, and watches it if it is a sample. The caller sets `response`."""

    response: Any = None

    def __init__(self, request: Any, active: Profiler, found: Store) -> None:
        self._request, self._active = request, active
        self._weight = active.weight_of_page(_url_of(request))
        self._page = _SampledPage(request, found) if self._weight else None

    def __enter__(self) -> None:
        if page := self._page:
            self._tokens = _sampled.set(page), unserved_selects.set(page.selects), tracing.set(page.trace)
        self._began = perf_counter()

    def __exit__(self, *_: object) -> None:
        seconds, match = perf_counter() - self._began, self._request.resolver_match
        if page := self._page:
            page.is_over = True  # a task that it left running still sees it
            for token in self._tokens:
                token.var.reset(token)  # type: ignore[arg-type]
        if self.response is not None and match and "admin" not in match.app_names:  # a hit has no match
            self._count(match._func_path, seconds)

    def _count(self, view: str, seconds: float) -> None:
        if (counts := self._active.count(PageViews(view), seconds)) is None or self._page is None:
            return
        try:
            for name, amount in self._page.outcomes(self.response, seconds):
                counts[name] += int(amount * self._weight * 1e6)
        except Exception as error:  # the page is made, and no fault of ours may fail it now
            self._active.runtime.warn(f"{view} is left out of the forecast: {type(error).__name__}.")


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
    return page.render(template, context, lambda: render(template, context, *args, **kwargs))


def around_flatten(flatten: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    """A fragment that reads the whole context can't be keyed."""
    if (page := _sampled.get()) is not None:
        page.flattened += 1
    return flatten(*args, **kwargs)
