"""What a block takes from its thread, and not from its arguments, never reaches another visitor."""

import base64
import sys
import threading
from types import ModuleType

import pytest
from django.contrib.auth.models import Permission, User
from django.middleware.csrf import _unmask_cipher_token, get_token
from django.test import Client

from cacheguard import computed
from cacheguard.computed import pages, surroundings
from tests.computed.support import member, never_reused, outcome, page, reused, serve, template, warm
from tests.helpers import PATIENT

local, by_thread = threading.local(), {}


def holding(get_response):
    def middleware(request):
        request.customer = request.headers.get("X-Api-Key")
        local.request, local.user = request, request.user
        by_thread[threading.current_thread()] = request.user
        try:
            return get_response(request)
        finally:
            vars(local).clear()
            by_thread.clear()

    return middleware


@pytest.fixture(autouse=True)
def held(site, settings):
    settings.MIDDLEWARE = [*settings.MIDDLEWARE, f"{__name__}.holding"]


def visit(name, number):
    return page(path=f"/{number}/?a={name}", headers={"X-Api-Key": name, "Cookie": f"a={name}"})()


@pytest.mark.once
@pytest.mark.parametrize(
    "read",
    [lambda: local.request.customer, lambda: local.request.GET["a"], lambda: local.request.COOKIES["a"]],
)
@pytest.mark.parametrize("kind", ["function", "function with a stand-in", "fragment"])
def test_a_block_that_uses_the_threads_request_is_not_kept(kind, read):
    fragment = template("{% computed other=1 %}{{ read }}{% endcomputed %}")
    block = {
        "function": computed(lambda _: read()),
        "function with a stand-in": computed(keys={"_": bool})(lambda _: read()),
        "fragment": lambda _: fragment.render({"read": read}),
    }[kind]
    serve(lambda request: block(0))
    names = ["ann"] * 4 + ["bob"]
    assert [visit(name, number) for number, name in enumerate(names)] == names


@pytest.mark.once
def test_a_block_that_leaves_the_threads_request_alone_is_reused():
    fragment = template(
        "{% computed %}{% url 'page' request.GET.a %}{{ request.COOKIES.a }}{% endcomputed %}"
    )
    serve(lambda request: fragment.render({}, request))
    runs = iter(range(100))

    def fetch():
        with pytest.MonkeyPatch.context() as patched:
            patched.setattr(pages, "_store_for", lambda request: None)
            return visit("ann", next(runs))

    assert warm(fetch) == "/annann"


@pytest.mark.parametrize(
    "may_see", [lambda: local.user.is_staff, lambda: local.user.has_perm("auth.view_user")]
)
def test_the_threads_user_counts_by_its_fields_and_memos(may_see):
    function, ann = computed(may_see), member(is_staff=True)
    ann.user.user_permissions.add(Permission.objects.get(codename="view_user"))
    serve(lambda request: (request.user.get_all_permissions(), function())[1])
    assert warm(page(ann)) == "True"
    ann.user.user_permissions.clear()
    User.objects.update(is_staff=False)
    assert page(ann)() == "False"


def test_a_user_in_a_dict_by_thread_counts(settings):
    settings.CACHEGUARD = {**PATIENT, "COMPUTED_IGNORE": [f"{__name__}.local"]}
    function = computed(lambda: by_thread[threading.current_thread()].username)
    serve(lambda request: function())
    assert [warm(page(member(name))) for name in ("ann", "bob")] == ["ann", "bob"]


@pytest.mark.once
def test_a_thread_local_that_is_also_a_setting_counts(settings, monkeypatch):
    module = ModuleType("site_settings")
    module.SITE = settings.SITE = threading.local()
    assert settings.SITE is module.SITE  # and Django's settings now hold it
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setattr(surroundings, "_searched", {})
    function = computed(lambda: module.SITE.id)
    for module.SITE.id in (1, 2):
        assert warm(function) == module.SITE.id


@pytest.mark.once
def test_a_proof_does_not_cover_a_branch_that_encodes_a_token():
    @serve
    def view(request):
        token = get_token(request)
        return f"{token} {base64.b64encode(token.encode()).decode() * int(request.headers['X-App'])}"

    warm(page(headers={"X-App": "0"}))
    for client in (Client() for _ in range(4)):
        token = base64.b64decode(page(client, headers={"X-App": "1"})().split()[1]).decode()
        assert _unmask_cipher_token(token) == client.cookies["csrftoken"].value


@pytest.mark.once
def test_a_proven_page_with_a_token_is_reused_for_its_owner_after_one_run():
    serve(lambda request: get_token(request) + request.headers["X-App"])
    warm(page(headers={"X-App": "0"}))
    owner, other = Client(), Client()
    page(owner, headers={"X-App": "1"})()
    token = reused(page(owner, headers={"X-App": "1"}))[:-1]
    assert _unmask_cipher_token(token) == owner.cookies["csrftoken"].value
    assert outcome(page(other, headers={"X-App": "1"}))[1].reason == "second run"
    reused(page(headers={"X-App": "1"}))


@pytest.mark.once
def test_a_fragment_calls_a_method_that_was_replaced_on_the_request():
    fragment = template("{% computed %}{{ request.is_secure }}{% endcomputed %}")

    @serve
    def view(request):
        request.is_secure = lambda: True
        return fragment.render({}, request)

    assert page()() == "True"


@pytest.mark.once
def test_a_method_that_sets_a_private_attribute_runs_each_time():
    class Report:
        @computed
        def load(self):
            self._rows = [1]

    assert never_reused(lambda: Report().load()).reason == "changes its input: an argument"
