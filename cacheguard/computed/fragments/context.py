"""Stand-ins for a template's context, which tell a fragment what it reads and changes."""

from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from functools import partial
from types import FunctionType, MethodType
from typing import Any, Protocol

from django.http import HttpRequest
from django.template.context import ContextDict
from django.template.library import InclusionNode
from django.template.loader_tags import BLOCK_CONTEXT_KEY, ExtendsNode, IncludeNode
from django.urls import ResolverMatch
from django.utils.functional import LazyObject

from cacheguard.computed.causes import Cause
from cacheguard.computed.trace import Trace, under
from cacheguard.computed.watching import (
    EVERY_KEY,
    WatchedDict,
    WatchedHeaders,
    unwatched,
)

# A variable's name, followed by the attributes and the key that lead to the input.
Path = tuple[Any, ...]

MISSING: Any = type("Missing", (), {})
# These count by what is read from them.
_WATCHED, DICTS = (HttpRequest, ResolverMatch), ("META", "COOKIES")
_INHERITANCE = (BLOCK_CONTEXT_KEY, ExtendsNode.context_key)


class Reader(Protocol):
    """One rendering of a fragment, as the stand-ins see it."""

    trace: Trace
    is_watching: bool
    # The context's own dicts.
    dicts: list[Any]

    def variable(self, name: Hashable) -> Any: ...
    def read(self, path: Path) -> Any: ...
    def given(self, path: Path, value: Any) -> Any: ...
    def watch(self, path: Path, original: dict[str, Any]) -> WatchedDict: ...
    def note_change(self, what: str) -> None: ...


def is_watched(value: object) -> bool:
    return not issubclass(type(value), LazyObject) and isinstance(value, _WATCHED)


def path_in_words(path: Path) -> str:
    return ".".join(step for step in path if isinstance(step, str)).lstrip(".")


def flattened(context: Any) -> WatchedDict | None:
    """Return `context.flatten()` inside a fragment, such that only the variables in use are inputs."""
    is_in_fragment = any(type(each) in (Variables, _Flattened) for each in context.dicts)
    return _Flattened(context.dicts) if is_in_fragment else None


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
        merged |= each.unnoted() if type(each) is Variables else unwatched(each)
    return merged


class Variables(MutableMapping[str, Any]):
    """The context from before the fragment, as one of its dicts."""

    cacheguard_unkeyable = True

    def __init__(self, rendering: Reader) -> None:
        self._rendering = rendering

    def __getitem__(self, name: str) -> Any:
        value = self._rendering.read((name,)) if isinstance(name, str) else self._unnamed(name)
        if value is MISSING:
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


class TagState(MutableMapping[Any, Any]):
    """One dict of the render context, where a tag such as `{% cycle %}` keeps state between its uses."""

    def __init__(self, rendering: Reader, state: MutableMapping[Any, Any]) -> None:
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


class Watched:
    """Stands in for the request, or its `resolver_match`. Each attribute that is read is an input."""

    __slots__ = ("__path", "__real", "__rendering")
    cacheguard_unkeyable = True

    def __init__(self, rendering: Reader, path: Path, real: object) -> None:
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
            if name in DICTS:
                return rendering.watch(path, getattr(real, name))
        if name == "headers":
            return WatchedHeaders(self.META)
        value = rendering.read(path)
        if value is MISSING:
            raise AttributeError(f"{real.__class__.__name__!r} object has no attribute {name!r}")
        return value

    def __setattr__(self, name: str, value: object) -> None:
        self.__rendering.note_change(path_in_words((*self.__path, name)))
        setattr(self.__real, name, value)

    def __delattr__(self, name: str) -> None:
        self.__rendering.note_change(path_in_words((*self.__path, name)))
        delattr(self.__real, name)

    def __repr__(self) -> str:
        return self.__real.__class__.__repr__(self)  # type: ignore[no-any-return]
