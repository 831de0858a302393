"""No visitor gets a page that the site would not have made for their own request."""

import base64
import json
import re
import threading
import time

import django
import pytest
from django.contrib import messages
from django.contrib.auth.decorators import login_required, permission_required
from django.contrib.auth.models import Permission
from django.contrib.sessions.models import Session
from django.core import signing
from django.core.cache import caches
from django.http import HttpResponse, HttpResponseForbidden
from django.middleware import csrf
from django.middleware.csrf import CsrfViewMiddleware, _unmask_cipher_token, get_token
from django.test import Client
from django.utils import timezone, translation

from cacheguard import explain
from cacheguard.computed import holes
from tests.computed.support import (
    PAGES,
    later,
    member,
    never_reused,
    outcome,
    page,
    reused,
    serve,
    template,
    warm,
)

TOKEN = re.compile(r'value="(\w{64})"')
current = threading.local()


@pytest.fixture(params=["db", "cache", "cached_db", "signed_cookies"])
def any_sessions(request, settings):
    settings.SESSION_ENGINE = f"django.contrib.sessions.backends.{request.param}"


def test_a_protected_page_goes_only_to_the_member_who_may_see_it(any_sessions):
    serve(login_required(lambda request: f"for {request.user}"))
    ann, bob = member("ann"), member("bob")
    assert warm(page(ann)) == "for ann"
    assert Client().get("/").status_code == 302
    assert warm(page(bob)) == "for bob"
    assert reused(page(ann)) == "for ann"


def test_a_member_who_loses_the_right_is_refused_at_once():
    serve(permission_required("auth.view_user", raise_exception=True)(lambda request: "secret"))
    ann = member()
    ann.user.user_permissions.add(Permission.objects.get(codename="view_user"))
    assert warm(page(ann)) == "secret"
    ann.user.user_permissions.clear()
    assert ann.get("/").status_code == 403


@pytest.mark.parametrize("engine", ["db", "cache", "cached_db", "file"])
def test_the_cookie_of_a_session_that_has_logged_out_opens_nothing(engine, settings, tmp_path):
    settings.SESSION_ENGINE, settings.SESSION_FILE_PATH = (
        f"django.contrib.sessions.backends.{engine}",
        tmp_path,
    )
    serve(login_required(lambda request: "secret"))
    ann, thief = member(), Client()
    thief.cookies["sessionid"] = ann.cookies["sessionid"].value
    if engine == "file":
        assert never_reused(page(ann)).reason == "can't be keyed: SESSION_ENGINE"
    else:
        warm(page(ann))
    ann.logout()
    assert thief.get("/").status_code == 302


def test_a_session_that_expires_with_no_write_opens_nothing():
    serve(login_required(lambda request: "secret"))
    ann = member()
    Session.objects.update(expire_date=timezone.now() + timezone.timedelta(seconds=20))
    warm(page(ann))
    with later(21):
        assert ann.get("/").status_code == 302


@pytest.mark.once
def test_a_page_ends_when_its_bearer_token_expires():
    @serve
    def view(request):
        claims = json.loads(base64.urlsafe_b64decode(request.headers["Authorization"].split(".")[1] + "=="))
        return "secret" if timezone.now().timestamp() < claims["exp"] else HttpResponseForbidden("expired")

    claims = base64.urlsafe_b64encode(json.dumps({"exp": time.time() + 20}).encode()).decode().rstrip("=")
    fetch = page(headers={"Authorization": f"Bearer eyJhbGciOiJIUzI1NiJ9.{claims}.signature"})
    assert warm(fetch) == "secret"
    with later(21):
        assert fetch() == "expired"


@pytest.mark.once
def test_a_page_ends_with_the_max_age_of_a_signed_value():
    serve(lambda request: signing.loads(request.GET["token"], max_age=20))
    fetch = page(data={"token": signing.dumps("secret")})
    assert warm(fetch) == "secret"
    with later(21):
        assert outcome(fetch)[1].reason == "expired"


def serve_form():
    form = template("<form>{% csrf_token %}</form>")
    serve(lambda request: form.render({}, request))


def post(client, text):
    return client.post("/", {"csrfmiddlewaretoken": TOKEN.search(text)[1]}).status_code


@pytest.mark.once
def test_two_guests_share_a_form_and_each_posts_it_with_a_secret_of_their_own():
    serve_form()
    warm(page())
    one, two = Client(enforce_csrf_checks=True), Client(enforce_csrf_checks=True)
    first, second = reused(page(one)), reused(page(two))
    assert one.cookies["csrftoken"].value != two.cookies["csrftoken"].value
    assert [post(one, first), post(two, second), post(one, second), post(two, first)] == [200, 200, 403, 403]
    secret, again = one.cookies["csrftoken"].value, reused(page(one))
    assert (one.cookies["csrftoken"].value, post(one, again)) == (secret, 200)
    assert again != first


@pytest.mark.once
class CsrfForEachHost(CsrfViewMiddleware):
    def _set_csrf_cookie(self, request, response):
        response.set_cookie("csrftoken", request.META["CSRF_COOKIE"], domain=request.get_host())


def test_guests_share_a_form_under_a_middleware_that_sets_the_csrf_cookie_in_its_own_way(settings):
    settings.MIDDLEWARE = [PAGES, f"{__name__}.CsrfForEachHost"]
    serve(get_token)
    with explain() as reads:
        responses = [Client().get("/") for _ in range(4)]
    assert [read.tier for read in reads] == ["run", "run", "reused", "reused"]
    cookies = [each.cookies["csrftoken"] for each in responses]
    assert ({each["domain"] for each in cookies}, len({each.value for each in cookies})) == (
        {"testserver"},
        4,
    )
    assert [_unmask_cipher_token(each.content.decode()) for each in responses] == [
        each.value for each in cookies
    ]


def test_a_dummy_cache_keeps_no_page_from_being_reused(settings):
    settings.CACHES = settings.CACHES | {"dummy": {"BACKEND": "django.core.cache.backends.dummy.DummyCache"}}
    serve(lambda request: caches["dummy"].get_or_set("key", 1))
    with explain() as reads:
        assert {Client().get("/").content for _ in range(3)} == {b"1"}
    assert reads[-1].tier == "reused"


def test_a_hit_has_the_headers_and_the_cookie_of_a_run(settings):
    settings.CSRF_COOKIE_SECURE, settings.CSRF_COOKIE_PATH = True, "/shop"
    serve_form()
    client = Client()
    run = client.get("/")
    hit = warm(lambda: client.get("/"))
    assert (hit.status_code, dict(hit.headers), len(hit.content)) == (
        200,
        dict(run.headers),
        len(run.content),
    )
    cookies = [re.sub(r"\d\d:\d\d:\d\d", "", each.cookies.output()) for each in (run, hit)]
    assert cookies[0] == cookies[1]


def test_a_csrf_secret_in_the_session_stays_with_that_session(settings):
    settings.CSRF_USE_SESSIONS = True
    serve_form()
    one, two = Client(enforce_csrf_checks=True), Client(enforce_csrf_checks=True)
    first, second = warm(page(one)), warm(page(two))
    assert [post(one, first), post(two, second), post(one, second)] == [200, 200, 403]


@pytest.mark.once
@pytest.mark.parametrize(
    "view",
    [
        lambda request: csrf.get_token(request).swapcase(),
        lambda request: csrf.get_token(request) and request.META["CSRF_COOKIE"],
        lambda request: csrf._unmask_cipher_token(csrf.get_token(request)),
        csrf.rotate_token,
    ],
)
def test_a_page_that_does_more_with_a_csrf_secret_is_not_kept(view):
    serve(view)
    never_reused(page())


@pytest.mark.once
def test_a_page_that_reads_the_csrf_cookie_by_itself_is_split_by_it():
    serve(lambda request: request.COOKIES["csrftoken"][:4])
    for letter in "ab":
        assert warm(page(headers={"Cookie": f"csrftoken={letter * 32}"})) == letter * 4


@pytest.mark.once
def test_a_malformed_csrf_cookie_is_still_replaced():
    serve(lambda request: "no form")
    warm(page())
    assert len(Client().get("/", headers={"Cookie": "csrftoken=bad"}).cookies["csrftoken"].value) == 32


@pytest.mark.once
def test_our_tokens_are_those_of_django():
    secrets = [holes.new_secret() for _ in range(200)]
    assert set(b"".join(secrets).decode()) == set(csrf.CSRF_ALLOWED_CHARS)
    for secret in secrets:
        assert csrf._unmask_cipher_token(holes.token_for(secret).decode()) == secret.decode()


@pytest.mark.once
@pytest.mark.skipif(django.VERSION < (6,), reason="Django has a CSP nonce from 6.0")
@pytest.mark.parametrize("text", ["{{ csp_nonce }}", "{% computed %}{{ csp_nonce }}{% endcomputed %}"])
def test_every_hit_has_a_new_csp_nonce(text, settings):
    settings.MIDDLEWARE = [*settings.MIDDLEWARE, "django.middleware.csp.ContentSecurityPolicyMiddleware"]
    settings.SECURE_CSP = {"script-src": [django.utils.csp.CSP.NONCE]}
    script = template(text)
    serve(lambda request: script.render({"csp_nonce": request._csp_nonce}))
    warm(page())
    responses = [reused(lambda: Client().get("/")) for _ in range(2)] + [Client().get("/other/")]
    assert len({each.content for each in responses}) == 3
    for each in responses:
        assert each["Content-Security-Policy"] == f"script-src 'nonce-{each.content.decode()}'"


@pytest.mark.parametrize("storage", ["fallback.FallbackStorage", "session.SessionStorage"])
def test_a_flash_message_shows_once_and_to_one_visitor(storage, settings):
    settings.MESSAGE_STORAGE = f"django.contrib.messages.storage.{storage}"
    shown = template("[{% computed %}{% for each in messages %}{{ each }}{% endfor %}{% endcomputed %}]")
    serve(lambda r: messages.info(r, "Saved") if r.method == "POST" else shown.render({}, r))
    one, two = Client(), Client()
    assert warm(page(one)) == "[]"
    for _ in range(3):
        one.post("/")
        assert [page(two)(), page(one)(), page(one)()] == ["[]", "[Saved]", "[]"]


def test_a_session_key_that_was_absent_at_first_is_noticed(any_sessions):
    @serve
    def view(request):
        if request.method == "POST":
            request.session[request.POST["key"]] = "dark"
        return request.session.get("theme", "light")

    client = Client()
    for key, theme in (("other", "light"), ("theme", "dark")):
        assert warm(page(client)) == "light"
        client.post("/", {"key": key})
        assert page(client)() == theme


def country_middleware(get_response):
    def middleware(request):
        request.country = {"10.0.0.1": "is", "10.0.0.2": "nz"}[request.META["REMOTE_ADDR"]]
        return get_response(request)

    return middleware


ADDRESSES = [{"REMOTE_ADDR": "10.0.0.1"}, {"REMOTE_ADDR": "10.0.0.2"}]
HEADERS = [{}, {"HTTP_X_A": ""}, {"HTTP_X_A": "1"}]
COOKIES = [{}, {"HTTP_COOKIE": "a="}, {"HTTP_COOKIE": "a=1"}]
BRANCHES = {
    "language": (
        lambda r: translation.get_language(),
        [{"HTTP_ACCEPT_LANGUAGE": code} for code in ("de", "fr")],
    ),
    "host": (lambda r: r.get_host(), [{"HTTP_HOST": "localhost"}, {"HTTP_HOST": "127.0.0.1"}]),
    "scheme": (lambda r: r.build_absolute_uri(), [{"secure": True}, {"secure": False}]),
    "accept": (lambda r: r.accepts("text/html"), [{"HTTP_ACCEPT": "text/html"}, {"HTTP_ACCEPT": "a/b"}]),
    "address": (lambda r: r.country, ADDRESSES),
    "query": (lambda r: r.GET.get("a"), [{"QUERY_STRING": "a=1"}, {"QUERY_STRING": "a=2"}]),
    "content type": (lambda r: r.content_type, [{"CONTENT_TYPE": "a/b"}, {"CONTENT_TYPE": "a/c"}]),
    "header": (lambda r: r.headers.get("x-a"), HEADERS),
    "has header": (lambda r: "X-A" in r.headers, HEADERS[:2]),
    "all headers": (lambda r: dict(r.headers), HEADERS),
    "environ": (lambda r: r.environ.get("HTTP_X_A"), HEADERS),
    "popped": (lambda r: r.META.pop("HTTP_X_A", None), HEADERS),
    "cookie": (lambda r: r.COOKIES.get("a"), COOKIES),
    "cookies copied": (lambda r: {**r.COOKIES}, COOKIES),
    "cookies as JSON": (lambda r: json.dumps(r.COOKIES), COOKIES[1:]),
    "any cookie": (lambda r: bool(r.COOKIES), COOKIES[:2]),
    "raw cookies": (lambda r: r.META.get("HTTP_COOKIE"), COOKIES),
}


@pytest.mark.once
@pytest.mark.parametrize("branch", BRANCHES)
def test_each_part_of_a_request_that_is_read_splits_the_page(branch, settings):
    view, variants = BRANCHES[branch]
    more = ["django.middleware.locale.LocaleMiddleware", f"{__name__}.country_middleware"]
    serve(view)
    settings.MIDDLEWARE = more
    fetches = lambda: [page(**ADDRESSES[0] | each) for each in variants]  # noqa: E731
    with translation.override("en"):
        right = [fetch() for fetch in fetches()]
        assert len(set(right)) == len(variants)
        settings.MIDDLEWARE = [PAGES, *more]
        assert [warm(fetch) for fetch in fetches()] == right
        assert [fetch() for fetch in fetches() * 3] == right * 3
        assert [reused(fetch) for fetch in fetches()] == right


@pytest.mark.once
def test_analytics_cookies_and_unread_headers_split_nothing():
    serve(lambda request: request.user)
    warm(page())
    for number in range(3):
        assert reused(page(headers={"Cookie": f"_ga={number}", "User-Agent": str(number)})) == "AnonymousUser"


@pytest.mark.once
def test_a_page_that_copies_all_of_meta_is_not_kept():
    serve(lambda request: dict(request.META).get("HTTP_X_A"))
    assert never_reused(page()).reason == "can't be keyed: all of request.META"


@pytest.mark.once
def test_a_page_that_reads_the_body_of_a_get_is_not_kept():
    serve(lambda request: request.body)
    assert (
        never_reused(lambda: Client().generic("GET", "/", "a")).reason == "can't be keyed: the request's body"
    )


@pytest.mark.once
def test_a_tenant_that_was_set_before_django_is_part_of_the_page():
    @serve
    def view(request):
        current.request_id = time.time_ns()
        return getattr(current, "tenant", None)

    try:
        assert warm(page()) == "None"
        for current.tenant in "aba":
            assert [page()(), warm(page())] == [current.tenant] * 2
    finally:
        vars(current).clear()


def test_middleware_that_comes_first_and_adds_to_the_request_turns_pages_off(settings):
    settings.MIDDLEWARE = [*settings.MIDDLEWARE[1:], PAGES]
    serve(lambda request: request.user)
    assert never_reused(page(member())).reason.startswith("middleware is not first: request.")
    assert page()() == "AnonymousUser"


@pytest.mark.once
def test_what_a_later_middleware_does_to_a_hit_reaches_no_other_visitor():
    serve(lambda request: HttpResponse("page", headers={"X-A": "1"}))
    first = warm(lambda: Client().get("/"))
    first["X-A"], first.content = "2", "changed"
    first.set_cookie("a", "b")
    second = reused(lambda: Client().get("/"))
    assert (second["X-A"], second.content, second.cookies) == ("1", b"page", {})
