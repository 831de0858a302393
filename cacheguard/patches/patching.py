"""Replaces one function of Django's, for which it has no hook."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple

from cacheguard.schema.stock import foreign_module
from cacheguard.shortcuts import Shortcut


class Decorator(NamedTuple):
    """Marks a patch that makes its own wrapper of the function. That spares each use one call of `wrap`'s."""

    decorate: Callable[[Any], Callable[..., Any]]


def wrap(owner: object, name: str, around: Callable[..., Any] | Decorator) -> None:
    """Call `around` in place of the function, with that function as its first argument."""
    found = inspect.getattr_static(owner, name)
    original: Any = found.__func__ if type(found) is classmethod else getattr(owner, name)
    wrapper = around.decorate(original) if isinstance(around, Decorator) else _calling(around, original)
    wrapper = wraps(original)(wrapper)
    setattr(owner, name, classmethod(wrapper) if type(found) is classmethod else wrapper)


def _calling(around: Callable[..., Any], original: object) -> Callable[..., Any]:
    def call(*args: object, **kwargs: object) -> object:
        return around(original, *args, **kwargs)

    async def call_async(*args: object, **kwargs: object) -> object:
        return await around(original, *args, **kwargs)

    return call_async if inspect.iscoroutinefunction(around) else call


class Patch(NamedTuple):
    owner: Any
    name: str
    # The names of the leading parameters, which `around` relies on. It passes any others on.
    signature: str
    around: Callable[..., Any] | Decorator
    # What can't run without this patch.
    shortcut: Shortcut
    # Whether the shortcut runs in place of the function, or counts on what it returns. Then no other
    # package's patch may lie beneath ours.
    stands_in: bool = False

    def __str__(self) -> str:
        return f"{getattr(self.owner, '__name__', 'register_lookup').rpartition('.')[2]}.{self.name}"

    def install(self) -> None:
        found = inspect.getattr_static(self.owner, self.name, None)
        if found is None or not self._fits(found):
            self.shortcut.faults.append(f"this Django has no {self}({', '.join(self.signature.split())})")
            return
        if self.stands_in and (module := foreign_module(found)):
            self.shortcut.faults.append(f"{module} has patched {self}")
        wrap(self.owner, self.name, self.around)

    def _fits(self, found: Any) -> bool:
        expected = self.signature.split()
        parameters = inspect.signature(getattr(found, "__func__", found)).parameters.values()
        names = [each.name for each in parameters]
        # Another package's wrapper may pass its arguments on as `*args`, without naming them.
        if any(each.kind is each.VAR_POSITIONAL for each in parameters):
            names = expected
        # The first is `self`, by whatever name.
        return names[1 : len(expected)] == expected[1:]
