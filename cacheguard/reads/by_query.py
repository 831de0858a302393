"""A query that only the database can evaluate. Its answer is kept in a slot of its own, as a *result*.

The slot is stamped with the generations of the query's `ReadSet`, so no writer has to know of it. Of a
model's rows it holds only the primary keys, since the rows have slots of their own.
"""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from django.db import connections

from cacheguard.adapters.select import Compiled, Select
from cacheguard.core.errors import Bypass, Contended
from cacheguard.core.read.read_through import ReadThrough
from cacheguard.core.slots.source import Source, Value, Verdict
from cacheguard.dependencies import ReadSet, Scope, TableRead
from cacheguard.memo import Memo
from cacheguard.profiling.shadow import Footprint
from cacheguard.reads import instants
from cacheguard.reads.assembly import Assembly
from cacheguard.reads.plans import Answer, Loaded, Plan
from cacheguard.reads.results import Layout, StoredResult
from cacheguard.reads.routing import guarded_tables, trusts_scopes
from cacheguard.reads.rows import CachedModel, Index
from cacheguard.reasons import Reason
from cacheguard.schema.parameters import encode_parameters
from cacheguard.schema.tables import Table
from cacheguard.schema.uses import TableUse

# The memory of all templates together, and that of all sources. Each is estimated by its text.
MAX_BYTES = 16 * 2**20
_TEMPLATE_BYTES, _SOURCE_BYTES = 6000, 600
# After this many misses in a row, a text's results are stored only from their second read in a process.
MAX_MISSES = 500
MAX_SEEN = 20_000
# A longer text, as from a long list of values, is not worth keeping.
MAX_SQL = 50_000
# All of a result's rows together may be this many times `max_bytes`.
ROWS_WORTH = 4


class _Template:
    """All that is known of one SQL text, whatever its parameters are."""

    def __init__(self, root: CachedModel, select: Select, compiled: Compiled) -> None:
        self.sql, self.selection = compiled.sql, compiled.selection
        # On a Cluster each row that memory lacks takes a script, which soon costs more than the query.
        keeps_whole_rows = root.runtime.link.topology.sharded and not root.policy.local
        from_slots = select.gives_instances and not (keeps_whole_rows or self.selection.has_composite_values)
        analysis = select.analyse(self.sql, from_slots)
        self.instants = analysis.instants
        self.misses_in_a_row = 0
        read = guarded_tables([use.db_table for use in analysis.uses])
        self.reads = list(zip(read, analysis.uses, strict=True))
        self.assembly = assembly = Assembly(root, self.selection) if from_slots else None
        self.tables = list(dict.fromkeys([*read, *(assembly.tables if assembly else ())]))
        models = assembly.models if assembly else []
        self.row_generations = [name for each in (root, *models) for name in each.rows.generations]
        if assembly:
            self.keys = [assembly.key_positions(number) for number in range(len(models))]
            self.layout = Layout(
                [*(at for key in self.keys for at in key), *assembly.extras], analysis.tested
            )
        else:
            self.layout = Layout(list(range(self.selection.width)), [])
        text = repr((self.sql, self.layout, self.row_generations))
        self.hasher = hashlib.blake2b(text.encode(errors="backslashreplace"), digest_size=16)

    def read_set(self, params: Sequence[object]) -> ReadSet:
        reads = (
            TableRead(
                table,
                frozenset(table.columns if use.columns is None else use.columns),
                _scope_of(table, use, params),
                use.membership,
            )
            for table, use in self.reads
        )
        return ReadSet(tuple(reads))


def _scope_of(table: Table, use: TableUse, params: Sequence[object]) -> Scope | None:
    """Return the narrowest scope that the parameters confine this use of the table to."""
    columns = [column for column in use.equalities if column in table.scope_columns]
    if not columns or not trusts_scopes(table):
        return None
    column = min(columns, key=lambda each: (len(use.equalities[each]), each not in table.key_columns, each))
    values = [
        table.scope_columns[column].encode_key([params[position]]) for position in use.equalities[column]
    ]
    return None if None in values else Scope(column, frozenset(filter(None, values)))


# Holds a refusal's reason and culprit for a text that is not served.
_templates: Memo[_Template | tuple[str, str]] = Memo(MAX_BYTES)
_sources: Memo[Source] = Memo(MAX_BYTES)
_seen: Memo[bool] = Memo(MAX_SEEN)


def forget_analyses() -> None:
    _templates.clear()


def _template_of(root: CachedModel, select: Select, compiled: Compiled) -> _Template:
    if len(compiled.sql) > MAX_SQL:
        raise Bypass(Reason.TOO_MANY_VALUES)
    key = (root, compiled.sql, select.gives_instances)
    template, size = _templates.get(key), _TEMPLATE_BYTES + 4 * len(compiled.sql)
    if template is None:
        try:
            template = _templates.put(key, _Template(root, select, compiled), size)
        except Bypass as bypass:
            _templates.put(key, (bypass.reason, bypass.culprit), size)
            raise
    if isinstance(template, tuple):
        raise Bypass(*template)
    return template


def _source_of(root: CachedModel, generations: tuple[str, ...]) -> Source:
    """There is one for each set of generations, so that a slot keeps its place in the local tier."""
    key = (root, generations)
    size = _SOURCE_BYTES + 2 * sum(map(len, generations))
    return _sources.get(key) or _sources.put(key, replace(root.results, generations=generations), size)


class Result(Plan):
    def __init__(self, root: CachedModel, select: Select) -> None:
        compiled = select.compile()
        self.cached = root
        self._template = template = _template_of(root, select, compiled)
        self.params = params = compiled.params
        self._is_cut_short = select.limit is not None
        self.selection = compiled.selection
        if self.selection is not template.selection and template.selection.is_like(self.selection):
            self.selection = template.selection
        self.tables = template.tables
        keyed, self._instants = list(params), []
        for instant in template.instants:
            if (
                minutes := instants.minutes_from_now(params[instant.position], connections[root.alias])
            ) is not None:
                keyed[instant.position] = ("now", minutes)
                self._instants.append(instant)
        self.instants = [
            moment for each in self._instants if (moment := instants.moment_of(params[each.position]))
        ]
        hasher = template.hasher.copy()
        hasher.update(encode_parameters(keyed))
        self._name = hasher.hexdigest()
        self.key = (root, self._name)

    @property
    def _source(self) -> Source:
        template, names = self._template, self.cached.slots
        generations = [*template.row_generations, *names.read_by(template.read_set(self.params))]
        return _source_of(self.cached, tuple(dict.fromkeys(generations)))

    def assemble(self, reading: ReadThrough) -> Answer:
        misses = self._template.misses_in_a_row
        if misses >= MAX_MISSES and not _seen.get(self._name):
            _seen.put(self._name, True)
            raise Bypass(Reason.NEVER_REPEATS)
        source, reading.may_lag = self._source, False  # a replica's rows could be older than the result
        stored = self._read(reading, source)
        if not instants.are_within(self.instants, stored.intervals):
            reading.reject(source, [self._name])
            stored = self._read(reading, source)
            if not instants.are_within(self.instants, stored.intervals):
                raise Contended(Reason.CONCURRENT_WRITE)
        template = self._template
        if template.misses_in_a_row == misses:
            template.misses_in_a_row = 0
        if template.assembly is None or not stored.rows:
            return Answer(stored.rows, stored.intervals)
        rows = self._with_models(reading, template.assembly, stored.rows)
        # A writer that is cut off from Redis can change a row a moment before its generations.
        if stored.digest != template.layout.digest(rows):
            raise Contended(Reason.CONCURRENT_WRITE)
        return Answer(rows, stored.intervals)

    def _read(self, reading: ReadThrough, source: Source) -> StoredResult:
        refused: list[list[Value]] = []
        try:
            found = reading.get(source, [self._name], partial(self._load, reading, source, refused))
        except Bypass:
            if refused and not self._is_cut_short:
                raise Loaded(Reason.TOO_LARGE, refused[0]) from None
            raise
        if (stored := self._template.layout.unpack(found.get(self._name, ()))) is None:
            raise Bypass(Reason.UNSUPPORTED_VALUE)
        return stored

    def _with_models(self, reading: ReadThrough, assembly: Assembly, kept: list[Value]) -> list[Value]:
        keys: list[list[str | None]] = []
        wanted: dict[Index, dict[str, None]] = {}
        start = 0
        for cached in assembly.models:
            spell, stop = cached.primary.key.encode_key, start + len(cached.primary.positions)
            keys.append([spell(row[start:stop]) for row in kept])  # None where an outer join found no row
            wanted.setdefault(cached.primary, {}).update((key, None) for key in keys[-1] if key is not None)
            start = stop
        found = Index.find_many(reading, {index: list(each) for index, each in wanted.items()})
        if any(len(found[index]) < len(each) for index, each in wanted.items()):
            raise Contended(Reason.CONCURRENT_WRITE)
        columns = [
            [(None,) * len(cached.fields) if key is None else found[cached.primary][key] for key in own]
            for cached, own in zip(assembly.models, keys, strict=True)
        ]
        return assembly.join([*columns, [row[start:] for row in kept]] if assembly.extras else columns)

    def _load(
        self,
        reading: ReadThrough,
        source: Source,
        refused: list[list[Value]],
        _: Sequence[str],
        read: Mapping[str, str],
    ) -> dict[str, Value | Verdict]:
        template, generations = self._template, {name: read[name] for name in source.generations}
        template.misses_in_a_row += 1
        rows = self._select(generations, "miss")
        if not self._can_keep(rows):
            refused.append(rows)
            return {self._name: Verdict.UNCACHEABLE}
        intervals: Value = ()
        if self._instants:
            sql, params = instants.neighbours_query(
                self._instants, self.params, connections[self.cached.alias]
            )
            (neighbours,) = self.cached.execute(sql, params, self.tables, generations)
            intervals = instants.intervals_around(self.instants, neighbours)
        if template.assembly is not None:
            template.assembly.prefill(reading, rows)
        return {
            self._name: template.layout.pack(rows, intervals, template.sql, self.params, source.generations)
        }

    def _can_keep(self, rows: list[Value]) -> bool:
        policy, template = self.cached.policy, self._template
        if len(rows) > policy.max_rows:
            return False
        size = sum(len(value) for row in rows for value in row if isinstance(value, str | bytes | memoryview))
        return size <= ROWS_WORTH * policy.max_bytes and all(
            row[key[0]] is None or cached.primary.key.encode_key([row[at] for at in key]) is not None
            for cached, key in (
                zip(template.assembly.models, template.keys, strict=True) if template.assembly else ()
            )
            for row in rows
        )

    def _select(self, generations: dict[str, str], reason: str) -> list[Value]:
        stamp = list(generations.values())
        footprint = partial(Footprint, self._name, list(generations), stamp) if stamp else None
        rows = self.cached.execute(
            self._template.sql, self.params, self.tables, generations, reason, footprint
        )
        width = self.selection.width  # DISTINCT also selects what it is ordered by
        return [row[:width] for row in rows] if rows and len(rows[0]) > width else rows

    def select(self, reason: str) -> list[Value]:
        rows = self._select({}, reason)
        if self._is_cut_short and len(rows) > self.cached.policy.max_rows:
            raise Bypass(Reason.TOO_LARGE)
        return rows

    def describe(self) -> tuple[str, str]:
        return f"result {self._name[:8]}", self._template.sql

    def footprint(self) -> Footprint:
        return Footprint(self._name, self._source.generations)
