"""Keeps an operator's own queries out of the figures and the advice that they are looking at."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

is_observed: ContextVar[bool] = ContextVar("cacheguard_is_observed", default=True)


@contextmanager
def unobserved() -> Iterator[None]:
    token = is_observed.set(False)
    try:
        yield
    finally:
        is_observed.reset(token)
