"""Whether the cache can serve: the breaker, Redis, and each database's audit. Never raises for an outage."""

from contextlib import nullcontext, suppress
from dataclasses import dataclass

from django.db import Error, connections, router, transaction

from cacheguard.core.errors import RedisAway, Unserved
from cacheguard.operations import server
from cacheguard.operations.fleet import Fleet, Row
from cacheguard.operations.targets import guarded_models, runtime
from cacheguard.orm import ledger
from cacheguard.orm.process import current
from cacheguard.orm.routing import locate
from cacheguard.orm.types import ModelClass


@dataclass(frozen=True)
class DatabaseHealth:
    alias: str
    # Seconds since any process's latest audit began. Audits run only while there is traffic.
    audit_age: float | None = None
    backlog: int | None = None
    problem: str = ""


@dataclass(frozen=True)
class Health:
    # This process's breaker, after it has tried Redis.
    breaker_open: bool
    breaker_cause: str
    databases: list[DatabaseHealth]
    servers: list[server.Server]
    rows: list[Row]

    @property
    def problems(self) -> list[str]:
        away = [f"Redis is away, and reads go to the database. {self.breaker_cause}"] * self.breaker_open
        return away + [f"Database {each.alias}: {each.problem}" for each in self.databases if each.problem]


def health() -> Health:
    here = runtime()
    fleet, servers, rows = None, [], []
    with suppress(RedisAway):
        fleet = Fleet(here)
        servers, rows = server.servers(here.link), fleet.rows()
    aliases = {router.db_for_write(model) for model in guarded_models().values()} | {*here.project.databases}
    databases = [_database(alias, fleet) for alias in sorted(aliases)]
    is_open = here.breaker.is_open or fleet is None
    return Health(is_open, here.breaker.cause if is_open else "", databases, servers, rows)


def _database(alias: str, fleet: Fleet | None) -> DatabaseHealth:
    connection = connections[alias]
    try:
        database = current().database(connection)
    except Error:
        return DatabaseHealth(alias, problem="it can't be reached.")
    age = fleet.audit_age(database.audit.name) if fleet else None
    try:
        with transaction.atomic(alias) if connection.in_atomic_block else nullcontext():
            backlog = ledger.backlog(connection)
    except Error:
        return DatabaseHealth(alias, age, problem=f"{ledger.TABLE} can't be read. Has `migrate` run?")
    return DatabaseHealth(alias, age, backlog, database.refusal or database.audit.failure)


def why_not_served(model: ModelClass) -> str:
    try:
        cached, _ = locate(model, None, {})
        cached.database.refuse_known(cached.tables)
    except Unserved as unserved:
        return unserved.reason
    except Error:
        return "database down"
    return ""
