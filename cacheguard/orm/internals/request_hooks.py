"""Patches to Django's request handler, which tell a read what kind of request it is part of."""

from collections.abc import Awaitable, Callable
from functools import cache, wraps

from django.core.handlers.base import BaseHandler
from django.http import HttpRequest, HttpResponseBase
from django.urls import ResolverMatch

from cacheguard.orm.admission import Request, request
from cacheguard.orm.internals.patching import wrap

_SAFE_METHODS = ("GET", "HEAD", "OPTIONS", "TRACE")


@cache
def install() -> None:
    wrap(BaseHandler, "get_response", _respond)
    wrap(BaseHandler, "resolve_request", _resolve)
    respond: Callable[..., Awaitable[HttpResponseBase]] = BaseHandler.get_response_async

    @wraps(respond)
    async def respond_async(handler: BaseHandler, given: HttpRequest) -> HttpResponseBase:
        token = request.set(Request(may_write=given.method not in _SAFE_METHODS))
        try:
            return await respond(handler, given)
        finally:
            request.reset(token)

    BaseHandler.get_response_async = respond_async  # type: ignore[method-assign,assignment]


def _respond(
    respond: Callable[..., HttpResponseBase], handler: BaseHandler, given: HttpRequest
) -> HttpResponseBase:
    token = request.set(Request(may_write=given.method not in _SAFE_METHODS))
    try:
        return respond(handler, given)
    finally:
        request.reset(token)


def _resolve(
    resolve: Callable[..., ResolverMatch], handler: BaseHandler, given: HttpRequest
) -> ResolverMatch:
    match = resolve(handler, given)
    # Every AdminSite has this application namespace, whatever its name or its address.
    if "admin" in match.app_names and (current := request.get()):
        current.is_admin = True
    return match
