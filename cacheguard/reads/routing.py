"""From a model and a queryset's choice of database to the slots that may answer."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import lru_cache

from django.apps import apps
from django.db import DEFAULT_DB_ALIAS, Error, connections, router

from cacheguard import conf
from cacheguard.core.clock import monotonic
from cacheguard.core.errors import Bypass
from cacheguard.databases.database import Database
from cacheguard.databases.process import current
from cacheguard.databases.replicas import is_replica
from cacheguard.databases.vetting import REFUSAL_LIFE
from cacheguard.dependencies import SlotNames
from cacheguard.memo import Memo
from cacheguard.reads.admission import Admission, admit
from cacheguard.reads.rows import CachedModel
from cacheguard.reasons import Reason
from cacheguard.schema.tables import Registry, Table, registry, table_name
from cacheguard.schema.types import Hints, ModelClass

# One for each model, database, and tenant or role.
MAX_CACHED_MODELS = 20_000

_models: Memo[CachedModel] = Memo(MAX_CACHED_MODELS)
# By a primary's alias: until when the reads of its replicas leave it alone.
_down_until: dict[str, float] = {}


def policy_of(model: ModelClass) -> conf.Policy:
    return _policy(model, registry())


@lru_cache(maxsize=MAX_CACHED_MODELS)
def _policy(model: ModelClass, known: Registry) -> conf.Policy:
    """A change of the settings makes a new registry."""
    if model in known.guarded:
        return conf.policy(known.guarded[model], model._meta.label)
    if model not in known.links:
        raise Bypass(Reason.UNGUARDED_TABLE, model._meta.label)
    ends = [_policy(end, known) for end in known.links[model]]
    return replace(
        conf.policy({"triggers": all(end.triggers for end in ends)}),
        serve=all(end.serve for end in ends),
        queries=any(end.queries for end in ends),
    )


def _primary_of(model: ModelClass, alias: str, hints: Hints | None) -> str:
    """Return the alias on which to fill what Django would read from `alias`."""
    if alias in current().project.databases:  # asking a router may pin the caller to the primary
        return alias
    primary, usual = alias, DEFAULT_DB_ALIAS
    if router.routers:
        try:
            written = alias if hints is None else router.db_for_write(model, **hints)
            usual = written if hints == {} else router.db_for_write(model)
        except Exception:  # some routers forbid writes in a read-only request
            raise Bypass(Reason.NO_WRITE_DATABASE) from None
        if written != alias:
            with _trying(written):
                primary = written if is_replica(connections[alias], connections[written]) else alias
    # Any other alias may be a replica, whose writes no connection of ours sees.
    if primary != usual and primary not in current().project.databases:
        raise Bypass(Reason.NOT_LISTED, primary)
    return primary


@contextmanager
def _trying(primary: str) -> Iterator[None]:
    """Leave a read to its replica if the primary fails, and for a while don't wait for that again."""
    if monotonic() < _down_until.get(primary, 0.0):
        raise Bypass(Reason.DATABASE_DOWN)
    try:
        yield
    except Error:
        _down_until[primary] = monotonic() + REFUSAL_LIFE
        raise Bypass(Reason.DATABASE_DOWN) from None


def through_replica(cached: CachedModel, alias: str) -> AbstractContextManager[None]:
    """Surround a read that Django would send to `alias`. The primary's failure is no error of a replica's."""
    return nullcontext() if alias == cached.alias else _trying(cached.alias)


def admitted(model: ModelClass, alias: str, hints: Hints | None) -> tuple[CachedModel, Admission]:
    """Return the model's slots and the caller's state. `hints` is None if `using()` named the alias."""
    primary = _primary_of(model, alias, hints) if router.routers or alias != DEFAULT_DB_ALIAS else alias
    if primary == alias:
        admission = admit(alias, primary)
    else:
        with _trying(primary):
            admission = admit(alias, primary)
    cached = _models.get((model, primary, admission.viewpoint))
    if cached is None or cached.database is not admission.database or cached.slots.is_outdated:
        cached = model_in(model, admission.database, admission.viewpoint)
    return cached, admission


def enter(model: ModelClass, using: str | None, hints: Hints) -> tuple[CachedModel, str, Admission]:
    """As `admitted`, for a read whose alias Django has yet to choose. That alias is returned too."""
    alias = using or router.db_for_read(model, **hints)
    cached, admission = admitted(model, alias, None if using else hints)
    return cached, alias, admission


def require_serving(model: ModelClass) -> None:
    if not policy_of(model).serve:
        raise Bypass(Reason.NOT_SERVING)


def locate(model: ModelClass, using: str | None, hints: Hints) -> tuple[CachedModel, str]:
    """Return the model's slots in the primary database, and the alias that Django would read from."""
    require_serving(model)
    alias = using or router.db_for_read(model, **hints)
    primary = _primary_of(model, alias, None if using else hints)
    admission = admit(alias, primary, for_request=False)
    return model_in(model, admission.database, admission.viewpoint), alias


def related_model(root: CachedModel, model: ModelClass) -> CachedModel:
    """Return another model as the same connection sees it."""
    return model_in(model, root.database, root.viewpoint, root.slots)


def model_in(
    model: ModelClass, database: Database, viewpoint: str, slots: SlotNames | None = None
) -> CachedModel:
    """Return the model's slots in this database, as connections with this viewpoint see them."""
    key, slots = (model, database.alias, viewpoint), slots or database.slots_for(viewpoint)
    cached = _models.get(key)
    if cached is not None and cached.slots is slots:
        return cached
    process, policy = current(), policy_of(model)
    assert process.runtime is not None
    if cause := registry().refusals.get(model):
        process.runtime.warn(f"{model._meta.label} is not cached: {cause}.")
        raise Bypass(Reason.UNCACHEABLE_MODEL, model._meta.label)
    return _models.put(key, CachedModel(process, database, model, policy, viewpoint, slots))


def guarded_tables(db_tables: Sequence[str]) -> list[Table]:
    """Return the tables with these names, or raise `Bypass` with the models that would have to be guarded."""
    known = registry().tables
    tables = [
        table for name in db_tables if (table := known.get(table_name(name))) and table.db_table == name
    ]
    if unguarded := set(db_tables).difference(table.db_table for table in tables):
        labels = {
            each._meta.db_table: each._meta.label for each in apps.get_models(True) if not each._meta.proxy
        }
        raise Bypass(Reason.UNGUARDED_TABLE, ", ".join(sorted(labels.get(name, name) for name in unguarded)))
    for table in tables:
        if refused := next((owner for owner in table.owners if owner in registry().refusals), None):
            raise Bypass(Reason.UNCACHEABLE_MODEL, refused._meta.label)
    return tables


def require_serving_tables(tables: Iterable[Table]) -> None:
    for owner in (owner for table in tables for owner in table.owners):
        if not policy_of(owner).serve:
            raise Bypass(Reason.NOT_SERVING, owner._meta.label)


def trusts_scopes(table: Table) -> bool:
    """Only the triggers catch a writer of another release, which may not know one of the table's scopes."""
    return all(policy_of(owner).triggers for owner in table.owners)
