"""The state of the caller's thread or task, on which a block may depend without reading anything.

Django keeps the language, the time zone and the URLconf there, and projects keep the current user or tenant.
No read of a thread-local or a context variable can be seen, so every one that a module holds counts.
"""

import _thread
import sys
import threading
from collections.abc import Collection, Iterator
from contextvars import ContextVar
from enum import Enum
from functools import cache
from types import FunctionType, MethodType, ModuleType
from typing import Any

from asgiref.local import Local
from django.db.models import Model
from django.http import HttpRequest
from django.urls import get_script_prefix, get_urlconf
from django.utils.functional import LazyObject, empty
from django.utils.timezone import get_current_timezone
from django.utils.translation import get_language

from cacheguard.computed.contents import FLAT, Contents, slots_of
from cacheguard.computed.trace import running
from cacheguard.databases.process import Process

# Packages whose state says nothing of what a visitor should see. Much of it differs for each request.
_BYSTANDERS = frozenset(
    """
    _pytest amqp anyio asgi_correlation_id asgiref cacheguard celery ddtrace debug_toolbar django django_guid
    django_redis elasticapm gevent greenlet haystack hypothesis kombu log_request_id loguru newrelic numpy
    opentelemetry psycopg redis scout_apm sentry_sdk silk sniffio structlog urllib3 uvicorn
    """.split()
) | frozenset(sys.stdlib_module_names)
# In a module with one of these names, any dict may hold a value for each thread.
_THREAD_NAMES = frozenset({"threading", "current_thread", "get_ident"})
_ASGIREF = "asgiref.local"
DEPTH, WIDTH = 4, 50

State = dict[str, object]
# A thread-local or a context variable: its id(), its dotted name and itself.
Holder = tuple[int, tuple[str, object]]

# For each module, how many names it had when it was searched, and its holders.
_searched: dict[str, tuple[int, list[Holder]]] = {}


class Surroundings:
    def __init__(self, process: Process, ignored: Collection[str]) -> None:
        self._process = process
        self._ignored = tuple(ignored)
        self._holders: list[tuple[str, Any]] = []
        self._module_count = 0

    def now(self, evaluates: bool) -> State:
        """Return what is set, by name. `evaluates` loads a lazy user, and keys an instance's memos."""
        if len(sys.modules) != self._module_count:
            self._search()
        state: State = {
            "the language": get_language(),
            "the time zone": get_current_timezone(),
            "the URLconf": get_urlconf(),
            "the script prefix": get_script_prefix(),
        }
        if self._process.has_tenants:
            state["the tenant"] = self._process.tenants.current()
        thread, ident = threading.current_thread(), threading.get_ident()
        for name, holder in self._holders:
            value = holder.get(thread, holder.get(ident)) if type(holder) is dict else _value_of(holder)
            if value is None:
                continue
            # A context variable's keys may be data, so they follow a mark at which `first_of` cuts the name.
            is_data = type(holder) is dict or (type(holder) is ContextVar and holder.name != _ASGIREF)
            mark = "\0" if is_data else "."
            parts = (
                [(f"{name}{mark}{key}", each) for key, each in value.copy().items()]
                if type(value) is dict
                else [(name, value)]
            )
            for part, each in parts:
                if not part.startswith(self._ignored):
                    try:
                        state[part] = _outline(each, DEPTH, evaluates)
                    except Exception:
                        state[part] = object()  # equal to nothing
        return {name: value for name, value in state.items() if value is not None}

    def _search(self) -> None:
        count, holders = len(sys.modules), {}
        names: dict[int, list[str]] = {}
        for module, found in _holders_by_module():
            for key, (name, holder) in found:
                holders[key] = holder
                names.setdefault(key, []).append("" if module.partition(".")[0] in _BYSTANDERS else name)
        # One holder has a name in each module that imports it.
        self._holders = [
            (each[0], holders[key])
            for key, each in names.items()
            if all(each) and not any(name.startswith(self._ignored) for name in each)
        ]
        self._module_count = count


def differences(one: State, other: State) -> set[str]:
    return set() if one == other else {name for name, _ in one.items() ^ other.items()}


def first_of(names: set[str]) -> str:
    """Return one of these names, for a person."""
    return min(names).partition("\0")[0]


def _holders_by_module() -> Iterator[tuple[str, list[Holder]]]:
    for name, module in sys.modules.copy().items():
        names = vars(module) if type(module) is ModuleType else _attributes(module)
        if _searched.get(name, (-1,))[0] != len(names):  # it is new, or was still being imported
            by_thread = not _THREAD_NAMES.isdisjoint(names) and name.partition(".")[0] not in _BYSTANDERS
            _searched[name] = len(names), list(_holders_in(name, dict(names), by_thread))
        yield name, _searched[name][1]


def _attributes(value: object) -> dict[str, object]:
    """Read them without running any code of the object's, which might be a lazy one."""
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError, ValueError):
        return {}


def _holders_in(owner: str, names: dict[str, object], by_thread: bool, depth: int = 1) -> Iterator[Holder]:
    """Yield those among a module's names, and among the attributes of its classes and objects."""
    for name, value in names.items():
        kind = type(value)
        if kind in FLAT or kind is FunctionType or issubclass(kind, ModuleType):
            continue
        if issubclass(kind, (ContextVar, threading.local, _thread._local)):
            yield id(value), (f"{owner}.{name}", value)
        elif issubclass(kind, Local):  # which is made of the others
            inner = _holders_in("", _attributes(value), False)
            yield from ((key, (f"{owner}.{name}", holder)) for key, (_, holder) in inner)
        elif kind is dict:
            if by_thread and not str(name).endswith("__"):
                yield id(value), (f"{owner}.{name}", value)
        elif depth and kind.__module__ != "django.conf":  # the settings hold the project's own
            inside = dict(vars(value)) if issubclass(kind, type) else _attributes(value)
            yield from _holders_in(f"{owner}.{name}", inside, by_thread, depth - 1)


def _value_of(holder: Any) -> object:
    value = holder.get(None) if isinstance(holder, ContextVar) else vars(holder)
    return getattr(value, "data", value) if type(value).__module__ == Local.__module__ else value


def _outline(value: Any, depth: int, evaluates: bool) -> object:
    """Return enough of a value to tell one user or tenant from another, or None for an empty one."""
    kind: type = type(value)
    if issubclass(kind, LazyObject):
        if value._wrapped is empty and evaluates:
            value._setup()
        return None if value._wrapped is empty else _outline(value._wrapped, depth, evaluates)
    if kind in FLAT or issubclass(kind, str | int | type | Enum):
        return None if value is None else repr(value)
    if issubclass(kind, Model):  # whose row and memos were read before the block, and so are in no trace
        fields = [vars(value).get(each.attname) for each in value._meta.concrete_fields]
        plain = repr([each for each in fields if type(each) in FLAT])
        return Contents(value).digest if evaluates else (value._meta.label, value._state.db, plain)
    if issubclass(kind, HttpRequest):  # a block that uses it is not kept, so it needs no outline
        if evaluates and not issubclass(kind, _Reporting):
            value.__class__ = _reporting(kind)  # type: ignore[arg-type]
        return "a request"
    parts = [(name, _outline(each, depth - 1, evaluates)) for name, each in _parts(value)] if depth else []
    return tuple(part for part in parts if part[1] is not None) or None


class _Reporting:
    """Mixed into the class of a request that is held for its thread."""

    __slots__ = ()

    def __getattribute__(self, name: str) -> Any:
        if name != "__class__" and (trace := running()):
            trace.note_request()
        return super().__getattribute__(name)


@cache
def _reporting(kind: type) -> type:
    """The request's own class comes first, or Python would not let an instance change to this one."""
    return type(kind.__name__, (kind, _Reporting), {"__module__": kind.__module__})


def holds_request(value: object) -> bool:
    """Return whether it is a request, or has one as a view does."""
    if issubclass(type(value), LazyObject):
        return False
    inside = map(type, _attributes(value).values())
    return isinstance(value, HttpRequest) or any(issubclass(each, HttpRequest) for each in inside)


def _parts(value: Any) -> list[tuple[str, object]]:
    if isinstance(value, FunctionType):
        value = [cell.cell_contents for cell in value.__closure__ or ()]
    elif isinstance(value, MethodType):
        value = [value.__func__, value.__self__]
    if isinstance(value, list | tuple | set | frozenset):
        return [("", each) for each in list(value)[-WIDTH:]]
    kind: type = type(value)
    slots = {name: getattr(value, name, None) for name in slots_of(kind)}
    names = value if isinstance(value, dict) else _attributes(value) | slots
    return [(str(name), each) for name, each in list(names.items())[:WIDTH]]
