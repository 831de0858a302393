"""Advice from real queries. Each kind is followed, and has to save what it said."""

import inspect
import re
from collections import Counter
from importlib import import_module
from itertools import count
from uuid import uuid4

import pytest
from django.contrib.auth.models import Group, User
from django.contrib.postgres.search import SearchQuery, SearchRank, SearchVector
from django.core import checks
from django.core.cache import cache
from django.core.management import call_command
from django.db import connection, transaction
from django.db.migrations.recorder import MigrationRecorder
from django.db.models import Func, Value
from django.db.models.expressions import RawSQL
from django.db.models.functions import Now
from django.db.models.signals import post_migrate
from django.http import HttpResponse
from django.shortcuts import render
from django.template import Context, Engine, Library, Node
from django.test import Client
from django.urls import path
from django.utils import timezone, translation
from django.utils.functional import SimpleLazyObject
from django.views.generic import ListView
from pytest_django.asserts import assertContains, assertNotContains

from cacheguard import explain, shortcuts
from cacheguard.computed.contents import Contents
from cacheguard.computed.forecast import pages as page_forecast
from cacheguard.computed.forecast import templates as forecast
from cacheguard.databases import installation
from cacheguard.operations import fleet
from cacheguard.profiling import profiler as profiling
from cacheguard.profiling import samples
from cacheguard.profiling.samples import Need, QueryShape, Remedy
from cacheguard.profiling.unobserved import unobserved
from shop.models import Category, Offer, Order, Product
from tests.app.models import Item, Sale
from tests.computed.support import PAGES, Clock, Slow
from tests.helpers import PATIENT, keep_in_memory, queries, runtime
from tests.schema.support import audit, database
from tools.servers import wait_until

once = pytest.mark.once

ADVICE = "/admin/cacheguard/dashboard/advice/"
TIMES = 6
TEMPLATES = {
    "page.html": "{% for product in products %}{% include 'card.html' %}{% endfor %}",
    "card.html": "{{ product.name }} {{ product.category.name }} {% csrf_token %}{{ slow.text }}",
    "orders.html": "",
}


_visits = count()
register = Library()


class Lowered(Func):
    template = "LOWER(%(expressions)s)"


class Shown:
    """What no trace sees."""

    text = ""


def cards(request):
    if "count" in request.GET:
        Item.objects.update(stock=1)
    label = next(_visits) if "views" in request.GET else 0
    slow = Slow(label, rendering=0.01, keying=0.02 * ("large" in request.GET))
    if "memo" in request.GET and not cache.get("memo"):
        cache.set("memo", Slow(0, rendering=10).text())
    context = {
        "products": Product.objects.all(),
        "slow": slow,
        "shown": Shown(),
        "view": ListView(request=request),
    }
    return render(
        request,
        "page.html",
        context | {"steps": [1], "offers": Offer.objects.filter(ends_at__gt=timezone.now())},
    )


class Orders(ListView):
    queryset, paginate_by, template_name = Order.objects.order_by("pk"), 5, "orders.html"


urlpatterns = [path("cards/", cards), path("orders/", Orders.as_view())]


@pytest.fixture(autouse=True)
def _every_call_is_sampled(long_trust, monkeypatch):
    monkeypatch.setattr(profiling, "ALWAYS_SAMPLED", 100)


@pytest.fixture
def advise(cacheguard):
    def run():
        settle()
        return cacheguard("advise", "--json").json

    return run


@pytest.fixture
def lamp(serving):
    category = Category.objects.create(name="Lighting", slug="lighting")
    return Product.objects.create(pk=7, category=category, name="Lamp", slug="lamp", price=1, stock=500)


@pytest.fixture
def follow(advise, settings):
    """Runs some traffic, follows the only advice, and checks its saving. Returns the advice."""

    def run(traffic, by_hand=None, traffic_after=None):
        before = selects(traffic)
        (change,) = (each for each in advise()["changes"] if each["queries"])
        paste(change, settings)
        if by_hand:
            by_hand()
        assert before - selects(traffic_after or traffic) == change["queries"] > 0
        return change

    return run


@pytest.fixture
def site(settings, lamp, monkeypatch):
    """Returns a function that sets the site's templates."""

    def use(**changed):
        loader = (
            "django.template.loaders.locmem.Loader",
            TEMPLATES | {f"{n}.html": t for n, t in changed.items()},
        )
        options = {"loaders": [("django.template.loaders.cached.Loader", [loader])], "builtins": [__name__]}
        settings.TEMPLATES = [{"BACKEND": settings.TEMPLATES[0]["BACKEND"], "OPTIONS": options}]

    settings.ROOT_URLCONF = __name__
    Clock(monkeypatch)
    forecast.candidates.clear()
    page_forecast._last_runs.clear()
    page_forecast._proofs.clear()
    use()
    return use


@pytest.fixture
def without_triggers(serving):
    """The tables that a test guards need none, so that it leaves the database as it found it."""
    return PATIENT | {"TRIGGERS": False}


def paste(change, settings):
    pasted = {}
    exec(change["paste"], {}, pasted)
    assert pasted == change["settings"]
    for name, value in pasted.items():
        setattr(settings, name, settings.CACHEGUARD | value if name == "CACHEGUARD" else value)
    assert [each for each in checks.run_checks(databases=["default"]) if each.is_serious()] == []


def selects(traffic):
    """Return how many times the site's own tables are read while the traffic is repeated."""
    with queries() as seen:
        for _ in range(TIMES):
            traffic()
    tables = ("shop_", "app_", "auth_", "django_session")
    return sum(
        sql.startswith("SELECT")
        and sql.rpartition(" FROM ")[2][1:].startswith(tables)
        and "(SELECT M" not in sql
        for sql in seen
    )


def here():
    return f"tests/operations/test_advice.py:{inspect.currentframe().f_back.f_lineno}"


def only(entries, **wanted):
    (found,) = (entry for entry in entries if wanted.items() <= entry.items())
    return found


def settle():
    """Let the profiler look at its samples before the next write, as it does in the time between requests."""
    profiling.profiler().report()


def test_guarding_is_advised_with_all_else_that_the_query_needs(follow, advise, settings, without_triggers):
    settings.CACHEGUARD = without_triggers
    change = follow(lambda: list(User.objects.filter(groups__name="staff", last_login__lt=timezone.now())))
    assert change["settings"]["CACHEGUARD"]["MODELS"] == {
        "auth.Group": {"queries": True},
        "auth.User": {"queries": True},
    }
    assert advise()["changes"] == []


@once
def test_turning_queries_on_keeps_the_models_other_options(follow, settings):
    settings.CACHEGUARD = PATIENT | {"MODELS": {"app.Item": {"wait": 7}}}
    change = follow(lambda: list(Item.objects.filter(name="lamp")))
    assert change["paste"] == 'CACHEGUARD = {"MODELS": {"app.Item": {"wait": 7, "queries": True}}}'


@once
def test_vouching_for_a_function_saves_what_it_said(follow, lamp):
    change = follow(lambda: list(Product.objects.annotate(low=Lowered("name"))))
    assert change["settings"] == {"CACHEGUARD": {"DETERMINISTIC": [f"{__name__}.Lowered"]}}


@once
def test_raising_max_rows_saves_what_it_said(advise, lamp, settings):
    Category.objects.create(name="Chairs", slug="chairs")
    settings.CACHEGUARD = PATIENT | {"MAX_ROWS": 1}
    list(Category.objects.all())  # which finds out that it is too long
    before = selects(lambda: list(Category.objects.all()))
    (change,) = advise()["changes"]
    paste(change, settings)
    call_command("cacheguard", "invalidate", "shop.Category", verbosity=0)
    assert before - selects(lambda: list(Category.objects.all())) == change["queries"] == TIMES - 1


@once
@pytest.mark.parametrize("alias", ["default", "local"])
def test_cached_sessions_save_what_they_said(follow, client, settings, alias):
    settings.CACHES = settings.CACHES | {
        "local": {"BACKEND": "django.core.cache.backends.locmem.LocMemCache"}
    }
    settings.SESSION_CACHE_ALIAS = alias
    key = client.session.session_key
    change = follow(lambda: import_module(settings.SESSION_ENGINE).SessionStore(key).load())
    assert change["paste"].startswith("SESSION_ENGINE")
    assert settings.SESSION_CACHE_ALIAS == "default"


@once
@pytest.mark.parametrize(
    ("word", "before", "after"),
    [
        ("uncached()", lambda: list(Offer.objects.uncached()), lambda: list(Offer.objects.all())),
        (
            "Now()",
            lambda: list(Offer.objects.filter(ends_at__gt=Now())),
            lambda: list(Offer.objects.filter(ends_at__gt=timezone.now())),
        ),
        (
            "raw SQL",
            lambda: list(Offer.objects.annotate(one=RawSQL("1", ()))),
            lambda: list(Offer.objects.annotate(one=Value(1))),
        ),
    ],
)
def test_changing_a_line_of_the_sites_own_saves_what_it_said(follow, word, before, after):
    action = follow(before, traffic_after=after)["action"]
    assert word in action
    assert f"tests/operations/test_advice.py:{before.__code__.co_firstlineno}" in action


def test_installing_missing_triggers_saves_what_it_said(follow, cacheguard, monkeypatch):
    def install():
        assert cacheguard("triggers", "--database", "default").status == 0
        database().vetting.forget_refusals()  # as it is after a moment
        audit()

    monkeypatch.setattr("cacheguard.databases.vetting.REFUSAL_LIFE", 600)
    installation.uninstall(connection)
    database().needs_triggers = True
    audit()
    try:
        with unobserved():
            list(Offer.objects.all())  # which finds that they are missing
        change = follow(lambda: list(Offer.objects.all()), install)
    finally:
        installation.install(connection)
    assert "`manage.py cacheguard triggers --database default`" in change["action"]


@once
def test_a_patch_that_switches_serving_off_is_named_with_what_it_costs(follow, monkeypatch):
    monkeypatch.setattr(shortcuts.SERVING, "faults", ["tenancy has patched SQLCompiler.as_sql"])
    shortcuts.review()
    try:
        change = follow(
            lambda: list(Offer.objects.all()), lambda: shortcuts.SERVING.faults.clear() or shortcuts.review()
        )
    finally:
        shortcuts.SERVING.faults.clear()
        shortcuts.review()
    assert "tenancy has patched" in change["action"]


def test_turning_serving_on_saves_what_it_said_despite_writes(advise, lamp, settings, redis_server):
    turns = iter(range(1000))

    def traffic():
        Product.objects.filter(price__gt=3).count()
        Category.objects.get(pk=lamp.category_id)
        settle()
        if (turn := next(turns)) % 3 == 0:
            Product.objects.filter(pk=7).update(price=turn + 2)

    settings.CACHEGUARD = PATIENT | {"SERVE": False}
    redis_server.client().flushall()
    before = selects(traffic)
    (change,) = advise()["changes"]
    paste(change, settings)
    assert before - selects(traffic) == change["queries"] == 3 + 5


@once
def test_nothing_is_advised_that_would_save_nothing_or_cannot_be_applied(
    advise, admin_client, settings, lamp
):
    settings.CACHEGUARD = PATIENT | {"MODELS": {"auth.Group": None}}
    package = {"__name__": "package.views", "Offer": Offer, "Now": Now}
    in_package = compile(
        "list(Offer.objects.filter(ends_at__gt=Now()))", "/site-packages/package/views.py", "exec"
    )
    for number in range(TIMES):
        admin_client.get("/admin/auth/user/")
        Order.objects.filter(pk=number).exists()  # never the same question
        Sale.objects.create(item=Item.objects.create())
        Sale.objects.count()  # never the same answer
        list(MigrationRecorder(connection).migration_qs.all())
        list(Group.objects.all())
        list(Order.objects.order_by("?"))
        with transaction.atomic():
            list(Order.objects.select_for_update())
        line = exec(in_package, package) or here()
    found = advise()
    assert [each["action"] for each in found["changes"]] == ["Read sessions from the cache."]
    assert only(found["queries"], name="shop.Offer")["callers"] == [f"{line} via package/views.py:1"]
    assert {each["reason"] for each in found["queries"] if each["name"] == "auth.User"} == {"admin"}


@once
def test_a_model_that_is_only_written_is_better_left_unguarded(advise, lamp, settings):
    def commits():
        for price in range(2, 14):
            Item.objects.create()
            Product.objects.filter(pk=7).update(price=price)
            with transaction.atomic():  # this one would cost the same
                Category.objects.create(name=price, slug=uuid4().hex)
                Product.objects.filter(pk=7).update(price=price + 20)
        settle()
        return {
            each.models
            for each in samples.load(runtime(), since=int(timezone.now().timestamp()) - 300)
            if type(each) is samples.Commits
        }

    Product.objects.get(pk=7)
    runtime().stats.counts["shop.Product", "memory"] += 10**6
    assert ("app.Item",) in commits()
    wait_until(lambda: "1,000,0" in advise()["summary"], "the counts")
    (change,) = advise()["changes"]
    assert change["settings"] == {"CACHEGUARD": {"MODELS": {"app.Item": None}}}
    paste(change, settings)
    runtime().link.pipeline(runtime().fleet, [("FLUSHALL",)])
    assert ("app.Item",) not in commits()


@once
def test_what_migrate_writes_is_no_traffic(advise):
    def fill(sender, **_):
        for _ in range(3):
            Item.objects.create()

    post_migrate.connect(fill)
    try:
        call_command("migrate", verbosity=0)
    finally:
        post_migrate.disconnect(fill)
    assert Item.objects.count() >= 10
    assert [each for each in advise()["changes"] if "app.Item" in each["action"]] == []


def reuses(url):
    with explain() as reads:
        for _ in range(TIMES):
            Client().get(url)
    return sum(read.tier == "reused" for read in reads)


@once
def test_the_page_middleware_is_advised_for_the_views_that_it_then_reuses(advise, site, settings):
    assert reuses("/cards/") == 0
    change = only(advise()["changes"], paste="")
    assert (PAGES in change["action"], change["places"]) == (True, [f"{__name__}.cards"])
    settings.MIDDLEWARE = [PAGES, *settings.MIDDLEWARE]
    assert reuses("/cards/") == TIMES - 2
    assert [each for each in advise()["changes"] if PAGES in each["action"]] == []


@once
@pytest.mark.parametrize("middleware", [[], [PAGES]])
def test_a_page_that_writes_is_told_why_and_which_template_to_reuse(advise, site, settings, middleware):
    settings.MIDDLEWARE = [*middleware, *settings.MIDDLEWARE]
    site(page="{% extends 'frame.html' %}", frame=TEMPLATES["page.html"])
    with queries():  # whose execute wrapper is no caller
        assert reuses("/cards/?count") == 0
    wait_until(lambda: advise()["blocks"], "the counts")
    (block,) = advise()["blocks"]
    assert (block["name"], block["reason"]) == (f"page {__name__}.cards", "write: app_item")
    assert block["callers"] == [f"tests/operations/test_advice.py:{cards.__code__.co_firstlineno + 2}"]
    assert [(each["name"], each["reason"]) for each in advise()["templates"]] == [("card.html", "")]
    card = "{% load cacheguard %}{% computed %}" + TEMPLATES["card.html"] + "{% endcomputed %}"
    site(page="{% extends 'frame.html' %}", frame=TEMPLATES["page.html"], card=card)
    assert reuses("/cards/?count") == TIMES - 2


@once
def test_a_page_that_differs_each_time_is_not_advised(advise, site):
    site(card="{% now 'U u' %}{{ slow.text }}")
    reuses("/cards/")
    assert advise()["changes"] == advise()["templates"] == []
    assert only(advise()["blocks"], name=f"page {__name__}.cards")["reason"] == "output differs between runs"


@once
@pytest.mark.parametrize("input_is", ["views", "large"], ids=["new each time", "slow to key"])
def test_a_template_is_not_advised_for_its_output_alone(advise, site, input_is):
    reuses(f"/cards/?count&{input_is}")
    assert advise()["templates"] == []


@once
def test_the_middlewares_saving_counts_the_pages_that_were_no_samples(advise, site):
    for _ in range(200):
        Client().get("/cards/")
    assert only(advise()["changes"], paste="")["seconds"] == pytest.approx(198 * 0.01, rel=0.07)


@once
@pytest.mark.parametrize("obstacle", ["a read changes", "its first two runs differ"])
def test_the_middleware_is_not_advised_for_output_that_repeats_but_would_not_be_reused(
    advise, site, settings, obstacle
):
    def visit():
        for number in range(12):
            if obstacle == "a read changes":  # in a column that the page doesn't show
                Product.objects.update(stock=number)
            Shown.text = "just now" if number == 0 and obstacle != "a read changes" else "a second ago"
            Client().get("/cards/")

    site(card="{{ shown.text }}{{ slow.text }}")
    visit()
    assert [each for each in advise()["changes"] if PAGES in each["action"]] == []
    settings.MIDDLEWARE = [PAGES, *settings.MIDDLEWARE]
    with explain() as reads:
        visit()
    assert [read.tier for read in reads if read.model == "page"] == ["run"] * 12


@once
def test_a_page_in_two_languages_is_not_said_to_differ_between_runs(advise, site, settings):
    settings.MIDDLEWARE = ["django.middleware.locale.LocaleMiddleware"]
    site(card="{% load i18n %}{% translate 'Yes' %}{{ slow.text }}")
    with translation.override("en", deactivate=True):  # the middleware leaves its language active
        for language in ("en", "de") * TIMES:
            Client().get("/cards/", headers={"Accept-Language": language})
    assert (advise()["blocks"], PAGES in advise()["changes"][0]["action"]) == ([], True)


@once
def test_a_page_that_shows_a_header_is_not_said_to_differ_between_runs(advise, site):
    site(card="{{ view.request.headers.x_shop }}{{ slow.text }}")
    for shop in "ab" * TIMES:
        Client().get("/cards/", headers={"X-Shop": shop})
    assert advise()["blocks"] == []


@once
def test_a_count_that_becomes_the_same_as_another_is_a_changed_read(advise, site, lamp, monkeypatch):
    def counts(request, template, context):
        return HttpResponse(str([Product.objects.filter(stock__gt=least).count() for least in (1, 600, 900)]))

    monkeypatch.setitem(globals(), "render", counts)
    Client().get("/cards/")
    Product.objects.update(stock=700)
    Client().get("/cards/")
    assert advise()["blocks"] == []


@once
def test_a_slow_first_run_that_fills_the_sites_own_cache_counts_as_one_refusal(advise, site):
    for _ in range(100):
        Client().get("/cards/?memo")
    assert only(advise()["blocks"], reason="cache call that can't be repeated: set()")["calls"] == 1


@once
def test_the_middleware_is_not_advised_if_its_tracing_outweighs_its_hits(advise, site):
    reuses("/cards/")
    for number in range(120):
        Client().get(f"/cards/?{number}")
    assert [each for each in advise()["changes"] if PAGES in each["action"]] == []


@once
@pytest.mark.parametrize(("url", "is_advised"), [("/cards/?count", True), ("/cards/", False)])
def test_a_page_middleware_that_only_costs_is_advised_against(advise, site, settings, url, is_advised):
    settings.MIDDLEWARE = [PAGES, *settings.MIDDLEWARE]
    site(card="{{ slow.text }}" * 100)
    for _ in range(12):
        Client().get(url)
    wait_until(lambda: fleet.history(runtime(), 1, 60, blocks=True), "the counts")
    wait_until(
        lambda: ("Take the page middleware out" in str(advise()["changes"])) == is_advised, "the counts"
    )


@once
def test_a_fragment_that_costs_more_than_it_saves_is_advised_against(advise, site):
    site(card="{% load cacheguard %}{% computed %}{{ slow.text }}{% endcomputed %}")
    for _ in range(30):
        Client().get("/cards/?count&views&large")
    action = "Stop reusing the fragment card.html:1, which costs more than its hits save."
    wait_until(lambda: action in [each["action"] for each in advise()["changes"]], "the counts")


@once
def test_a_template_that_reads_the_request_is_told_that_it_may_need_a_stand_in(advise, site):
    site(card="{{ request.path }}{{ slow.text }}")
    reuses("/cards/?count")
    assert "stand-in" in only(advise()["templates"], name="page.html")["reason"]


@once
def test_a_template_that_sets_a_variable_is_told_how_to_keep_it_in(advise, site):
    card = "{% firstof 'x' as mark %}{{ mark }}" + TEMPLATES["card.html"]
    pages = {"page": "{% extends 'frame.html' %}", "frame": TEMPLATES["page.html"]}
    site(card=card, **pages)
    reuses("/cards/?count")
    assert "{% with mark=mark %}" in only(advise()["templates"], name="card.html")["reason"]
    card = "{% load cacheguard %}{% computed %}{% with mark=mark %}" + card + "{% endwith %}{% endcomputed %}"
    site(card=card, **pages)
    assert reuses("/cards/?count") == TIMES - 2


@register.simple_tag(takes_context=True)
def peek(context, name):
    return context[name] is None


@once
def test_a_variable_that_only_a_tags_code_reads_is_named_if_it_needs_a_stand_in(advise, site, cacheguard):
    pages = {"page": "{% extends 'frame.html' %}", "frame": TEMPLATES["page.html"]}
    site(card="{% peek 'view' %}{{ slow.text }}", **pages)
    reuses("/cards/?count")
    assert "{% computed view=… %}" in only(advise()["templates"], name="card.html")["reason"]
    site(
        card="{% load cacheguard %}{% computed view=1 %}{% peek 'view' %}{{ slow.text }}{% endcomputed %}",
        **pages,
    )
    assert reuses("/cards/?count") == TIMES - 2
    line = r"fragment card.html:1 +\w+ run +6 +66.6%"
    wait_until(lambda: re.search(line, cacheguard("status", "--all")), "the counts")


@once
def test_a_template_is_not_advised_if_it_is_given_a_queryset_of_the_current_time(advise, site):
    site(card="{% peek 'offers' %}{{ slow.text }}")
    reuses("/cards/?count")
    assert advise()["templates"] == []


@once
def test_a_template_that_changes_its_input_is_not_advised(advise, site):
    site(card="{{ steps.pop }}{{ slow.text }}")
    reuses("/cards/?count")
    assert advise()["templates"] == []


class Basket:
    """A template changes it by reading `{{ value.swap }}`."""

    def __init__(self, before, after):
        self.held, self._after = before, [after]

    def swap(self):
        self.held = self._after[0]


class SlotsProxy:
    """Loads its target when an attribute is missing, as an unset slot is."""

    __slots__ = ("_load", "_target")

    def __init__(self, load):
        self._load = load

    def __getattr__(self, name):
        self._target = self._load()
        return getattr(self._target, name)


class DictProxy:
    """Forwards `__dict__`, as wrapt's proxies do."""

    def __init__(self, load):
        self._load = load

    @property
    def __dict__(self):
        return vars(self._load())


class Rates:
    """Has a class attribute that does work when it is read."""

    class Current:
        def __get__(self, instance, owner):
            return Order.objects.count()

    current = Current()

    def swap(self):
        self.current = 1


class Shared:
    """Gains an attribute whenever its attributes are gone through, as if from another thread."""

    class Name(str):
        def startswith(self, _prefix):
            vars(self.owner)[object()] = 1
            return True

    def swap(self):
        name = self.Name("_first_cache")
        name.owner, vars(self)[name] = self, 1


UNTOUCHED = {
    "a queryset that is replaced": lambda _: Basket(Order.objects.all(), None),
    "a lazy object that is put in": lambda load: Basket(None, SimpleLazyObject(load)),
    "a proxy with slots": lambda load: Basket(proxy := SlotsProxy(load), proxy),
    "a proxy of __dict__": lambda load: Basket(proxy := DictProxy(load), proxy),
    "a descriptor": lambda _: Rates(),
    "an object that threads share": lambda _: Shared(),
}


@once
@pytest.mark.parametrize("name", UNTOUCHED)
def test_a_templates_forecast_runs_none_of_its_variables_code(site, name, monkeypatch):
    def with_value(request, template, context, render=render):
        return render(request, template, context | {"value": UNTOUCHED[name](Order.objects.first)})

    monkeypatch.setitem(globals(), "render", with_value)
    site(page="{{ slow.text }}{{ value.swap }}")
    with queries() as sent:
        assert {Client().get("/cards/").status_code for _ in range(3)} == {200}
    assert forecast.candidates.get("page.html")
    assert [sql for sql in sent if "shop_order" in sql] == []


@once
def test_an_input_may_gain_attributes_while_it_is_compared():
    contents = Contents(value := Shared())
    value.swap()
    assert not contents.has_changed()


@pytest.mark.databases("postgresql")
def test_a_function_of_djangos_contrib_is_named_although_it_only_orders(follow, lamp):
    rank = SearchRank(SearchVector("name"), SearchQuery("lamp"))
    change = follow(lambda: list(Product.objects.order_by(rank.desc())))
    assert "django.contrib.postgres.search.SearchRank" in change["settings"]["CACHEGUARD"]["DETERMINISTIC"]


@once
def test_a_query_of_djangos_own_is_traced_to_its_view_and_not_to_a_wrapper(advise, site, client):
    client.get("/orders/")
    (caller,) = only(advise()["queries"], name="shop.Order")["callers"]
    assert caller.startswith(f"{__name__}.Orders via django/core/paginator.py:")


@once
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_query_that_a_template_runs_is_traced_to_its_line(advise, is_wrapped, monkeypatch):
    if is_wrapped:  # as a profiler of templates does
        render = Node.render_annotated
        monkeypatch.setattr(Node, "render_annotated", lambda *args: render(*args))  # noqa: PLW0108
    loader = "django.template.loaders.locmem.Loader", {"page.html": "\n{{ orders.count }}"}
    Engine(loaders=[loader]).get_template("page.html").render(Context({"orders": Order.objects.all()}))
    assert only(advise()["queries"], name="shop.Order")["callers"] == ["page.html:2"]


def test_the_write_that_drops_results_is_named_with_its_caller(advise, lamp):
    for price in range(2, 6):
        Product.objects.filter(price__gt=3).count()
        settle()
        line = Product.objects.filter(pk=7).update(price=price) and here()
        Product.objects.filter(pk=7).update(stock=price)
    write = only(advise()["writes"], name="shop_product")
    assert (write["reason"], write["calls"], write["callers"]) == ("updates of price", 3, [line])


@once
def test_an_outage_takes_one_sentence(advise):
    for number in range(20):
        profiling.note_select("app.Item", f"SELECT c{number}", (), 0.001, "redis away")
    found = advise()
    assert "20 went to the database while the cache was away" in found["summary"]
    assert found["queries"] == []


@once
def test_three_hundred_models_fit_on_a_screen_with_the_best_first(cacheguard):
    def counts(number):
        saved = samples.saved_by([Need(Remedy.GUARD, f"big.Model{number}")])
        return Counter(
            {"calls": 9, "microseconds": 1000 * number, "sampled": 1, saved: 1, "at views.py:1": 1}
        )

    samples.store(
        runtime(), {QueryShape(f"big.Model{n}", "SELECT", "", ""): counts(n) for n in range(1, 301)}
    )
    lines = cacheguard("advise").splitlines()
    assert len(lines) < 20
    assert lines[2].startswith("1. Guard big.Model300,")
    assert "296 more" in lines[-1]
    assert "300. Guard big.Model1," in cacheguard("advise", "--all")


def test_no_value_reaches_redis_the_command_or_the_dashboard(advise, cacheguard, staff, redis_server):
    for _ in range(2):
        list(
            Order.objects.annotate(note=Value("s3cret")).extra(where=["'s3cret''s' <> 'x' AND id <> 987654"])
        )
    assert "<> ?" in only(advise()["queries"], name="shop.Order")["sql"]
    redis = redis_server.client()
    stored = "".join(str(redis.hgetall(key)) for key in redis.scan_iter("*:profile:*"))
    page = staff("view_dashboard").get(ADVICE)
    assertContains(page, "Guard shop.Order")
    for text in (stored, page.text, cacheguard("advise", "--all")):
        assert "shop_order" in text
        assert not any(value in text for value in ("s3cret", "987654"))


@once
@pytest.mark.parametrize(
    ("sql", "shape"),
    [
        ("a IN (%s, %s, %s) LIMIT 21 OFFSET 40", "a IN (?) LIMIT ? OFFSET ?"),
        ("(a, b) IN ((%s, %s), (%s, %s))", "(a, b) IN (?)"),
        ("""T3."it's 2" = 'a''b' AND x = 1.5e3 -- c""", """T3."it's 2" = ? AND x = ? ?"""),
        (r"a LIKE %s ESCAPE '\' AND b = 'c' OR d = E'e\'f'", "a LIKE ? ESCAPE ? AND b = ? OR d = ?"),
        (r"""a FROM `t2` WHERE b = 'c\'d' OR e = "f" """, "a FROM `t2` WHERE b = ? OR e = ? "),
        ("x = $tag$it's$tag$ /* user 7 */", "x = ? ?"),
        ('SELECT "t"."a", "t"."b", "t"."c", "t"."d", "u"."a"', 'SELECT "t".*, "u"."a"'),
        ("x = 'cut off in the middle", "x = ?"),
    ],
)
def test_a_shape_keeps_no_literal(sql, shape):
    assert samples.without_values(sql) == shape


@once
def test_a_fault_in_the_forecast_fails_no_query(serving, caplog):
    profiling.note_select("app.Item", "SELECT", (), 0, "not serving", forecast=lambda: 1 / 0)
    assert "left out of the forecast: ZeroDivisionError" in caplog.text


@once
def test_a_busy_shape_is_counted_exactly_and_sampled_rarely(advise, monkeypatch):
    sampled = []
    monkeypatch.setattr(profiling, "ALWAYS_SAMPLED", 4)
    monkeypatch.setattr(profiling, "REPORT_EVERY", 600)
    monkeypatch.setattr(profiling, "caller", lambda: sampled.append(1) or "")
    for pk in range(1000):
        Order.objects.filter(pk=pk).exists()
    assert only(advise()["queries"], name="shop.Order")["calls"] == 1000
    assert len(sampled) < 40


@once
def test_a_shape_is_sampled_rarely_however_slowly_it_comes(advise, monkeypatch):
    sampled = []
    monkeypatch.setattr(profiling, "ALWAYS_SAMPLED", 4)
    monkeypatch.setattr(profiling, "caller", lambda: sampled.append(1) or "")
    for pk in range(200):
        Order.objects.filter(pk=pk).exists()
        settle()
    assert len(sampled) < 30


@once
def test_pages_are_sampled_rarely_however_slowly_they_come(advise):
    active, weights, traced = profiling.profiler(), [], []
    for _ in range(1000):
        weights.append(active.weight_of_templates())
        traced.append(active.weight_of_page(len(weights)))
        active.report()
    assert weights[:16] == [1] * 16
    assert (set(weights[300:]), set(traced[300:])) == ({0, 32}, {0, 8})


@once
def test_a_hit_is_not_profiled(lamp, long_trust, monkeypatch):
    keep_in_memory(lambda: Product.objects.get(pk=7))
    asked = []
    monkeypatch.setattr(profiling, "profiler", lambda: asked.append(1))
    assert (Product.objects.get(pk=7), asked) == (lamp, [])
    Product.objects.uncached().get(pk=7)
    assert asked


@once
def test_a_process_and_the_fleet_keep_a_bounded_number_of_shapes(serving, monkeypatch, redis_server):
    monkeypatch.setattr(profiling, "MAX_SUBJECTS", 5)
    monkeypatch.setattr(samples, "MAX_FIELDS", 30)
    monkeypatch.setattr(samples, "time", lambda: 3000)
    kept = []
    for turn in range(3):
        for number in range(20):
            profiling.note_select("app.Item", f"SELECT c{turn}_{number}", (), 0.001, "uncached")
        settle()
        kept.append(len(samples.load(runtime(), since=3000)))
    assert kept == [5, 8, 8]
    known = QueryShape("app.Item", "SELECT c0_0", "uncached", "")
    samples.store(runtime(), {known: Counter(calls=2)})
    assert samples.load(runtime(), since=3000)[known]["calls"] == 3


@once
def test_a_view_whose_cookies_have_ever_new_names_does_not_fill_redis(site, monkeypatch):
    def with_cookie(*args, render=render):
        response = render(*args)
        response.set_cookie(f"seen_{next(_visits)}")
        return response

    monkeypatch.setitem(globals(), "render", with_cookie)
    monkeypatch.setattr(samples, "MAX_FIELDS", 30)
    monkeypatch.setattr(samples, "time", lambda: 3000)
    for _ in range(10):
        for _ in range(10):
            Client().get("/cards/")
        settle()
    counts = samples.load(runtime(), since=3000)[samples.PageViews(f"{__name__}.cards")]
    assert counts["calls"] == 100
    assert len(counts) < 30 + 10


@once
def test_the_advice_needs_the_permission_and_opens_without_redis(staff, stop_redis, cacheguard):
    nobody, viewer = staff(), staff("view_dashboard")
    assert nobody.get(ADVICE).status_code == 403
    assertNotContains(viewer.get(ADVICE), "Redis is away")
    stop_redis()
    assertContains(viewer.get(ADVICE), "Redis is away")
    assert cacheguard("advise").status == 2
