"""Runs the SELECT of a fill, and checks that its rows may be given to other callers.

A hit can't ask the server anything. So each fill proves that its session is the one that was assumed, and
that its tables are ordinary ones whose triggers work.
"""

import logging
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from django.db import Error
from msgspec import json

from cacheguard.core.clock import monotonic
from cacheguard.core.errors import Bypass
from cacheguard.databases.base.catalogue import Vendor
from cacheguard.databases.base.connections import Row, in_test_case
from cacheguard.databases.base.metadata import (
    Relation,
    SessionState,
    layout_of,
    names_schema,
    relation_name,
    wants_triggers,
)
from cacheguard.databases.base.tenants import Tenants
from cacheguard.databases.base.triggers import Triggers
from cacheguard.databases.session import session_of
from cacheguard.dependencies import SlotNames
from cacheguard.memo import Memo
from cacheguard.reasons import Reason
from cacheguard.schema.tables import Table, registry
from cacheguard.schema.types import Connection

logger = logging.getLogger("cacheguard")

# How long a database or a table that was refused is left alone.
REFUSAL_LIFE = 2.0
# How long queries that are shared, but not stored, go by one look at a table's catalogue entry.
VETTING_LIFE = 0.5
# One for each table of each tenant.
MAX_VETTED = 50_000


class Problem(NamedTuple):
    reason: Reason
    advice: str


class VettedDatabase(Protocol):
    """What vetting needs of a `Database`."""

    name: str
    vendor: Vendor
    triggers: Triggers
    slots: SlotNames
    slots_by_viewpoint: Memo[SlotNames]
    inline: bool
    needs_triggers: bool

    def compare(self, state: SessionState) -> str: ...

    def viewpoint(self, state: SessionState, tenant: str) -> str: ...

    def forget_catalogue(self) -> None: ...


class Vetting:
    def __init__(self, database: VettedDatabase, tenants: Tenants) -> None:
        self._database = database
        self._tenants = tenants
        # By table and tenant's schema: the generations in which its relations were read, and those relations.
        self._vetted: Memo[tuple[object, list[Relation]]] = Memo(MAX_VETTED)
        # By table and tenant: why its last fill was refused, and until when that stands.
        self._refused: dict[tuple[str, str], tuple[Reason, float]] = {}
        self._logged: dict[str, str] = {}

    def refuse_known(self, tables: Iterable[Table]) -> None:
        """Save the trip to Redis for a table whose last fill was refused."""
        if self._refused:
            tenant = self._tenants.current()
            for table in tables:
                if (refused := self._refused.get((table.name, tenant))) and monotonic() < refused[1]:
                    raise Bypass(refused[0], table.label)

    def forget_refusals(self) -> None:
        self._refused.clear()

    def _refuse(self, tables: Iterable[Table], reason: Reason) -> None:
        if len(self._refused) > MAX_VETTED:
            self._refused.clear()
        for table in tables:
            self._refused[table.name, self._tenants.current()] = reason, monotonic() + REFUSAL_LIFE

    def select(
        self,
        connection: Connection,
        sql: str,
        params: Sequence[object],
        tables: Iterable[Table],
        generations: Mapping[str, str],
        viewpoint: str,
        slots: SlotNames,
    ) -> list[Row]:
        """Run a SELECT whose rows other callers may be given, or raise `Bypass` if they must not be.

        `generations` has the values of those generations that were read before the SELECT, under the
        names `slots`.
        """
        vendor, quote = self._database.vendor, connection.ops.quote_name
        if vendor.holds_snapshot(connection):
            raise Bypass(Reason.SNAPSHOT)
        # A change in the catalogue invalidates a table's generation, so the catalogue is read once in each.
        # Without Redis there is no generation, and the time takes its place.
        period = f"period {monotonic() // VETTING_LIFE}"
        stamps = {
            table: [
                generations.get(each.generation(table)) or period for each in (self._database.slots, slots)
            ]
            for table in tables
        }
        # Where the key names a table's schema, the tables of other tenants don't matter.
        own = {
            table: name
            for table in stamps
            if (name := slots.schema_of(table)) and self._tenants.is_named(name)
        }
        known = {table: self._vetted.get((table.name, own.get(table))) or (None, []) for table in stamps}
        unvetted = {relation_name(each): own.get(each) for each in stamps if known[each][0] != stamps[each]}
        oid_parts = [vendor.oid_sql(quote(table.db_table)) for table in stamps]
        try:
            rows, (session, read, *oids) = self._select_with(connection, sql, params, unvetted, oid_parts)
        except Error as error:
            session_of(connection).forget()  # so that the next read looks whether its transaction has failed
            if not (unvetted and vendor.is_forbidden(error)) or vendor.has_failed(connection):
                raise
            # If it is the caller's own table that this role may not read, Django will say so.
            self._refuse(stamps, Reason.DATABASE)
            raise Bypass(Reason.DATABASE) from None
        state = vendor.session(connection, session)
        self._verify_session(connection, state, viewpoint)
        relations = vendor.relations(unvetted, read) if unvetted else {}
        for (table, stamp), oid in zip(stamps.items(), oids, strict=True):
            before, schema = known[table][1], own.get(table)
            found = [
                each for each in relations.get(relation_name(table), before) if schema in (None, each.schema)
            ]
            if before and found != before:
                self._database.forget_catalogue()
            try:
                self._verify_table(table, found, oid, state, viewpoint, slots)
            except Bypass:
                self._vetted.put((table.name, schema), (None, []))
                raise
            self._vetted.put((table.name, schema), (stamp, found))
        return rows

    def _select_with(
        self,
        connection: Connection,
        sql: str,
        params: Sequence[object],
        unvetted: Mapping[str, str | None],
        oid_parts: Iterable[str],
    ) -> tuple[list[Row], list[Any]]:
        """Return the SELECT's rows and, from the same session, its state, the relations, and the oids.

        `unvetted` names the relations, each with a schema if only that tenant's matters.
        """
        vendor, relations, read = self._database.vendor, "NULL", None
        if unvetted:
            select = (
                vendor.relations_sql(unvetted)
                if None in unvetted.values()
                else vendor.tenants_relations_sql(unvetted, set(filter(None, unvetted.values())))
            )
            if vendor.errors_end_transactions and session_of(connection).in_transaction():
                (read,) = vendor.ask(connection, select)
            else:
                relations = vendor.as_text(select)
        parts = ", ".join([vendor.session_text(connection), relations, *oid_parts])
        check = f"SELECT CAST({vendor.json_array}({parts}) AS {vendor.text_type})"
        found = vendor.select_with(connection, sql, params, check)
        if found is None:
            raise Bypass(Reason.REWRITTEN)
        answers = json.decode(found[1])
        answers[1] = read or answers[1]
        return found[0], answers

    def _verify_session(self, connection: Connection, state: SessionState, viewpoint: str) -> None:
        session = session_of(connection)
        if self._database.compare(state):
            session.forget()
            raise Bypass(Reason.DATABASE_CHANGED)
        if self._database.viewpoint(state, self._tenants.current()) != viewpoint:
            session.doubt()
            raise Bypass(Reason.SESSION_CHANGED)
        if state.isolation == "read uncommitted":
            raise Bypass(Reason.UNCOMMITTED_READS)
        if self._database.inline and in_test_case(connection):
            return
        if state.isolation != "read committed" and self._database.vendor.in_transaction(connection, False):
            raise Bypass(Reason.SNAPSHOT)
        if state.may_have_records and self._database.triggers.has_records(connection):
            raise Bypass(Reason.UNSEEN_WRITE)

    def _verify_table(
        self,
        table: Table,
        relations: list[Relation],
        oid: int,
        state: SessionState,
        viewpoint: str,
        slots: SlotNames,
    ) -> None:
        meant = [each for each in relations if each.oid == oid]
        believed, schema = slots.schema_of(table), meant[0].tenant_of(table) if meant else ""
        # Where the key names a tenant's schema, `relations` leaves out the tables of the others.
        is_named = any(self._tenants.is_named(name) for each in relations if (name := each.tenant_of(table)))
        problem = self._problem(table, meant) if meant or not believed else None
        if problem is None and (problem := _ambiguity(table, relations, is_named)):
            problem = None if meant and self._tenants.is_current(meant[0].schema, state) else problem
        if problem is None and schema != believed:
            slots.is_outdated = True
            self._database.slots_by_viewpoint.put(
                viewpoint, SlotNames(self._database.name, {**slots.schemas, table.name: schema})
            )
            raise Bypass(Reason.SESSION_CHANGED)
        if problem is None:
            return
        # The tenant's next session may have the search path that its key names.
        if not (self._tenants.exist and problem.reason == Reason.SCHEMAS):
            self._refuse([table], problem.reason)
        if self._logged.get(table.name) != problem.advice:
            self._logged[table.name] = problem.advice
            logger.warning("%s is not cached. %s", table.label, problem.advice)
        raise Bypass(problem.reason, table.label)

    def _problem(self, table: Table, relations: Collection[Relation]) -> Problem | None:
        if cause := next(
            (each.problem for each in relations if each.problem), "" if relations else "temporary"
        ):
            return Problem(Reason.TABLE, f"Its table is {cause}.")
        is_recorded = all(layout_of(table) in each.layouts for each in relations)
        if not is_recorded and self._database.needs_triggers and wants_triggers(table):
            return Problem(
                Reason.NO_TRIGGERS,
                "Its table lacks working triggers. Run `manage.py cacheguard triggers` with "
                f"{self._database.triggers.rights}. If nothing but Django ever writes it, "
                "set triggers=False instead.",
            )
        return None

    def problems(self, connection: Connection) -> dict[str, str]:
        """Ask the catalogue which guarded tables can't be served. Return what to do, by the model's label."""
        tables = registry().tables.values()
        if not self._database.vendor.supported:
            return {}
        relations = self._database.vendor.ask_relations(
            connection, {relation_name(table) for table in tables}
        )
        problems = {}
        for table in tables:
            found = relations[relation_name(table)]
            problem = None if self._tenants.exist else _ambiguity(table, found)
            if found and (problem := problem or self._problem(table, found)):
                problems[table.label] = problem.advice
        return problems


def _ambiguity(table: Table, relations: Sequence[Relation], is_tenants: bool = False) -> Problem | None:
    if (len(relations) <= 1 and not is_tenants) or names_schema(table):
        return None
    schemas = ", ".join(each.schema for each in relations[:3])
    return Problem(
        Reason.SCHEMAS,
        f"Several schemas have its table, or may ({schemas}), and the cache has no KEY_FUNCTION "
        "that puts the name of the search path's first schema in its keys.",
    )
