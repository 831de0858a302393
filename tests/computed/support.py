from contextlib import contextmanager
from datetime import timedelta
from unittest import mock

from django.contrib.auth.models import User
from django.http import HttpResponse, HttpResponseBase
from django.template import engines
from django.test import Client
from django.urls import re_path
from django.utils import timezone

from cacheguard import explain
from cacheguard.computed import blocks, calls, contents, trace
from cacheguard.computed.forecast import pages as page_forecast
from cacheguard.computed.forecast import templates as forecast
from cacheguard.computed.fragments import tag
from cacheguard.core.clock import monotonic

PAGES = "cacheguard.middleware.PageCacheMiddleware"

views = []


def _view(request, rest):
    response = views[-1](request)
    return response if isinstance(response, HttpResponseBase) else HttpResponse(str(response))


async def _async_view(request):
    return HttpResponse(str(await views[-1](request)))


urlpatterns = [re_path("^async/$", _async_view), re_path("^(.*)$", _view, name="page")]


def serve(view):
    """Make this the site's view. It may return any value as the page."""
    views.append(view)
    return view


def template(text):
    return engines["django"].from_string("{% load cacheguard %}" + text)


def member(name="ann", **fields):
    client = Client()
    client.user = User.objects.create_user(name, **fields)
    client.force_login(client.user)
    return client


def page(client=None, path="/", **options):
    """Return a callable that fetches a page's text."""
    client = client or Client()
    return lambda: str(client.get(path, **options).content, "utf-8")


def outcome(call):
    """Return the result of `call`, and what `explain()` says of its outermost block."""
    with explain() as reads:
        result = call()
    return result, [read for read in reads if read.tier in ("reused", "run")][-1]


def warm(call):
    """Repeat `call` until its output is reused, and return that."""
    for _ in range(6):
        result, block = outcome(call)
        if block.tier == "reused":
            return result
    raise AssertionError(f"Not reused: {block} at {block.caller}")


def reused(call):
    result, block = outcome(call)
    assert block.tier == "reused", block
    return result


def never_reused(call):
    """Return why the last of several calls ran."""
    blocks = [outcome(call)[1] for _ in range(5)]
    assert [block.tier for block in blocks] == ["run"] * 5
    return blocks[-1]


@contextmanager
def later(seconds):
    """Move the time of day on, but not the clock of timeouts."""
    now = timezone.now
    with mock.patch.object(timezone, "now", side_effect=lambda: now() + timedelta(seconds=seconds)):
        yield


def give_credit(monkeypatch, seconds):
    monkeypatch.setattr(blocks, "FIRST_CREDIT", seconds)
    monkeypatch.setattr(blocks, "MOST_CREDIT", seconds)


class Clock:
    """Stands still for blocks and their forecasts, until a `Slow` value is read."""

    def __init__(self, monkeypatch):
        self.now = monotonic()
        monkeypatch.setattr(Slow, "clock", self)
        for module in (blocks, calls, contents, trace, tag):
            monkeypatch.setattr(module, "monotonic", lambda: self.now)
        for module in (page_forecast, forecast):
            monkeypatch.setattr(module, "perf_counter", lambda: self.now)


class Slow:
    """Takes time to render as `{{ value.text }}`, and to key."""

    clock = None

    def __init__(self, label, rendering=0.0, keying=0.0):
        self.label, self.rendering, self.keying = label, rendering, keying

    def __getattribute__(self, name):
        if name == "__dict__":
            Slow.clock.now += self.keying
        return super().__getattribute__(name)

    def text(self):
        Slow.clock.now += self.rendering
        return "text"
