"""Which models are guarded, and which tables a write has to be noticed on."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache, cached_property

from django.apps import apps
from django.db import models

from cacheguard.schema.keys import Key
from cacheguard.schema.policies import Options, listed_models, policy_options, why_not_cacheable
from cacheguard.schema.types import ForeignKey, ModelClass


def table_name(db_table: str) -> str:
    """Without schema, quotes or case. Tables that then share a name share their invalidations."""
    return db_table.rpartition(".")[2].strip('"`').lower()


def table_of(model: ModelClass) -> str:
    return table_name(model._meta.db_table)


def root_of(model: ModelClass) -> ModelClass:
    """The topmost parent that shares the primary key. A child's row is a variant in its slot."""
    model = model._meta.concrete_model or model
    link = model._meta.pk.remote_field
    return root_of(link.model) if link and link.parent_link else model


def family_of(model: ModelClass) -> list[ModelClass]:
    """The concrete models whose tables hold the model's columns."""
    concrete = model._meta.concrete_model or model
    return [concrete, *concrete._meta.get_parent_list()]


@dataclass(eq=False)
class Table:
    name: str
    # The table after which this one's row slots and generation are named.
    root: str
    key: Key
    label: str
    db_table: str
    columns: set[str]
    # The guarded models for whose sake it is tracked.
    owners: list[ModelClass] = field(default_factory=list)
    # The integer and UUID columns that a read can be confined by: the primary key and the foreign keys.
    scope_columns: dict[str, Key] = field(default_factory=dict)

    @cached_property
    def key_columns(self) -> list[str]:
        return [str(each.column) for each in self.key.fields]


@dataclass(eq=False)
class Registry:
    guarded: dict[ModelClass, Options] = field(default_factory=dict)
    # The link models that Django makes for many-to-many relations between guarded models, and those models.
    links: dict[ModelClass, list[ModelClass]] = field(default_factory=dict)
    # Both kinds: the models whose reads may be served.
    served: set[ModelClass] = field(default_factory=set)
    tables: dict[str, Table] = field(default_factory=dict)
    # Why a guarded model is not cached.
    refusals: dict[ModelClass, str] = field(default_factory=dict)
    # For any table: its columns that others refer to, and the tracked tables that a cascade may reach.
    referenced: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    cascades: dict[str, set[Table]] = field(default_factory=dict)
    # Finds the names of all those tables in lower-case SQL.
    mentions: re.Pattern[str] = re.compile("(?!)")

    def track(self, model: ModelClass, owners: Iterable[ModelClass]) -> None:
        meta, name = model._meta, table_of(model)
        table = Table(name, table_of(root_of(model)), Key(meta.pk_fields), meta.label, meta.db_table, set())
        known = self.tables.setdefault(name, table)
        known.columns.update(str(each.column) for each in meta.local_concrete_fields)
        known.owners += owners
        for each in meta.local_concrete_fields:
            if (each.primary_key or each.is_relation) and (key := Key([each])).is_scope:
                known.scope_columns.setdefault(str(each.column), key)
        if (known.root, known.key_columns, known.key.exact) != (
            table.root,
            table.key_columns,
            table.key.exact,
        ):
            cause = f"{known.label} uses a table of the same name with another primary key"
            self.refusals |= dict.fromkeys(owners, cause)

    def mentioned_in(self, text: str) -> set[Table]:
        """The tracked tables that lower-case SQL may write, if it writes every table that it names."""
        names = set(self.mentions.findall(text))
        tables = {self.tables[name] for name in names if name in self.tables}
        return tables.union(*(self.cascades.get(name, ()) for name in names))

    def find_cascades(self, everything: list[ModelClass]) -> None:
        children: dict[str, set[str]] = defaultdict(set)
        for model in everything:
            for key in filter(_database_may_cascade, _foreign_keys(model)):
                children[table_of(key.related_model)].add(table_of(model))
                self.referenced[table_of(key.related_model)].add(str(key.target_field.column))
        for parent in list(children):
            reached: set[str] = set()
            todo = [parent]
            while todo:
                todo += (new := children[todo.pop()] - reached)
                reached |= new
            if tracked := {self.tables[name] for name in reached if name in self.tables}:
                self.cascades[parent] = tracked
        if names := sorted({*self.tables, *self.cascades}, key=len, reverse=True):
            # A digit may come first: it ends the version of an executable comment in MySQL.
            self.mentions = re.compile(rf"(?<![a-z_$])(?:{'|'.join(map(re.escape, names))})(?![\w$])")


def _foreign_keys(model: ModelClass) -> list[ForeignKey]:
    keys = (each for each in model._meta.local_concrete_fields if isinstance(each, models.ForeignKey))
    return [key for key in keys if not isinstance(key.remote_field.model, str)]


def _database_may_cascade(key: ForeignKey) -> bool:
    """DO_NOTHING is how a cascade written in SQL is declared."""
    on_delete = key.remote_field.on_delete
    return on_delete is models.DO_NOTHING or type(on_delete).__name__ == "DatabaseOnDelete"


@cache
def registry() -> Registry:
    found, listed = Registry(), listed_models()
    everything: list[ModelClass] = apps.get_models(include_auto_created=True)
    for model in everything:
        if (options := policy_options(model, listed)) is not None:
            found.guarded[model] = options
            if cause := why_not_cacheable(model):
                found.refusals[model] = cause
            for member in family_of(model):
                found.track(member, [model])
    for model in everything:
        if model._meta.auto_created:
            ends = [found.tables.get(table_of(key.related_model)) for key in _foreign_keys(model)]
            if all(ends):
                found.links[model] = [owner for end in ends if end for owner in end.owners]
                found.track(model, found.links[model])
    found.served = {*found.guarded, *found.links}
    found.find_cascades(everything)
    return found
