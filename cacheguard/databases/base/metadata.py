"""What a database says about itself, its sessions and its tables, as plain values."""

import hashlib
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from cacheguard import conf
from cacheguard.schema.tables import Table, registry

# The tables of the models `Record` and `Watch`.
RECORDS, WATCHES = "cacheguard_change", "cacheguard_watch"
# Raise it when a trigger's SQL or a record's format changes. `migrate` then replaces every trigger.
TRIGGER_FORMAT = 2


class SessionState(NamedTuple):
    """All that decides which rows a connection is given, and in what form."""

    database: str
    # Differs between any two servers, and after a restart.
    server: str
    # Why the database can't be cached.
    problem: str = ""
    role: str = ""
    # The time zone, and whatever else changes the values that the driver returns.
    settings: str = ""
    search_path: str = ""
    # In lower case, with spaces: the level of a new transaction, and that of the current one.
    default_isolation: str = "serializable"
    isolation: str = "serializable"
    # Whether one of our triggers may have fired in the open transaction.
    may_have_records: bool = False

    @property
    def view(self) -> tuple[str, str, str]:
        return self.role, self.settings, self.search_path


class Relation(NamedTuple):
    """A table or a view. Its partitions, and the tables that cascade into it, count as part of it."""

    # Tells it from relations of the same name in other schemas.
    oid: int
    schema: str
    # Why it can't be cached, as in "a view".
    problem: str
    # The layouts for which all of our triggers are in place.
    layouts: frozenset[str]
    # Whether a trigger or a rule of the user's may change what a statement does.
    has_side_effects: bool
    # Changes with any DDL that may alter its rows, who may read them, or whether its writes were recorded.
    version: str
    # Whether it is a tenant's table, whose triggers say which schema was written. Only PostgreSQL has those.
    is_apart: bool = False

    def tenant_of(self, table: Table) -> str:
        """Return the schema under which the table's slots are named, or "" for the common names."""
        return self.schema if self.is_apart and not names_schema(table) else ""


Relations = Mapping[str, list[Relation]]


class Catalogue(NamedTuple):
    """What a writer has to know. Names are in lower case, and cover unguarded tables too."""

    # Tables, views and functions whose use may write something that the statement doesn't show.
    indirect: frozenset[str] = frozenset()
    # Views, and tables with rules.
    rules: frozenset[str] = frozenset()
    # Tables that a cascading foreign key refers to.
    cascading: frozenset[str] = frozenset()
    # Guarded tables whose triggers are in place, each with the tenants' schemas in which they are not yet.
    recorded: Mapping[str, Sequence[str]] = {}
    # For each guarded table, the columns that exist and that this role may read.
    columns: Mapping[str, frozenset[str]] = {}
    # Whether some trigger of the user's waits until COMMIT.
    has_deferred_triggers: bool = False
    # The schema that holds cacheguard's own tables, on PostgreSQL.
    home: str = ""
    # Whether this role can add a record. If not, its writes have to be left to the triggers.
    may_record: bool = False
    # Each guarded table's generated columns.
    generated: Mapping[str, frozenset[str]] = {}
    # False if the catalogue could not be read. Any statement may then write anything.
    is_known: bool = True


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def relation_name(table: Table) -> str:
    """Return the table's name as the catalogue spells it: with its case, and without schema or quotes."""
    return table.db_table.rpartition(".")[2].strip('"`')


def names_schema(table: Table) -> bool:
    return "." in table.db_table


@lru_cache(maxsize=4096)
def layout_of(table: Table) -> str:
    """Return a digest of what a write to the table has to lock. It is part of the triggers' names.

    A release with another key or other scope columns has another layout, so its writes are recorded like
    those of any outside writer.
    """
    columns = table.key_columns, table.key.exact, sorted(table.scope_columns)
    return digest(TRIGGER_FORMAT, table.db_table if names_schema(table) else table.name, table.root, columns)


def wants_triggers(table: Table) -> bool:
    guarded = registry().guarded
    return any(conf.policy(guarded[model]).triggers for model in table.owners if model in guarded)
