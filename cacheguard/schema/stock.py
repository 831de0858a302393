"""Tells Django's own code from what a project or another package has put in its place."""

import functools
import sys
import types
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, partial, partialmethod
from operator import is_
from typing import Any

from django.utils.functional import cached_property

# A process that has asked about more classes forgets them, and looks at each again.
MAX_CLASSES = 10_000

# Django, the code that it decorates its own methods with, and our wrappers. What they hold is looked at too.
_TRUSTED = frozenset({"django", "cacheguard", "contextlib", "functools"})
# These can't change what a query means.
_HARMLESS = frozenset({"__annotate_func__", "__class_getitem__", "__repr__", "__str__"})
# Python's own kinds of callable, each with the attributes that hold its code. Any other kind is foreign.
_HOLDERS: dict[type, tuple[str, ...]] = {
    **dict.fromkeys((classmethod, staticmethod, types.MethodType), ("__func__",)),
    **dict.fromkeys((partial, partialmethod), ("func",)),
    property: ("fget", "fset"),
    cached_property: ("real_func",),
    functools.cached_property: ("func",),
    type(cache(len)): ("__wrapped__",),
    **dict.fromkeys((types.BuiltinFunctionType, types.WrapperDescriptorType, types.MethodDescriptorType), ()),
    **dict.fromkeys(
        (types.ClassMethodDescriptorType, types.GetSetDescriptorType, types.MemberDescriptorType), ()
    ),
}

# For each class that has been looked at: its attributes then, and the names of the foreign ones among them.
_seen: dict[type, tuple[list[object], frozenset[str]]] = {}
_inherited: dict[type, frozenset[str]] = {}


def foreign_module(attribute: Any, within: tuple[int, ...] = ()) -> str:
    """Return the module that a method's code comes from, or "" if that is Django's, or if it is no code.

    `__module__` would not tell, since `functools.wraps` copies it.
    """
    kind: type = type(attribute)
    if id(attribute) in within or not (callable(attribute) or hasattr(kind, "__get__")):
        return ""
    if issubclass(kind, type):  # such as `Query.join_class`. In a closure, it is the method's own class.
        module = attribute.__module__
        return "" if within or module.partition(".")[0] in sys.stdlib_module_names | _TRUSTED else str(module)
    if kind is types.FunctionType:
        module = attribute.__globals__.get("__name__", "?")
        if module.partition(".")[0] not in _TRUSTED:
            return str(module)
        held = list(_closure_of(attribute))
    elif kind in _HOLDERS:
        held = [getattr(attribute, name) for name in _HOLDERS[kind]]
    else:
        return "" if kind.__module__.startswith(("django.", "cacheguard.")) else kind.__module__
    return next(filter(None, (foreign_module(each, (*within, id(attribute))) for each in held)), "")


def _closure_of(function: types.FunctionType) -> Iterator[object]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # it is empty
            value = cell.cell_contents
            yield from value if type(value) in (list, tuple) else [value]


def _foreign_in(owner: type) -> frozenset[str]:
    attributes = vars(owner).copy()
    names = frozenset(name for name, each in attributes.items() if foreign_module(each)) - _HARMLESS
    _seen[owner] = list(attributes.values()), names
    return names


def foreign_methods(kind: type) -> frozenset[str]:
    """Return the names of the methods that are not Django's own, in this class or any of its bases."""
    if (names := _inherited.get(kind)) is None:
        if len(_inherited) > MAX_CLASSES:
            _inherited.clear()
            _seen.clear()
        names = frozenset().union(
            *(_seen[base][1] if base in _seen else _foreign_in(base) for base in kind.__mro__)
        )
        _inherited[kind] = names
    return names


def is_djangos(instance: object, *methods: str) -> bool:
    """Return whether none of these methods is overridden or patched, on the object or in its class."""
    return foreign_methods(type(instance)).isdisjoint(methods) and vars(instance).keys().isdisjoint(methods)


def is_stock(kind: type, but: frozenset[str] = frozenset()) -> bool:
    """Return whether Django defines the class, and nobody else has changed any method but these."""
    return kind.__module__.startswith("django.") and foreign_methods(kind) <= but


def has_changed() -> bool:
    """Look again at every class that was asked about. Return whether an answer may now be another."""
    is_changed = False
    for owner, (attributes, names) in _seen.copy().items():
        now = vars(owner).copy()
        if len(now) == len(attributes) and all(map(is_, now.values(), attributes)):
            continue
        # `Field` counts its instances in an attribute.
        if len(now) != len(attributes) or any(
            new is not old and not type(new) is type(old) is int
            for new, old in zip(now.values(), attributes, strict=True)
        ):
            is_changed |= _foreign_in(owner) != names
    if is_changed:
        _inherited.clear()
    return is_changed
