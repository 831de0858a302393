"""What a site's visitors see of a Redis that stalls, closes a connection or is down."""

import threading
from contextlib import contextmanager
from itertools import count

import pytest
from django.core.cache import cache, caches
from django.http import HttpResponse
from django.template import Context, Template
from django.test import Client
from django.urls import path
from django.views.decorators.cache import cache_page

from cacheguard.backend import replay
from cacheguard.core.runtime import runtime_for
from tests.backend.conftest import entry
from tests.backend.support import store_of

pytestmark = [pytest.mark.once, pytest.mark.django_db]

renders = count()


def log_in(request):
    request.session["user"] = "ada"
    return HttpResponse()


def log_out(request):
    request.session.flush()
    return HttpResponse()


def fragment(request):
    template = Template("{% load cache %}{% cache 600 box %}{{ number }}{% endcache %}")
    return HttpResponse(template.render(Context({"number": next(renders)})))


urlpatterns = [
    path("in/", log_in),
    path("out/", log_out),
    path("who/", lambda request: HttpResponse(request.session.get("user", "nobody"))),
    path("page/", cache_page(600)(lambda request: HttpResponse(str(next(renders))))),
    path("fragment/", fragment),
]


@pytest.fixture
def site(settings, server):
    """Returns a visitor who is logged in, on a site with the default timeouts."""

    def site(engine, **options):
        settings.CACHEGUARD = {}
        settings.ROOT_URLCONF = __name__
        settings.MIDDLEWARE = ["django.contrib.sessions.middleware.SessionMiddleware"]
        settings.SESSION_ENGINE = f"django.contrib.sessions.backends.{engine}"
        settings.CACHES = {"default": entry(server.url, **options)}
        visitor = Client()
        visitor.get("/in/")
        return visitor

    return site


def who(visitor):
    return visitor.get("/who/").content.decode()


def with_the_same_cookie(visitor):
    other = Client()
    other.cookies["sessionid"] = visitor.cookies["sessionid"].value
    return other


@contextmanager
def stalled(server):
    """For longer than the row cache would wait."""
    server.freeze()
    timer = threading.Timer(0.6, server.thaw)
    timer.start()
    yield
    timer.join()


@contextmanager
def down(server):
    """It comes back with the values that it had."""
    server.client().save()
    server.kill()
    yield
    server.start()


@pytest.mark.parametrize("engine", ["cache", "cached_db"])
def test_a_stall_logs_nobody_out(site, server, engine, caplog):
    visitor = site(engine)
    with stalled(server):
        assert who(visitor) == "ada"
    assert (who(visitor), caplog.messages) == ("ada", [])


def test_a_stall_fails_no_cached_page(site, server):
    visitor = site("cache")
    with stalled(server):
        page = visitor.get("/page/").content
    assert visitor.get("/page/").content == page


def test_the_row_caches_breaker_is_not_the_sessions(site, settings, monkeypatch):
    visitor = site("cache")
    link = runtime_for(settings.CACHES["default"]).link
    monkeypatch.setattr(link, "is_fit", lambda shard: False)
    link.breaker.open(OSError("cut off"))
    assert who(visitor) == "ada"


@pytest.mark.parametrize(
    ("engine", "options", "fault"),
    [
        ("cache", {"IGNORE_EXCEPTIONS": True}, stalled),
        ("cache", {"IGNORE_EXCEPTIONS": True}, down),
        ("cached_db", {}, down),
    ],
)
def test_a_logout_is_never_undone(site, server, engine, options, fault):
    visitor = site(engine, **options)
    thief = with_the_same_cookie(visitor)
    store_of(caches["default"]).healer.stop()  # so that it is the next read that must not be fooled
    with fault(server):
        assert visitor.get("/out/").status_code == 200
    assert who(thief) == "nobody"


def test_a_closed_connection_costs_no_call(site, server, caplog):
    visitor = site("cache")
    for call in (
        lambda: who(visitor) == "ada",
        lambda: cache.add("count", 1),
        lambda: cache.incr("count") == 2,
    ):
        assert server.client().client_kill_filter(_type="normal", skipme=True)
        assert call()
    assert caplog.messages == []


@pytest.mark.parametrize("room", [replay.MAX_KEYS, 0])
def test_copies_keep_answering_while_redis_is_down(site, server, monkeypatch, room):
    monkeypatch.setattr(replay, "MAX_KEYS", room)
    visitor, newcomer = site("cached_db"), Client()
    cache.set("original", 1)
    old = {url: visitor.get(url).content for url in ("/page/", "/fragment/")}
    with down(server):
        newcomer.get("/in/")
        assert who(visitor) == who(newcomer) == "ada"
        assert [visitor.get(url).status_code for url in old] == [200, 200]
    for url, content in old.items():
        assert visitor.get(url).content != content
    assert (who(visitor), cache.get("original")) == ("ada", 1)


def test_copies_keep_answering_while_redis_is_full(site, server):
    visitor = site("cached_db")
    server.client().config_set("maxmemory", 1)
    assert [visitor.get(url).status_code for url in ("/in/", "/page/", "/fragment/")] == [200] * 3
