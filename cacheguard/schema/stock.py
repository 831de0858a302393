"""Tells Django's own code from what a project or another package has put in its place."""

from functools import partial, partialmethod
from operator import is_
from types import FunctionType

from django.utils.functional import cached_property

# A process that has asked about more classes forgets them, and looks at each again.
MAX_CLASSES = 10_000

# The code that Django decorates its own methods with, and our wrappers. What they wrap is looked at too.
_TRUSTED = frozenset({"django", "cacheguard", "builtins", "contextlib", "functools"})
# These can't change what a query means.
_HARMLESS = frozenset({"__annotate_func__", "__class_getitem__", "__repr__", "__str__"})
_HOLDERS = {classmethod: "__func__", staticmethod: "__func__", property: "fget"}
_HOLDERS |= {partial: "func", partialmethod: "func", cached_property: "real_func"}

# For each class that has been looked at: its attributes then, and the names of the foreign ones among them.
_seen: dict[type, tuple[list[object], frozenset[str]]] = {}
_inherited: dict[type, frozenset[str]] = {}


def foreign_module(attribute: object) -> str:
    """Return the module that a method's code comes from, or "" if that is Django's, or if it is no code.

    `__module__` would not tell, since `functools.wraps` copies it.
    """
    kind: type = type(attribute)
    if kind in _HOLDERS:
        return foreign_module(getattr(attribute, _HOLDERS[kind]))
    if issubclass(kind, type) or not (callable(attribute) or hasattr(kind, "__get__")):
        return ""
    module = (
        attribute.__globals__.get("__name__", "?") if type(attribute) is FunctionType else kind.__module__
    )
    if module.partition(".")[0] not in _TRUSTED:
        return str(module)
    return foreign_module(getattr(attribute, "__dict__", {}).get("__wrapped__"))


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
        now = list(vars(owner).values())
        if len(now) != len(attributes) or not all(map(is_, now, attributes)):
            is_changed |= _foreign_in(owner) != names
    if is_changed:
        _inherited.clear()
    return is_changed
