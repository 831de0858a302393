"""Turns what an operator types into guarded models and their rows."""

import difflib
from collections.abc import Sequence

from django.apps import apps
from django.core.exceptions import ValidationError
from django.db import connections
from django.db.models import Model, QuerySet

from cacheguard.core.runtime import Runtime
from cacheguard.databases.process import current
from cacheguard.orm.queryset import uncached
from cacheguard.schema.tables import registry
from cacheguard.schema.types import ModelClass

VIEW = "cacheguard.view_dashboard"
OPERATE = "cacheguard.operate_cache"

_WIDEST_INTEGER = 2**63


class Refused(Exception):
    """The operator asked for what can't be done. The message is for them."""


def runtime() -> Runtime:
    process = current()
    if process.runtime is None:
        raise Refused(
            f"The BACKEND of CACHES[{process.project.cache!r}] is not cacheguard.backend.GuardedCache."
        )
    return process.runtime


def guarded_models() -> dict[str, ModelClass]:
    return dict(sorted((model._meta.label, model) for model in registry().guarded))


def find_model(name: str) -> ModelClass:
    """Find a guarded model by `app.Model`, or by `Model` alone, in any letter case."""
    named = [m for m in apps.get_models() if name.lower() in (m._meta.label.lower(), m._meta.model_name)]
    guarded = [model for model in named if model in registry().guarded]
    if len(guarded) == 1:
        return guarded[0]
    if guarded:
        raise Refused(f"{name!r} could be {' or '.join(model._meta.label for model in guarded)}.")
    if named:
        remedy = 'Give it a GuardedManager, or list it in CACHEGUARD["MODELS"].'
        raise Refused(f"{named[0]._meta.label} is not guarded. {remedy}")
    raise Refused(f"There is no model {name!r}. {_suggestion(name)}")


def _suggestion(name: str) -> str:
    labels = guarded_models()
    spellings = {each.lower(): label for label in labels for each in (label, label.partition(".")[2])}
    if close := difflib.get_close_matches(name.lower(), spellings, n=1):
        return f"Did you mean {spellings[close[0]]}?"
    return f"The guarded models are: {', '.join(labels) or 'none'}."


def parse_pk(model: ModelClass, text: str) -> object:
    """Read a typed primary key. A composite one is a JSON list, as Django serializes it."""
    meta = model._meta
    is_composite = len(meta.pk_fields) > 1
    try:
        text.encode()
        pk = meta.pk.to_python(text)
        parts = pk if is_composite else [pk]
        if len(parts) == len(meta.pk_fields) and all(map(_fits_a_column, parts)):
            return tuple(parts) if is_composite else pk
    except (ValidationError, ValueError, TypeError):
        pass
    hint = f" Write it as [{', '.join(each.name for each in meta.pk_fields)}]." if is_composite else ""
    raise Refused(f"{text!r} is not a primary key of {meta.label}.{hint}")


def _fits_a_column(part: object) -> bool:
    if isinstance(part, int):
        return -_WIDEST_INTEGER <= part < _WIDEST_INTEGER
    return part is not None and "\0" not in str(part)


def select(model: ModelClass, pks: Sequence[str] = (), database: str | None = None) -> QuerySet[Model]:
    """Return the rows with these keys, or all rows. No manager's own filter hides any."""
    if database and database not in connections:
        raise Refused(f"There is no database {database!r}. The aliases are: {', '.join(connections)}.")
    rows: QuerySet[Model] = uncached(QuerySet(model, using=database or None))
    return rows.filter(pk__in=[parse_pk(model, pk) for pk in pks]) if pks else rows
