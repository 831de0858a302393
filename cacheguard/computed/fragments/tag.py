"""The `{% computed %}` tag. A fragment's inputs are the variables that it reads."""

from collections.abc import Collection, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from sys import getsizeof
from typing import Any

from django.template import Context, Node, NodeList, TemplateSyntaxError
from django.template.base import FilterExpression, Parser, Token, token_kwargs
from django.template.loader_tags import BLOCK_CONTEXT_KEY, BlockNode
from django.utils.functional import LazyObject, empty
from django.utils.html import escape
from django.utils.safestring import SafeString

from cacheguard.computed import holes
from cacheguard.computed.blocks import Block, Store, store
from cacheguard.computed.calls import Call, Output
from cacheguard.computed.causes import Cause, Why
from cacheguard.computed.contents import Contents, Unkeyable, serial
from cacheguard.computed.fragments.context import (
    DICTS,
    MISSING,
    Path,
    TagState,
    Variables,
    Watched,
    is_watched,
    path_in_words,
)
from cacheguard.computed.surroundings import holds_request
from cacheguard.computed.trace import under
from cacheguard.computed.watching import (
    EVERY_HEADER,
    EVERY_KEY,
    WatchedDict,
    headers_in,
)
from cacheguard.conf import SECONDS
from cacheguard.core.clock import monotonic

# The variables that are holes. A shorter value than this is no token.
HOLES, _SHORTEST_FILLING = ("csrf_token", "csp_nonce"), 22
# In place of a variable's name: the context's own `request`, which tags such as `{% url %}` use.
_REQUEST = ".request"


def parse(parser: Parser, token: Token) -> Node:
    """Reuse the fragment up to `{% endcomputed %}` for as long as all that it reads is unchanged.

    `timeout=10` sets its timeout. Any other `name=value` says what stands for the variable of that name.
    """
    bits = token.split_contents()[1:]
    stand_ins = token_kwargs(bits, parser)
    if bits:
        raise TemplateSyntaxError(f"'computed' takes only name=value options, not {bits[0]!r}.")
    nodes = parser.parse(("endcomputed",))
    parser.delete_first_token()
    return ComputedNode(nodes, stand_ins.pop("timeout", None), stand_ins)


class ComputedNode(Node):
    def __init__(
        self, nodelist: NodeList, timeout: FilterExpression | None, stand_ins: dict[str, FilterExpression]
    ) -> None:
        self.nodelist, self._timeout, self._stand_ins = nodelist, timeout, stand_ins

    def render(self, context: Context) -> str:
        timeout: Any = self._timeout and self._timeout.resolve(context)
        if self._timeout and not SECONDS.accepts(timeout):
            raise TemplateSyntaxError(f"'computed': timeout must be {SECONDS.expected}, not {timeout!r}.")
        if (found := store()) is None:
            return self.nodelist.render(context)
        line = self.token.lineno if self.token else 0
        block = found.block("fragment", f"{self.origin.template_name or 'a_string'!s}:{line}")
        if block.credit < 0:
            return block.run_plainly(partial(self.nodelist.render, context))
        try:
            stand_ins = Contents([each.resolve(context) for each in self._stand_ins.values()]).digest
        except Unkeyable as error:
            block.ran(Why(Cause.UNKEYABLE, f"a stand-in ({error})"))
            return self.nodelist.render(context)
        key = serial(self), stand_ins, context.autoescape, context.use_l10n, context.use_tz, _blocks(context)
        rendering = _Rendering(found, key, timeout, block, context, self._stand_ins)
        return rendering.result(partial(self.nodelist.render, context))  # type: ignore[no-any-return]


def _blocks(context: Context) -> Hashable:
    """Return which templates' versions of each `{% block %}` are still to be rendered."""
    inherited = context.render_context.get(BLOCK_CONTEXT_KEY)
    if inherited is None:
        return None
    return hash(tuple(serial(node) for nodes in inherited.blocks.values() for node in nodes))


class _Rendering(Call):
    def __init__(
        self,
        store: Store,
        key: Hashable,
        timeout: float | None,
        block: Block,
        context: Any,
        stand_ins: Collection[str],
    ) -> None:
        super().__init__(store, key, timeout)
        self._block, self._context, self._stand_ins = block, context, stand_ins
        self.is_watching = False
        self.dicts, self._request = context.dicts, getattr(context, "request", MISSING)
        self.has_stand_ins = any(
            name == "request" or holds_request(self.variable(name)) for name in stand_ins
        )
        self._values: dict[Path, Hashable] = {}
        self._contents: dict[Path, Contents] = {}
        self._faults: dict[Path, str] = {}
        # For each hole's variable, its value and whether that had been worked out before the fragment.
        self._holes: dict[str, tuple[Any, bool]] = {}

    def block(self) -> Block:
        return self._block

    def variable(self, name: Hashable) -> Any:
        for each in reversed(self.dicts):
            if name in each:
                return each[name]
        return MISSING

    def _find(self, path: Path) -> Any:
        value: Any = self._request if path[0] == _REQUEST else self.variable(path[0])
        for position, step in enumerate(path[1:]):
            if value is MISSING or not position or path[position] not in DICTS:
                value = getattr(value, step, MISSING)
            elif step is EVERY_HEADER:
                value = headers_in(value)
            else:
                value = dict(value) if step is EVERY_KEY else value.get(step, MISSING)
        return value

    def value_of(self, name: Path) -> Hashable:
        if name not in self._values:
            try:
                self._values[name] = self._key_of(name, self._find(name))
            except Exception as error:
                self._faults[name] = str(error) if type(error) is Unkeyable else type(error).__name__
                self._values[name] = object()  # equal to nothing
        return self._values[name]

    def _key_of(self, path: Path, value: Any) -> Hashable:
        name, is_lazy = path[0], issubclass(type(value), LazyObject)
        if name in HOLES and (is_lazy or (isinstance(value, str) and len(value) >= _SHORTEST_FILLING)):
            was_made = not is_lazy or value._wrapped is not empty
            self._holes[name] = value, was_made
            return "hole", was_made and name == "csp_nonce"  # a template can ask whether there is a nonce yet
        if is_watched(value):
            return "watched", serial(value.__class__)
        if type(value) is BlockNode and getattr(value, "context", None) is self._context:
            return "block", value.name  # `block.super` renders with this context, so it is watched too
        self._contents[path] = contents = Contents(value)
        self.evaluating += contents.evaluating
        return contents.digest

    def note(self, path: Path) -> None:
        if not self.is_watching or path in self.inputs or self.trace.why_not is not None:
            return
        began = monotonic()
        with under(self.trace.parent):  # loading a lazy user is no part of a fragment whose input that is
            self.inputs[path] = self.value_of(path)
        self.keying += monotonic() - began
        if path in self._faults:
            self.trace.decline(
                Cause.UNKEYABLE, f"{path_in_words(path)} ({self._faults[path]})", with_line=True
            )

    def note_change(self, what: str) -> None:
        if self.is_watching:
            self.trace.decline(Cause.CHANGES_INPUT, what, with_line=True)

    def read(self, path: Path) -> Any:
        """Return a variable or an attribute to the fragment."""
        if self._has_stand_in(path):
            return self._find(path)
        self.note(path)
        with under(self.trace.parent) if len(path) > 1 else nullcontext():  # it may be a property
            value = self._find(path)
        return self.given(path, value)

    def given(self, path: Path, value: Any) -> Any:
        """Return a value as the fragment gets it."""
        return Watched(self, path, value) if not self._has_stand_in(path) and is_watched(value) else value

    def _has_stand_in(self, path: Path) -> bool:
        return str(path[0]).lstrip(".") in self._stand_ins

    def watch(self, path: Path, original: dict[str, Any]) -> WatchedDict:
        """Return `META` or `COOKIES` to the fragment."""

        def on_read(key: object) -> None:
            self.note((*path, key))
            # Once the fragment takes no more notes, a block around it still has to hear of each read.
            if (*path, key) not in self.inputs and isinstance(original, WatchedDict):
                original.on_read(key)

        return WatchedDict(original, on_read, lambda _: self.note_change(path_in_words(path)))

    @contextmanager
    def watching(self) -> Iterator[None]:
        context, outer = self._context, Variables(self)
        states, own = context.render_context.dicts, dict[str, object]()
        self.is_watching = True
        # Django takes the first dict for the built-in names, and leaves it out of some copies.
        context.dicts = [outer, outer, own]
        context.render_context.dicts = [TagState(self, each) for each in states]
        if self._request is not MISSING:
            context.request = self.read((_REQUEST,))
        else:
            self.note((_REQUEST,))
        attributes = dict(vars(context))
        try:
            yield
        finally:
            if own or any(attributes.get(name, MISSING) is not each for name, each in vars(context).items()):
                self.trace.decline(Cause.CHANGES_INPUT, min(map(str, own), default="the context"))
            context.dicts, context.render_context.dicts, self.is_watching = self.dicts, states, False
            if self._request is not MISSING:
                context.request = self._request
            for name, value in own.items():
                context[name] = value

    def tokens(self) -> str:
        return "".join(each.text for path, each in self._contents.items() if path in self.inputs)

    def output_of(self, result: str) -> Output | None:
        fillings = {}
        for path, contents in self._contents.items():
            if path in self.inputs and contents.has_changed():
                self.trace.decline(Cause.CHANGES_INPUT, path_in_words(path))
        for name, (value, was_made) in self._holes.items():
            if (name,) in self.inputs and getattr(value, "_wrapped", None) is not empty:
                fillings[filling := str(value)] = name
                if len(filling) < _SHORTEST_FILLING or not (was_made or filling in result):
                    self.trace.decline(Cause.UNKEYABLE, name)
        if self.trace.why_not is not None:
            return None
        parts = holes.cut(result, fillings)
        filled_with = hash(tuple(fillings)) if fillings else None
        found = frozenset(parts[1::2])
        owner = self.csrf_secret() if found == set(fillings.values()) == {"csrf_token"} else b""
        return Output(parts, getsizeof(result), hash(parts), found, filled_with, owner)

    def csrf_secret(self) -> bytes:
        return holes.secret_in(str(self.variable("csrf_token")))

    def result_of(self, value: tuple[str, ...]) -> str:
        return SafeString(holes.fill(value, {name: escape(self.variable(name)) for name in value[1::2]}))
