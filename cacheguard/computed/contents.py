"""Keys a value by everything in it, and tells afterwards whether a block has changed it."""

import copyreg
import re
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum
from functools import lru_cache, partial
from hashlib import blake2b
from inspect import getattr_static
from itertools import count
from logging import Logger
from operator import is_
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from django.core.exceptions import EmptyResultSet
from django.db.models import Field, ForeignObjectRel, Model, QuerySet
from django.db.models.base import ModelState
from django.db.models.fields.files import FieldFile
from django.db.models.options import Options
from django.http import HttpRequest
from django.template import Template
from django.utils.functional import LazyObject, Promise, empty

from cacheguard.core.clock import monotonic
from cacheguard.recipes.state import RECIPE, VALUES, state_of

# The repr() of each of these tells it from every other value.
FLAT = frozenset(
    {type(None), bool, int, float, str, bytes, Decimal, UUID, range}
    | {date, datetime, time, timedelta, timezone, ZoneInfo}
)
MAX_PARTS = 100_000

# Types that are written in C, and what an instance of one holds.
_BUILT_IN: dict[type, Callable[[Any], Iterable[object]]] = {
    object: lambda value: (),
    SimpleNamespace: lambda value: (),
    dict: lambda value: (*dict.keys(value), *dict.values(value)),
    OrderedDict: lambda value: (*OrderedDict.keys(value), *OrderedDict.values(value)),
    defaultdict: lambda value: (value.default_factory, *dict.keys(value), *dict.values(value)),
    partial: lambda value: (value.func, value.args, value.keywords),
    MethodType: lambda value: (value.__func__, value.__self__),
    re.Pattern: lambda value: (value.pattern, value.flags),
    memoryview: lambda value: (bytes(value),),
    **{kind: kind.__iter__ for kind in (list, tuple, set, frozenset, deque)},
    **{kind: lambda value, kind=kind: (kind.__repr__(value),) for kind in (str, int, float, Decimal)},
}
# These are part of the program, so they count by which one they are.
_DEFINITIONS = (type, ModuleType, Enum, Field, ForeignObjectRel, Options, Template, Logger)
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8

_serials: dict[int, tuple["weakref.ref[object]", int]] = {}
_next_serial = count().__next__


class Unkeyable(Exception):
    """Its argument names the kind of object that is at fault."""


def serial(value: object) -> int:
    """Return a number for this object. Unlike its `id()`, no later object gets it."""
    key = id(value)
    known = _serials.get(key)
    if known is None or known[0]() is not value:
        forget = _serials.pop
        known = _serials[key] = weakref.ref(value, lambda _: forget(key, None)), _next_serial()
    return known[1]


class Contents:
    """Two values have one `digest` only if they have the same types and contents, all the way down.

    Lazy objects are evaluated. A queryset counts by its SQL, and by its rows if it has fetched them.
    """

    def __init__(self, value: object, is_result: bool = False, evaluates: bool = True) -> None:
        """Raise `Unkeyable` if a part is hidden from us. A result may hold no queryset that is still lazy.

        Without `evaluates`, nothing is loaded or compiled, so equal digests are only a guess.
        """
        self._is_result, self._evaluates = is_result, evaluates
        # The seconds that lazy objects took to load.
        self.evaluating = 0.0
        self._parts: list[object] = []
        # By id(). Each object is kept here, so that no other takes its id.
        self._seen: dict[int, tuple[int, object]] = {}
        self._held: list[tuple[object, type, tuple[object, ...]]] = []
        self._attributes: list[tuple[object, dict[str, object]]] = []
        try:
            self._add(value)
            self.text = repr(self._parts)
        except Unkeyable:
            raise
        except Exception as error:  # too deep, or a lazy object that fails: the block itself may not touch it
            raise Unkeyable(type(error).__name__) from error
        self.digest = blake2b(self.text.encode(errors="surrogatepass"), digest_size=16).digest()

    def _add(self, value: Any) -> None:
        kind: type = type(value)
        if kind in FLAT:
            self._parts.append(value)
        elif len(self._parts) > MAX_PARTS:
            raise Unkeyable("too many objects")
        else:
            _adder(kind)(self, value)

    def _add_all(self, kind: object, values: tuple[object, ...]) -> None:
        """Only what is added here is a tuple, so no value can pass for the start of another."""
        self._parts.append((kind, len(values)))
        if FLAT.issuperset(map(type, values)):
            self._parts += values
        else:
            for each in values:
                self._add(each)

    def _is_new(self, value: object) -> bool:
        if seen := self._seen.get(id(value)):
            self._parts.append(("again", seen[0]))
            return False
        self._seen[id(value)] = len(self._seen), value
        return True

    def _add_object(self, value: object, base: type) -> None:
        kind: type = type(value)
        if not self._evaluates and _is_proxy(kind):
            raise Unkeyable(kind.__name__)
        if base not in (tuple, str, frozenset) and not self._is_new(value):
            return
        if (held := _held_by(value, base)) or base is not object:
            self._held.append((value, base, held))
        self._add_all(serial(kind), held)
        if kind.__dictoffset__:
            self._attributes.append((value, state := dict(vars(value))))
            if "_django_version" in state:  # which an instance gains when it is unpickled
                state = {name: each for name, each in state.items() if name != "_django_version"}
            self._add_all(tuple(state), tuple(state.values()))

    def _add_definition(self, value: object) -> None:
        self._parts.append(("is", serial(value)))

    def _add_function(self, value: FunctionType) -> None:
        if self._is_new(value):
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            self._add_all(("def", serial(value.__code__)), (value.__defaults__, value.__kwdefaults__, *cells))

    def _add_lazy(self, value: Any) -> None:
        if value._wrapped is empty and self._evaluates:
            began = monotonic()
            value._setup()
            self.evaluating += monotonic() - began
        self._add(None if value._wrapped is empty else value._wrapped)

    def _add_promise(self, value: Any) -> None:
        self._add_all("promise", value.__reduce__()[1])

    def _add_state(self, value: ModelState) -> None:
        related = vars(value).get("fields_cache", {})
        self._add_all(("state", *related), (value.db, value.adding, *related.values()))

    def _add_file(self, value: Any) -> None:
        if not value._committed:
            raise Unkeyable("an uploaded file")
        self._add_all("file", (value.field, value.name, value.instance))

    def _add_queryset(self, value: Any) -> None:
        if not self._is_new(value):
            return
        if not self._is_result:
            state = {name: each for name, each in vars(value).items() if name != "_query"}
            query = _query_of(value, may_compile=self._evaluates)
            self._add_all((serial(type(value)), *state), (*state.values(), *query))
        elif value._result_cache is None:
            raise Unkeyable("a lazy queryset")
        else:
            self._add_all("rows", (type(value), value._result_cache))

    def _refuse(self, value: object) -> None:
        raise Unkeyable(type(value).__name__)

    def instances(self) -> list[Model]:
        return [value for value, _ in self._attributes if isinstance(value, Model)]

    def has_changed(self) -> bool:
        """Return whether anything in the value was changed. A memo that was filled is no change."""
        for value, base, before in self._held:
            now = _held_by(value, base)
            if len(now) != len(before) or not all(map(_is_same, now, before)):
                return True
        find = getattr if self._evaluates else getattr_static  # which runs no descriptor
        return any(_has_other_attributes(value, before, find) for value, before in self._attributes)


_SPECIAL: list[tuple[type | tuple[type, ...], Callable[[Contents, Any], None]]] = [
    (_DEFINITIONS, Contents._add_definition),
    (FunctionType, Contents._add_function),
    (LazyObject, Contents._add_lazy),
    (Promise, Contents._add_promise),
    (ModelState, Contents._add_state),
    (FieldFile, Contents._add_file),
    (QuerySet, Contents._add_queryset),
    (HttpRequest, Contents._refuse),
]


@lru_cache(maxsize=2000)
def _adder(kind: type) -> Callable[[Contents, Any], None]:
    if hasattr(kind, "cacheguard_unkeyable"):  # it stands in for part of a request or a context
        return Contents._refuse
    for kinds, add in _SPECIAL:
        if issubclass(kind, kinds):
            return add
    base = next(each for each in kind.__mro__ if each in _BUILT_IN)
    # Any other class that is written in C has state that no attribute shows.
    in_python = all(
        each.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE
        for each in kind.__mro__
        if each not in base.__mro__
    )
    room = 8 * (len(slots_of(kind)) + 2)
    if kind is object or not in_python or kind.__basicsize__ > base.__basicsize__ + room:
        return Contents._refuse
    return partial(Contents._add_object, base=base)


@lru_cache(maxsize=2000)
def slots_of(kind: type) -> list[str]:
    return copyreg._slotnames(kind)  # type: ignore[attr-defined,no-any-return]


@lru_cache(maxsize=2000)
def _is_proxy(kind: type) -> bool:
    """Return whether reading an instance's slots or `__dict__` may load what it stands for."""
    members = [vars(each) for each in kind.__mro__]
    if slots_of(kind) and any("__getattr__" in each for each in members):
        return True
    return any(isinstance(each.get("__dict__"), property) for each in members)


def _held_by(value: object, base: type) -> tuple[object, ...]:
    held = tuple(_BUILT_IN[base](value))
    if slots := slots_of(type(value)):  # type: ignore[arg-type]
        return (*held, *(getattr(value, name, Unkeyable) for name in slots))
    return held


def _query_of(queryset: Any, may_compile: bool) -> tuple[object, ...]:
    query = queryset._query
    if RECIPE in (state := state_of(query)):
        return serial(state[RECIPE]), state[VALUES]
    if not may_compile:
        return (query.where,)
    fields = [type(getattr(each, "_output_field_or_none", None)) for each in query.annotations.values()]
    try:
        return (*query.chain().get_compiler(queryset.db).as_sql(), fields)
    except EmptyResultSet:
        return ()


def _is_same(now: object, before: object) -> bool:
    """When first read, a file's name becomes a `FieldFile`, and a paginator's queryset a list of its rows."""
    if now is before:
        return True
    if type(now) is list and issubclass(type(before), QuerySet):
        rows = vars(before)["_result_cache"]
        return rows is not None and len(rows) == len(now) and all(map(is_, rows, now))
    if type(now) in FLAT:
        return type(before) is type(now) and repr(now) == repr(before)
    return (
        issubclass(type(now), FieldFile)
        and issubclass(type(before), str | FieldFile | None)
        and now == before
    )


def _has_other_attributes(value: object, before: dict[str, object], find: Callable[..., object]) -> bool:
    now = dict(vars(value))  # another thread may be filling a memo
    for name, each in now.items():
        old = before.get(name)
        if each is old and name in before:
            continue
        # As of has_perm().
        is_private_memo = name.startswith("_") and name.endswith("_cache") and old is None
        # As of a cached_property, or a deferred field.
        is_loaded = name not in before and hasattr(type(find(type(value), name, None)), "__get__")
        if not (is_private_memo or is_loaded or (name in before and _is_same(each, old))):
            return True
    return not now.keys() >= before.keys()
