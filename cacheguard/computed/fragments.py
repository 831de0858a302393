"""The `{% computed %}` tag. A fragment's inputs are the variables that it reads."""

from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from sys import getsizeof
from types import FunctionType, MethodType
from typing import Any

from django.http import HttpRequest
from django.template import Context, Node, NodeList, TemplateSyntaxError
from django.template.base import FilterExpression, Parser, Token, token_kwargs
from django.template.context import ContextDict
from django.template.library import InclusionNode
from django.template.loader_tags import BLOCK_CONTEXT_KEY, BlockNode, ExtendsNode, IncludeNode
from django.urls import ResolverMatch
from django.utils.functional import LazyObject, empty
from django.utils.html import escape
from django.utils.safestring import SafeString

from cacheguard.computed import holes
from cacheguard.computed.blocks import Block, Store, store
from cacheguard.computed.calls import Call, Output
from cacheguard.computed.causes import Cause, Why
from cacheguard.computed.contents import Contents, Unkeyable, serial
from cacheguard.computed.surroundings import holds_request
from cacheguard.computed.trace import under
from cacheguard.computed.watching import (
    EVERY_HEADER,
    EVERY_KEY,
    WatchedDict,
    WatchedHeaders,
    headers_in,
    unwatched,
)
from cacheguard.conf import SECONDS

# A variable's name, followed by the attributes and the key that lead to the input.
Path = tuple[Any, ...]

# The variables that are holes. A shorter value than this is no token.
_HOLES, _SHORTEST_FILLING = ("csrf_token", "csp_nonce"), 22
# In place of a variable's name: the context's own `request`, which tags such as `{% url %}` use.
_REQUEST = ".request"
# These count by what is read from them.
_WATCHED, _DICTS = (HttpRequest, ResolverMatch), ("META", "COOKIES")
_INHERITANCE = (BLOCK_CONTEXT_KEY, ExtendsNode.context_key)
_MISSING: Any = type("Missing", (), {})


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
        if block.skips_trace():
            return self.nodelist.render(context)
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
        self.dicts, self._request = context.dicts, getattr(context, "request", _MISSING)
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
        return _MISSING

    def _find(self, path: Path) -> Any:
        value: Any = self._request if path[0] == _REQUEST else self.variable(path[0])
        for position, step in enumerate(path[1:]):
            if value is _MISSING or not position or path[position] not in _DICTS:
                value = getattr(value, step, _MISSING)
            elif step is EVERY_HEADER:
                value = headers_in(value)
            else:
                value = dict(value) if step is EVERY_KEY else value.get(step, _MISSING)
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
        if name in _HOLES and (is_lazy or (isinstance(value, str) and len(value) >= _SHORTEST_FILLING)):
            was_made = not is_lazy or value._wrapped is not empty
            self._holes[name] = value, was_made
            return "hole", was_made and name == "csp_nonce"  # a template can ask whether there is a nonce yet
        if _is_watched(value):
            return "watched", serial(value.__class__)
        if type(value) is BlockNode and getattr(value, "context", None) is self._context:
            return "block", value.name  # `block.super` renders with this context, so it is watched too
        self._contents[path] = contents = Contents(value)
        return contents.digest

    def note(self, path: Path) -> None:
        if not self.is_watching or path in self.inputs or self.trace.why_not is not None:
            return
        with under(self.trace.parent):  # loading a lazy user is no part of a fragment whose input that is
            self.inputs[path] = self.value_of(path)
        if path in self._faults:
            self.trace.decline(Cause.UNKEYABLE, f"{_in_words(path)} ({self._faults[path]})", with_line=True)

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
        return _Watched(self, path, value) if not self._has_stand_in(path) and _is_watched(value) else value

    def _has_stand_in(self, path: Path) -> bool:
        return str(path[0]).lstrip(".") in self._stand_ins

    def watch(self, path: Path, original: dict[str, Any]) -> WatchedDict:
        """Return `META` or `COOKIES` to the fragment."""

        def on_read(key: object) -> None:
            self.note((*path, key))
            # Once the fragment takes no more notes, a block around it still has to hear of each read.
            if (*path, key) not in self.inputs and isinstance(original, WatchedDict):
                original.on_read(key)

        return WatchedDict(original, on_read, lambda _: self.note_change(_in_words(path)))

    @contextmanager
    def watching(self) -> Iterator[None]:
        context, outer = self._context, _Variables(self)
        states, own = context.render_context.dicts, dict[str, object]()
        self.is_watching = True
        # Django takes the first dict for the built-in names, and leaves it out of some copies.
        context.dicts = [outer, outer, own]
        context.render_context.dicts = [_TagState(self, each) for each in states]
        if self._request is not _MISSING:
            context.request = self.read((_REQUEST,))
        else:
            self.note((_REQUEST,))
        attributes = dict(vars(context))
        try:
            yield
        finally:
            if own or any(attributes.get(name, _MISSING) is not each for name, each in vars(context).items()):
                self.trace.decline(Cause.CHANGES_INPUT, min(map(str, own), default="the context"))
            context.dicts, context.render_context.dicts, self.is_watching = self.dicts, states, False
            if self._request is not _MISSING:
                context.request = self._request
            for name, value in own.items():
                context[name] = value

    def tokens(self) -> str:
        return "".join(each.text for path, each in self._contents.items() if path in self.inputs)

    def output_of(self, result: str) -> Output | None:
        fillings = {}
        for path, contents in self._contents.items():
            if path in self.inputs and contents.has_changed():
                self.trace.decline(Cause.CHANGES_INPUT, _in_words(path))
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


def _is_watched(value: object) -> bool:
    return not issubclass(type(value), LazyObject) and isinstance(value, _WATCHED)


def _in_words(path: Path) -> str:
    return ".".join(step for step in path if isinstance(step, str)).lstrip(".")


def flattened(context: Any) -> WatchedDict | None:
    """Return `context.flatten()` inside a fragment, such that only the variables in use are inputs."""
    is_watched = any(type(each) in (_Variables, _Flattened) for each in context.dicts)
    return _Flattened(context.dicts) if is_watched else None


class _Flattened(WatchedDict):
    """Repeats each read on the context's dicts as they were, which tells every fragment that it concerns."""

    def __init__(self, dicts: Sequence[Mapping[str, Any]]) -> None:
        self._sources: list[Collection[str]] = []
        self._written: set[str] = set()
        for each in dicts:
            if type(each) is _Flattened:
                self._sources += [*each._sources, set(each._written)]
            else:
                self._sources.append(set(each) if type(each) in (dict, ContextDict) else each)
        super().__init__(
            _unnoted(dicts), partial(_look_up, [*self._sources, self._written]), self._written.add
        )


def _look_up(sources: Sequence[Collection[str]], name: Any) -> None:
    for each in reversed(sources):
        if name is EVERY_KEY:
            list(each)
        elif name in each:
            return


def _unnoted(dicts: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Merge a context's dicts, without it counting as a read."""
    merged: dict[str, Any] = {}
    for each in dicts:
        merged |= each.unnoted() if type(each) is _Variables else unwatched(each)
    return merged


class _Variables(MutableMapping[str, Any]):
    """The context from before the fragment, as one of its dicts."""

    cacheguard_unkeyable = True

    def __init__(self, rendering: _Rendering) -> None:
        self._rendering = rendering

    def __getitem__(self, name: str) -> Any:
        value = self._rendering.read((name,)) if isinstance(name, str) else self._unnamed(name)
        if value is _MISSING:
            raise KeyError(name)
        return value

    def unnoted(self) -> dict[str, Any]:
        rendering = self._rendering
        return {name: rendering.given((name,), each) for name, each in _unnoted(rendering.dicts).items()}

    def _unnamed(self, key: object) -> Any:
        """Some tags keep their state under a key of another type."""
        self._rendering.note_change("the context")
        return self._rendering.variable(key)

    def __setitem__(self, name: str, value: object) -> None:
        self._rendering.note_change(str(name))
        dicts = self._rendering.dicts
        next((each for each in reversed(dicts) if name in each), dicts[0])[name] = value

    def __delitem__(self, name: str) -> None:
        self._rendering.note_change(str(name))
        del next(each for each in reversed(self._rendering.dicts) if name in each)[name]

    def __iter__(self) -> Iterator[str]:
        if self._rendering.is_watching:
            self._rendering.trace.decline(Cause.UNKEYABLE, "the whole context", with_line=True)
        return iter({name: None for each in self._rendering.dicts for name in each})

    def __len__(self) -> int:
        return sum(1 for _ in self)


class _TagState(MutableMapping[Any, Any]):
    """One dict of the render context, where a tag such as `{% cycle %}` keeps state between its uses."""

    def __init__(self, rendering: _Rendering, state: MutableMapping[Any, Any]) -> None:
        self._rendering, self._state = rendering, state

    def _use(self, key: object) -> MutableMapping[Any, Any]:
        # Blocks are in the fragment's key, and the others only remember which templates they have loaded.
        if not isinstance(key, IncludeNode | InclusionNode) and key not in _INHERITANCE:
            self._rendering.note_change(f"the state of {key if isinstance(key, str) else type(key).__name__}")
        return self._state

    def __getitem__(self, key: object) -> Any:
        return self._use(key)[key]

    def __setitem__(self, key: object, value: object) -> None:
        self._use(key)[key] = value

    def __delitem__(self, key: object) -> None:
        del self._use(key)[key]

    def __iter__(self) -> Iterator[object]:
        return iter(self._use("every tag"))

    def __len__(self) -> int:
        return len(self._use("every tag"))


class _Watched:
    """Stands in for the request, or its `resolver_match`. Each attribute that is read is an input."""

    __slots__ = ("__path", "__real", "__rendering")
    cacheguard_unkeyable = True

    def __init__(self, rendering: _Rendering, path: Path, real: object) -> None:
        for name, value in (("rendering", rendering), ("path", path), ("real", real)):
            object.__setattr__(self, f"_Watched__{name}", value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.__real.__class__  # type: ignore[no-any-return]

    def __getattr__(self, name: str) -> Any:
        rendering, path, real = self.__rendering, (*self.__path, name), self.__real
        if not rendering.is_watching or rendering.trace.why_not is not None:
            return getattr(real, name)
        with under(rendering.trace.parent):
            method = getattr(real.__class__, name, None)
            if isinstance(method, FunctionType) and getattr(getattr(real, name), "__func__", None) is method:
                return MethodType(method, self)  # type: ignore[arg-type]
            if name in _DICTS:
                return rendering.watch(path, getattr(real, name))
        if name == "headers":
            return WatchedHeaders(self.META)
        value = rendering.read(path)
        if value is _MISSING:
            raise AttributeError(f"{real.__class__.__name__!r} object has no attribute {name!r}")
        return value

    def __setattr__(self, name: str, value: object) -> None:
        self.__rendering.note_change(_in_words((*self.__path, name)))
        setattr(self.__real, name, value)

    def __delattr__(self, name: str) -> None:
        self.__rendering.note_change(_in_words((*self.__path, name)))
        delattr(self.__real, name)

    def __repr__(self) -> str:
        return self.__real.__class__.__repr__(self)  # type: ignore[no-any-return]
