"""Shows that values which were read one after another were all current at one moment.

If this process holds a value's slots and its lease is live, no write can have come unheard. Otherwise Redis
is asked whether the slot still has the same fill. On a Cluster that takes a script for each slot, so there
the log is read instead, which names every written slot before its COMMIT.
"""

from collections.abc import Sequence

from msgspec import Struct

from cacheguard.core.audit import Audit
from cacheguard.core.clock import monotonic
from cacheguard.core.errors import Contended
from cacheguard.core.local.tier import LocalTier
from cacheguard.core.read.read_slots import StampedReply, ask
from cacheguard.core.runtime import Runtime
from cacheguard.core.slots.commands import NO_VALUES, SlotRead
from cacheguard.core.slots.source import Source
from cacheguard.reasons import Reason

# On a Cluster, more slots than this are checked against the log.
MAX_CHECKED_APART = 4


class Step(Struct, eq=False):
    """Values of one source that were read together."""

    source: Source
    # The token that filled each key.
    fills: dict[str, bytes]
    # The slots that they depend on, until when we hold them, and the local tier's version before the read.
    slots: list[str]
    held_until: float
    version: int
    # The generations that were taken from memory. They are current only while the lease says so.
    assumed: Sequence[str] = ()
    # A step at whose moment these values are known to have been current.
    current_at: "Step | None" = None

    def check(self) -> SlotRead:
        return SlotRead(self.source, list(self.fills), cap=NO_VALUES)

    def is_unlogged(self, local: LocalTier) -> bool:
        """Return whether the values were all stored, and this process has heard of no write to them since."""
        return all(self.fills.values()) and local.is_unchanged(self.slots, self.version)

    def matches(self, answer: StampedReply) -> bool:
        return answer.reply.values[::3] == list(self.fills.values())


class ReadValidation(Struct):
    parts: int = 0
    steps: list[Step] = []
    # The last atomic read, and a time before it. Every other value must have been current when it ran.
    instant: Step | None = None
    instant_after: float = 0.0

    def add(self, step: Step, is_instant: bool, after: float) -> None:
        self.steps.append(step)
        self.instant, self.instant_after = step if is_instant else None, after

    def fills(self, source: Source, keys: Sequence[str]) -> list[bytes]:
        steps = [step for step in self.steps if step.source is source]
        return [step.fills[key] for step in steps for key in keys if key in step.fills]

    def unheld(self, local: LocalTier) -> list[Step]:
        """Return the steps of which only Redis can say whether they are still current."""
        now = monotonic()
        is_leased = now < local.leased_until
        return [
            step
            for step in self.steps
            if not (is_leased and now < step.held_until and local.is_unchanged(step.slots, step.version))
        ]

    def confirm(self, runtime: Runtime, audit: Audit) -> None:
        """Raise unless each value is unchanged, now that the last has been read."""
        local, instant = runtime.local, self.instant
        steps = self.unheld(local)
        if steps and instant is not None:
            is_sure = not instant.assumed or (
                monotonic() < local.leased_until and local.is_unchanged(instant.assumed, instant.version)
            )
            steps = [
                step for step in steps if not (is_sure if step is instant else step.current_at is instant)
            ]
        is_costly = sum(len(step.fills) for step in steps) > MAX_CHECKED_APART and runtime.link.sharded
        if is_costly and runtime.lease.catch_up():
            steps = [step for step in steps if not step.is_unlogged(local)]
        if steps and not all(map(Step.matches, steps, ask(runtime, audit, [step.check() for step in steps]))):
            raise Contended(Reason.CONCURRENT_WRITE)
