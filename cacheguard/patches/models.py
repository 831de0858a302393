"""Patches to how Django saves, deletes, validates and refreshes. Its reads for those bypass the cache."""

from collections.abc import Callable, Collection
from functools import partial
from typing import TypeVar

from django.apps import apps
from django.db.models import Model
from django.db.models.fields.related_descriptors import ReverseManyToOneDescriptor

from cacheguard.patches.compilers import bypass_for
from cacheguard.patches.patching import wrap
from cacheguard.patches.writes import reusable_argument
from cacheguard.reads.admission import request
from cacheguard.reads.routing import policy_of
from cacheguard.reasons import Reason
from cacheguard.schema.tables import registry
from cacheguard.writes import staleness

T = TypeVar("T")

# These list a relation's members to work out which rows to change.
_CHANGING = ("set", "set_base", "_add_items", "_clear", "_clear_base", "_remove_items", "clear")

for_a_refresh = partial(bypass_for, Reason.REFRESH)
for_a_write = partial(bypass_for, Reason.FOR_A_WRITE)


def validate(method: Callable[..., T], /, *args: object, **kwargs: object) -> T:
    """A request that may not write, such as a GET, validates only to decide what it shows."""
    if (current := request.get()) is not None and not current.may_write:
        return method(*args, **kwargs)
    return bypass_for(Reason.VALIDATION, method, *args, **kwargs)


def refresh(method: Callable[..., T], instance: Model, /, *args: object, **kwargs: object) -> T:
    """Django also loads a deferred field this way, and that is a read like any other."""
    listed = list(args)
    fields = reusable_argument(listed, kwargs, 1, "fields")
    with staleness.refreshing(instance, fields):
        if _loads_deferred(instance, fields):
            return method(instance, *listed, **kwargs)
        return bypass_for(Reason.REFRESH, method, instance, *listed, **kwargs)


def _loads_deferred(instance: Model, fields: Collection[str] | None) -> bool:
    """An answer that a policy allows to be old is left out, since the instance would not be marked for it."""
    model = type(instance)
    if not fields or model not in registry().served or not instance.get_deferred_fields().issuperset(fields):
        return False
    return not (policy_of(model).max_stale or policy_of(model).fallback)


def create_manager(create: Callable[..., type], /, *args: object, **kwargs: object) -> type:
    return _guarded(create(*args, **kwargs))


def _guarded(manager: type) -> type:
    for name in _CHANGING:
        if hasattr(manager, name):
            wrap(manager, name, for_a_write)
    return manager


def guard_related_managers() -> None:
    """Wrap the classes that Django made before the patch."""
    for model in apps.get_models():
        for descriptor in vars(model).values():
            if isinstance(descriptor, ReverseManyToOneDescriptor) and "related_manager_cls" in vars(
                descriptor
            ):
                _guarded(descriptor.related_manager_cls)
