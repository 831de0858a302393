"""Works out, on a sampled page, what `{% computed %}` around each of its templates would save or cost.

Only a real fragment sees which variables it reads. Here they are those that the template's source names.
"""

import re
from collections.abc import Callable, Hashable
from functools import lru_cache
from time import perf_counter
from typing import Any, Protocol

from django.template.loader_tags import ExtendsNode
from msgspec import Struct

from cacheguard.computed.contents import Contents, Unkeyable
from cacheguard.computed.fragments.tag import HOLES, ComputedNode
from cacheguard.computed.trace import Trace
from cacheguard.memo import Memo

# About what a fragment adds to a hit and to a traced run, apart from keying its variables, in seconds.
HIT_COST, RUN_COST = 0.00025, 0.00075
MAX_CANDIDATES = 2000
# A template is given up once keying it has taken this many seconds more than its hits would have saved,
# apart from this share of its own time.
CREDIT, FREE_SHARE = 0.05, 0.2
# A site can't override the first kind without another form renderer, and the admin is never served.
_DJANGOS_TEMPLATES = ("django/forms/", "admin/")
_TAG, _NAME = re.compile(r"{[{%].*?[%}]}"), re.compile(r"(?<![\w.|'\"/-])[a-zA-Z]\w*")


class _Candidate(Struct):
    """A template that is slow enough to gain."""

    # The variables that it and the templates inside it name.
    names: frozenset[str]
    credit: float
    # Those that can't be keyed, such as the request.
    unkeyed: frozenset[str] = frozenset(["request"])

    def key(self, context: Any) -> Hashable:
        found = []
        for name in sorted(self.names - self.unkeyed):
            try:
                found.append(Contents(context.get(name), evaluates=False).digest)
            except Unkeyable:
                self.unkeyed |= {name}
        return tuple(found)

    def doubt(self, set_by_it: set[object]) -> str:
        if set_by_it:
            name = min(map(str, set_by_it))
            return f"it sets `{name}`, so put {{% with {name}=None %}} just inside the tag"
        unkeyed = "`, `".join(sorted(self.unkeyed & self.names))
        return unkeyed and f"it reads `{unkeyed}`, which may need a stand-in"


candidates: Memo[_Candidate] = Memo(MAX_CANDIDATES)


class Page(Protocol):
    trace: Trace
    # The seconds of each SELECT, which a hit would have to run too.
    selects: list[float]

    def is_template_hit(self, name: str, inputs: Hashable, content: bytes) -> bool: ...


@lru_cache(maxsize=512)
def _names_in(source: str) -> frozenset[str]:
    names = frozenset(name for tag in _TAG.findall(source) for name in _NAME.findall(tag))
    return names.difference(HOLES, ["block"])


class TemplateForecast:
    def __init__(self, page: Page) -> None:
        self._page = page
        self.flattened = 0
        # The time that keying has added to the page.
        self.own_seconds = 0.0
        # For each rendering of a candidate: its name, a line with any doubt, and the seconds gained or lost.
        self.gains: list[tuple[str, float]] = []
        self._named: list[frozenset[str]] = []

    def render(self, template: Any, context: Any, render: Callable[[], str]) -> str:
        name, trace, selects = str(template.name or ""), self._page.trace, self._page.selects
        known, named, began = candidates.get(name), len(self._named), perf_counter()
        self._named.append(_names_in(template.source))
        if known is not None and known.credit < 0:
            return render()
        key = known.key(context) if known else ()
        keying = perf_counter() - began
        self.own_seconds += keying

        before, trace.why_not = trace.why_not, None
        inner, selected, flattened = len(self.gains), len(selects), self.flattened
        variables, began = set(context.dicts[-1]), perf_counter() - self.own_seconds
        try:
            text = render()
        finally:
            why_not, trace.why_not = trace.why_not, before or trace.why_not
        seconds = perf_counter() - self.own_seconds - began - sum(selects[selected:])
        if known is None:
            if seconds >= HIT_COST + RUN_COST and _can_take_the_tag(template):
                candidates.put(name, _Candidate(frozenset().union(*self._named[named:]), CREDIT))
            return text

        known.names = known.names.union(*self._named[named:])
        known.credit += FREE_SHARE * seconds - keying
        label = f"{name}\n{known.doubt(set(context.dicts[-1]) - variables)}"
        is_kept = not (why_not or self.flattened > flattened)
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
