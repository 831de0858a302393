"""Patches to Django's request handler, which tell a read what kind of request it is part of."""

from collections.abc import (
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from typing import Any

from django.http import HttpRequest, HttpResponseBase, StreamingHttpResponse
from django.urls import ResolverMatch

from cacheguard.reads.admission import Request, request

_SAFE_METHODS = ("GET", "HEAD", "OPTIONS", "TRACE")


def _request_in(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Request:
    given: HttpRequest = args[1] if len(args) > 1 else kwargs["request"]
    return Request(may_write=given.method not in _SAFE_METHODS)


def around_respond(
    respond: Callable[..., HttpResponseBase], /, *args: object, **kwargs: object
) -> HttpResponseBase:
    token = request.set(_request_in(args, kwargs))
    try:
        return _with_streamed_body(respond(*args, **kwargs))
    finally:
        request.reset(token)


async def around_respond_async(
    respond: Callable[..., Awaitable[HttpResponseBase]], /, *args: object, **kwargs: object
) -> HttpResponseBase:
    token = request.set(_request_in(args, kwargs))
    try:
        return _with_streamed_body(await respond(*args, **kwargs))
    finally:
        request.reset(token)


def _with_streamed_body(response: HttpResponseBase) -> HttpResponseBase:
    """Extend the request's rules to a streamed body, whose code runs after the handler has returned."""
    asking = request.get()
    if (
        isinstance(response, StreamingHttpResponse)
        and asking is not None
        and (asking.may_write or asking.is_admin)
        and getattr(response, "file_to_stream", None) is None  # which the server may send by itself
    ):
        body = response.streaming_content
        response.streaming_content = (
            _async_parts(body, asking) if isinstance(body, AsyncIterable) else _parts(body, asking)
        )
    return response


def _parts(body: Iterable[bytes], asking: Request) -> Iterator[bytes]:
    parts = iter(body)
    while True:
        token = request.set(asking)
        try:
            part = next(parts, None)
        finally:
            request.reset(token)
        if part is None:
            return
        yield part


async def _async_parts(body: AsyncIterable[bytes], asking: Request) -> AsyncIterator[bytes]:
    parts = aiter(body)
    while True:
        token = request.set(asking)
        try:
            part = await anext(parts, None)
        finally:
            request.reset(token)
        if part is None:
            return
        yield part


def around_resolve(
    resolve: Callable[..., ResolverMatch], /, *args: object, **kwargs: object
) -> ResolverMatch:
    match = resolve(*args, **kwargs)
    # Every AdminSite has this application namespace, whatever its name or its address.
    if "admin" in match.app_names and (current := request.get()):
        current.is_admin = True
    return match
