"""Seeds the shop once, and gives each system a copy of it with a Redis of its own."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

from PIL import Image

from bench.contenders import CACHALOT, CACHEOPS, GUARD, PLAIN
from bench.network import LOOPBACK, Network
from bench.oscar.results import Result
from bench.workers import Worker, environment
from tools.servers import PostgreSQL, Redis

SYSTEMS = PLAIN, GUARD, CACHEOPS, CACHALOT


class Shop:
    def __init__(self, postgres: PostgreSQL, options: Mapping[str, object]) -> None:
        self._postgres = postgres
        self._options = options
        self._copies = count()

    def seed(self, kept: Path | None) -> None:
        self._postgres.create("seed")
        if kept and kept.exists():
            self._postgres.execute("seed", kept.read_text())
        else:
            with ExitStack() as cleanup:
                self._migrated(self._variables(PLAIN, "seed", LOOPBACK, cleanup), cleanup).call("seed:seed")
            if kept:
                kept.write_text(self._postgres.dump("seed"))
        self._postgres.execute("seed", "ANALYZE")

    def copy(self, system: str, network: Network, cleanup: ExitStack) -> dict[str, str]:
        """Return the environment of a process that runs `system` on a new copy of the shop."""
        name = f"copy{next(self._copies)}"
        self._postgres.execute("postgres", f"CREATE DATABASE {name} TEMPLATE seed")
        if system == GUARD:
            with ExitStack() as migrating:
                self._migrated(self._variables(system, name, LOOPBACK, migrating), migrating)
        return self._variables(system, name, network, cleanup)

    def workers(self, systems: Sequence[str], network: Network, cleanup: ExitStack) -> dict[str, Worker]:
        return {
            system: cleanup.enter_context(Worker("bench.oscar", self.copy(system, network, cleanup)))
            for system in systems
        }

    def _variables(self, system: str, name: str, network: Network, cleanup: ExitStack) -> dict[str, str]:
        media = cleanup.enter_context(TemporaryDirectory())
        Image.new("RGB", (300, 300), "teal").save(Path(media, "photo.jpg"))
        given = network.addresses(self._postgres, name, cleanup.enter_context(Redis()), cleanup)
        given |= {"system": system, "media": media, "options": self._options}
        return environment("bench.oscar.settings", given)

    def _migrated(self, variables: dict[str, str], cleanup: ExitStack) -> Worker:
        worker = cleanup.enter_context(Worker("bench.oscar", variables))
        worker.call("seed:migrate")
        return worker


@contextmanager
def open_shop(kept: Path | None = None, options: Mapping[str, object] | None = None) -> Iterator[Shop]:
    """`kept` is a file for the seeded database's dump, and `options` are added to the CACHEGUARD setting."""
    # Without autovacuum, every copy keeps the same query plans, and so the same order of unordered rows.
    with PostgreSQL("--autovacuum=off") as postgres:
        shop = Shop(postgres, options or {})
        shop.seed(kept)
        yield shop


def travel(
    workers: Mapping[str, Worker],
    requests: int,
    *,
    warm_pages: bool = True,
    together: bool = False,
    profile: Path | None = None,
    list_misses: bool = False,
) -> dict[str, Result]:
    """Run the journey on each system. They take turns, so that noise falls on all alike."""
    results = {system: Result() for system in workers}
    options = requests, warm_pages, profile, list_misses
    for warmed_up in [worker.start("visits:visits.begin", *options) for worker in workers.values()]:
        warmed_up.result()
    while True:
        turns = (worker.start("visits:visits.next_block") for worker in workers.values())
        blocks = [turn.result() for turn in (list(turns) if together else turns)]
        if None in blocks:
            return results
        for result, block in zip(results.values(), blocks, strict=True):
            result.blocks.append(block)
