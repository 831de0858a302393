"""Instances that may be older than the database: those from a fallback or from `max_stale`."""

from collections.abc import Collection
from copy import deepcopy

from django.db.models import Model

from cacheguard.exceptions import StaleInstanceError

_SERVED = "cacheguard_served"


def mark(instance: Model) -> None:
    """Remember the values that the instance was served with."""
    held = vars(instance)
    names = (each.attname for each in instance._meta.concrete_fields if each.attname in held)
    served = {
        name: deepcopy(held[name]) if type(held[name]) in (list, dict) else held[name] for name in names
    }
    vars(instance._state)[_SERVED] = served


def is_stale(instance: Model) -> bool:
    """Whether the instance came from a fallback or under `max_stale`, and has not been refreshed since."""
    return hasattr(instance._state, _SERVED)


def unmark(instance: Model) -> None:
    vars(instance._state).pop(_SERVED, None)


def refuse_old_values(
    instance: object = None, update_fields: Collection[str] | None = None, **_: object
) -> None:
    """A signal that is sent by hand may lack any argument."""
    served = getattr(instance._state, _SERVED, None) if isinstance(instance, Model) else None
    if served is None or not isinstance(instance, Model):
        return
    old = [
        each.name
        for each in instance._meta.concrete_fields
        if each not in instance._meta.pk_fields
        and (update_fields is None or each.name in update_fields or each.attname in update_fields)
        and each.attname in served
        and vars(instance).get(each.attname) == served[each.attname]
        and not (each.generated or getattr(each, "auto_now", False))
    ]
    if old:
        raise StaleInstanceError(
            f"This {instance._meta.label} may be out of date, and save() would write back its old "
            f"{', '.join(old)}. Call refresh_from_db() first, or name your changes in update_fields."
        )
