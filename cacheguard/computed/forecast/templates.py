"""Works out, on a sampled page, what `{% computed %}` around each of its templates would save or cost.

A template gets its variables as they are. So those that its earlier runs looked up are keyed beforehand.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from time import perf_counter
from typing import Any, Protocol

from django.template import Context, RequestContext
from django.template.loader_tags import ExtendsNode
from msgspec import Struct

from cacheguard.computed.contents import Contents, Unkeyable
from cacheguard.computed.fragments.tag import HOLES, ComputedNode
from cacheguard.computed.trace import Trace
from cacheguard.memo import Memo

# What a fragment may add to a hit and to a traced run, in seconds, apart from keying its variables. Both are
# on the high side, since it also keys the request and the thread's state, which we leave alone.
HIT_COST, RUN_COST = 0.001, 0.0015
MAX_CANDIDATES = 2000
# A template is given up once keying it has taken this many seconds more than its hits would have saved,
# apart from this share of its own time.
CREDIT, FREE_SHARE = 0.05, 0.2
# A site can't override the first kind without another form renderer, and the admin is never served.
_DJANGOS_TEMPLATES = ("django/forms/", "admin/")

_looked_up: ContextVar[set[Any]] = ContextVar("cacheguard_looked_up")


class _NotingContext(Context):
    """Notes which variables are looked up, by a template or by the code of its tags."""

    def __getitem__(self, key: Any) -> Any:
        _looked_up.get(set()).add(key)
        return super().__getitem__(key)

    def get(self, key: Any, *args: Any, **kwargs: Any) -> Any:
        _looked_up.get(set()).add(key)
        return super().get(key, *args, **kwargs)


class _NotingRequestContext(_NotingContext, RequestContext):
    pass


_NOTING: dict[type, type] = {Context: _NotingContext, RequestContext: _NotingRequestContext}
# A project's own class of context gets no forecast.
CONTEXTS = frozenset([*_NOTING, *_NOTING.values()])


@contextmanager
def _noting(context: Context) -> Iterator[set[Any]]:
    """Yield a set that gains the variables which are looked up in the context, or in a copy of it."""
    kind, names = type(context), set[Any]()
    context.__class__, token = _NOTING.get(kind, kind), _looked_up.set(names)
    try:
        yield names
    finally:
        context.__class__ = kind
        _looked_up.reset(token)
        _looked_up.get(set()).update(names)


class _Candidate(Struct):
    """A template that is slow enough to gain."""

    credit: float
    # The variables that it and the templates inside it have looked up.
    names: frozenset[str] = frozenset()
    # Those that can't be keyed, such as the request.
    unkeyed: frozenset[str] = frozenset(["request"])

    def inputs_in(self, context: Any) -> list[Contents]:
        found = []
        for name in sorted(self.names - self.unkeyed):
            try:
                found.append(Contents(context.get(name), evaluates=False))
            except Unkeyable:
                self.unkeyed |= {name}
        return found

    def learn(self, names: set[Any]) -> None:
        self.names |= {name for name in names.copy() if isinstance(name, str)}.difference(HOLES, ["block"])

    def doubt(self, set_by_it: set[object]) -> str:
        """Return what the tag needs beside it."""
        doubts = []
        if unkeyed := sorted(self.unkeyed - {"request"}):
            options = " ".join(f"{name}=…" for name in unkeyed)
            doubts.append(f"say what stands for what can't be keyed, as in {{% computed {options} %}}")
        if set_by_it:
            options = " ".join(f"{name}={name}" for name in sorted(map(str, set_by_it)))
            doubts.append(f"it sets a variable, so put {{% with {options} %}} just inside the tag")
        if "request" in self.names:
            doubts.append("it reads `request`, which may need a stand-in")
        return "; ".join(doubts)


candidates: Memo[_Candidate] = Memo(MAX_CANDIDATES)


class Page(Protocol):
    trace: Trace
    # The seconds of each SELECT, which a hit would have to run too.
    selects: list[float]

    def is_template_hit(self, name: str, inputs: Hashable, content: bytes) -> bool: ...


class TemplateForecast:
    def __init__(self, page: Page) -> None:
        self._page = page
        self.flattened = 0
        # The time that keying has added to the page.
        self.own_seconds = 0.0
        # For each rendering of a candidate: its name, a line with any doubt, and the seconds gained or lost.
        self.gains: list[tuple[str, float]] = []

    def render(self, template: Any, context: Any, render: Callable[[], str]) -> str:
        name, trace, selects = str(template.name or ""), self._page.trace, self._page.selects
        known, began = candidates.get(name), perf_counter()
        if known is not None and known.credit < 0:
            return render()
        inputs = known.inputs_in(context) if known else []
        keying = perf_counter() - began
        self.own_seconds += keying

        before, trace.why_not = trace.why_not, None
        inner, selected, flattened = len(self.gains), len(selects), self.flattened
        variables, began = set(context.dicts[-1]), perf_counter() - self.own_seconds
        try:
            with _noting(context) as names:
                text = render()
        finally:
            why_not, trace.why_not = trace.why_not, before or trace.why_not
        seconds = perf_counter() - self.own_seconds - began - sum(selects[selected:])
        if known is None:
            if seconds >= HIT_COST + RUN_COST and _can_take_the_tag(template):
                candidates.put(name, _Candidate(CREDIT)).learn(names)
            return text

        began = perf_counter()
        has_changed = any(map(Contents.has_changed, inputs))
        self.own_seconds += (comparing := perf_counter() - began)
        known.learn(names)
        known.credit += FREE_SHARE * seconds - keying - comparing
        label = f"{name}\n{known.doubt(set(context.dicts[-1]) - variables)}"
        is_kept = not (why_not or self.flattened > flattened or has_changed)
        key = tuple(each.digest for each in inputs)
        if is_kept and self._page.is_template_hit(name, key, text.encode(errors="replace")):
            self.gains[inner:] = [(label, seconds - keying - HIT_COST)]
            known.credit += seconds - HIT_COST
        else:
            self.gains.append((label, -keying - RUN_COST))
        return text


def _can_take_the_tag(template: Any) -> bool:
    return (
        bool(template.name)
        and not str(template.name).startswith(_DJANGOS_TEMPLATES)
        and not any(isinstance(node, ExtendsNode | ComputedNode) for node in template.nodelist)
    )
