"""Replaces methods of Django's for which it has no hook."""

from collections.abc import Callable
from functools import wraps


def patch(owner: type, name: str, replacement: Callable[..., object]) -> None:
    method = getattr(owner, name)
    setattr(owner, name, wraps(method)(replacement))


def wrap(owner: type, name: str, around: Callable[..., object]) -> None:
    """Call `around` in place of the method, with the method as its first argument."""
    method = getattr(owner, name)
    patch(owner, name, lambda *args, **kwargs: around(method, *args, **kwargs))
