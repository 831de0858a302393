"""`@cached`: `get_or_set` for a function."""

import hashlib
import inspect
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial, wraps
from pathlib import Path
from typing import Any, ParamSpec, Protocol, TypeVar, overload

from django.core.cache import DEFAULT_CACHE_ALIAS, caches
from django.core.cache.backends.base import DEFAULT_TIMEOUT, BaseCache
from django.core.exceptions import ImproperlyConfigured

from cacheguard.backend.arguments import UnkeyableArgument, canonical
from cacheguard.backend.cache import GuardedCache
from cacheguard.backend.computing import MISSING

P = ParamSpec("P")
R_co = TypeVar("R_co", covariant=True)
R = TypeVar("R")


class Cached(Protocol[P, R_co]):
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...
    def __get__(self, instance: object, owner: type | None = None) -> "Cached[..., R_co]": ...
    def cache_key(self, *args: P.args, **kwargs: P.kwargs) -> str: ...
    def invalidate(self, *args: P.args, **kwargs: P.kwargs) -> bool: ...
    async def ainvalidate(self, *args: P.args, **kwargs: P.kwargs) -> bool: ...
    def invalidate_all(self) -> None: ...


class _Keys:
    def __init__(
        self, function: Callable[..., object], name: str | None, key: Callable[..., object] | None
    ) -> None:
        self._name = name or _own_name(function)
        self._signature = inspect.signature(function)
        self._key = key
        # The digest keeps names apart, and the last word of the name is for people.
        word = "".join(filter(str.isalnum, self._name.rpartition(".")[2]))[:40]
        self.prefix = f"cached:{word}:{_digest(self._name)[:16]}:"

    def __call__(self, /, *args: object, **kwargs: object) -> str:
        if self._key:
            return self.prefix + _digest(self._text("what key= returned", self._key(*args, **kwargs)))
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        texts = {name: self._argument(name, value) for name, value in bound.arguments.items()}
        return self.prefix + _digest(canonical(texts))

    def _argument(self, name: str, value: object) -> str:
        if value is not self._signature.parameters[name].default:
            return self._text(f"the argument {name!r}", value)
        with suppress(UnkeyableArgument):
            return canonical(value)
        return "default"

    def _text(self, what: str, value: object) -> str:
        try:
            return canonical(value)
        except UnkeyableArgument as error:
            cause = str(error)
        except RecursionError:
            cause = "it contains itself, or is nested too deeply"
        raise UnkeyableArgument(
            f"{self._name} can't be cached by {what}: {cause}. Pass plain values, such as a primary key, "
            "or give @cached a key= function that returns them."
        )


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _own_name(function: Callable[..., object]) -> str:
    inner = inspect.unwrap(function)
    name = getattr(inner, "__qualname__", "")
    is_closure = "<locals>" in name and getattr(inner, "__closure__", None)
    if inspect.ismethod(function) or not inspect.isfunction(inner) or is_closure or "<lambda>" in name:
        raise TypeError(
            f"@cached needs name= for {name or type(inner).__name__}: lambdas, closures, partials and bound "
            "methods can share one name and still differ."
        )
    is_script = inner.__module__ in ("__main__", "__mp_main__")
    return f"{Path(inner.__code__.co_filename).stem if is_script else inner.__module__}.{name}"


async def _aget_or_set(
    cache: BaseCache, key: str, compute: Callable[[], Awaitable[object]], life: float | None
) -> object:
    if isinstance(cache, GuardedCache):
        return await cache.aget_or_set(key, compute, life)
    # Test settings often swap the backend, and Django's own would not await the coroutine.
    if (value := await cache.aget(key, MISSING)) is MISSING:
        await cache.aadd(key, value := await compute(), life)
    return value


def _invalidate_all(alias: str, prefix: str) -> None:
    cache = caches[alias]
    if not hasattr(cache, "delete_pattern"):
        raise NotImplementedError(f"The cache {alias!r} can't delete by pattern.")
    if prefix not in cache.make_key(prefix + _digest("")):
        raise ImproperlyConfigured(
            f"invalidate_all() can't find its keys, because the KEY_FUNCTION of {alias!r} rewrites them."
        )
    cache.delete_pattern(f"{prefix}*")


def _decorate(
    function: object, timeout: float | None, alias: str, key: Callable[..., object] | None, name: str | None
) -> object:
    if not callable(function) or isinstance(function, staticmethod):
        raise TypeError(
            "@cached goes directly on a function, below @classmethod, @staticmethod or @property, and takes "
            "its options by keyword: @cached(timeout=60)."
        )
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError("@cached can't store a generator. Return a list.")
    keys = _Keys(function, name, key)

    def call(*args: object, **kwargs: object) -> object:
        return caches[alias].get_or_set(keys(*args, **kwargs), partial(function, *args, **kwargs), timeout)

    async def acall(*args: object, **kwargs: object) -> object:
        compute = partial(function, *args, **kwargs)
        return await _aget_or_set(caches[alias], keys(*args, **kwargs), compute, timeout)

    wrapper: Any = wraps(function)(acall if inspect.iscoroutinefunction(function) else call)
    wrapper.cache_key = keys
    wrapper.invalidate = lambda *args, **kwargs: caches[alias].delete(keys(*args, **kwargs))
    wrapper.ainvalidate = lambda *args, **kwargs: caches[alias].adelete(keys(*args, **kwargs))
    wrapper.invalidate_all = partial(_invalidate_all, alias, keys.prefix)
    return wrapper


@overload
def cached(function: Callable[P, R], /) -> Cached[P, R]: ...
@overload
def cached(
    *,
    timeout: float | None = ...,
    alias: str = ...,
    key: Callable[..., object] | None = ...,
    name: str | None = ...,
) -> Callable[[Callable[P, R]], Cached[P, R]]: ...
def cached(
    function: object = MISSING,
    /,
    *,
    timeout: float | None = DEFAULT_TIMEOUT,
    alias: str = DEFAULT_CACHE_ALIAS,
    key: Callable[..., object] | None = None,
    name: str | None = None,
) -> object:
    """Cache a function's results by its arguments, or by what `key` makes of them."""
    decorate = partial(_decorate, timeout=timeout, alias=alias, key=key, name=name)
    return decorate if function is MISSING else decorate(function)
