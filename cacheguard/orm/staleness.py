"""Instances that may be older than the database: those from a fallback or from `max_stale`."""

from collections.abc import Collection
from copy import deepcopy
from typing import Any

from django.db.models import Model

from cacheguard.exceptions import StaleInstanceError

_SERVED = "cacheguard_served"


def mark(instance: Model) -> None:
    """Remember what it was served with, and likewise for the instances that came with it."""
    state = instance._state
    if not hasattr(state, _SERVED):
        held = vars(instance)
        served = {
            each.attname: held[each.attname]
            for each in instance._meta.concrete_fields
            if each.attname in held
        }
        setattr(
            state,
            _SERVED,
            {name: deepcopy(v) if type(v) in (list, dict) else v for name, v in served.items()},
        )
        for related in state.fields_cache.values():
            if related is not None:
                mark(related)


def is_stale(instance: Model) -> bool:
    """Whether the instance came from a fallback or under `max_stale`, and has not been refreshed since."""
    return hasattr(instance._state, _SERVED)


def unmark(instance: Model) -> None:
    vars(instance._state).pop(_SERVED, None)


def refuse_old_values(instance: Model, update_fields: Collection[str] | None, **_: Any) -> None:
    served = getattr(instance._state, _SERVED, None)
    if served is None:
        return
    old = [
        each.name
        for each in instance._meta.concrete_fields
        if each not in instance._meta.pk_fields
        and (update_fields is None or each.name in update_fields or each.attname in update_fields)
        and each.attname in served
        and vars(instance).get(each.attname) == served[each.attname]
        and not getattr(each, "auto_now", False)
    ]
    if old:
        raise StaleInstanceError(
            f"This {instance._meta.label} may be out of date, and save() would write back its old "
            f"{', '.join(old)}. Call refresh_from_db() first, or name your changes in update_fields."
        )
