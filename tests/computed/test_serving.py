"""Where blocks are reused, how callers share a run, and what bounds their memory."""

import asyncio
import re
import resource
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from asgiref.sync import async_to_sync
from django.core import checks
from django.db import connection
from django.template.loader import render_to_string
from django.test import AsyncClient, Client, RequestFactory, modify_settings, override_settings
from django.utils.autoreload import file_changed

from cacheguard import computed, explain, shortcuts
from cacheguard.computed import calls
from cacheguard.computed.causes import Cause
from cacheguard.databases import process, test_runner
from shop.models import Category, Product
from tests.app.models import Book
from tests.computed import support
from tests.computed.support import PAGES, member, never_reused, outcome, page, reused, serve, template, warm
from tests.helpers import PATIENT, runtime
from tests.processes import ROOT
from tools.servers import wait_until


def runs_of_all_three(path="/", method="get"):
    """Return how many of 5 requests ran the view, the fragment and the function."""
    runs = {"view": 0, "fragment": 0, "function": 0}
    state = runs  # which no block has as an input

    def count(name):
        state[name] += 1
        return ""

    function = computed(lambda: count("function"))
    fragment = template("{% computed count=None %}{{ count }}{% endcomputed %}")
    serve(lambda request: (count("view"), function(), fragment.render({"count": lambda: count("fragment")})))
    for _ in range(5):
        getattr(Client(), method)(path)
    return list(runs.values())


@pytest.mark.once
@pytest.mark.parametrize(("method", "view_runs"), [("get", 2), ("head", 2), ("post", 5)])
def test_a_block_is_reused_after_two_runs_and_a_page_only_for_get_and_head(method, view_runs):
    assert runs_of_all_three(method=method) == [view_runs, 2, 2]


@pytest.mark.once
def test_paths_can_be_left_out(settings):
    settings.CACHEGUARD = {"COMPUTED_EXCLUDE": ["/live/"]}
    assert [runs_of_all_three("/live/score/"), runs_of_all_three("/other/")] == [[5, 2, 2], [2, 2, 2]]


@pytest.mark.once
def test_under_a_test_runner_nothing_is_reused():
    with mock.patch.object(test_runner.tests, "serving", False):
        process.reset()
        assert runs_of_all_three() == [5, 5, 5]


@pytest.mark.once
def test_the_kill_switch_covers_computed_output(settings):
    settings.CACHEGUARD = {"SERVE": False}
    assert runs_of_all_three() == [5, 5, 5]


@pytest.mark.once
def test_nothing_is_reused_while_a_patch_is_not_in_force(monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr(shortcuts.COMPUTED, "faults", ["a patch is missing"])
        shortcuts.review()
        runs = runs_of_all_three()
    shortcuts.review()
    assert runs == [5, 5, 5]


@pytest.mark.once
def test_an_edited_template_shows_at_once_under_runserver(tmp_path):
    serve(lambda request: "page")
    warm(page())
    file_changed.send(None, file_path=tmp_path / "page.html")
    assert outcome(page())[1].reason == "first run"


@pytest.mark.once
@pytest.mark.parametrize(
    ("middleware", "ids"),
    [
        ([PAGES, "a.B"], []),
        (
            ["django.middleware.security.SecurityMiddleware", "django.middleware.gzip.GZipMiddleware", PAGES],
            [],
        ),
        (["django.contrib.sessions.middleware.SessionMiddleware", PAGES], ["cacheguard.E030"]),
        ([PAGES, "django.middleware.gzip.GZipMiddleware"], ["cacheguard.W030"]),
    ],
)
def test_a_system_check_finds_misplaced_middleware(middleware, ids, settings):
    settings.MIDDLEWARE = middleware
    assert [each.id for each in checks.run_checks(tags=["caches"]) if each.id.endswith("030")] == ids


@pytest.mark.parametrize("path", ["/", "/async/"])
def test_under_asgi_each_visitor_gets_their_own_fresh_page(path):
    async def async_view(request):
        return f"{await request.auser()} {(await Book.objects.aget()).title} {request.scope['scheme']}"

    def sync_view(request):
        return f"{request.user} {Book.objects.get().title} {request.scope['scheme']}"

    def fetch(cookies):
        client = AsyncClient()
        client.cookies.update(cookies)
        return lambda: str(async_to_sync(client.get)(path).content, "utf-8")

    Book.objects.create(title="old")
    serve(sync_view if path == "/" else async_view)
    ann, guest = fetch(member().cookies), fetch({})
    assert [warm(ann), warm(guest), reused(ann)] == ["ann old http", "AnonymousUser old http", "ann old http"]
    Book.objects.update(title="new")
    assert [ann(), guest()] == ["ann new http", "AnonymousUser new http"]


def test_a_task_that_writes_after_its_page_has_ended_stops_the_reuse():
    book, tasks = Book.objects.create(), []

    async def count(may_go_on):
        await may_go_on.wait()
        await Book.objects.aupdate(stock=1)

    @computed
    async def function():
        tasks.append(asyncio.create_task(count(events[0])))

    async def three_calls():
        events.append(asyncio.Event())
        await function()
        await function()
        events[0].set()
        await asyncio.gather(*tasks)
        await function()
        await asyncio.gather(*tasks)

    events = []
    async_to_sync(three_calls)()
    assert (len(tasks), Book.objects.get(pk=book.pk).stock) == (3, 1)


def test_a_page_that_awaits_a_task_of_an_inner_block_is_not_kept():
    Book.objects.create(title="old")
    tasks = []

    async def title(may_go_on):
        await may_go_on.wait()
        return (await Book.objects.aget()).title

    @computed(keys={"event": lambda event: len(tasks)})
    async def start(event):
        tasks.append(asyncio.create_task(title(event)))

    @serve
    async def view(request):
        await start(event := asyncio.Event())
        event.set()
        return await tasks[-1]

    assert never_reused(page(path="/async/")).reason == "another thread: a task that outlived its block"


tenant = threading.local()


def key_of_tenant(key, prefix, version):
    return f"{getattr(tenant, 'name', '')}:{prefix}:{version}:{key}"


def tenant_middleware(get_response):
    def middleware(request):
        tenant.name = request.get_host()
        return get_response(request)

    return middleware


def test_tenants_keep_their_own_output_whichever_the_thread_served_last(settings):
    default = {**settings.CACHES["default"], "KEY_FUNCTION": key_of_tenant}
    settings.CACHES, settings.MIDDLEWARE = {"default": default}, [PAGES, f"{__name__}.tenant_middleware"]
    settings.CACHEGUARD = {**PATIENT, "COMPUTED_IGNORE": [f"{__name__}.tenant"]}  # so only the key tells
    book, hosts = Book.objects.create(title="old"), ["localhost", "127.0.0.1"]
    function = computed(lambda: f"{tenant.name} {Book.objects.get(pk=book.pk).title}")
    serve(lambda request: function())
    fetches = [page(headers={"Host": host}) for host in hosts]
    try:
        for title in ("old", "new"):
            Book.objects.update(title=title)
            assert [fetch() for fetch in fetches * 4] == [f"{host} {title}" for host in hosts] * 4
            assert [reused(fetch) for fetch in fetches] == [f"{host} {title}" for host in hosts]
    finally:
        vars(tenant).clear()


@pytest.mark.once
def test_a_crowd_shares_the_two_runs_of_a_cold_page(monkeypatch):
    waiting, runs, wait = [], [], calls.wait
    monkeypatch.setattr(calls, "WAIT", 30)
    monkeypatch.setattr(calls, "wait", lambda *args: waiting.append(1) or wait(*args))

    @serve
    def view(request):
        runs.append(1)
        wait_until(lambda: len(waiting) >= 7, "the others to wait")
        return "page"

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda fetch: fetch(), [page() for _ in range(8)])) == ["page"] * 8
    assert len(runs) == 2


@pytest.mark.once
def test_callers_of_a_page_that_is_not_kept_wait_for_nobody(monkeypatch):
    monkeypatch.setattr(calls, "WAIT", 60)
    barrier = threading.Barrier(1)
    serve(lambda request: (barrier.wait(20), dict(request.META)))
    never_reused(page())
    barrier = threading.Barrier(4)
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda fetch: fetch(), [page() for _ in range(4)]))


def test_threads_with_different_visitors_never_see_each_others_page():
    serve(lambda request: request.user)
    clients = [member(name) for name in ("ann", "bob", "eve")]

    def visit(client):
        with explain() as reads:
            texts = {page(client)() for _ in range(30)}
        connection.close()
        return texts, any(read.tier == "reused" for read in reads)

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(visit, clients)) == [({"ann"}, True), ({"bob"}, True), ({"eve"}, True)]


@pytest.mark.once
@pytest.mark.parametrize("visits", [1, 2])
def test_endless_urls_cookies_and_arguments_stay_in_the_budget_and_displace_nothing(settings, visits):
    settings.CACHEGUARD = {**PATIENT, "LOCAL_BYTES": 1_000_000}
    function, client = computed(lambda number: "x" * 5000), Client()
    serve(lambda request: (request.COOKIES.get("a"), "x" * 5000))
    warm(page())
    for number in range(200):
        for _ in range(visits):
            client.get(f"/{number}/{'y' * 1000}")
            function(number)
        client.get("/", headers={"Cookie": f"a={number}"})
        assert runtime().local.bytes <= 1_000_000
    assert runtime().local.bytes > 900_000
    reused(page())


@pytest.mark.once
def test_a_page_that_would_take_much_of_the_budget_is_not_kept(settings):
    settings.CACHEGUARD = {"LOCAL_BYTES": 300_000}
    serve(lambda request: "x" * 100_000)
    assert never_reused(page()).reason == "too large"


@pytest.mark.once
def test_the_manuals_examples_run_and_it_explains_every_cause(transactional_db):
    manual, names = (ROOT / "docs/computed.md").read_text(), {"__name__": __name__}
    assert [cause for cause in Cause if f"`{cause}`" not in manual] == []
    for example in re.findall(r"```python\n(.*?)```", manual, re.DOTALL):
        exec(example, names)
    category = Category.objects.create()
    category.products.create(name="Lamp", price=2)
    assert warm(lambda: names["price_range"](category)) == {"low": 2, "high": 2}
    cards = template(re.search(r"```django\n(.*?)```", manual, re.DOTALL)[1])
    with override_settings(ROOT_URLCONF="shop.urls"):
        context = lambda: {"products": Product.objects.all()}  # noqa: E731
        assert "0 reviews" in warm(lambda: cards.render(context(), RequestFactory().get("/")))


@pytest.mark.once
def test_the_dashboard_and_the_metrics_show_hits_and_why_a_block_ran(admin_client, settings, monkeypatch):
    metrics = pytest.importorskip("cacheguard.operations.metrics")
    writing = computed(lambda: Book.objects.update(stock=1))
    support.Clock(monkeypatch)
    serve(lambda request: support.Slow("page", rendering=0.5).text())
    warm(page())
    never_reused(writing)
    settings.ROOT_URLCONF = "shop.urls"

    def blocks():
        shown = admin_client.get("/admin/cacheguard/dashboard/live/")
        return {each.name.rpartition(".")[2]: each for each in shown.context["blocks"]}, shown.text

    wait_until(lambda: getattr(blocks()[0].get("<lambda>"), "calls", 0) == 5, "the figures")
    found, text = blocks()
    assert (found["_view"].hits, found["_view"].calls, round(found["_view"].seconds_saved, 3)) == (1, 3, 0.5)
    assert "5 × write: app_book <code>tests/computed/test_serving.py:" in text  # noqa: RUF001
    assert "page:" not in text  # as if it were a model
    block = f"page:{support.__name__}._view"
    assert metrics.COMPUTED_HITS.labels(block)._value.get() >= 1
    assert metrics.COMPUTED_RUNS.labels(block, "first run")._value.get() >= 1


def toolbar_panel_of_three_calls():
    """In a child, since the toolbar's app can't be taken out again."""
    modify_settings(INSTALLED_APPS={"append": "debug_toolbar"}).enable()
    from cacheguard.operations.toolbar import CacheguardPanel

    panel, stats, function = CacheguardPanel(None, None), {}, computed(lambda: 1)
    panel.record_stats, panel.get_stats = stats.update, lambda: stats
    panel.enable_instrumentation()
    assert [function() for _ in range(3)] == [1, 1, 1]
    panel.disable_instrumentation()
    panel.generate_stats(None, None)
    return panel.nav_subtitle, render_to_string(panel.template, stats)


@pytest.mark.once
def test_the_toolbar_lists_each_block(spawn):
    subtitle, shown = spawn().call(toolbar_panel_of_three_calls)
    assert subtitle == "0 of 0 reads from the cache, 1 of 3 blocks reused"
    rows = re.findall(r"<td>(run|reused)</td><td>(\w+)", shown)
    assert rows == [("run", "first"), ("run", "second"), ("reused", "saved")]


@pytest.mark.once
def test_a_loop_takes_no_page_fault_for_each_call_at_any_depth_of_a_view():
    def loop_at_each_depth(left):
        for _ in range(2000):
            (lambda: None)()  # noqa: PLC3002
        return left and loop_at_each_depth(left - 1)

    def view(request):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        loop_at_each_depth(400)
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

    serve(view)
    assert int(page()()) < 1000
