"""One database as this process knows it: its name, its audit, and which tables may be served."""

import logging
import secrets
from collections.abc import Iterable, Mapping, Sequence
from time import monotonic
from typing import Any

from cacheguard.core.audit import Audit
from cacheguard.core.errors import Bypass
from cacheguard.core.runtime import Runtime
from cacheguard.core.slots.source import Value
from cacheguard.orm.dependencies import SlotNames
from cacheguard.orm.schema.tables import Table
from cacheguard.orm.schema.vendors import vendor_of
from cacheguard.orm.writes.records import DatabaseLedger

logger = logging.getLogger("cacheguard")

# How long what the catalogue said of a table holds, when no generation tells of a change.
CATALOGUE_LIFE = 1.0
REFUSAL_LIFE = 60.0
# Options that decide which tables a name refers to.
_SCHEMA_OPTIONS = ("service", "options", "assume_role", "read_default_file", "unix_socket", "init_command")


class Database:
    def __init__(self, runtime: Runtime, connection: Any, under_tests: bool) -> None:
        self.alias: str = connection.alias
        self.vendor = vendor_of(connection)
        name, self.refusal = self.vendor.describe(connection)
        in_memory = not name
        self.name = name or f"memory-{secrets.token_hex(6)}"
        self.slots = SlotNames(self.name)
        self.configured_name = connection.settings_dict["NAME"]
        # Databases that share a name share their invalidations, but never their values.
        given = connection.settings_dict
        self.place = repr(
            [given["HOST"], str(given["PORT"]), given["USER"], *map(given["OPTIONS"].get, _SCHEMA_OPTIONS)]
        )
        # No thread of ours may hold a test database open, or meet a test runner's blocker.
        self.inline = in_memory or under_tests
        audit = Audit(
            f"{self.name} at {given['HOST'] or 'localhost'}:{given['PORT']}",
            DatabaseLedger(self.alias, self.inline),
        )
        self.audit = runtime.audits.setdefault(audit.name, audit)
        self._vetted: dict[str, tuple[str | None, float]] = {}
        self._refused: dict[str, tuple[str, float]] = {}

    def refuse_known(self, tables: list[Table]) -> None:
        for table in tables:
            if (refused := self._refused.get(table.name)) and monotonic() < refused[1]:
                raise Bypass(refused[0])

    def select(
        self,
        connection: Any,
        sql: str,
        params: Sequence[Any],
        tables: Iterable[Table],
        generations: Mapping[str, str],
    ) -> list[Value]:
        """Run a SELECT whose rows other callers may be given, or raise `Bypass` if they must not be.

        `generations` has the values of those generations that were read before the SELECT.
        """
        for table in tables:
            self._vet(connection, table, generations.get(self.slots.generation(table)))
        if self.vendor.holds_snapshot(connection):
            raise Bypass("snapshot transaction")
        with connection.cursor() as cursor:
            cursor.execute(sql, params)
            return list(cursor.fetchall())

    def _vet(self, connection: Any, table: Table, generation: str | None) -> None:
        """Refuse a table whose rows depend on more than its writes. DDL changes the generation."""
        seen, at = self._vetted.get(table.name, (None, -CATALOGUE_LIFE))
        if generation == seen if generation else monotonic() - at < CATALOGUE_LIFE:
            return
        connection.cursor().close()  # a tenant's backend chooses the schema here
        if cause := self.vendor.table_refusal(connection, table.db_table):
            if table.name not in self._refused:
                logger.warning("%s is not cached: %s is %s.", table.label, table.db_table, cause)
            self._refused[table.name] = ("uncacheable table", monotonic() + REFUSAL_LIFE)
            raise Bypass("uncacheable table")
        self._vetted[table.name] = (generation, monotonic())
