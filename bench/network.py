"""Puts latency between a contender and its servers."""

from contextlib import ExitStack
from typing import NamedTuple

from tools.servers import Delay, PostgreSQL, Redis


class Network(NamedTuple):
    """The seconds that are added each way, to Redis and to the database."""

    redis: float = 0
    database: float = 0

    def addresses(
        self, postgres: PostgreSQL, name: str, redis: Redis, cleanup: ExitStack
    ) -> dict[str, object]:
        """Return the database's settings and the URL of Redis, as seen across this network."""
        database, url = postgres.database(name), redis.url
        if self.database:
            database["PORT"] = cleanup.enter_context(Delay(postgres.port, self.database)).port
        if self.redis:
            url = cleanup.enter_context(Delay(redis.port, self.redis)).url
        return {"database": database, "redis": url}


LOOPBACK = Network()
ONE_MILLISECOND = Network(0.0005, 0.0005)  # for a round trip
