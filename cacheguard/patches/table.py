"""Every patch, what it expects of Django, and what each shortcut skips. docs/patches.md explains them."""

from collections.abc import Callable, Iterator
from functools import cache

import django
from django.apps import apps
from django.db.backends.base.operations import BaseDatabaseOperations
from django.db.models import ForeignObject, Lookup, Manager, Model, Q, QuerySet
from django.db.models.deletion import Collector
from django.db.models.expressions import Col
from django.db.models.fields import related_descriptors
from django.db.models.lookups import BuiltinLookup, Exact
from django.db.models.query import ModelIterable, RelatedPopulator
from django.db.models.query_utils import RegisterLookupMixin
from django.db.models.sql import Query, RawQuery
from django.db.models.sql.compiler import SQLCompiler, SQLUpdateCompiler
from django.db.models.sql.datastructures import BaseTable, Join
from django.db.models.sql.where import WhereNode
from django.db.utils import ConnectionRouter

from cacheguard import shortcuts
from cacheguard.adapters.determinism import ALREADY_RUN, forget_classes
from cacheguard.patches import compilers, models, querysets, quick_hits, requests, sampling, tracing, writes
from cacheguard.patches.patching import Patch
from cacheguard.reads.by_query import forget_analyses
from cacheguard.recipes.plans import forget_plans
from cacheguard.recipes.recipe import forget_recipes
from cacheguard.shortcuts import NAMED_WRITES, QUICK_HITS, RECIPES, SERVING, Skipped

# The feature releases that the tests and Django's own suite have been run on.
TESTED = ((5, 2), (6, 0), (6, 1))

SKIPS = {
    SERVING: [Skipped(each, but=ALREADY_RUN) for each in (Query, SQLCompiler, WhereNode, BaseTable, Col)],
    RECIPES: [
        Skipped(Query),
        Skipped(SQLCompiler),
        Skipped(Q),
        Skipped(BaseDatabaseOperations, ["compiler"]),
    ],
    QUICK_HITS: [
        Skipped(QuerySet, quick_hits.SKIPPED),
        Skipped(ModelIterable),
        Skipped(RelatedPopulator),
        Skipped(ConnectionRouter),
    ],
}
# The classes that packages patch most. These are looked at on every read.
WATCHED = (Query, SQLCompiler, WhereNode, Join, Col, Lookup, BuiltinLookup, Exact, ForeignObject)


def patches() -> Iterator[Patch]:
    # Reads
    yield Patch(
        SQLCompiler,
        "execute_sql",
        "self result_type chunked_fetch chunk_size",
        compilers.execute_sql,
        SERVING,
        True,
    )
    yield Patch(ModelIterable, "__iter__", "self", quick_hits.iterate, SERVING, True)
    for name in ("_fetch_all", "aggregate", "count", "exists"):
        yield Patch(QuerySet, name, "self", querysets.evaluate, SERVING)
    yield Patch(QuerySet, "get_or_create", "self", querysets.get_or_create, SERVING)
    yield Patch(RawQuery, "_execute_query", "self", compilers.execute_raw, SERVING)
    # Recipes
    yield Patch(QuerySet, "__init__", "self model query", querysets.initialise, RECIPES, True)
    yield Patch(
        Query, "get_aggregation", "self using aggregate_exprs", compilers.get_aggregation, RECIPES, True
    )
    yield Patch(RegisterLookupMixin, "_clear_cached_class_lookups", "cls", _lookups_changed, RECIPES)
    yield Patch(
        vars(RegisterLookupMixin)["register_lookup"], "instance_method", "self", _lookups_changed, RECIPES
    )
    yield Patch(
        vars(RegisterLookupMixin)["_unregister_lookup"], "instance_method", "self", _lookups_changed, RECIPES
    )
    yield Patch(QuerySet, "get", "self", quick_hits.get, QUICK_HITS, True)
    yield Patch(Manager, "get", "self", quick_hits.manager_get, QUICK_HITS, True)
    # Reads that decide a write
    yield Patch(Model, "refresh_from_db", "self using fields", models.refresh, SERVING)
    for name in ("clean_fields", "validate_unique", "validate_constraints"):
        yield Patch(Model, name, "", models.validate, SERVING)
    for owner, name in ((Model, "_save_table"), (Collector, "collect"), (SQLUpdateCompiler, "pre_sql_setup")):
        yield Patch(owner, name, "", models.for_a_write, SERVING)
    for name in ("create_forward_many_to_many_manager", "create_reverse_many_to_one_manager"):
        yield Patch(related_descriptors, name, "", models.create_manager, SERVING)
    if apps.is_installed("django.contrib.contenttypes"):
        from django.contrib.contenttypes import fields

        yield Patch(fields, "create_generic_related_manager", "", models.create_manager, SERVING)


@cache
def install() -> None:
    if django.VERSION[:2] not in TESTED:
        for shortcut in (SERVING, NAMED_WRITES):
            shortcut.faults.append(f"Django {django.get_version()} has not been tested")
    for shortcut, skips in SKIPS.items():
        shortcut.skips += skips
    for patch in (*patches(), *writes.patches(), *requests.patches(), *sampling.patches()):
        patch.install()
    writes.connect_receivers()
    tracing.install()
    models.guard_related_managers()
    quick_hits.prepare()
    shortcuts.watch(WATCHED, on_change=forget)


def forget() -> None:
    """Drop all that was learned of queries, when Django's code, the settings or the models have changed."""
    querysets.blanks.clear()
    quick_hits.index_named.cache_clear()
    quick_hits.compiles_plainly.cache_clear()
    forget_classes()
    forget_recipes()
    forget_plans()
    forget_analyses()


def _lookups_changed(
    change: Callable[..., object], owner: object, /, *args: object, **kwargs: object
) -> object:
    """A name such as `exact` may now lead to another lookup, for a class or for a model's field."""
    result = change(owner, *args, **kwargs)
    if isinstance(owner, type) or hasattr(owner, "model"):
        forget()
    return result
