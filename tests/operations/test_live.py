"""The dashboard in Chromium and the flash sale, both against the real demo."""

import os
import re
import sqlite3
from contextlib import closing
from decimal import Decimal
from pathlib import Path
from time import sleep

import pytest
from playwright.sync_api import expect

from tests.browser import browser_page
from tests.test_demo import fetch
from tools import demo_state
from tools.flash_sale import results
from tools.flash_sale.crowd import Page, Prices
from tools.flash_sale.sale import ACTS, switch_redis
from tools.servers import wait_until

pytestmark = pytest.mark.once

# Makes the shop that has the cache remember each product for ever.
LIAR = """
import functools
from django.conf import settings

if "Guarded" in settings.CACHES["default"]["BACKEND"]:
    remembered = functools.cache(lambda pk: get_object_or_404(Product, pk=pk))

    def product(request, pk):
        return render(request, "shop/product.html", {"product": remembered(pk)})
"""
# Presses Ctrl-C as soon as the sale has stopped Redis.
CTRL_C = """
import signal

def switch_redis(on, switch=switch_redis):
    switch(on)
    if not on:
        print("Price in the outage:", Product.objects.uncached().get(pk=1).price)
        signal.raise_signal(signal.SIGINT)
"""
QUERIES_OF_A_PAGE = 4
SALE = ["-m", "tools.flash_sale", "--seconds=0.5", "--rate=96"]


def append(path, code):
    with Path(path).open("a") as module:
        module.write(code)


def in_the_shop(sql):
    with closing(sqlite3.connect(demo_state.path("shop.sqlite3"), timeout=20)) as database, database:
        return database.execute(sql).fetchall()


def shop_data():
    return [in_the_shop(f"SELECT * FROM shop_{table}") for table in ("product", "category", "order")]


def test_the_dashboard_follows_traffic_and_an_outage_without_a_reload(demo):
    with browser_page() as page:
        requests, errors = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: errors.append(error.message))
        page.goto(f"{demo.url}admin/")
        page.get_by_label("Username").fill("admin")
        page.get_by_label("Password:").fill(demo.password)
        page.get_by_role("button", name="Log in").click()
        page.get_by_role("link", name="Dashboard", exact=True).click()
        expect(page.get_by_text("No row was read")).to_be_visible()
        page.mouse.move(0, 0)

        row = page.locator("[data-part=rows] tr", has_text="shop.Product 5")
        wait_until(lambda: [fetch(f"{demo.url}products/5/") for _ in range(10)] and row.count(), "a hot row")
        expect(row.get_by_role("link")).to_have_attribute("href", "/admin/shop/product/5/change/")
        row.get_by_role("button", name="Pin").click()
        expect(page.get_by_text("Pinned 1 row of shop.Product.")).to_be_visible()
        expect(row).to_contain_text("pinned by hand")
        card = page.locator(".cg-model", has_text="shop.Product")
        expect(card.locator(".cg-chart path").first).to_be_visible()
        page.once("dialog", lambda dialog: dialog.accept())
        card.get_by_role("button", name="Invalidate").click()
        expect(page.get_by_text("Invalidated every row of shop.Product.")).to_be_visible()
        page.mouse.move(0, 0)

        form = page.locator(".cg-any")  # the one card that no refresh replaces
        light = form.evaluate("form => getComputedStyle(form).backgroundColor")
        page.emulate_media(color_scheme="dark")
        expect(form).not_to_have_css("background-color", light)
        page.set_viewport_size({"width": 390, "height": 800})
        page.wait_for_function("document.documentElement.scrollWidth <= 390")

        switch_redis(False)
        expect(page.get_by_role("alert")).to_contain_text("Redis is away")
        expect(card).to_be_visible()
        switch_redis(True)
        expect(page.get_by_role("alert")).to_have_count(0)
        expect(page.locator(".cg-outdated")).to_have_count(0)
        demo.process.terminate()
        expect(page.get_by_role("status")).to_contain_text("Not updating")
    assert errors == []
    assert [url for url in requests if not url.startswith(demo.url)] == []


def test_a_sale_compares_like_with_like_and_leaves_no_trace_even_when_interrupted(demo, python):
    before = shop_data()
    usual_price = before[0][0][4]
    sale = python(*SALE)
    output = sale.stdout
    assert sale.returncode == 0, output + sale.stderr
    lines = {
        line[:28].strip(): line[28:].replace("|", "").replace(",", "").split()
        for line in output.splitlines()
        if "|" in line
    }
    for act in ACTS:
        pages, *_, uncached_queries, _, _, uncached_stale = lines[act.title]
        assert (int(pages), uncached_stale) == (48 + act.edits, "0")
        assert act.scanning or int(uncached_queries) == QUERIES_OF_A_PAGE * int(pages)
    assert 0 < int(lines["In all"][1]) < int(lines["In all"][5])
    assert (shop_data(), bool(demo_state.running().redis_pid)) == (before, True)

    append("tools/flash_sale/sale.py", CTRL_C)
    sale = python(*SALE)
    assert "Interrupted" in sale.stderr
    assert float(re.search("Price in the outage: (.*)", sale.stdout)[1]) > usual_price
    assert (shop_data(), bool(demo_state.running().redis_pid)) == (before, True)
    # The price was put back while Redis was stopped. Until the bound, either price may be shown.
    sleep(results.BOUND)
    assert all(f"${usual_price}" in fetch(f"{demo.url}products/1/") for _ in range(3))


def test_a_sale_catches_a_cache_that_lies(python, request):
    append("shop/views.py", LIAR)
    request.getfixturevalue("demo")
    sale = python(*SALE)
    assert sale.returncode == 1
    assert "FAILED: The price is edited, with the cache: a price was shown" in sale.stdout, sale.stderr
    assert "without the cache: a price" not in sale.stdout


def test_a_sale_needs_the_demo_and_its_own_servers(python):
    assert "make demo" in python("-m", "tools.flash_sale").stderr
    assert "from 1 to 1000" in python("-m", "tools.flash_sale", "--rate=1001").stderr
    Path("settings_local.py").write_text("CACHES = {'default': {'LOCATION': 'unix:///nowhere'}}")
    with demo_state.claim():
        demo_state.publish(demo_state.Demo(os.getpid(), "", "unix:///demo", None))
        assert "won't run on settings_local.py's servers" in python("-m", "tools.flash_sale").stderr


def test_a_price_is_stale_only_if_its_successor_was_committed_before_the_request():
    prices = Prices({1: [(Decimal(1), 0), (Decimal(2), 10), (Decimal(3), 20)]})
    asked = [(1, 9), (1, 11), (1, 25), (2, 19), (3, 19), (3, 30)]
    assert [prices.stale_for(1, Decimal(shown), at) for shown, at in asked] == [None, 1, 15, None, None, None]


@pytest.mark.parametrize(
    ("page", "kept"),
    [
        (Page(0, stale_for=0.01), False),
        (Page(0, stale_for=1.9, may_lag=True), True),
        (Page(0, stale_for=2.1, may_lag=True), False),
        (Page(0, failed=True, may_lag=True), False),
    ],
)
def test_staleness_is_excused_only_for_outside_writes_or_a_redis_fault_and_within_the_bound(page, kept):
    assert results.verdict({ACTS[3]: [page]}, {})[0] is kept
