"""Stand-ins for the parts of a request, which report what is read from them."""

from collections.abc import Callable, Mapping
from typing import Any

from django.http import HttpHeaders

# In place of a key: the reader has seen every key, or every header.
EVERY_KEY, EVERY_HEADER = ("every key",), ("every header",)


class WatchedDict(dict[str, Any]):
    """A copy of `META`, `COOKIES` or an ASGI scope, which calls `on_read` and `on_write` with each key.

    A change is made to the original as well.
    """

    __slots__ = ("on_read", "on_write", "original")
    cacheguard_unkeyable = True

    def __init__(
        self, original: dict[str, Any], on_read: Callable[[Any], None], on_write: Callable[[Any], None]
    ) -> None:
        super().__init__(unwatched(original))
        self.original, self.on_read, self.on_write = original, on_read, on_write

    def __getitem__(self, key: str) -> Any:
        self.on_read(key)
        return dict.__getitem__(self, key)

    def __contains__(self, key: object) -> bool:
        self.on_read(key)
        return dict.__contains__(self, key)

    def get(self, key: str, default: Any = None) -> Any:
        self.on_read(key)
        return dict.get(self, key, default)

    def __setitem__(self, key: str, value: object) -> None:
        self.on_write(key)
        dict.__setitem__(self, key, value)
        self.original[key] = value

    def update(self, /, *args: Any, **kwargs: Any) -> None:
        for key, value in dict(*args, **kwargs).items():
            self[key] = value

    def __reduce_ex__(self, protocol: object) -> tuple[type, tuple[object]]:
        return dict, (dict(self.items()),)


def _reporting(name: str, takes_key: bool, writes: bool) -> Callable[..., object]:
    def method(self: WatchedDict, /, *args: object) -> object:
        key = args[0] if takes_key else EVERY_KEY
        self.on_read(key)
        if writes:
            self.on_write(key)
            getattr(self.original, name)(*args)
        return getattr(dict, name)(self, *args)

    return method


# With an `__iter__` of its own, `dict(watched)` and `{**watched}` go through these too.
for _name in "iter reversed len repr eq ne or ror".split():
    setattr(WatchedDict, f"__{_name}__", _reporting(f"__{_name}__", takes_key=False, writes=False))
for _name in ("keys", "values", "items", "copy", "clear", "popitem", "__ior__"):
    setattr(WatchedDict, _name, _reporting(_name, False, writes=_name in ("clear", "popitem", "__ior__")))
for _name in ("pop", "setdefault", "__delitem__"):
    setattr(WatchedDict, _name, _reporting(_name, takes_key=True, writes=True))


def unwatched(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return a plain copy, without it counting as a read."""
    return dict(dict.items(given)) if isinstance(given, WatchedDict) else dict(given)


def headers_in(meta: Mapping[str, Any]) -> tuple[tuple[str, Any], ...]:
    if isinstance(meta, WatchedDict):
        meta.on_read(EVERY_HEADER)
    return tuple((key, value) for key, value in unwatched(meta).items() if HttpHeaders.parse_header_name(key))


class WatchedHeaders(HttpHeaders):
    """Django's own would read all of `META` at once."""

    cacheguard_unkeyable = True

    def __init__(self, meta: WatchedDict) -> None:
        self._meta = meta

    def __getitem__(self, key: str) -> Any:
        return self._meta[HttpHeaders.to_wsgi_name(key)]

    @property
    def _store(self) -> Any:  # type: ignore[override]
        """All that Django's other methods use."""
        return HttpHeaders(dict(headers_in(self._meta)))._store
