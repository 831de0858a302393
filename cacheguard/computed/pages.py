"""Reuses whole responses."""

import re
from collections.abc import Awaitable, Callable, Hashable
from contextlib import AbstractContextManager
from functools import partial
from http.cookies import Morsel
from time import time
from typing import Any

from asgiref.sync import iscoroutinefunction, markcoroutinefunction
from django.conf import settings
from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.utils.http import http_date
from msgspec import Struct

from cacheguard.computed import holes
from cacheguard.computed.blocks import Block, Store, store
from cacheguard.computed.calls import Call, Output
from cacheguard.computed.causes import Cause, Why
from cacheguard.computed.requests import ATTRIBUTES, Input, key_of, value_in, watching

# Where these keep a session, a trace sees it.
_SESSION_STORES = tuple(
    f"django.contrib.sessions.backends.{name}" for name in ("db", "cache", "cached_db", "signed_cookies")
)
_STATUSES = (200, 304)
# The numbers in these may follow the clock, so a difference in them shows no hidden input.
_TIMED = ("age", "cache-control", "date", "expires", "last-modified")
_NONCE_LENGTH = 22


class PageCacheMiddleware:
    """Answers a GET or a HEAD with an earlier response, if all that went into that one is still the same.

    It goes first in `MIDDLEWARE`, so that it sees what all other middleware reads.
    """

    sync_capable = async_capable = True

    def __init__(self, get_response: Callable[[HttpRequest], Any]) -> None:
        self.get_response = get_response
        self._is_async = iscoroutinefunction(get_response)
        if self._is_async:
            markcoroutinefunction(self)

    def __call__(self, request: HttpRequest) -> HttpResponseBase | Awaitable[HttpResponseBase]:
        found = _store_for(request)
        if found is None:
            return self.get_response(request)  # type: ignore[no-any-return]
        visit, run = _Visit(request, found), partial(self.get_response, request)
        return visit.aresult(run) if self._is_async else visit.result(run)


def _store_for(request: HttpRequest) -> Store | None:
    """Return None for a request that is left alone."""
    if request.method not in ("GET", "HEAD") or (found := store()) is None:
        return None
    if found.excludes(request.path_info):
        return None
    for name in vars(request).keys() - ATTRIBUTES:  # which earlier middleware made, from we know not what
        if f"request.{name}" not in found.project.computed_ignore:
            found.block("page", "any").ran(Why(Cause.MISPLACED, f"request.{name}"))
            return None
    was_parsed = "COOKIES" in vars(request)
    # Django replaces such a cookie, even on a page that has no form.
    if (secret := request.COOKIES.get(settings.CSRF_COOKIE_NAME)) is not None and not holes.is_secret(secret):
        if not was_parsed:  # a later middleware may yet rewrite the header
            vars(request).pop("COOKIES", None)
        return None
    return found


class _Page(Struct):
    status: int
    reason: str
    # By their names in lower case. Those with a hole are listed again.
    headers: dict[str, tuple[str, str]]
    headers_with_holes: list[tuple[str, tuple[str, ...]]]
    parts: tuple[Any, ...]
    # Such as `xframe_options_exempt`, for the middleware before ours.
    flags: dict[str, bool]
    # The attributes of the CSRF cookie, if the page sets it.
    cookie: dict[str, Any] | None
    # Only if the session holds the CSRF secret. The session is then in the trace.
    secret: bytes
    has_nonce: bool


class _Visit(Call):
    sets_surroundings = has_stand_ins = True

    def __init__(self, request: Any, store: Store) -> None:
        super().__init__(store, key_of(request))
        self._request = request

    def block(self) -> Block:
        match = self._request.resolver_match
        return self.store.block("page", match._func_path if match else "no_view")

    def value_of(self, name: Input) -> Hashable:
        return value_in(self._request, name)

    def watching(self) -> AbstractContextManager[None]:
        return watching(self._request, self.trace, self.inputs)

    def tokens(self) -> str:
        return repr((self._request.path, self._request.META.get("QUERY_STRING"), *self.inputs.values()))

    def result_of(self, page: _Page) -> HttpResponse:
        response = HttpResponse(content_type="", status=page.status, reason=page.reason)
        response.headers._store = page.headers.copy()
        vars(response).update(page.flags)
        values, secret = {}, page.secret
        if page.cookie is not None:
            name = settings.CSRF_COOKIE_NAME
            text = self._request.COOKIES.get(name) or holes.new_secret().decode()
            cookie: Morsel[str] = Morsel()
            cookie.set(name, text, text)
            dict.update(cookie, page.cookie)
            if age := cookie["max-age"]:
                cookie["expires"] = http_date(time() + age)
            response.cookies[name], secret = cookie, text.encode()
        if secret:
            values["token"] = holes.token_for(secret)
        if page.has_nonce:
            # As long as Django's, in characters that nothing escapes.
            values["nonce"] = holes.new_secret()[:_NONCE_LENGTH]
        for name, parts in page.headers_with_holes:
            response.headers[name] = holes.fill(parts, values)
        response.content = holes.fill(page.parts, values)
        return response

    def output_of(self, response: Any) -> Output | None:
        if why := cause_against_keeping(self._request, response):
            self.trace.decline(*why)
            return None
        secret = str(self._request.META.get("CSRF_COOKIE", "")).encode()
        cookie = response.cookies.get(settings.CSRF_COOKIE_NAME)
        headers: dict[str, tuple[str, str]] = dict(response.headers._store)
        content = response.content
        everything = content + repr(headers).encode()  # an API may send its token in a header
        fillings = dict.fromkeys(holes.tokens_in(everything, secret), "token")
        is_in_session = settings.CSRF_USE_SESSIONS and cookie is None
        is_sound = (is_in_session or not fillings) if cookie is None else cookie.value.encode() == secret
        if not is_sound or (secret and (secret in everything or not holes.is_secret(secret.decode()))):
            self.trace.decline(Cause.COOKIE, settings.CSRF_COOKIE_NAME)
            return None
        nonce = vars(self._request).get("_csp_nonce")
        if type(nonce).__module__ == "django.utils.csp" and nonce and len(str(nonce)) == _NONCE_LENGTH:
            fillings[str(nonce).encode()] = "nonce"
        with_holes = []
        for key, (name, value) in headers.items():
            if len(parts := holes.cut(value.encode("latin-1"), fillings)) > 1:
                with_holes.append((name, parts))
                headers[key] = name, ""
        page = _Page(
            response.status_code,
            response.reason_phrase,
            headers,
            with_holes,
            holes.cut(content, fillings),
            {name: each for name, each in vars(response).items() if type(each) is bool and name[0] != "_"},
            None if cookie is None else {**cookie, "expires": "" if cookie["max-age"] else cookie["expires"]},
            secret if is_in_session else b"",
            "nonce" in fillings.values(),
        )
        lasting = [re.sub(r"\d+", "", repr(each)) if key in _TIMED else each for key, each in headers.items()]
        rest = repr((page.status, page.reason, lasting, with_holes, page.flags, page.cookie, page.secret))
        found = frozenset([*fillings.values(), *response.cookies])
        size, owner = len(content) + 4 * len(rest), b"" if page.has_nonce else secret
        return Output(page, size, hash((page.parts, rest)), found, owner=owner)

    def csrf_secret(self) -> bytes:
        cookie = (
            "" if settings.CSRF_USE_SESSIONS else self._request.COOKIES.get(settings.CSRF_COOKIE_NAME, "")
        )
        return cookie.encode()


def cause_against_keeping(request: Any, response: HttpResponseBase) -> tuple[Cause, str] | None:
    session: Any = vars(request).get("session")
    is_session_unseen = (
        getattr(session, "accessed", False)
        and session.session_key
        and type(session).load.__module__ not in _SESSION_STORES
    )
    cookies = response.cookies.keys() - {settings.CSRF_COOKIE_NAME}
    causes = (
        (not isinstance(response, HttpResponse), Cause.STREAM, ""),
        (response.status_code not in _STATUSES, Cause.STATUS, str(response.status_code)),
        (cookies or response.has_header("Set-Cookie"), Cause.COOKIE, min(cookies, default="")),
        ("no-store" in response.get("Cache-Control", "").lower(), Cause.NO_STORE, ""),
        (request._read_started, Cause.UNKEYABLE, "the request's body"),
        (is_session_unseen, Cause.UNKEYABLE, "SESSION_ENGINE"),
    )
    return next(((cause, culprit) for applies, cause, culprit in causes if applies), None)
