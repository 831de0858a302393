"""One guarded model in one database, as one kind of connection sees it: its slots, and how to load them."""

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from functools import partial
from time import perf_counter
from uuid import UUID

from django.conf import settings
from django.db import connections
from django.db.models import UniqueConstraint
from django.utils.timezone import is_naive, make_aware

from cacheguard.adapters.select import row_query
from cacheguard.conf import Policy
from cacheguard.core.errors import Contended
from cacheguard.core.read.read_through import ReadThrough
from cacheguard.core.slots.seal import project_seal
from cacheguard.core.slots.source import SENTINEL, CodecError, Loader, Source, Value, Verdict
from cacheguard.databases.database import Database
from cacheguard.databases.process import Process
from cacheguard.dependencies import ReadSet, SlotNames, TableRead
from cacheguard.memo import Memo
from cacheguard.profiling.profiler import note_select
from cacheguard.profiling.shadow import Footprint
from cacheguard.reasons import Reason
from cacheguard.schema import codec
from cacheguard.schema.keys import Key, innermost, integers_of
from cacheguard.schema.policies import has_stock_lookups
from cacheguard.schema.tables import Table, family_of, registry, table_of
from cacheguard.schema.types import Connection, Field, ModelClass

# SQLite refuses a deeper expression than 1,000.
MAX_COMPOSITE_KEYS = 500
# The sets of columns that only() and defer() choose from one model.
MAX_PARTIAL_MODELS = 200


class Index:
    """A key by which rows are found: the primary key, or a unique one whose slots point to it."""

    def __init__(self, cached: "CachedModel", fields: Sequence[Field], source: Source) -> None:
        self.cached = cached
        self.key = Key(fields)
        self.source = source
        # A lookup's `Plan.key` is this and its keys. For one primary key, that names the row's own entry.
        self.plan_prefix: Hashable = source if source is cached.rows else self
        self.positions = [cached.positions[id(each)] for each in fields]
        self._columns = [cached.row_query.columns[position] for position in self.positions]
        max_rows = cached.policy.max_rows
        self.limit = min(max_rows, MAX_COMPOSITE_KEYS) if len(fields) > 1 else max_rows
        self._range = integers_of(innermost(fields[0]), connections[cached.alias]) or ()

    def key_in(self, row: Value) -> str | None:
        return self.key.encode_key([row[position] for position in self.positions])

    def shown(self, key: str) -> str:
        """Return the key as anyone may see it: a number, or else the start of a digest."""
        return key if self.key.is_numeric else f"#{self.source.seal.digest(key)[:8]}"

    def key_stored_in(self, suffix: str, payload: bytes) -> str | None:
        """Return the key of the slot `prefix + suffix`, from the row or the sentinel that it holds."""
        if payload.startswith(SENTINEL):
            _, _, concealed = payload.decode(errors="replace").partition("\n")
            return self.source.seal.reveal(concealed) if concealed else suffix
        try:
            return self.key_in(self.source.by_suffix().unpack(suffix, payload))
        except CodecError:
            return None

    def key_for(self, value: object) -> str | None:
        """Return the key that `get(field=value)` asks for, or None to run the normal query."""
        if type(value) is not int or not self.key.plain_integer:
            if type(value) not in (str, int, UUID):
                return None
            (field,), connection = self.key.fields, connections[self.cached.alias]
            try:
                value = field.get_db_prep_value(field.get_prep_value(value), connection, True)
            except Exception:
                return None
            if not isinstance(value, int):
                return self.key.encode_key([value])
            value = int(value)
        return str(value) if value in self._range else None

    def find(self, reading: ReadThrough, keys: Sequence[str], first: bool = False) -> dict[str, Value]:
        """Return the rows that these keys name. `first` says that the reading has read nothing else yet."""
        load = self.loader(reading)
        found = reading.get(self.source, keys, load)
        if self is self.cached.primary or not found:
            return found
        reading.may_lag = False  # a replica's row could be older than its pointer
        rows = self._follow(reading, found, is_all=first and len(found) == len(keys))
        # No writer knows a pointer's slot. It is good for as long as its row holds the values asked for.
        if wrong := [key for key in found if key not in rows]:
            reading.reject(self.source, wrong)
            found = reading.get(self.source, keys, load)
            rows = self._follow(reading, found, is_all=len(found) == len(keys))
            if not first or len(rows) < len(found):
                raise Contended(Reason.CONCURRENT_WRITE)
        return rows

    @staticmethod
    def find_many(
        reading: ReadThrough, wanted: Mapping["Index", Sequence[str]]
    ) -> dict["Index", dict[str, Value]]:
        """Return the rows of several models' primary keys, in one round trip."""
        rows = reading.get_many([(index.source, keys, index.load) for index, keys in wanted.items()])
        return dict(zip(wanted, rows, strict=True))

    def _follow(self, reading: ReadThrough, pointers: dict[str, Value], is_all: bool) -> dict[str, Value]:
        if is_all:  # the rows by themselves show that they are the ones asked for
            reading.skip_validation()
        keys = {key: str(pk) for key, (pk,) in pointers.items()}
        rows = self.cached.primary.find(reading, list(dict.fromkeys(keys.values()))) if keys else {}
        return {key: rows[pk] for key, pk in keys.items() if pk in rows and self.key_in(rows[pk]) == key}

    def sql(self, count: int) -> str:
        """Return the SELECT for the rows of this many keys."""
        if len(self._columns) > 1:
            one = " AND ".join(f"{column} = %s" for column in self._columns)
            where = " OR ".join([f"({one})"] * count)
        else:
            where = f"{self._columns[0]} IN ({', '.join(['%s'] * count)})"
        return f"{self.cached.row_query.sql} WHERE {where}"

    def _params(self, keys: Sequence[str]) -> list[object]:
        return [part for key in keys for part in self.key.params(key)]

    def select(
        self, keys: Sequence[str], generations: Mapping[str, str], reason: str = "miss"
    ) -> list[Value]:
        cached = self.cached
        params = [*cached.row_query.params, *self._params(keys)]
        return cached.execute(self.sql(len(keys)), params, cached.tables, generations, reason)

    def loader(self, reading: ReadThrough, with_pointers: bool = False) -> Loader:
        """Return `load`, such that it also stores the rows behind pointers, or the pointers to rows."""
        prefills = with_pointers or self is not self.cached.primary
        return partial(self.load, reading=reading) if prefills else self.load

    def load(
        self, keys: Sequence[str], generations: Mapping[str, str], reading: ReadThrough | None = None
    ) -> dict[str, Value | Verdict]:
        rows = self.select(keys, generations)
        found = {self.key_in(row): self._value(row) for row in rows}
        spelled = {key: value for key, value in found.items() if key is not None}
        # Nothing is kept under a spelling that a write misses, such as "ABC" for the row "abc".
        if len(spelled) < len(rows) or not set(keys).issuperset(spelled):
            return dict.fromkeys(keys, Verdict.UNCACHEABLE)
        if reading is not None:
            primary = self.cached.primary
            for index in self.cached.uniques if self is primary else [primary]:
                index.prefill(reading, rows)
        return spelled if self.key.exact or not spelled else dict.fromkeys(keys, Verdict.UNSURE) | spelled

    def prefill(self, reading: ReadThrough, rows: Iterable[Value], even_if_held: bool = True) -> None:
        """Have these rows, which a loader has just read, stored under this key as well."""
        values = {}
        for key, row in {self.key_in(row): row for row in rows}.items():
            if key is None or (not even_if_held and reading.holds(self.source, key)):
                continue
            if not isinstance(value := self._value(row), Verdict):
                values[key] = value
        if values:
            reading.prefill(self.source, values, checked=self is not self.cached.primary)

    def _value(self, row: Value) -> Value | Verdict:
        if self is self.cached.primary:
            return row
        key = self.cached.primary.key_in(row)
        return Verdict.UNCACHEABLE if key is None else (key,)


class CachedModel:
    def __init__(
        self,
        process: Process,
        database: Database,
        model: ModelClass,
        policy: Policy,
        viewpoint: str,
        slots: SlotNames,
        only: Collection[Field] | None = None,
    ) -> None:
        """With `only`, its rows hold just those fields. They are another variant in the same slots."""
        assert process.runtime is not None
        self.process = process
        self.runtime = process.runtime
        self.database = database
        self.alias = database.alias
        self.model = model
        self.policy = policy
        # A recalled answer would not renew the fallback's own copy.
        self.is_recalled = policy.fallback != "last_known"
        self.viewpoint = viewpoint
        self.slots = slots
        self.label = model._meta.label
        self.tables = [registry().tables[table_of(member)] for member in family_of(model)]
        self.row_query = row_query(model, self.alias, only)
        self.fields, self.selection = self.row_query.fields, self.row_query.selection
        # By id(), since a field's own hash is slow. A parent's primary key counts as the child's.
        self.positions = {id(field): position for position, field in enumerate(self.fields)}
        pk = model._meta.pk
        while pk.remote_field and pk.remote_field.parent_link:
            parent_pk = pk.remote_field.model._meta.pk
            self.positions[id(parent_pk)], pk = self.positions[id(pk)], parent_pk
        # Until when the reads that join each set of tables pass the cache by, since one of those is dormant.
        self.dormant_until: dict[tuple[Table, ...], float] = {}
        self._partial: Memo[CachedModel] = Memo(MAX_PARTIAL_MODELS)
        self.rows = self._row_source()
        self.primary = Index(self, model._meta.pk_fields, self.rows)
        # Each result's own source is this one, with its generations.
        self.results = replace(self._derived(slots.result_prefix(self.tables[0]), None), is_result=True)
        self.uniques = list(self._unique_indexes())
        # The keys of one column, by each name that get() takes for them.
        self.named_indexes = {
            name + suffix: index
            for index in (*self.uniques, self.primary)
            for name in self._names_of(index)
            for suffix in ("", "__exact")
        }

    def _row_source(self) -> Source:
        connection, names, own = connections[self.alias], self.slots, self.tables[0]
        kinds = [innermost(field).get_internal_type() for field in self.fields]
        driver = connection.Database.__name__ if connection.vendor == "postgresql" else ""  # type: ignore[attr-defined]
        settings_seen = (settings.USE_TZ, connection.timezone_name, driver, self.process.version)
        seen = (codec.FORMAT, self.row_query[:2], kinds, settings_seen, self.viewpoint)
        generations = names.read_by_rows(*self.tables)
        seal = project_seal()
        return Source(
            prefix=names.row_prefix(own),
            variant=seal.digest(repr(seen))[:16],  # so each SECRET_KEY has its own
            # Under max_stale no process holds the rows, so writers wait for nobody.
            policy=replace(self.policy, local=False) if self.policy.max_stale else self.policy,
            encode=codec.encode,
            decode=codec.decoder(len(self.fields)),
            generations=generations,
            absence=() if own.key.exact else self._absence(generations),
            label=self.label,
            fleet_name=f"{self.alias}\n{self.label}",
            background=not (self.process.has_tenants or self.database.inline),
            in_slot=own.key.in_slot,
            seal=seal,
        )

    def _absence(self, generations: Collection[str], *reads: TableRead) -> tuple[str, ...]:
        """Return what a sentinel depends on beyond `generations`, where no writer can name its slot."""
        found = self.slots.read_by(ReadSet((*map(TableRead, self.tables), *reads)))
        return tuple(name for name in found if name not in generations)

    def _unique_indexes(self) -> Iterator[Index]:
        for fields in _unique_keys(self.model, connections[self.alias]):
            if all(id(each) in self.positions for each in fields):
                table, columns = registry().tables[table_of(fields[0].model)], [str(f.column) for f in fields]
                tested = table.columns if any(each.generated for each in fields) else columns
                absence = self._absence(self.rows.generations, TableRead(table, frozenset(tested)))
                prefix = self.slots.pointer_prefix(table, columns)
                yield Index(self, fields, replace(self._derived(prefix, 1), absence=absence))

    def _names_of(self, index: Index) -> set[str]:
        fields = [each for each in self.fields if [self.positions[id(each)]] == index.positions]
        names = {name for each in fields for name in (each.name, each.attname)}
        return names | {"pk"} if names and index is self.primary else names

    def _derived(self, prefix: str, length: int | None) -> Source:
        """Return a source of pointers or of results, whose values have this length or any.

        No writer has to name these slots, so their names can depend on SECRET_KEY.
        """
        policy = replace(self.rows.policy, copies=1)
        return replace(
            self.rows,
            prefix=prefix,
            decode=codec.decoder(length),
            absence=(),
            fleet_name="",
            policy=policy,
            in_slot=self.rows.seal.digest,
        )

    def with_only(self, fields: Iterable[Field]) -> "CachedModel":
        """Return the cached model whose rows hold just these fields, which may be this one."""
        wanted = {id(each) for each in fields}
        only = [each for each in self.fields if id(each) in wanted]
        if len(only) == len(self.fields):
            return self
        key = tuple(map(id, only))
        return self._partial.get(key) or self._partial.put(
            key,
            CachedModel(
                self.process, self.database, self.model, self.policy, self.viewpoint, self.slots, only
            ),
        )

    def pk_from(self, row_key: str) -> object:
        """Return the primary key as the model holds it."""
        key = self.primary.key
        parts = [field.to_python(part) for field, part in zip(key.fields, key.params(row_key), strict=True)]
        if zone := connections[self.alias].timezone:  # SQLite and MySQL spell a moment without its zone
            parts = [make_aware(p, zone) if isinstance(p, datetime) and is_naive(p) else p for p in parts]
        return tuple(parts) if len(parts) > 1 else parts[0]

    def execute(
        self,
        sql: str,
        params: Sequence[object],
        tables: Iterable[Table],
        generations: Mapping[str, str],
        reason: str = "miss",
        footprint: Callable[[], Footprint] | None = None,
    ) -> list[Value]:
        """Run a SELECT on the primary, whose rows other callers may be given."""
        began = perf_counter()
        rows = self.database.vetting.select(
            connections[self.alias], sql, params, tables, generations, self.viewpoint, self.slots
        )
        note_select(self.label, sql, params, perf_counter() - began, reason, footprint=footprint)
        return rows


def _unique_keys(model: ModelClass, connection: Connection) -> list[list[Field]]:
    """Return those that the database is known to enforce at every moment."""
    keys: list[list[Field]] = []
    for meta in (member._meta for member in family_of(model) if member._meta.managed):
        by_name = {name: each for each in meta.concrete_fields for name in (each.name, each.attname)}
        keys += [[each] for each in meta.local_concrete_fields if each.unique and each is not model._meta.pk]
        constraints = [
            each.fields for each in meta.total_unique_constraints if _is_enforced(each, connection)
        ]
        keys += [[by_name[name] for name in names] for names in (*meta.unique_together, *constraints)]
    return [fields for fields in keys if fields and all(map(has_stock_lookups, fields))]


def _is_enforced(constraint: UniqueConstraint, connection: Connection) -> bool:
    """Django leaves out a constraint with an option that the database lacks."""
    features = connection.features
    return (
        not constraint.deferrable
        and (not vars(constraint)["include"] or features.supports_covering_indexes)
        and (constraint.nulls_distinct is None or features.supports_nulls_distinct_unique_constraints)
    )
