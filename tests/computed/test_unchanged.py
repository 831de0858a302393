"""Tracing a page, or sampling it for the advice, changes nothing that its code sees. A POST has neither."""

import gc
import weakref
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest
from django.contrib.auth.models import User
from django.core.cache import cache, caches
from django.core.handlers.wsgi import WSGIHandler
from django.db import connection
from django.test import Client, RequestFactory

from tests.computed.support import PAGES, serve


@pytest.fixture(autouse=True, params=[[], [PAGES]], ids=["sampled", "traced"])
def _site(request, serving, settings, long_trust):
    settings.ROOT_URLCONF, settings.MIDDLEWARE = "tests.computed.support", request.param


def assert_same(view, **headers):
    serve(view)
    assert Client().get("/", **headers).content == Client().post("/", **headers).content


def with_cursor(use, *statement):
    def view(request):
        with connection.cursor() as cursor:
            cursor.execute(*statement)
            return use(cursor)

    return view


def strip_cookies(get_response):
    def middleware(request):
        request.META.pop("HTTP_COOKIE", None)
        return get_response(request)

    return middleware


@pytest.mark.once
def test_a_middleware_can_take_the_cookies_out(settings):
    settings.MIDDLEWARE = [*settings.MIDDLEWARE, f"{__name__}.strip_cookies"]
    assert_same(lambda request: dict(request.COOKIES), HTTP_COOKIE="sessionid=abc")


@pytest.mark.databases("postgresql")
def test_a_parameter_may_be_the_end_of_time():
    never = datetime.max.replace(tzinfo=ZoneInfo("America/New_York"))
    assert_same(lambda request: User.objects.filter(date_joined__lt=never).count())


@pytest.mark.once
def test_parameters_may_be_any_sequence():
    assert_same(with_cursor(lambda cursor: cursor.fetchall(), "SELECT %s, %s", range(2)))


@pytest.mark.databases("postgresql", "mariadb")
@pytest.mark.parametrize(
    "use",
    [
        lambda cursor: cursor.rownumber,
        lambda cursor: (cursor.fetchall(), cursor.scroll(0, mode="absolute"), cursor.fetchall()),
    ],
    ids=["rownumber", "scroll"],
)
def test_a_cursor_can_be_moved(use):
    assert_same(with_cursor(use, "SELECT 1 UNION ALL SELECT 2"))


@pytest.mark.psycopg3
@pytest.mark.databases("postgresql")
def test_a_second_statement_has_its_own_rows():
    assert_same(with_cursor(lambda cursor: cursor.nextset() and cursor.fetchall(), "SELECT 1; SELECT 2"))


@pytest.mark.databases("postgresql")
def test_a_row_that_is_never_fetched_need_not_be_readable():
    sql = "SELECT '2020-01-01'::date UNION ALL SELECT 'infinity'::date"
    assert_same(with_cursor(lambda cursor: cursor.fetchone(), sql))


def by_namespace(key, prefix, version):
    namespace, name = key.split(":", 1)
    return f"{namespace}/{version}/{name}"


@pytest.mark.once
def test_a_key_function_may_take_only_the_sites_keys(settings):
    own = {"BACKEND": "django.core.cache.backends.locmem.LocMemCache", "KEY_FUNCTION": by_namespace}
    settings.CACHES = settings.CACHES | {"own": own}
    assert_same(lambda request: caches["own"].get("a:b", 5))


@pytest.mark.once
def test_has_key_needs_no_readable_value():
    cache.client.get_client().set(cache.make_key("raw"), b"not a pickle")
    assert_same(lambda request: cache.has_key("raw"))


@pytest.mark.once
def test_a_response_is_freed_without_the_garbage_collector():
    serve(lambda request: "text")
    gc.disable()
    try:
        response = weakref.ref(WSGIHandler().get_response(RequestFactory().get("/")))
        assert response() is None
    finally:
        gc.enable()
