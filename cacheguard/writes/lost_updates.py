"""Keeps `save()` and `bulk_update()` from undoing a write that the cache had not heard of when it was read.

Before an instance from the cache is first written, its row is read again. If that differs from what was
served, there are two possible causes. A write that came after the read is an ordinary race, which is left
to Django. Otherwise the instance was out of date from the start, and is protected.

The second read needs no lock, since a write that comes after it is an ordinary race too.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from django.db import Error
from django.db.models import Model

from cacheguard.adapters.current_rows import CurrentRows, current_rows
from cacheguard.core.errors import RedisAway
from cacheguard.core.local.sizes import unshared
from cacheguard.databases import process
from cacheguard.databases.session import session_of
from cacheguard.exceptions import StaleInstanceError
from cacheguard.schema.tables import Table, family_of, registry, table_of
from cacheguard.schema.types import Connection, Field
from cacheguard.writes.staleness import Read, reads_of, set_reads
from cacheguard.writes.tracker import tracker_of

# How many keys' columns one SELECT names. SQLite refuses a deeper expression than 1,000.
BATCH = 400

# The driver's values, by attname.
Values = Mapping[str, object]


class Writing(NamedTuple):
    """What a call is about to write."""

    # The names or attnames of the fields, or None for all.
    fields: Collection[str] | None
    # Whether Django would insert a row that is gone.
    may_insert: bool = False
    # Whether the caller chose the fields for this very instance, and so means to change one of them.
    is_deliberate: bool = False

    def includes(self, field: Field) -> bool:
        named = self.fields
        return not field.generated and (named is None or field.name in named or field.attname in named)


class _Served(NamedTuple):
    instance: Model
    read: Read
    rows: CurrentRows
    values: Values


def protect(instances: Iterable[Model], connection: Connection, writing: Writing) -> bool:
    """Bring out-of-date instances up to date in the fields that they left alone, or raise.

    Return whether there were any. No field is set if it raises.
    """
    if connection.needs_rollback or not process.current().tracks(connection):
        return False
    groups: dict[CurrentRows, list[_Served]] = defaultdict(list)
    for instance in {id(each): each for each in instances}.values():
        for served in _served_as(instance, connection):
            groups[served.rows].append(served)
    outdated = [
        (served, row)
        for group in groups.values()
        for served, row in _with_current_rows(group, connection)
        if (row is None or _differing(served, row)) and _may_have_been_stale(served, connection)
    ]
    for served, _ in outdated:  # the evidence may not last until the caller tries again
        _replace(served, served.read.as_outdated())
    for served, row in outdated:
        _refuse_conflict(served, row, connection, writing)
    left = {id(served): _catch_up(served, row, connection, writing) for served, row in outdated}
    for group in groups.values():
        for served in group:
            _replace(served, left.get(id(served)))
    return bool(outdated)


def _served_as(instance: Model, connection: Connection) -> Iterator[_Served]:
    """Yield the instance's reads, unless it is being copied to another key, database or tenant."""
    for read in () if instance._state.adding else reads_of(instance):
        if read.place == (connection.alias, process.current().tenants.current()):
            rows = current_rows(instance._meta.concrete_model, connection.alias, read.names)
            values = dict(zip(read.names, read.values, strict=True))
            served = _Served(instance, read, rows, values)
            keys = [each.attname for each in rows.key_fields]
            if all(name in values and not _is_changed(served, name, connection) for name in keys):
                yield served


def _with_current_rows(
    group: Sequence[_Served], connection: Connection
) -> Iterator[tuple[_Served, Values | None]]:
    rows = group[0].rows
    size = BATCH // len(rows.key_fields)

    def key_of(values: Values) -> tuple[object, ...]:
        return tuple([_comparable(values[each.attname]) for each in rows.key_fields])

    for start in range(0, len(group), size):
        batch = group[start : start + size]
        select = rows.select([each.instance for each in batch], connection)
        found = [
            dict(zip(rows.selected, row, strict=True))
            for row in tracker_of(connection).read_before_write(*select)
        ]
        if len(batch) == 1:
            yield batch[0], found[0] if found else None
        else:
            by_key = {repr(key_of(row)): row for row in found}
            yield from ((served, by_key.get(repr(key_of(served.values)))) for served in batch)


def _comparable(value: object) -> object:
    return bytes(value) if isinstance(value, memoryview) else value


def _is_same(first: object, second: object) -> bool:
    """NaN is not equal to itself, and a project's values may have no `==` that gives a boolean."""
    first, second = _comparable(first), _comparable(second)
    return (first == second) is True or repr(first) == repr(second)


def _differing(served: _Served, row: Values) -> list[str]:
    return [name for name in served.rows.fields if not _is_same(served.values[name], row[name])]


def _is_changed(served: _Served, name: str, connection: Connection) -> bool:
    (value,) = unshared((served.values[name],))  # a converter may change a list in place
    held = vars(served.instance)
    return name not in held or not _is_same(held[name], served.rows.value_of(name, value, connection))


def _slots_of(served: _Served) -> Iterator[tuple[Table, str | None]]:
    """Yield each of the row's tables, with the row's key there if it has one."""
    for model in family_of(type(served.instance)):
        if table := registry().tables.get(table_of(model)):
            yield (
                table,
                table.key.encode_key([served.values.get(each.attname) for each in model._meta.pk_fields]),
            )


def _may_have_been_stale(served: _Served, connection: Connection) -> bool:
    """Return False only if whatever has changed the row is known to have come after the read."""
    database, began = process.current().database(connection), served.read.began
    runtime, tracker, keys = database.runtime, tracker_of(connection), dict(_slots_of(served))
    own = database.slots_for(database.viewpoint(session_of(connection).state(), served.read.place[1]))
    slots: set[str] = set()
    for names in (database.slots, own):
        slots.update(names.generation(table) for table in keys)
        slots.update(names.row(table, key) for table, key in keys.items() if key is not None)
    late = runtime.writers.late
    try:
        is_our_write = tracker.has_written(slots)
        # The records come first, since an audit deletes them only after it has noted its invalidation.
        for table, key in keys.items():
            for change, stands in database.records.waiting_changes(connection, table):
                is_of_row = change.keys is None or key is None or key in change.keys
                if is_of_row and not (stands and late.are_locked(database.slots.locked_by(change))):
                    return True
        if runtime.lease.may_have_missed({*slots, *own.read_by_rows(*keys)}, began) or late.any_since(
            slots, began
        ):
            return True
        return not is_our_write and None not in keys.values() and late.is_unwritten_since(slots, began)
    except (RedisAway, Error):
        return True


def _refuse_conflict(served: _Served, row: Values | None, connection: Connection, writing: Writing) -> None:
    instance, fields = served.instance, served.rows.fields
    label = instance._meta.label
    if row is None:
        if writing.may_insert:
            raise StaleInstanceError(f"This {label} was read from the cache, but its row has been deleted.")
        return
    written = [name for name, field in fields.items() if writing.includes(field)]
    changed = [name for name in written if _is_changed(served, name, connection)]
    # An assignment of the value that was served can't be seen, but a save of nothing else shows it.
    if writing.is_deliberate and not changed:
        changed = written
    conflicts = [
        fields[name].name
        for name in _differing(served, row)
        # The database works out an expression such as F("stock") - 1 from its own values.
        if name in changed and not hasattr(vars(instance).get(name), "resolve_expression")
    ]
    if conflicts:
        raise StaleInstanceError(
            f"This {label} may have been read from the cache before that had heard of a change to its "
            f"{', '.join(conflicts)}, which this write would undo. Call refresh_from_db(), and try again."
        )


def _catch_up(served: _Served, row: Values | None, connection: Connection, writing: Writing) -> Read | None:
    """Set the fields that the instance left alone. Return what a later call has to refuse, if anything."""
    if row is None:
        return served.read.as_outdated()
    left = []
    for name in _differing(served, row):
        if not _is_changed(served, name, connection):
            served.rows.assign(served.instance, name, row[name], connection)
        elif not writing.includes(served.rows.fields[name]):
            left.append(name)
    keys = [each.attname for each in served.rows.key_fields]
    return served.read.as_outdated().only([*keys, *left]) if left else None


def _replace(served: _Served, read: Read | None) -> None:
    others = [each for each in reads_of(served.instance) if each.values is not served.read.values]
    set_reads(served.instance, [*others, read] if read else others)
