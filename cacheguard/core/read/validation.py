"""Shows that values which were read one after another were all current at one moment."""

from collections.abc import Sequence
from time import monotonic

from msgspec import Struct

from cacheguard.core.audit import Audit
from cacheguard.core.errors import Contended
from cacheguard.core.local.tier import LocalEntry
from cacheguard.core.read.read_slots import ask
from cacheguard.core.runtime import Runtime
from cacheguard.core.slots.source import Source


class Step(Struct):
    """Values that were read together, each known by the token that filled it."""

    source: Source
    generations: Sequence[str]
    stamp: Sequence[str]
    fills: dict[str, bytes]
    held: Sequence[LocalEntry] = ()


class ReadValidation(Struct):
    parts: int = 0
    copies: list[LocalEntry] = []
    steps: list[Step] = []
    # The step that saw all its values at once, after every other value was in hand.
    instant: Step | None = None

    def fills(self, source: Source, keys: Sequence[str]) -> dict[str, bytes]:
        steps = [step for step in self.steps if step.source is source]
        return {key: step.fills[key] for step in steps for key in keys if key in step.fills}

    def confirm(self, runtime: Runtime, audit: Audit) -> None:
        """Raise unless each value is unchanged, now that the last has been read."""
        for step in self.steps:
            if step is not self.instant:
                fills = step.fills
                answer = ask(runtime, audit, step.source, step.generations, list(fills), ["v"] * len(fills))
                if answer.stamp != step.stamp or answer.replies[::3] != list(fills.values()):
                    raise Contended("concurrent write")
        now = monotonic()
        for copy in (*self.copies, *(self.instant.held if self.instant else ())):
            if copy.expires <= now:
                raise Contended("concurrent write")
