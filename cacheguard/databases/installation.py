"""Brings a database's triggers in line with the guarded models, and proves that they work.

`migrate` and `manage.py cacheguard triggers` both come here. A table whose triggers are right is not locked.
"""

from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from django.db import Error, OperationalError, transaction

from cacheguard.databases.base.catalogue import OUR_TRIGGER
from cacheguard.databases.base.connections import execute_untracked
from cacheguard.databases.base.metadata import RECORDS, WATCHES, layout_of, relation_name, wants_triggers
from cacheguard.databases.base.triggers import Trigger, Triggers
from cacheguard.databases.vendors import triggers_of
from cacheguard.schema.tables import Table, registry
from cacheguard.schema.types import Connection

# How often a table is tried when its lock can't be had.
ATTEMPTS = 3
SHARED = "cacheguard's own objects"


class Step(NamedTuple):
    """Statements that belong together, and the tables whose triggers they change."""

    tables: list[str]
    statements: list[str]

    @property
    def names(self) -> list[str]:
        return [each.strip('"`') for each in self.tables] or [SHARED]


@dataclass
class Outcome:
    changed: list[str] = field(default_factory=list)
    # What is still wrong, by table.
    errors: dict[str, str] = field(default_factory=dict)


def first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]


def is_migrated(connection: Connection) -> bool:
    """Whether our tables are there, in this release's format."""
    vendor = triggers_of(connection).vendor
    if not vendor.supported:
        return False
    connection.cursor().close()  # a tenant's backend chooses the schema here
    try:
        vendor.select_safely(connection, f"SELECT version, origin FROM {WATCHES}, {RECORDS} LIMIT 0")
    except Error as error:
        if vendor.is_missing(error):
            return False
        raise
    return True


def _columns(connection: Connection, name: str) -> set[str]:
    with connection.cursor() as cursor:
        cursor.execute(f"SELECT * FROM {connection.ops.quote_name(name)} LIMIT 0")
        return {column[0].lower() for column in cursor.description}


def _existing(connection: Connection, triggers: Triggers, tables: Collection[Table]) -> list[Table]:
    """Return the real tables that have every column which their triggers would read."""
    relations = triggers.vendor.ask_relations(connection, [relation_name(table) for table in tables])
    return [
        table
        for table in tables
        if any(not found.problem for found in relations[relation_name(table)])
        and (
            connection.vendor == "postgresql"  # whose triggers find their columns as they run
            or _columns(connection, relation_name(table)).issuperset(
                column.lower() for column in (*table.key_columns, *table.scope_columns)
            )
        )
    ]


def _layout(trigger: Trigger) -> str:
    return trigger.name.split("_")[1]


@dataclass
class Installation:
    connection: Connection
    # The tables to look after. Without any, and with `prune`, everything of ours is removed.
    tables: Collection[Table] = field(default_factory=lambda: list(registry().tables.values()))
    # Whether to take the triggers off other tables. Other settings may be guarding those.
    prune: bool = False
    # Whether to make each trigger again, even if it seems right.
    everything: bool = False
    # The site's role, if it is to be given its rights.
    role: str = ""
    lock_timeout: float | None = None

    def __post_init__(self) -> None:
        self.triggers = triggers_of(self.connection)
        self.timeout = self.lock_timeout or self.triggers.lock_timeout
        # The triggers that the last plan left on other tables.
        self.kept: dict[Trigger, str] = {}

    def plan(self) -> list[Step]:
        connection, triggers = self.connection, self.triggers
        connection.cursor().close()  # a tenant's backend chooses the schema here
        existing = _existing(connection, triggers, self.tables) if self.tables else []
        definitions = list(triggers.wanted(connection, existing)) if existing else []
        wanted = {each.trigger: each for each in definitions if wants_triggers(each.guarded)}
        guarded = list({each.guarded: None for each in wanted.values()})
        found = triggers.installed(connection)
        installed = {each: state for each, state in found.items() if OUR_TRIGGER.fullmatch(each.name)}
        missing = [each for each in wanted if self.everything or installed.get(each) != wanted[each].state]
        # A layout's triggers go together, wherever they are, as on a table that was swapped out.
        known = {each.trigger.table for each in definitions if each.trigger.name.count("_") == 2}
        layouts = {*map(_layout, wanted), *(_layout(each) for each in installed if each.table in known)}
        obsolete = [
            each for each in installed if each not in wanted and (self.prune or _layout(each) in layouts)
        ]
        self.kept = {each: installed[each] for each in installed.keys() - {*wanted, *obsolete}}

        by_table: dict[str, list[str]] = defaultdict(list)
        # A trigger's name may have to be freed before another table can have it.
        for each in sorted(obsolete):
            by_table[each.table].append(triggers.drop_sql(each))
        for each in missing:
            by_table[each.table] += wanted[each].statements
        steps = [
            Step([], triggers.preparation(connection, guarded, self.everything) if guarded else []),
            Step([], triggers.grants(connection, self.role) if self.role else []),
            *(Step([table], statements) for table, statements in by_table.items()),
            Step([], triggers.cleanup(connection, guarded, {*obsolete, *missing})),
        ]
        if triggers.has_one_lock:
            steps = [Step(list(by_table), [sql for step in steps for sql in step.statements])]
        return [step for step in steps if step.statements]

    def script(self) -> str:
        return "\n".join(self.triggers.script(step.statements, self.timeout) for step in self.plan())

    def apply(self) -> Outcome:
        """Carry the plan out. Each attempt plans afresh, so two runs at once do no harm."""
        outcome, everything = Outcome(), self.everything
        steps = self.plan()
        for attempts_left in reversed(range(ATTEMPTS)):
            outcome.errors, is_passing = {}, False
            for step in steps:
                try:
                    self._run(step)
                    outcome.changed += [name for name in step.names if name not in outcome.changed]
                except Error as error:
                    outcome.errors = dict.fromkeys(step.names, first_line(error)) | outcome.errors
                    is_passing |= isinstance(error, OperationalError) or "concurrent" in str(error)
            if not (is_passing and attempts_left):
                break
            steps = [
                each for each in self.plan() if not everything or outcome.errors.keys() & set(each.names)
            ]
        return outcome

    def _run(self, step: Step) -> None:
        with self.triggers.changing(self.connection, step.tables[0] if step.tables else "", self.timeout):
            for sql in step.statements:
                execute_untracked(self.connection, sql)

    def mend(self) -> Outcome:
        """Apply the plan, and then see that writes work."""
        outcome = self.apply()
        failures = failing_writes(self.connection, self.tables)
        if failures and self.triggers.has_definers and not (self.everything or outcome.errors):
            self.everything = True
            return self.mend()
        outcome.errors = failures | outcome.errors
        return outcome

    def check(self) -> dict[str, str]:
        """Return what `mend` would have to put right, by table."""
        missing = {name: "not up to date" for step in self.plan() for name in step.names}
        return missing | failing_writes(self.connection, self.tables)


def install(connection: Connection) -> dict[str, str]:
    """Give each guarded table its triggers. Return the errors, by table."""
    return Installation(connection).apply().errors if is_migrated(connection) else {}


def uninstall(connection: Connection) -> dict[str, str]:
    """Remove every trigger and function of ours. Return the errors, by table."""
    return Installation(connection, (), prune=True).apply().errors


def failing_writes(connection: Connection, tables: Collection[Table]) -> dict[str, str]:
    """Return each table on which a write by this role would fail or go unrecorded, with the cause.

    One row of each is set to what it already is, and that is rolled back. Tables with a trigger or a rule of
    the user's are left out, as are those that lack ours.
    """
    triggers, tables = triggers_of(connection), [each for each in tables if wants_triggers(each)]
    if not (tables and triggers.vendor.supported):
        return {}
    failures = {}
    relations = triggers.vendor.ask_relations(connection, [relation_name(table) for table in tables])
    # The one lock of an SQLite file may not be had in time. That is no failure of a trigger's.
    with (
        suppress(*[OperationalError] * triggers.has_one_lock),
        triggers.changing(connection, "", Triggers.lock_timeout),
    ):
        for table in tables:
            found = relations[relation_name(table)]
            if found and all(
                layout_of(table) in each.layouts and not (each.has_side_effects or each.problem)
                for each in found
            ):
                with transaction.atomic(connection.alias):
                    if cause := _try_a_write(connection, triggers, table):
                        failures[relation_name(table)] = cause
                    transaction.set_rollback(True, connection.alias)
    return failures


def _try_a_write(connection: Connection, triggers: Triggers, table: Table) -> str:
    quote, features = connection.ops.quote_name, connection.features
    name, columns = quote(table.db_table), [quote(each) for each in table.key_columns]
    update, row = f"UPDATE {name} SET {columns[0]} = {columns[0]} WHERE", None
    lock = ""
    if features.has_select_for_update_skip_locked:
        lock = connection.ops.for_update_sql(skip_locked=True, no_key=features.has_select_for_no_key_update)
    with suppress(Error):  # then this role does not write the table, with or without our triggers
        execute_untracked(connection, f"{update} 1 = 0")
        row = next(
            iter(execute_untracked(connection, f"SELECT {', '.join(columns)} FROM {name} LIMIT 1 {lock}")),
            None,
        )
    if row is None:
        return ""
    try:
        triggers.begin_proof(connection)
        execute_untracked(
            connection, f"{update.replace('%', '%%')} {' AND '.join(f'{each} = %s' for each in columns)}", row
        )
    except Error as error:
        return f"a write fails in cacheguard's trigger: {first_line(error)}"
    ids = [each.id for each in triggers.own_records(connection) if each.root == table.root and each.id]
    is_recorded = ids and execute_untracked(connection, f"SELECT 1 FROM {RECORDS} WHERE id = {ids[-1]}")
    return "" if is_recorded else "a write leaves no record"
