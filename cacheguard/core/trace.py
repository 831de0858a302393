"""Where the exits of reads find the computed block that is running, if there is one."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Protocol, TypeVar

T = TypeVar("T")


class Recorder(Protocol):
    """What the layers below `computed` know of a trace."""

    def served(self, answer: Callable[..., T], plan: Any, admission: Any, /, *args: Any) -> T:
        """Return `answer(plan, admission, *args)`, and record it."""

    def bypassed(self, result: object) -> None:
        """Hear what Django's compiler made of a SELECT that the database answered."""

    def refuse(self, reason: str, culprit: str = "") -> None:
        """Keep nothing of this block, or of any block around it."""


tracing: ContextVar[Recorder | None] = ContextVar("cacheguard_tracing", default=None)
