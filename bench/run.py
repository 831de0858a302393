"""What the parts of one run share."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from bench.arena import Arena
from bench.oscar.shop import Shop
from bench.report import Verdicts
from tools.servers import PostgreSQL


@dataclass
class Run:
    cleanup: ExitStack
    # In the mixed phase of Oscar's journey on loopback. The slower runs of it take a share of these.
    requests: int
    kept: Path | None
    chart: Path | None
    verdicts: Verdicts = field(default_factory=Verdicts)

    @cached_property
    def arena(self) -> Arena:
        return Arena(self.cleanup.enter_context(PostgreSQL(fsync=True)))

    @cached_property
    def shop(self) -> Shop:
        return self.cleanup.enter_context(Shop.open(self.kept))
