"""A page's inputs: the raw strings of its request, from which sessions, users and tenants all derive."""

import sys
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

from django.conf import settings
from django.http import HttpRequest
from django.middleware.csrf import CsrfViewMiddleware

from cacheguard.computed.causes import Cause
from cacheguard.computed.contents import FLAT, Contents, Unkeyable
from cacheguard.computed.trace import Trace, running
from cacheguard.computed.watching import (
    EVERY_HEADER,
    EVERY_KEY,
    WatchedDict,
    WatchedHeaders,
    headers_in,
    unwatched,
)

# Made from `META` when they are first used.
_DERIVED = ("headers", "accepted_types", "accepted_types_by_precedence", "_current_scheme_host")
# What a request has when Django has just made it, and what the middleware that may come before ours adds.
ATTRIBUTES = frozenset(_DERIVED).union(
    """
    COOKIES GET META _encoding _post_parse_error _read_started _stream content_params content_type environ
    method path path_info resolver_match scope script_name
    _cors_enabled _dont_enforce_csrf_checks prometheus_before_middleware_event
    """.split()
)
_SOURCES = ("COOKIES", "META", "scope")
_CSRF_STATE = ("CSRF_COOKIE", "CSRF_COOKIE_NEEDS_UPDATE")

# An attribute of the request, and a key in it.
Input = tuple[str, Any]


def key_of(request: HttpRequest) -> Hashable:
    """Return the inputs that Django has read before any middleware runs."""
    get = request.META.get
    query = get("QUERY_STRING"), repr(request.GET) if "GET" in vars(request) else ""
    return request.method, get("HTTP_HOST"), request.path, request.path_info, query, get("CONTENT_TYPE")


def value_in(sources: Any, name: Input) -> Hashable:
    """Return an input's value in a request, or in anything else that has its attributes."""
    source, key = getattr(sources, name[0], {}), name[1]
    if type(key) is str:
        value = source.get(key, EVERY_KEY)  # which stands for a missing one
        if type(value) is str or value is EVERY_KEY:
            return value
    else:
        value = headers_in(source) if key is EVERY_HEADER else source
    try:
        return (repr(value),) if type(value) in FLAT else (Contents(value).text,)
    except Unkeyable:
        return object()  # equal to nothing


@contextmanager
def watching(request: Any, trace: Trace, inputs: dict[Input, Hashable]) -> Iterator[None]:
    """Replace the request's dicts with ones that add what is read to `inputs`, in whichever thread."""
    state = vars(request)
    originals = {name: getattr(request, name) for name in _SOURCES if hasattr(request, name)}
    watcher = _Watcher(trace, inputs, originals, state)
    watched = {
        name: WatchedDict(each, partial(watcher.read, name), partial(watcher.write, name))
        for name, each in originals.items()
    }
    if "environ" in state:
        originals["environ"], watched["environ"] = state["environ"], watched["META"]
    for name in _DERIVED:
        state.pop(name, None)
    state.update(watched, headers=WatchedHeaders(watched["META"]))
    try:
        yield
    finally:
        watcher.is_watching = False
        state.update({name: originals[name] for name, each in watched.items() if state.get(name) is each})


class _Watcher:
    def __init__(
        self, trace: Trace, inputs: dict[Input, Hashable], sources: dict[str, Any], state: dict[str, Any]
    ) -> None:
        """`state` is the request's attributes."""
        self._trace, self._inputs, self._state = trace, inputs, state
        self._has_read_cookies = False
        self._as_given = SimpleNamespace(**{name: unwatched(each) for name, each in sources.items()})
        self._written: set[Input] = set()
        self.is_watching = True

    def read(self, source: str, key: Any) -> None:
        if not self.is_watching:
            return
        self._has_read_cookies |= source == "COOKIES"
        is_csrf = key in _CSRF_STATE if source == "META" else key == settings.CSRF_COOKIE_NAME
        if is_csrf and _csrf_caller():
            return
        if inner := running():
            inner.note_request()
        name = source, key
        if source == "META" and (is_csrf or key is EVERY_KEY):
            culprit = f"request.META[{key!r}]" if is_csrf else "all of request.META"
            self._trace.decline(Cause.UNKEYABLE, culprit, with_line=True)
        elif name not in self._inputs and (name not in self._written or key is EVERY_KEY):
            self._inputs[name] = value = value_in(self._as_given, name)
            if type(value) is object:
                self._trace.decline(Cause.UNKEYABLE, f"request.{source}", with_line=True)

    def write(self, source: str, key: Any) -> None:
        self._written.add((source, key))
        # Without us, Django would not have parsed the header yet.
        if self.is_watching and (source, key) == ("META", "HTTP_COOKIE") and not self._has_read_cookies:
            self._state.pop("COOKIES", None)
            self._trace.decline(Cause.CHANGES_INPUT, "the Cookie header", with_line=True)
        if self.is_watching and key in _CSRF_STATE and _csrf_caller() in ("", "rotate_token"):
            self._trace.decline(Cause.COOKIE, settings.CSRF_COOKIE_NAME, with_line=True)


def _csrf_caller() -> str:
    """Return which of Django's CSRF functions is using a watched dict, if one is. Their work is a hole."""
    frame: Any = sys._getframe(1)
    while frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    name = frame.f_code.co_name
    # A subclass may give the cookie other attributes. What it has set is checked with the response.
    is_setting = name == "_set_csrf_cookie" and isinstance(frame.f_locals.get("self"), CsrfViewMiddleware)
    if frame.f_globals.get("__name__") != "django.middleware.csrf" and not is_setting:
        return ""
    return str(frame.f_back.f_code.co_name if name == "_add_new_csrf_cookie" else name)
