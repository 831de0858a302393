"""One guarded model in one database, for one tenant: its slots, and how to load them."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from datetime import datetime
from typing import Any
from uuid import UUID

from django.conf import settings
from django.db import connections
from django.db.models.sql import Query
from django.utils.timezone import is_naive, make_aware

from cacheguard.conf import Policy
from cacheguard.core.errors import Bypass, Contended
from cacheguard.core.read.read_through import ReadThrough
from cacheguard.core.slots.source import Source, Value, Verdict
from cacheguard.orm.database import Database
from cacheguard.orm.dependencies import ReadSet, TableRead
from cacheguard.orm.memo import Memo
from cacheguard.orm.process import Process
from cacheguard.orm.schema import codec
from cacheguard.orm.schema.keys import BIGINT, Key, innermost, is_integer
from cacheguard.orm.schema.selection import has_stock_lookups, is_djangos
from cacheguard.orm.schema.tables import Table, family_of, registry, table_of
from cacheguard.orm.types import Field, ModelClass

# SQLite refuses a deeper expression than 1,000.
MAX_COMPOSITE_KEYS = 500
MAX_RESULT_SOURCES = 500


class Index:
    """A key by which rows are found: the primary key, or a unique one whose slots point to it."""

    def __init__(self, cached: "CachedModel", fields: Sequence[Field], source: Source) -> None:
        self._cached = cached
        self.key = Key(fields)
        self.source = source
        self.positions = [cached.positions[id(each)] for each in fields]
        self._columns = [cached.column_sql[position] for position in self.positions]
        self.limit = (
            min(cached.policy.max_rows, MAX_COMPOSITE_KEYS) if len(fields) > 1 else cached.policy.max_rows
        )

    def key_in(self, row: Value) -> str | None:
        return self.key.spell([row[position] for position in self.positions])

    def find(self, reading: ReadThrough, keys: Sequence[str], first: bool = False) -> dict[str, Value]:
        """The rows that these keys name. `first`: nothing else was read, so the reading can restart."""
        found = reading.get(self.source, keys, self.load)
        if self is self._cached.primary or not found:
            return found
        reading.may_lag = False  # a replica's row could be older than its pointer
        rows = self._follow(reading, found, skip_validation=first and len(found) == len(keys))
        # No writer knows a pointer's slot. It is good for as long as its row holds the values asked for.
        if wrong := [key for key in found if key not in rows]:
            reading.reject(self.source, wrong)
            found = reading.get(self.source, keys, self.load)
            rows = self._follow(reading, found, skip_validation=len(found) == len(keys))
            if not first or len(rows) < len(found):
                raise Contended("concurrent write")
        return rows

    def _follow(
        self, reading: ReadThrough, pointers: dict[str, Value], skip_validation: bool
    ) -> dict[str, Value]:
        if skip_validation:  # the rows by themselves show that they are the ones asked for
            reading.skip_validation()
        keys = {key: str(pk) for key, (pk,) in pointers.items()}
        rows = self._cached.primary.find(reading, list(dict.fromkeys(keys.values()))) if keys else {}
        return {key: rows[pk] for key, pk in keys.items() if pk in rows and self.key_in(rows[pk]) == key}

    def select(self, keys: Sequence[str], generations: Mapping[str, str]) -> list[Value]:
        if len(self._columns) > 1:
            one = " AND ".join(f"{column} = %s" for column in self._columns)
            where = " OR ".join([f"({one})"] * len(keys))
        else:
            where = f"{self._columns[0]} IN ({', '.join(['%s'] * len(keys))})"
        cached = self._cached
        params = [*cached.select_params, *(part for key in keys for part in self.key.params(key))]
        return cached.execute(f"{cached.select_sql} WHERE {where}", params, cached.tables, generations)

    def load(self, keys: Sequence[str], stamp: Sequence[str]) -> dict[str, Value | Verdict]:
        rows = self.select(keys, dict(zip(self.source.generations, stamp, strict=True)))
        found: dict[Any, Value | Verdict] = {self.key_in(row): self._value(row) for row in rows}
        # Nothing is kept under a spelling that a write misses, such as "ABC" for the row "abc".
        if len(found) < len(rows) or not set(keys).issuperset(found):
            return dict.fromkeys(keys, Verdict.UNCACHEABLE)
        return found if self.key.exact or not found else dict.fromkeys(keys, Verdict.UNSURE) | found

    def _value(self, row: Value) -> Value | Verdict:
        if self is self._cached.primary:
            return row
        key = self._cached.primary.key_in(row)
        return Verdict.UNCACHEABLE if key is None else (key,)


class CachedModel:
    def __init__(
        self, process: Process, database: Database, model: ModelClass, policy: Policy, tenant: str
    ) -> None:
        assert process.runtime is not None
        self.process = process
        self.runtime = process.runtime
        self.database = database
        self.alias = database.alias
        self.model = model
        self.policy = policy
        # Whether a hit in a row's own slot is all there is to reading it.
        self.is_ordinary = policy.copies == 1 and not policy.max_stale and policy.fallback is None
        self.label = model._meta.label
        self.tables = [registry().tables[table_of(member)] for member in family_of(model)]
        self.plans: Memo[Any] = Memo(1024 * 1024)
        self.shapes: dict[object, Any] = {}
        self.result_sources: Memo[Source] = Memo(MAX_RESULT_SOURCES)
        # Whether some query has left out a column, and the generation in which the tables had them all.
        self.is_read_in_part = False
        self._complete_in: str | None = None
        self._compile(tenant)
        self._index()
        self._name_keys()

    def _compile(self, tenant: str) -> None:
        connection = connections[self.alias]
        query = Query(self.model)
        query.clear_ordering(force=True)
        compiler = query.get_compiler(self.alias)
        self.select_sql, self.select_params = compiler.as_sql()
        self.fields: list[Any] = [column.target for column, _, _ in compiler.select]
        self.column_sql = [compiler.compile(column)[0] for column, _, _ in compiler.select]
        # By id(), since a field's own hash is slow. A parent's primary key counts as the child's.
        self.positions = {id(field): position for position, field in enumerate(self.fields)}
        pk: Any = self.model._meta.pk
        while pk.remote_field and pk.remote_field.parent_link:
            self.positions[id(pk.target_field)] = self.positions[id(pk)]
            pk = pk.target_field
        kinds = [innermost(field).get_internal_type() for field in self.fields]
        zone = (settings.USE_TZ, connection.timezone_name)
        driver = connection.Database.__name__ if connection.vendor == "postgresql" else ""  # type: ignore[attr-defined]
        seen = (codec.FORMAT, self.select_sql, self.select_params, kinds, zone, driver, self.database.place)
        self._variant = hashlib.sha256(repr((seen, self.process.version, tenant)).encode()).hexdigest()[:16]

    def _index(self) -> None:
        names, own, meta = self.database.slots, self.tables[0], self.model._meta
        # The writers of a second parent can't name our rows.
        others = [
            TableRead(table, frozenset(table.columns)) for table in self.tables if table.root != own.root
        ]
        generations = names.read_by(ReadSet((TableRead(own, membership=False), *others)))

        def absence(*reads: TableRead) -> tuple[str, ...]:
            found = names.read_by(ReadSet((*map(TableRead, self.tables), *reads)))
            return tuple(name for name in found if name not in generations)

        # Under max_stale nobody holds a lease, so writers wait for nobody.
        leasing = replace(self.policy, local=False) if self.policy.max_stale else self.policy
        self.rows = Source(
            prefix=names.row_prefix(own),
            variant=self._variant,
            policy=leasing,
            encode=codec.encode,
            decode=codec.decoder(len(self.fields)),
            generations=generations,
            absence=() if own.key.exact else absence(),
            label=self.label,
            fleet_name=f"{self.alias}\n{self.label}",
            background=not (self.process.has_tenants or self.database.inline),
        )
        # Keys this process's own memory of answers, for max_stale and "last_known".
        self.stale_results = replace(self.rows)
        self.primary = Index(self, meta.pk_fields, self.rows)
        self.uniques = []
        for fields in _unique_keys(self.model, connections[self.alias].features):
            table = registry().tables[table_of(fields[0].model)]
            columns = [str(each.column) for each in fields]
            tested = table.columns if any(each.generated for each in fields) else columns
            source = self.derive(
                names.pointer_prefix(table, columns),
                decode=codec.decoder(1),
                absence=absence(TableRead(table, frozenset(tested))),
            )
            self.uniques.append(Index(self, fields, source))

    def index_on(self, field: Field) -> Index | None:
        wanted = [self.positions[id(field)]]
        return next((index for index in (self.primary, *self.uniques) if index.positions == wanted), None)

    def derive(self, prefix: str, **changes: Any) -> Source:
        """A source of pointers or of results."""
        return replace(
            self.rows, prefix=prefix, fleet_name="", policy=replace(self.rows.policy, copies=1), **changes
        )

    def _name_keys(self) -> None:
        self._pk: Any = self.model._meta.pk
        self._range = range(0)
        self._key_names: set[str] = set()
        if len(self.primary.positions) == 1:
            keys = [each for each in self.fields if [self.positions[id(each)]] == self.primary.positions]
            names = {"pk", *(name for each in keys for name in (each.name, each.attname))}
            self._key_names = names | {f"{name}__exact" for name in names}
            if is_integer(self._pk):
                kind = innermost(self._pk).get_internal_type()
                low, high = connections[self.alias].ops.integer_field_range(kind)
                self._range = range(low, min(high + 1, BIGINT.stop))
        self._plain_integer = self.primary.key.plain_integer
        # Django's fields only ask it for features, which an event loop's own connection can't look up.
        is_stock = is_djangos(innermost(self._pk), "get_db_prep_value")
        self._any_connection = connections[self.alias] if is_stock else None

    def key_for(self, name: str, value: object) -> str | None:
        """The key that `get(name=value)` asks for, if that is plain to see. If not, Django has the word."""
        if name not in self._key_names:
            return None
        if type(value) is not int or not self._plain_integer:
            if type(value) not in (str, int, UUID):
                return None
            try:
                connection = self._any_connection or connections[self.alias]
                value = self._pk.get_db_prep_value(self._pk.get_prep_value(value), connection, True)
            except Exception:
                return None
            if not isinstance(value, int):
                return self.primary.key.spell([value])
            value = int(value)
        return str(value) if value in self._range else None

    def pk_from(self, row_key: str) -> Any:
        """The primary key as the model holds it."""
        key = self.primary.key
        parts = [field.to_python(part) for field, part in zip(key.fields, key.params(row_key), strict=True)]
        if zone := connections[self.alias].timezone:  # SQLite and MySQL spell a moment without its zone
            parts = [make_aware(p, zone) if isinstance(p, datetime) and is_naive(p) else p for p in parts]
        return tuple(parts) if len(parts) > 1 else parts[0]

    def execute(
        self, sql: str, params: Sequence[Any], tables: Iterable[Table], generations: Mapping[str, str]
    ) -> list[Value]:
        """A SELECT on the primary, whose rows other callers may be given."""
        connection, database = connections[self.alias], self.database
        generation = generations.get(self.rows.generations[0])
        if self.is_read_in_part and generation not in (None, self._complete_in):
            self._refuse_missing_columns(connection)
            self._complete_in = generation
        rows = database.select(connection, sql, params, tables, generations)
        if self.process.refusal:  # it may have arisen as the cursor was made
            raise Bypass(self.process.refusal)
        return rows

    def _refuse_missing_columns(self, connection: Any) -> None:
        """defer() lets code run while a column is yet to be added, or already dropped."""
        connection.ensure_connection()
        for meta in (member._meta for member in family_of(self.model)):
            with connection.wrap_database_errors, closing(connection.create_cursor()) as cursor:
                cursor.execute(f"SELECT * FROM {connection.ops.quote_name(meta.db_table)} WHERE 1 = 0")
                present = {column[0].lower() for column in cursor.description}
            if any(str(each.column).lower() not in present for each in meta.local_concrete_fields):
                raise Bypass("missing column")


def _unique_keys(model: ModelClass, features: Any) -> list[list[Any]]:
    """Those that the database is known to enforce at every moment."""
    keys: list[list[Any]] = []
    for meta in (member._meta for member in family_of(model) if member._meta.managed):
        keys += [[each] for each in meta.local_concrete_fields if each.unique and each is not model._meta.pk]
        constraints = [each.fields for each in meta.total_unique_constraints if _is_enforced(each, features)]
        keys += [[meta.get_field(name) for name in names] for names in (*meta.unique_together, *constraints)]
    return [fields for fields in keys if fields and all(map(has_stock_lookups, fields))]


def _is_enforced(constraint: Any, features: Any) -> bool:
    """Django leaves out a constraint with an option that the database lacks."""
    return (
        not constraint.deferrable
        and (not constraint.include or features.supports_covering_indexes)
        and (constraint.nulls_distinct is None or features.supports_nulls_distinct_unique_constraints)
    )
