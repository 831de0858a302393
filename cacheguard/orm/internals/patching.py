"""Wraps a method of Django's for which it has no hook."""

from collections.abc import Callable
from functools import wraps
from typing import Any


def wrap(owner: type, name: str, around: Callable[..., Any]) -> None:
    method = getattr(owner, name)
    setattr(owner, name, wraps(method)(lambda *args, **kwargs: around(method, *args, **kwargs)))
