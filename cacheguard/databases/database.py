"""One database as this process knows it: its identity, slots and audit, and its catalogue for writers."""

import re
import secrets
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import lru_cache

from django.apps import apps
from django.db import Error, connections

from cacheguard.core.audit import Audit
from cacheguard.core.clock import monotonic
from cacheguard.core.runtime import Runtime
from cacheguard.databases.audit_connection import AuditConnection
from cacheguard.databases.base.catalogue import UNREADABLE
from cacheguard.databases.base.metadata import (
    Catalogue,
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
from cacheguard.databases.vetting import REFUSAL_LIFE, Vetting
from cacheguard.dependencies import Change, SlotNames
from cacheguard.memo import Memo
from cacheguard.schema.tables import Table, registry, table_of
from cacheguard.schema.types import Connection

# How long a writer goes by what the catalogue said, before it asks whether that has changed.
CATALOGUE_LIFE = 30.0
# One for each tenant or role.
MAX_VIEWPOINTS = 10_000
# One statement that names no schema, as those are with which `migrate` sets up a tenant.
_PLAIN_DDL = re.compile(r"(?:create|alter) table [^.;]*;?")

_digest = lru_cache(256)(digest)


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
        self.slots_by_viewpoint: Memo[SlotNames] = Memo(MAX_VIEWPOINTS)
        self.vetting = Vetting(self, tenants)

    def compare(self, state: SessionState) -> str:
        """Return why a session in this state is not on this database. Every connection is then in doubt."""
        cause = state.problem
        if (state.database, state.server) != (self.real_name, self.server):
            cause = "its address now leads to another server or database, or the server has restarted"
        if cause:
            self.confirmed_until = 0.0
        return cause

    def _compare_audit(self, state: SessionState) -> str:
        self.audit_role = state.role
        return self.compare(state)

    def viewpoint(self, state: SessionState, tenant: str) -> str:
        """Return what tells a session's rows from those of any other server, role, schema or time zone."""
        schemas = "" if self._tenants.exist else state.search_path
        return _digest(self.name, self.server, state.role, state.settings, schemas) + tenant

    def slots_for(self, viewpoint: str) -> SlotNames:
        """Return the names under which the caller is believed to find its rows. Every fill checks them."""
        if known := self.slots_by_viewpoint.get(viewpoint):
            return known
        schemas = {}
        if self._tenants.exist:
            names = {
                relation_name(each): each for each in registry().tables.values() if not names_schema(each)
            }
            with suppress(Error):
                found = self.vendor.ask_tenants(connections[self.alias], names, self._tenants.words())
                schemas = {names[name].name: schema for name, schema in found}
        return self.slots_by_viewpoint.put(viewpoint, SlotNames(self.name, schemas))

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
        self.vetting.forget_refusals()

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
