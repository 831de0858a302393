"""Seeds a site once, and gives each system a copy of it with a Redis of its own."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

from bench.contenders import GUARD, GUARDED, PLAIN
from bench.journeys.results import Result
from bench.network import LOOPBACK, Network
from bench.workers import Worker, environment
from tools.servers import PostgreSQL, Redis


class Site:
    # It has the modules `settings`, `seed` and `visits`.
    package: str

    def __init__(self, postgres: PostgreSQL, options: Mapping[str, object]) -> None:
        self._postgres = postgres
        self._options = options
        self._copies = count()

    @classmethod
    @contextmanager
    def open(cls, kept: Path | None = None, options: Mapping[str, object] | None = None) -> Iterator[Self]:
        """`kept` is a file for the seeded database's dump. `options` are added to the CACHEGUARD setting."""
        # Without autovacuum, every copy keeps the same query plans, and so the same order of unordered rows.
        with PostgreSQL("--autovacuum=off") as postgres:
            site = cls(postgres, options or {})
            site._seed(kept)
            yield site

    def copy(self, system: str, network: Network, cleanup: ExitStack) -> dict[str, str]:
        """Return the environment of a process that runs `system` on a new copy of the site."""
        name = self._copy_of(self._migrated if system in GUARDED else "seed")
        return self._variables(system, name, network, cleanup)

    def workers(self, systems: Sequence[str], network: Network, cleanup: ExitStack) -> dict[str, Worker]:
        return {
            system: cleanup.enter_context(Worker(self.package, self.copy(system, network, cleanup)))
            for system in systems
        }

    def prepare(self, folder: Path) -> dict[str, str]:
        """Fill a system's folder of files, and return any more variables that its process needs."""
        return {}

    def _seed(self, kept: Path | None) -> None:
        self._postgres.create("seed")
        if kept and kept.exists():
            self._postgres.execute("seed", kept.read_text())
        else:
            self._call(PLAIN, "seed", "seed:seed")
            if kept:
                kept.write_text(self._postgres.dump("seed"))
        self._postgres.execute("seed", "ANALYZE")

    @cached_property
    def _migrated(self) -> str:
        """A database with cacheguard's tables and triggers."""
        name = self._copy_of("seed")
        self._call(GUARD, name, "seed:migrate")
        return name

    def _copy_of(self, template: str) -> str:
        name = f"copy{next(self._copies)}"
        self._postgres.execute("postgres", f"CREATE DATABASE {name} TEMPLATE {template}")
        return name

    def _call(self, system: str, database: str, function: str) -> None:
        with ExitStack() as cleanup:
            variables = self._variables(system, database, LOOPBACK, cleanup)
            cleanup.enter_context(Worker(self.package, variables)).call(function)

    def _variables(self, system: str, name: str, network: Network, cleanup: ExitStack) -> dict[str, str]:
        media = cleanup.enter_context(TemporaryDirectory())
        given = network.addresses(self._postgres, name, cleanup.enter_context(Redis()), cleanup)
        given |= {"system": system, "media": media, "options": self._options}
        return environment(f"{self.package}.settings", given) | self.prepare(Path(media))


def take_turns(workers: Mapping[str, Worker], *options: object, together: bool = False) -> dict[str, Result]:
    """Run the site's journey on each system. They take turns, so that noise falls on all alike."""
    results = {system: Result() for system in workers}
    for warmed_up in [worker.start("visits:visits.begin", *options) for worker in workers.values()]:
        warmed_up.result()
    while True:
        turns = (worker.start("visits:visits.next_block") for worker in workers.values())
        blocks = [turn.result() for turn in (list(turns) if together else turns)]
        if None in blocks:
            return results
        for result, block in zip(results.values(), blocks, strict=True):
            result.blocks.append(block)
