"""One database as this process knows it: its slots, its audit, and which of its tables may be served."""

import logging
import re
import secrets
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, NamedTuple

from django.apps import apps
from django.db import Error, connections
from msgspec import json

from cacheguard.core.audit import Audit
from cacheguard.core.clock import monotonic
from cacheguard.core.errors import Bypass
from cacheguard.core.runtime import Runtime
from cacheguard.databases.audit_connection import AuditConnection
from cacheguard.databases.base.catalogue import UNREADABLE
from cacheguard.databases.base.connections import Row, in_test_case
from cacheguard.databases.base.metadata import (
    Catalogue,
    Relation,
    Relations,
    SessionState,
    digest,
    layout_of,
    names_schema,
    relation_name,
    wants_triggers,
)
from cacheguard.databases.base.tenants import Tenants
from cacheguard.databases.cache_identity import CacheIdentity
from cacheguard.databases.ledger import DatabaseLedger, Target
from cacheguard.databases.records import Records
from cacheguard.databases.session import session_of
from cacheguard.databases.vendors import triggers_of
from cacheguard.dependencies import Change, SlotNames
from cacheguard.memo import Memo
from cacheguard.reasons import Reason
from cacheguard.schema.tables import Table, registry, table_of
from cacheguard.schema.types import Connection

logger = logging.getLogger("cacheguard")

# How long a writer goes by what the catalogue said, before it asks whether that has changed.
CATALOGUE_LIFE = 30.0
# How long a database or a table that was refused is left alone.
REFUSAL_LIFE = 2.0
# How long queries that are shared, but not stored, go by one look at a table's catalogue entry.
VETTING_LIFE = 0.5
# One for each tenant or role, and one for each of their tables.
MAX_VIEWPOINTS, MAX_VETTED = 10_000, 50_000
# One statement that names no schema, as those are with which `migrate` sets up a tenant.
_PLAIN_DDL = re.compile(r"(?:create|alter) table [^.;]*;?")


class Problem(NamedTuple):
    reason: Reason
    advice: str


class Database:
    def __init__(
        self,
        runtime: Runtime,
        connection: Connection,
        state: SessionState,
        tenants: Tenants,
        under_tests: bool,
    ) -> None:
        session = session_of(connection)
        self.alias: str = connection.alias
        self.runtime = runtime
        self.vendor = session.vendor
        self.triggers = triggers_of(connection)
        # Databases that share a name share their invalidations, but never their values: see `viewpoint`.
        self.real_name = self.vendor.database_name(session.address[0], state)
        self.name = self.real_name or f"memory-{secrets.token_hex(6)}"
        self.slots = SlotNames(self.name)
        self.server = state.server
        # Why it can't be cached.
        self.refusal = state.problem
        # From this time on, the server has to be asked again who it is.
        self.confirmed_until = 0.0
        # No thread of ours may hold a test database open, or meet a test runner's blocker.
        self.inline = under_tests or not self.real_name
        # A test's database is written by nothing but the test.
        self.needs_triggers = not under_tests
        self.is_new = True
        # A role that is known to be allowed to read the records.
        self.audit_role = ""
        self._tenants = tenants
        self._cache = CacheIdentity(runtime, self.real_name)
        self.records = Records(self.triggers, self._cache, self.catalogue, self.forget_catalogue)
        target = Target(
            self.slots,
            self._cache,
            self.triggers,
            runtime,
            digest(self.name, self.server),
            self._compare_audit,
            self.forget_catalogue,
        )
        ledger = DatabaseLedger(
            target, AuditConnection(connection, session.address, self.vendor, self.inline)
        )
        _, host, port, *_ = session.address
        place = digest(self.alias, self.server, session.address)[:6]
        self.audit = Audit(f"{self.name} at {host or 'localhost'}:{port} ({place})", ledger)
        self._catalogue = Catalogue()
        self._catalogue_until = 0.0
        self._catalogue_version: object = None
        self._slots_by_viewpoint: Memo[SlotNames] = Memo(MAX_VIEWPOINTS)
        # By table and tenant's schema: the generations in which its relations were read, and those relations.
        self._vetted: Memo[tuple[object, list[Relation]]] = Memo(MAX_VETTED)
        # By table and tenant: why its last fill was refused, and until when that stands.
        self._refused: dict[tuple[str, str], tuple[Reason, float]] = {}
        self._logged: dict[str, str] = {}

    def _compare(self, state: SessionState) -> str:
        """Return why a session in this state is not on this database. Every connection is then in doubt."""
        cause = state.problem
        if (state.database, state.server) != (self.real_name, self.server):
            cause = "its address now leads to another server or database, or the server has restarted"
        if cause:
            self.confirmed_until = 0.0
        return cause

    def _compare_audit(self, state: SessionState) -> str:
        self.audit_role = state.role
        return self._compare(state)

    def viewpoint(self, state: SessionState, tenant: str) -> str:
        """Return what tells a session's rows from those of any other server, role, schema or time zone."""
        schemas = "" if self._tenants.exist else state.search_path
        return digest(self.name, self.server, state.role, state.settings, schemas) + tenant

    def slots_for(self, viewpoint: str) -> SlotNames:
        """Return the names under which the caller is believed to find its rows. Every fill checks them."""
        if known := self._slots_by_viewpoint.get(viewpoint):
            return known
        schemas = {}
        if self._tenants.exist:
            names = {
                relation_name(each): each for each in registry().tables.values() if not names_schema(each)
            }
            with suppress(Error):
                found = self.vendor.ask_tenants(connections[self.alias], names, self._tenants.words())
                schemas = {names[name].name: schema for name, schema in found}
        return self._slots_by_viewpoint.put(viewpoint, SlotNames(self.name, schemas))

    # Writing

    def catalogue(self, connection: Connection) -> Catalogue:
        """Return what a writer has to know. A catalogue that can't be read fails no write."""
        if monotonic() > self._catalogue_until and self.vendor.supported:
            try:
                self._catalogue, life = self._read_catalogue(connection), CATALOGUE_LIFE
            except UNREADABLE as error:
                if isinstance(error, Error) and not self.vendor.is_answering(connection):
                    raise
                self.runtime.warn(f"The catalogue of the database {self.alias!r} can't be read: {error}")
                self._catalogue, self._catalogue_version, life = Catalogue(is_known=False), None, REFUSAL_LIFE
            self._catalogue_until = monotonic() + life
        return self._catalogue

    def _read_catalogue(self, connection: Connection) -> Catalogue:
        vendor = self.vendor
        names = {relation_name(table) for table in registry().tables.values()}
        version_sql = "SELECT NULL" if vendor.version_lead else vendor.version_sql(connection, names)
        if (known := self._catalogue_version) and vendor.ask(connection, version_sql)[0] == known:
            return self._catalogue
        version, found, relations = vendor.ask(
            connection, version_sql, vendor.catalogue_sql(names), vendor.relations_sql(names)
        )
        self._catalogue = _with_triggers(vendor.catalogue(found), vendor.relations(names, relations))
        self._catalogue_version = version
        return self._catalogue

    def forget_catalogue(self) -> None:
        self._catalogue_until, self._catalogue_version = 0.0, None
        self._refused.clear()

    def redefinition(self, connection: Connection, table: Table, text: str) -> Change:
        """Return what a statement, given in lower case, may do to a table that it names, before it runs."""
        schema = ""
        if (
            self._tenants.exist
            and _PLAIN_DDL.fullmatch(text)
            and wants_triggers(table)
            and not names_schema(table)
        ):
            with suppress(Error):
                schema = self.vendor.ask_own_schema(
                    connection, relation_name(table), text.startswith("create")
                )
        return Change(table, schema=schema)

    def marked(self, connection: Connection, table: Table, sql: str) -> AbstractContextManager[str]:
        """Yield a statement that leaves no record. The caller invalidates what it changes in `table`."""
        catalogue = self.catalogue(connection)
        if (
            table.name in catalogue.indirect
            or not catalogue.may_record
            or not (cache := self._cache.number())
        ):
            return nullcontext(sql)
        return self.triggers.marked(connection, catalogue, table, cache, sql)

    # Reading

    def refuse_known(self, tables: Iterable[Table]) -> None:
        """Save the trip to Redis for a table whose last fill was refused."""
        if self._refused:
            tenant = self._tenants.current()
            for table in tables:
                if (refused := self._refused.get((table.name, tenant))) and monotonic() < refused[1]:
                    raise Bypass(refused[0], table.label)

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
        vendor, quote = self.vendor, connection.ops.quote_name
        if vendor.holds_snapshot(connection):
            raise Bypass(Reason.SNAPSHOT)
        # A change in the catalogue invalidates a table's generation, so the catalogue is read once in each.
        # Without Redis there is no generation, and the time takes its place.
        period = f"period {monotonic() // VETTING_LIFE}"
        stamps = {
            table: [generations.get(each.generation(table)) or period for each in (self.slots, slots)]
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
                self.forget_catalogue()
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
        vendor, relations, read = self.vendor, "NULL", None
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
        parts = ", ".join([vendor.as_text(vendor.session_sql(connection)), relations, *oid_parts])
        check = f"SELECT CAST({vendor.json_array}({parts}) AS {vendor.text_type})"
        found = vendor.select_with(connection, sql, params, check)
        if found is None:
            raise Bypass(Reason.REWRITTEN)
        answers = json.decode(found[1])
        answers[1] = read or answers[1]
        return found[0], answers

    def _verify_session(self, connection: Connection, state: SessionState, viewpoint: str) -> None:
        session = session_of(connection)
        if self._compare(state):
            session.forget()
            raise Bypass(Reason.DATABASE_CHANGED)
        if self.viewpoint(state, self._tenants.current()) != viewpoint:
            session.doubt()
            raise Bypass(Reason.SESSION_CHANGED)
        if state.isolation == "read uncommitted":
            raise Bypass(Reason.UNCOMMITTED_READS)
        if self.inline and in_test_case(connection):
            return
        if state.isolation != "read committed" and self.vendor.in_transaction(connection, False):
            raise Bypass(Reason.SNAPSHOT)
        if state.may_have_records and self.triggers.has_records(connection):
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
        if not (problem or (meant and self._tenants.is_current(meant[0].schema, state))):
            problem = _ambiguity(table, relations, is_named)
        if problem is None and schema != believed:
            slots.is_outdated = True
            self._slots_by_viewpoint.put(
                viewpoint, SlotNames(self.name, {**slots.schemas, table.name: schema})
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
        if not is_recorded and self.needs_triggers and wants_triggers(table):
            return Problem(
                Reason.NO_TRIGGERS,
                f"Its table lacks working triggers. Run `manage.py cacheguard triggers` with "
                f"{self.triggers.rights}. If nothing but Django ever writes it, set triggers=False instead.",
            )
        return None

    def problems(self, connection: Connection) -> dict[str, str]:
        """Ask the catalogue which guarded tables can't be served. Return what to do, by the model's label."""
        tables = registry().tables.values()
        if not self.vendor.supported:
            return {}
        relations = self.vendor.ask_relations(connection, {relation_name(table) for table in tables})
        problems = {}
        for table in tables:
            found = relations[relation_name(table)]
            problem = None if self._tenants.exist else _ambiguity(table, found)
            if found and (problem := problem or self._problem(table, found)):
                problems[table.label] = problem.advice
        return problems


def _with_triggers(catalogue: Catalogue, relations: Relations) -> Catalogue:
    """Add which tables have our triggers. Only those can tell which tenant's table a statement writes."""
    recorded, indirect = {}, _misdeclared(catalogue)
    for table in registry().tables.values():
        found = relations[relation_name(table)]
        lacking = [each.tenant_of(table) for each in found if layout_of(table) not in each.layouts]
        if len(lacking) < len(found) and all(lacking):
            recorded[table.name] = lacking
            if any(each.tenant_of(table) for each in found):
                indirect.add(table.name)
    return catalogue._replace(recorded=recorded, indirect=catalogue.indirect | indirect)


def _misdeclared(catalogue: Catalogue) -> set[str]:
    """Return the tables with a generated column that a model takes for an ordinary one."""
    return {
        table_of(model)
        for model in (apps.get_models() if catalogue.generated else ())
        for field in model._meta.local_concrete_fields
        if not field.generated and field.column in catalogue.generated.get(table_of(model), ())
    }


def _ambiguity(table: Table, relations: Sequence[Relation], is_tenants: bool = False) -> Problem | None:
    if (len(relations) <= 1 and not is_tenants) or names_schema(table):
        return None
    schemas = ", ".join(each.schema for each in relations[:3])
    return Problem(
        Reason.SCHEMAS,
        f"Several schemas have its table, or may ({schemas}), and the cache has no KEY_FUNCTION "
        "that puts the name of the search path's first schema in its keys.",
    )
