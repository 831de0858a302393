"""Installs and removes the triggers, which record every write that cacheguard did not name itself."""

from collections.abc import Collection

from django.db import Error

from cacheguard.databases.base.catalogue import OUR_TRIGGER
from cacheguard.databases.base.connections import execute_untracked
from cacheguard.databases.base.metadata import RECORDS, relation_name, wants_triggers
from cacheguard.databases.base.triggers import Trigger, Triggers
from cacheguard.databases.vendors import triggers_of, vendor_of
from cacheguard.schema.tables import Table, registry
from cacheguard.schema.types import Connection


def install(connection: Connection) -> dict[str, str]:
    """Give each guarded table its triggers, and take them off any other. Return the errors, by table.

    A table that already has the right triggers is not locked.
    """
    triggers = triggers_of(connection)
    connection.cursor().close()  # a tenant's backend chooses the schema here
    if not (triggers.vendor.supported and triggers.vendor.ask_relations(connection, [RECORDS])[RECORDS]):
        return {}
    wanted = {
        trigger: sql
        for table in _migrated(
            connection, [each for each in registry().tables.values() if wants_triggers(each)]
        )
        for trigger, sql in triggers.wanted(connection, table).items()
    }
    return _change(connection, triggers, wanted)


def uninstall(connection: Connection) -> dict[str, str]:
    """Remove every trigger and function of ours. Return the errors, by table."""
    triggers = triggers_of(connection)
    connection.cursor().close()
    if not (errors := _change(connection, triggers, {})):
        with triggers.changing(connection):
            triggers.remove_shared(connection)
    return errors


def _migrated(connection: Connection, tables: Collection[Table]) -> list[Table]:
    """Return the real tables that have every column which their triggers would read."""
    vendor, names = vendor_of(connection), [relation_name(table) for table in tables]
    relations = vendor.ask_relations(connection, names)
    real = [each for each in tables if any(not found.problem for found in relations[relation_name(each)])]
    # PostgreSQL's triggers find their columns as they run.
    return [each for each in real if connection.vendor == "postgresql" or _has_columns(connection, each)]


def _has_columns(connection: Connection, table: Table) -> bool:
    with connection.cursor() as cursor:
        cursor.execute(f"SELECT * FROM {connection.ops.quote_name(relation_name(table))} LIMIT 0")
        present = {column[0].lower() for column in cursor.description}
    return all(column.lower() in present for column in (*table.key_columns, *table.scope_columns))


def _change(connection: Connection, triggers: Triggers, wanted: dict[Trigger, str]) -> dict[str, str]:
    found = triggers.installed(connection)
    installed = {each: is_on for each, is_on in found.items() if OUR_TRIGGER.fullmatch(each.name)}
    missing = [each for each in wanted if not installed.get(each)]
    obsolete = [each for each in installed if each not in wanted]
    errors = {}
    is_prepared = not missing
    for table in sorted({each.table for each in (*missing, *obsolete)}):
        try:
            with triggers.changing(connection):
                if not is_prepared:
                    triggers.prepare(connection)
                for trigger in (each for each in obsolete if each.table == table):
                    triggers.drop(connection, trigger)
                for trigger in (each for each in missing if each.table == table):
                    execute_untracked(connection, wanted[trigger])
            is_prepared = True
        except Error as error:
            errors[table] = str(error).partition("\n")[0]
    return errors
