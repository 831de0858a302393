"""From a model and a queryset's choice of database to the slots that may answer."""

from asyncio import _get_running_loop
from collections.abc import Mapping
from typing import Any

from django.apps import apps
from django.db import DEFAULT_DB_ALIAS, connections, router

from cacheguard import conf
from cacheguard.core.errors import Bypass
from cacheguard.orm.admission import viewpoint
from cacheguard.orm.memo import Memo
from cacheguard.orm.process import Process, current
from cacheguard.orm.reads.rows import CachedModel
from cacheguard.orm.schema.tables import registry
from cacheguard.orm.types import ModelClass


class _Known:
    """What has been worked out for reads, until the settings or the models change, or the process forks."""

    def __init__(self, process: Process) -> None:
        self.process = process
        self.registry = registry()
        self.policies: dict[type, conf.Policy] = {}
        self.models: Memo[CachedModel] = Memo(4096)


_known: list[_Known] = []


def known() -> _Known:
    process = current()
    if not _known or _known[0].process is not process or _known[0].registry is not registry():
        _known[:] = [_Known(process)]
    return _known[0]


def policy_of(model: ModelClass) -> conf.Policy:
    policies = known().policies
    if model not in policies:
        options = registry().guarded.get(model)
        if options is None:
            raise Bypass("model not guarded")
        policies[model] = conf.policy(options, model._meta.label)
    return policies[model]


def locate(model: ModelClass, using: str | None, hints: Mapping[str, Any]) -> tuple[CachedModel, str]:
    """The model in the primary database, and the alias that Django would have read from."""
    process = current()
    if process.refusal:
        raise Bypass(process.refusal)
    if not router.routers:
        instance = hints.get("instance") if hints else None
        alias = primary = using or (instance is not None and instance._state.db) or DEFAULT_DB_ALIAS
        usual = DEFAULT_DB_ALIAS
    else:
        # Where the routers read from one alias and write to another, the first is a replica of the second.
        alias = using or router.db_for_read(model, **hints)
        try:
            primary = using or router.db_for_write(model, **hints)
            usual = router.db_for_write(model) if using or hints else primary
        except Exception:  # some routers forbid writes in a read-only request
            raise Bypass("no database for writes") from None
    # Any other alias may be a replica, whose writes no connection of ours sees.
    if primary != usual and primary not in process.project.databases:
        raise Bypass("database not listed")
    return cached_model(process, model, primary), alias


def cached_model(process: Process, model: ModelClass, alias: str) -> CachedModel:
    models, key = known().models, (model, alias, viewpoint(alias))
    return models.get(key) or models.put(key, _build(process, *key))


def _build(process: Process, model: ModelClass, alias: str, tenant: str) -> CachedModel:
    assert process.runtime is not None
    if not apps.ready or not apps.is_installed("cacheguard"):  # then no write is tracked
        raise Bypass("app not installed")
    policy = policy_of(model)
    if not policy.serve:
        raise Bypass("not serving")
    if cause := registry().refusals.get(model):
        process.runtime.warn(f"{model._meta.label} is not cached: {cause}.")
        raise Bypass("uncacheable model")
    # Getting to know the database takes a query, and these two are owed Django's own errors.
    if _get_running_loop():
        raise Bypass("async context")
    if connections[alias].needs_rollback:
        raise Bypass("broken transaction")
    database = process.database(connections[alias])
    if database.refusal:
        process.runtime.warn(f"The database {alias!r} is not cached: {database.refusal}.")
        raise Bypass("uncacheable database")
    return CachedModel(process, database, model, policy, tenant)
