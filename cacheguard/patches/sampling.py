"""Patches through which the forecast for pages and templates sees them being made."""

from collections.abc import Awaitable, Callable
from typing import Any

from django.template import Template

from cacheguard.computed.blocks import store
from cacheguard.computed.forecast.pages import Visit, sampled
from cacheguard.computed.forecast.templates import CONTEXTS
from cacheguard.computed.trace import running
from cacheguard.profiling.profiler import profiler


def _visit_of(request: Any) -> Visit | None:
    active = profiler() if request.method == "GET" and running() is None else None
    if active is None or (found := store()) is None or found.excludes(request.path_info):
        return None
    return Visit(request, active, found)


def around_respond(
    respond: Callable[..., object], handler: object, /, request: Any, *args: Any, **kwargs: Any
) -> object:
    if (visit := _visit_of(request)) is None:
        return respond(handler, request, *args, **kwargs)
    with visit:
        visit.response = respond(handler, request, *args, **kwargs)
    return visit.response


async def around_respond_async(
    respond: Callable[..., Awaitable[object]], handler: object, /, request: Any, *args: Any, **kwargs: Any
) -> object:
    if (visit := _visit_of(request)) is None:
        return await respond(handler, request, *args, **kwargs)
    with visit:
        visit.response = await respond(handler, request, *args, **kwargs)
    return visit.response


def around_render(
    render: Callable[..., str], template: Template, /, context: Any, *args: object, **kwargs: object
) -> str:
    page = sampled.get()
    # Inside a fragment, a look at the context would count as a read of it.
    if page is None or page.is_over or page.is_in_fragment() or type(context) not in CONTEXTS:
        return render(template, context, *args, **kwargs)
    return page.templates.render(template, context, lambda: render(template, context, *args, **kwargs))


def around_flatten(flatten: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    """A fragment that reads the whole context can't be keyed."""
    if (page := sampled.get()) is not None:
        page.templates.flattened += 1
    return flatten(*args, **kwargs)
