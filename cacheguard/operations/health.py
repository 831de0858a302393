"""Whether the cache can serve: the breaker, Redis, and each database's audit. Never raises for an outage."""

from contextlib import nullcontext, suppress
from dataclasses import dataclass, field

from django.db import Error, connections, router, transaction

from cacheguard.core.client.diagnosis import diagnose
from cacheguard.core.clock import monotonic
from cacheguard.core.errors import RedisAway, Unserved
from cacheguard.databases.base.metadata import RECORDS
from cacheguard.databases.checks import why_writes_fail
from cacheguard.databases.ledger import unusable_tables
from cacheguard.databases.migrating import grouped, some_of
from cacheguard.databases.process import current
from cacheguard.operations import server
from cacheguard.operations.fleet import Fleet, Row
from cacheguard.operations.targets import guarded_models, runtime
from cacheguard.reads.routing import locate
from cacheguard.schema.types import ModelClass

# A failure that goes on is renewed sooner. An older one is never cleared if another process took over.
FAILURE_SHOWN = 5.0
MAX_BACKLOG = 500_000


@dataclass(frozen=True)
class DatabaseHealth:
    alias: str
    # Seconds since any process's latest audit began. Audits run only while there is traffic.
    audit_age: float | None = None
    backlog: int | None = None
    problem: str = ""
    # By model: why its table can't be served, such as missing triggers, and what to run or grant.
    tables: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Health:
    # This process's breaker, after it has tried Redis.
    breaker_open: bool
    breaker_cause: str
    # Why a Redis that answers can't serve rows, found by running the real scripts.
    redis_problems: list[str]
    databases: list[DatabaseHealth]
    servers: list[server.Server]
    rows: list[Row]

    @property
    def problems(self) -> list[str]:
        away = [f"Redis is away, and reads go to the database. {self.breaker_cause}"] * self.breaker_open
        databases = [f"Database {each.alias}: {each.problem}" for each in self.databases if each.problem]
        causes = grouped({label: why for each in self.databases for label, why in each.tables.items()})
        tables = [f"Not served: {some_of(labels)}. {why}" for why, labels in causes.items()]
        return away + self.redis_problems + databases + tables


def health(proving: bool = False) -> Health:
    """With `proving`, a write to each guarded table is tried and rolled back."""
    here = runtime()
    fleet, servers, rows = None, [], []
    with suppress(RedisAway):
        servers = server.servers(here.link)
        fleet = Fleet(here)
        rows = fleet.rows()
    aliases = {router.db_for_write(model) for model in guarded_models().values()} | {*here.project.databases}
    databases = [_database(alias, fleet, proving) for alias in sorted(aliases)]
    if here.breaker.is_open:
        return Health(True, here.breaker.cause, [], databases, servers, rows)
    return Health(False, "", diagnose(here.link), databases, servers, rows)


def _database(alias: str, fleet: Fleet | None, proving: bool) -> DatabaseHealth:
    connection = connections[alias]
    try:
        database = current().database(connection)
        with transaction.atomic(alias) if connection.in_atomic_block else nullcontext():
            backlog, tables = database.records.backlog(connection), database.vetting.problems(connection)
            cause = why_writes_fail(database, connection) if proving else ""
    except Error as error:
        return DatabaseHealth(alias, problem=unusable_tables(error))
    audit = database.audit
    failure = audit.failure if monotonic() - audit.failed < FAILURE_SHOWN else ""
    age = fleet.audit_age(audit.name) if fleet else None
    return DatabaseHealth(
        alias, age, backlog, database.refusal or cause or failure or _neglect(backlog, age), tables
    )


def _neglect(backlog: int, audit_age: float | None) -> str:
    if backlog <= MAX_BACKLOG or (audit_age is not None and audit_age < FAILURE_SHOWN):
        return ""
    return (
        f"{backlog:,} records are waiting, and no process reads them. `TRUNCATE {RECORDS}` is safe, and "
        "`manage.py cacheguard triggers --prune` takes the triggers off tables that are no longer guarded."
    )


def why_not_served(model: ModelClass) -> str:
    try:
        cached, _ = locate(model, None, {})
        cached.database.vetting.refuse_known(cached.tables)
    except Unserved as unserved:
        return unserved.reason
    except Error:
        return "database down"
    return ""
