"""Gives each contender a database and a Redis server of its own.

On a shared server, cachex's tracking would hear of the others' writes, and take a share of the CPU.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from typing import NamedTuple

from bench.contenders import GUARD, PLAIN
from bench.network import LOOPBACK, Network
from bench.workers import Worker, environment
from tools.servers import PostgreSQL, Redis


class Site(NamedTuple):
    redis: Redis
    variables: dict[str, str]
    cleanup: ExitStack

    def worker(self) -> Worker:
        """Start another process of this contender."""
        return self.cleanup.enter_context(Worker("bench.workloads", self.variables))


class Arena:
    def __init__(self, postgres: PostgreSQL) -> None:
        self._postgres = postgres
        self._copies = count()
        postgres.create("seed")
        self._prepare(PLAIN, "seed", "data:seed")

    @contextmanager
    def sites(self, contenders: Iterable[str], network: Network = LOOPBACK) -> Iterator[dict[str, Site]]:
        with ExitStack() as cleanup:
            yield {each: self._site(each, self._copy(each), network, cleanup) for each in contenders}

    def _copy(self, contender: str) -> str:
        name = f"copy{next(self._copies)}"
        self._postgres.execute("postgres", f"CREATE DATABASE {name} TEMPLATE seed")
        if contender == GUARD:
            self._prepare(contender, name, "data:migrate")
        return name

    def _prepare(self, contender: str, database: str, function: str) -> None:
        with ExitStack() as cleanup:
            self._site(contender, database, LOOPBACK, cleanup).worker().call(function)

    def _site(self, contender: str, database: str, network: Network, cleanup: ExitStack) -> Site:
        redis = cleanup.enter_context(Redis())
        given = network.addresses(self._postgres, database, redis, cleanup) | {"contender": contender}
        return Site(redis, environment("bench.settings", given), cleanup)
