"""Makes the manager of a many-to-many relation, such as `book.tags`, from an earlier one.

Django works its attributes out anew at each access, which takes longer than a hit on the relation does.
"""

from collections.abc import Callable
from typing import Any

from django.db.models import Manager, Model

from cacheguard.patches.patching import patch

# The attributes that depend on the instance, or that a manager may change.
_OWN = ("instance", "core_filters", "related_val", "pk_field_names", "_hints", "_constructor_args")


def reuse_attributes(manager_class: type) -> None:
    """Patch a class that Django has made for one relation, unless the project's manager takes part."""
    initialise: Callable[..., None] = manager_class.__init__  # type: ignore[misc]
    # The attribute that the relation is followed by, the name of the filter on it, and an earlier manager's.
    known: list[tuple[str, str, dict[str, str], dict[str, object]]] = []

    def init(manager: Any, instance: Model | None = None) -> None:
        if known and instance is not None:
            attname, lookup, field_names, shared = known[0]
            if (key := getattr(instance, attname)) is not None and key == instance.pk:
                vars(manager).update(
                    shared, instance=instance, core_filters={lookup: key}, related_val=(key,)
                )
                manager.pk_field_names, manager._hints = field_names.copy(), {}
                return
        initialise(manager, instance)
        is_subclass = type(manager) is not manager_class
        if not (known or is_subclass) and len(manager.core_filters) == 1:
            ((_, target),), (lookup,) = manager.source_field.related_fields, manager.core_filters
            shared = {name: value for name, value in vars(manager).items() if name not in _OWN}
            known.append((target.attname, lookup, manager.pk_field_names.copy(), shared))

    owners = [base for base in manager_class.__mro__[1:] if "__init__" in vars(base)]
    if all(base in Manager.__mro__ or base.__module__.startswith("cacheguard.") for base in owners):
        patch(manager_class, "__init__", init)
