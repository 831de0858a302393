"""Every patch, what it expects of Django, and what each shortcut skips."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from threading import Thread

import django
from django.apps import apps
from django.core.cache import CacheHandler
from django.core.handlers.base import BaseHandler
from django.core.signing import TimestampSigner
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.base.operations import BaseDatabaseOperations
from django.db.backends.utils import CursorWrapper
from django.db.models import ForeignObject, Lookup, Manager, Model, Q, QuerySet
from django.db.models.deletion import Collector
from django.db.models.expressions import Col
from django.db.models.fields import related_descriptors
from django.db.models.lookups import BuiltinLookup, Exact
from django.db.models.query import ModelIterable, RelatedPopulator
from django.db.models.query_utils import DeferredAttribute, RegisterLookupMixin
from django.db.models.sql import Query, RawQuery
from django.db.models.sql.compiler import SQLCompiler, SQLUpdateCompiler
from django.db.models.sql.datastructures import BaseTable, Join
from django.db.models.sql.where import WhereNode
from django.db.utils import ConnectionRouter
from django.template import Template
from django.template.context import BaseContext
from redis import Redis, RedisCluster
from redis.client import Pipeline

from cacheguard import shortcuts
from cacheguard.adapters.determinism import ALREADY_RUN, forget_classes
from cacheguard.patches import (
    compilers,
    cursors,
    models,
    querysets,
    quick_hits,
    requests,
    sampling,
    stack,
    tracing,
    writes,
)
from cacheguard.patches.patching import Patch
from cacheguard.reads.by_query import forget_analyses
from cacheguard.recipes.origins import forget_origins
from cacheguard.recipes.plans import forget_plans
from cacheguard.recipes.recipe import forget_recipes
from cacheguard.shortcuts import COMPUTED, KEY_HITS, NAMED_WRITES, QUICK_HITS, RECIPES, SERVING, Skipped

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
    COMPUTED: [Skipped(CursorWrapper, ["_execute", "_executemany"])],
}
# The classes that packages patch most. Every read looks at them, or if it is by key, at all but the last two.
WATCHED = (Query, SQLCompiler, WhereNode, Col, Lookup, BuiltinLookup, Exact, Join, ForeignObject)


def early_patches() -> Iterator[Patch]:
    """Another app's ready() may write before ours has run."""
    for name in ("_execute", "_executemany"):
        yield Patch(CursorWrapper, name, "self", cursors.execute_tracked, SERVING)
    yield Patch(CursorWrapper, "callproc", "self procname", cursors.callproc_tracked, SERVING)


def patches() -> Iterator[Patch]:
    """Of two patches of one method, the later is the outer."""
    yield from _of_reads()
    yield from _of_writes()
    yield from _of_computed_output()


def _of_reads() -> Iterator[Patch]:
    executing = "self result_type chunked_fetch chunk_size"
    yield Patch(SQLCompiler, "execute_sql", executing, compilers.execute_sql, SERVING, stands_in=True)
    yield Patch(ModelIterable, "__iter__", "self", quick_hits.iterate, SERVING, stands_in=True)
    for name in ("_fetch_all", "aggregate", "count", "exists"):
        yield Patch(QuerySet, name, "self", querysets.evaluate, SERVING)
    yield Patch(QuerySet, "get_or_create", "self", querysets.get_or_create, SERVING)
    yield Patch(RawQuery, "_execute_query", "self", compilers.execute_raw, SERVING)
    yield Patch(BaseHandler, "get_response", "self request", requests.around_respond, SERVING)
    yield Patch(BaseHandler, "get_response_async", "self request", requests.around_respond_async, SERVING)
    yield Patch(BaseHandler, "_get_response", "", stack.with_room, SERVING)
    yield Patch(BaseHandler, "resolve_request", "", requests.around_resolve, SERVING)

    yield Patch(QuerySet, "__init__", "self model query", querysets.initialise, RECIPES, stands_in=True)
    yield Patch(Query, "chain", "self", querysets.chain_query, RECIPES, stands_in=True)
    yield Patch(Query, "__deepcopy__", "self memo", querysets.copy_query, RECIPES, stands_in=True)
    yield Patch(Query, "get_aggregation", "self using", compilers.get_aggregation, RECIPES, stands_in=True)
    yield Patch(RegisterLookupMixin, "_clear_cached_class_lookups", "cls", _lookups_changed, RECIPES)
    for name in ("register_lookup", "_unregister_lookup"):
        yield Patch(vars(RegisterLookupMixin)[name], "instance_method", "self", _lookups_changed, RECIPES)

    yield Patch(QuerySet, "get", "self", quick_hits.get, QUICK_HITS, stands_in=True)
    yield Patch(Manager, "get", "self", quick_hits.manager_get, QUICK_HITS, stands_in=True)


def _of_writes() -> Iterator[Patch]:
    # On the class, because a connection's first statement is compiled before the connection announces itself.
    yield Patch(BaseDatabaseOperations, "compiler", "self compiler_name", writes.find_compiler, NAMED_WRITES)
    yield Patch(Model, "save_base", " ".join(("self", *writes.SAVE_PARAMETERS)), writes.save_base, SERVING)
    yield Patch(QuerySet, "bulk_update", "self objs fields", writes.bulk_update, SERVING)

    # Reads that decide a write
    yield Patch(Model, "refresh_from_db", "self using fields", models.refresh, SERVING)
    if hasattr(DeferredAttribute, "fetch_many"):  # its values would reach instances unmarked
        yield Patch(DeferredAttribute, "fetch_many", "", models.for_a_refresh, SERVING)
    for name in ("clean_fields", "validate_unique", "validate_constraints"):
        yield Patch(Model, name, "", models.validate, SERVING)
    for owner, name in ((Model, "_save_table"), (Collector, "collect"), (SQLUpdateCompiler, "pre_sql_setup")):
        yield Patch(owner, name, "", models.for_a_write, SERVING)
    for name in ("create_forward_many_to_many_manager", "create_reverse_many_to_one_manager"):
        yield Patch(related_descriptors, name, "", models.create_manager, SERVING)
    if apps.is_installed("django.contrib.contenttypes"):
        from django.contrib.contenttypes import fields

        yield Patch(fields, "create_generic_related_manager", "", models.create_manager, SERVING)


def _of_computed_output() -> Iterator[Patch]:
    # Outside the tracker's patches, so that a trace sees each statement as Django made it.
    yield Patch(CursorWrapper, "_execute", "self sql params", tracing.execute, COMPUTED)
    for name in ("_executemany", "callproc"):
        yield Patch(CursorWrapper, name, "", tracing.execute_otherwise, COMPUTED)
    yield Patch(BaseDatabaseWrapper, "connect", "", tracing.connect, COMPUTED)
    yield Patch(BaseContext, "flatten", "self", tracing.flatten, COMPUTED)
    yield Patch(TimestampSigner, "unsign", "self value max_age", tracing.unsign, COMPUTED)
    yield Patch(CacheHandler, "create_connection", "self alias", tracing.create_cache, COMPUTED)
    yield Patch(Thread, "start", "", tracing.start_work, COMPUTED)
    yield Patch(ThreadPoolExecutor, "submit", "", tracing.start_work, COMPUTED)
    for client in (Redis, RedisCluster):
        yield Patch(client, "execute_command", "", tracing.call_redis, COMPUTED)
    yield Patch(Pipeline, "execute", "", tracing.call_redis, COMPUTED)

    # Samples for the advice
    yield Patch(BaseHandler, "get_response", "self request", sampling.around_respond, COMPUTED)
    yield Patch(BaseHandler, "get_response_async", "self request", sampling.around_respond_async, COMPUTED)
    yield Patch(Template, "render", "self context", sampling.around_render, COMPUTED)
    yield Patch(BaseContext, "flatten", "", sampling.around_flatten, COMPUTED)


@cache
def install_early() -> None:
    for patch in early_patches():
        patch.install()


@cache
def install() -> None:
    if django.VERSION[:2] not in TESTED:
        for shortcut in (SERVING, NAMED_WRITES):
            shortcut.faults.append(f"Django {django.get_version()} has not been tested")
    for shortcut, skips in SKIPS.items():
        shortcut.skips += skips
    for patch in patches():
        patch.install()
    tracing.watch_caches_and_greenlets()
    models.guard_related_managers()
    quick_hits.prepare()
    for shortcut in shortcuts.ALL:
        shortcut.watch(WATCHED[:-2] if shortcut is KEY_HITS else WATCHED)
    shortcuts.start(on_change=forget)


def forget() -> None:
    """Drop all that was learned of queries, when Django's code, the settings or the models have changed."""
    querysets.blanks.clear()
    quick_hits.index_named.cache_clear()
    quick_hits.plan_by_number.cache_clear()
    quick_hits.compiles_plainly.cache_clear()
    forget_classes()
    forget_recipes()
    forget_origins()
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
