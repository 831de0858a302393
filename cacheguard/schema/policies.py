"""Which models a project guards, by their managers and by `CACHEGUARD["MODELS"]`."""

from collections.abc import Mapping

from django.conf import settings

from cacheguard.schema.stock import is_djangos, is_stock
from cacheguard.schema.types import Field, ModelClass

Options = Mapping[str, object]
# From a label or a pattern, in lower case, to its options. None leaves its models out.
Listed = Mapping[str, Options | None]


def listed_models() -> Listed:
    """Return `CACHEGUARD["MODELS"]`, or nothing if it is malformed, which a system check reports."""
    try:
        options = {str(name).upper(): value for name, value in getattr(settings, "CACHEGUARD", {}).items()}
        return {label.lower(): policy for label, policy in options.get("MODELS", {}).items()}
    except AttributeError:
        return {}


def policy_options(model: ModelClass, listed: Listed) -> Options | None:
    """Return the model's own policy options, or None if it is not guarded.

    The most specific word wins: the model's label or a parent's, then its managers, `"app.*"`, and `"*"`.
    """
    for base in model.__mro__:
        if hasattr(base, "_meta") and base._meta.label_lower.lower() in listed:
            return listed[base._meta.label_lower.lower()]
    options = _matching_options(model, listed)
    for manager in reversed(model._meta.managers):
        if hasattr(manager, "policy_options") or hasattr(type(manager), "uncached"):
            options = {**(options or {}), **getattr(manager, "policy_options", {})}
    return options


def _matching_options(model: ModelClass, listed: Listed) -> Options | None:
    meta = (model._meta.concrete_model or model)._meta
    if meta.app_label == "cacheguard" or meta.auto_created or not meta.managed or why_not_cacheable(model):
        return None
    if (pattern := f"{meta.app_label.lower()}.*") in listed:
        return listed[pattern]
    # A session is written about as often as it is read, and its key is a secret.
    is_session = any(base.__module__.startswith("django.contrib.sessions.") for base in model.__mro__)
    return None if is_session else listed.get("*")


def why_not_cacheable(model: ModelClass) -> str:
    """Return what in the model's definition keeps it from being cached rightly, if anything does."""
    for field in model._meta.concrete_fields:
        for method in ("select_format", "get_col"):
            if not (is_djangos(field, method) and is_djangos(getattr(field, "output_field", field), method)):
                return f"the field {field.name} overrides {method}(), so a column may not decide it"
    if not all(map(has_stock_lookups, model._meta.pk_fields)):
        return "its primary key has lookups of its own"
    return ""


def has_stock_lookups(field: Field) -> bool:
    """Return whether `exact` and `in` on this field are SQL's plain comparisons."""
    found = {name: field.get_lookup(name) for name in ("exact", "in")}
    return all(
        each and each.lookup_name == name and each.__module__.endswith("lookups") and is_stock(each)
        for name, each in found.items()
    )
