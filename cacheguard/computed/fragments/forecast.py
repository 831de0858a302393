"""Works out, on a sampled page, what `{% computed %}` around each of its templates would save or cost.

Only a real fragment sees which variables it reads. Here they are those that the template's source names.
"""

import re
from collections.abc import Callable, Hashable
from functools import lru_cache
from time import perf_counter
from typing import Any, Protocol

from django.template.loader_tags import ExtendsNode

from cacheguard.computed.contents import Contents, Unkeyable
from cacheguard.computed.fragments.context import is_watched
from cacheguard.computed.fragments.tag import HOLES, ComputedNode
from cacheguard.computed.trace import Trace
from cacheguard.memo import Memo

# About what a fragment adds to a hit and to a traced run, apart from keying its variables, in seconds.
HIT_COST, RUN_COST = 0.00025, 0.00075
MAX_CANDIDATES = 2000
# A site can't override the first kind without another form renderer, and the admin is never served.
_DJANGOS_TEMPLATES = ("django/forms/", "admin/")
_TAG, _NAME = re.compile(r"{[{%].*?[%}]}"), re.compile(r"(?<![\w.|'\"/-])[a-zA-Z]\w*")

# The templates that are slow enough to gain, each with the variables that it and those inside it name.
candidates: Memo[frozenset[str]] = Memo(MAX_CANDIDATES)


class Page(Protocol):
    trace: Trace
    # The seconds of each SELECT that a hit would have to run again.
    selects: list[float]

    def visitor(self) -> Hashable: ...
    def would_be_hit(self, block: Hashable, inputs: Hashable, content: bytes) -> bool: ...


@lru_cache(maxsize=512)
def _names_in(source: str) -> frozenset[str]:
    return frozenset(name for tag in _TAG.findall(source) for name in _NAME.findall(tag)).difference(HOLES)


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
        known, began = candidates.get(name), perf_counter()
        inputs = None if known is None else _keyed(context, known)
        keying = perf_counter() - began
        self.own_seconds += keying

        before, trace.why_not = trace.why_not, None
        inner, named, selected, flattened = len(self.gains), len(self._named), len(selects), self.flattened
        variables, began = set(context.dicts[-1]), perf_counter() - self.own_seconds
        self._named.append(_names_in(template.source))
        try:
            text = render()
        finally:
            why_not, trace.why_not = trace.why_not, before or trace.why_not
        seconds = perf_counter() - self.own_seconds - began - sum(selects[selected:])
        if known is None and (seconds < HIT_COST + RUN_COST or not _can_take_the_tag(template)):
            return text

        names = candidates.put(name, frozenset().union(known or (), *self._named[named:]))
        doubt = "it reads `request`, which may need a stand-in" * ("request" in names)
        if new := sorted(map(str, set(context.dicts[-1]) - variables)):
            doubt = f"it sets `{new[0]}`, so put {{% with {new[0]}=None %}} just inside the tag"
        is_kept = inputs is not None and not (why_not or self.flattened > flattened or inputs.has_changed())
        key = inputs and inputs.digest, "request" in names and self._page.visitor()
        if is_kept and self._page.would_be_hit(name, key, text.encode(errors="replace")):
            self.gains[inner:] = [(f"{name}\n{doubt}", seconds - keying - HIT_COST)]
        elif known is not None:
            self.gains.append((f"{name}\n{doubt}", -keying - RUN_COST))
        return text


def _keyed(context: Any, names: frozenset[str]) -> Contents | None:
    values = [(name, context[name]) for name in sorted(names) if name in context]
    try:
        return Contents([each for each in values if not is_watched(each[1])], evaluates=False)
    except Unkeyable:
        return None


def _can_take_the_tag(template: Any) -> bool:
    return (
        bool(template.name)
        and not str(template.name).startswith(_DJANGOS_TEMPLATES)
        and not any(isinstance(node, ExtendsNode | ComputedNode) for node in template.nodelist)
    )
