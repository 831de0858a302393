"""What Django looks up as it compiles, beside the query: the current time zone, and ids of content types.

A compiled query is used again only while those that it has looked up are the same.
"""

from collections.abc import Callable, Iterable, Sequence

from django.db.models import ForeignObject

from cacheguard.schema.stock import is_djangos

Getter = Callable[[], object]
# Each getter, and the object that it gave.
Context = Sequence[tuple[Getter, object]]


def capture(getters: Iterable[Getter]) -> Context:
    return [(get, get()) for get in getters]


def is_current(context: Context) -> bool:
    return all(get() is value for get, value in context)


def is_restricted(relation: object) -> bool:
    """Return whether a relation adds a condition to its joins, which may depend on who is calling."""
    method = getattr(type(relation), "get_extra_restriction", ForeignObject.get_extra_restriction)
    return method is not ForeignObject.get_extra_restriction or not is_djangos(
        relation, "get_extra_restriction"
    )


def is_generic(relation: object) -> bool:
    """Return whether all that restricts a relation is its content type."""
    methods = ("get_content_type", "get_extra_restriction")
    return all(hasattr(relation, name) for name in methods) and is_djangos(relation, *methods)
