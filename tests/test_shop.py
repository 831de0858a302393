import re
from datetime import timedelta
from decimal import Decimal
from uuid import uuid4

import pytest
from django.core.management import call_command
from django.db import connection
from django.test import Client
from django.test.utils import CaptureQueriesContext
from django.utils import timezone
from pytest_django.asserts import assertContains, assertNotContains, assertRedirects

from cacheguard import explain
from shop.models import Category, Order, Product, SoldOut
from shop.settings import MIDDLEWARE
from tests.helpers import PATIENT, be_patient
from tests.processes import pause

pytestmark = pytest.mark.usefixtures("patient", "serving")

PAGES = ["/", "/categories/lighting/", "/products/{pk}/", "/p/lamp/"]


@pytest.fixture
def patient(settings):
    settings.CACHEGUARD, settings.MIDDLEWARE = PATIENT, MIDDLEWARE


@pytest.fixture
def lighting():
    return Category.objects.create(name="Lighting", slug="lighting")


@pytest.fixture
def lamp(lighting):
    return Product.objects.create(category=lighting, name="Lamp", slug="lamp", price="19.99", stock=10)


def queries_shown(response):
    return int(re.search(r"(\d+) SQL quer", response.text)[1])


def stock_of(product):
    product.refresh_from_db()
    return product.stock


def open_admin_form(admin_client, product):
    """Return a function that submits the form as a browser would, with some fields changed."""
    url = f"/admin/shop/product/{product.pk}/change/"
    response = admin_client.get(url)
    fields = {field.name: field.value() for field in response.context["adminform"].form}
    fields.update(re.findall(r'type="hidden" name="(initial-\w+)"(?: value="(.*?)")?', response.text))

    def submit(**changes):
        assert admin_client.post(url, fields | changes).status_code == 302

    return submit


def order_form(price="19.99"):
    return {"shown_price": price, "token": uuid4()}


def form_on_the_page(client):
    return dict(re.findall(r'name="(shown_price|token)" value="(.*?)"', client.get("/p/lamp/").text))


def buy_repeatedly(pk, times, form=None):
    be_patient()
    client = Client()
    pause("ready")
    return [client.post(f"/products/{pk}/buy/", form or order_form()).status_code for _ in range(times)]


@pytest.mark.parametrize("url", PAGES)
def test_a_page_shows_its_true_count_of_queries_and_a_warm_one_runs_none(client, lamp, url):
    url = url.format(pk=lamp.pk)
    with CaptureQueriesContext(connection) as queries:
        cold = client.get(url)
    assert queries_shown(cold) == len(queries) > 0
    assertContains(cold, "from database")

    with CaptureQueriesContext(connection) as queries:
        warm = client.get(url)
    assert queries_shown(warm) == len(queries) == 0
    assert re.search(r"\d from (redis|memory)", warm.text)
    for text in ["Lamp", "Lighting", "$19.99"]:
        assertContains(warm, text)


@pytest.mark.parametrize("url", ["/categories/lighting/", "/p/lamp/"])
def test_an_order_for_another_product_leaves_a_page_warm(client, lamp, url):
    kitchen = Category.objects.create(name="Kitchen", slug="kitchen")
    kettle = Product.objects.create(category=kitchen, name="Kettle", slug="kettle", price=30, stock=1)
    client.get(url)
    kettle.sell()
    assert queries_shown(client.get(url)) == 0


@pytest.mark.parametrize(
    "url", ["/products/0/", f"/products/{10**30}/", "/p/nothing/", "/categories/none/", "/nope"]
)
def test_what_does_not_exist_gets_the_shops_own_page_also_under_debug(client, settings, url):
    settings.DEBUG = True
    assertContains(client.get(url), "See all products", status_code=404)


def test_pages_list_each_product_once_even_when_names_are_equal(client, lighting):
    Product.objects.bulk_create(
        Product(category=lighting, name="Lamp", slug=f"lamp-{n}", price=1) for n in range(45)
    )
    pages = [re.findall(r'href="/p/lamp-(\d+)/"', client.get(f"/?page={n}").text) for n in (1, 2, 3)]
    assert [len(page) for page in pages] == [20, 20, 5]
    assert [int(n) for page in pages for n in page] == list(range(45))
    for number in ("nonsense", "0", "-1"):
        assertContains(client.get(f"/?page={number}"), "Page 1 of 3")


@pytest.mark.once
def test_a_missing_slash_is_added(client, lamp):
    assertRedirects(client.get("/p/lamp?a=1"), "/p/lamp/?a=1", status_code=301)


def test_a_listing_is_reused_whole_and_a_product_page_in_parts(client, lamp):
    def reused(url):
        for _ in range(5):
            with explain() as reads:
                response = client.get(url)
        assert int(response["Content-Length"]) == len(response.content)
        return [read.model for read in reads if read.tier == "reused"]

    assert [reused("/"), reused("/p/lamp/")] == [["page"], ["function", "fragment"]]


def test_buying_takes_one_from_the_stock_on_a_warm_page(client, lamp):
    assertContains(client.get("/p/lamp/"), "10 in stock")
    response = client.post(f"/products/{lamp.pk}/buy/", form_on_the_page(client), follow=True)
    assertContains(response, "Thank you")
    assertNotContains(response, "<button")  # for a late second click to land on
    assertContains(client.get("/p/lamp/"), "9 in stock")
    assert list(Order.objects.values_list("product", "price")) == [(lamp.pk, Decimal("19.99"))]


def test_a_sold_out_product_is_listed_but_not_sold(client, lamp):
    Product.objects.update(stock=0)
    with pytest.raises(SoldOut):
        lamp.sell()
    assertContains(
        client.post(f"/products/{lamp.pk}/buy/", form_on_the_page(client), follow=True), "Lamp is sold out"
    )
    assertContains(client.get("/"), "Sold out")
    assert not Order.objects.exists()


@pytest.mark.parametrize("stock", [1, 10])
def test_a_double_click_places_one_order(client, lamp, stock):
    Product.objects.update(stock=stock)
    form = form_on_the_page(client)
    pages = [client.post(f"/products/{lamp.pk}/buy/", form, follow=True) for _ in range(2)]
    for page in pages:
        assertContains(page, f"Order {Order.objects.get().pk}")
    assert ["Thank you" in page.text for page in pages] == [True, False]
    assertContains(pages[1], "nothing more was bought")
    assert "no-store" in client.get("/p/lamp/")["Cache-Control"]
    assert stock_of(lamp) == stock - 1
    assert form_on_the_page(client)["token"] != form["token"]


@pytest.mark.databases("postgresql")
def test_clicks_that_reach_two_workers_at_once_place_one_order(lamp, spawn):
    buyers, form = [spawn(), spawn()], order_form()
    for buyer in buyers:
        buyer.start(buy_repeatedly, lamp.pk, 3, form)
    for buyer in buyers:
        buyer.wait_at("ready")
    for buyer in buyers:
        buyer.resume()
    assert [buyer.result() for buyer in buyers] == [[302] * 3] * 2
    assert (Order.objects.count(), stock_of(lamp)) == (1, 9)


def test_a_price_that_changed_after_the_page_was_shown_is_not_charged(client, lamp):
    form = form_on_the_page(client)
    Product.objects.update(price=25)
    response = client.post(f"/products/{lamp.pk}/buy/", form, follow=True)
    assertContains(response, "The price has changed from $19.99 to $25.00. Nothing was ordered.")
    assert (Order.objects.count(), stock_of(lamp)) == (0, 10)


@pytest.mark.once
@pytest.mark.parametrize("form", [{}, order_form("NaN"), order_form() | {"token": "x"}])
def test_an_incomplete_form_orders_nothing(client, lamp, form):
    assertContains(client.post(f"/products/{lamp.pk}/buy/", form, follow=True), "Nothing was ordered.")
    assert not Order.objects.exists()


@pytest.mark.parametrize("url", ["/", "/p/lamp/"])
def test_an_offer_is_served_warm_and_ends_on_time_without_a_write(client, lamp, monkeypatch, url):
    ends_at = timezone.now() + timedelta(hours=1)
    lamp.offers.create(percent_off=10, ends_at=ends_at + timedelta(hours=1))
    lamp.offers.create(percent_off=50, ends_at=ends_at)
    client.get(url)
    monkeypatch.setattr(timezone, "now", lambda: ends_at - timedelta(microseconds=1))
    assertContains(last := client.get(url), "$10.00")
    assert queries_shown(last) == 0
    monkeypatch.setattr(timezone, "now", lambda: ends_at)
    assertContains(client.get(url), "$17.99")
    assert lamp.sell().price == Decimal("17.99")


def test_a_review_changes_the_average_at_once_on_warm_pages(client, lamp):
    lamp.reviews.create(rating=5)
    for url in ("/", "/p/lamp/"):
        assertContains(client.get(url), "★ 5.0")
    for form in [form_on_the_page(client)] * 2:  # a double click
        client.post(f"/products/{lamp.pk}/review/", {**form, "rating": 2, "text": "<b>Dim"})
    assertContains(client.post(f"/products/{lamp.pk}/review/", {"rating": 6}, follow=True), "one to five")
    for url in ("/", "/p/lamp/"):
        assertContains(client.get(url), "★ 3.5")
        assert queries_shown(client.get(url)) == 0
    assertContains(client.get("/p/lamp/"), "&lt;b&gt;Dim")


def test_following_a_link_buys_nothing(client, lamp):
    assert client.get(f"/products/{lamp.pk}/buy/").status_code == 405


def test_concurrent_buyers_get_exactly_the_stock(client, lamp, spawn):
    client.get("/p/lamp/")
    buyers = [spawn() for _ in range(4)]
    for buyer in buyers:
        buyer.start(buy_repeatedly, lamp.pk, 8)
    for buyer in buyers:
        buyer.wait_at("ready")
    for buyer in buyers:
        buyer.resume()
    assert [buyer.result() for buyer in buyers] == [[302] * 8] * 4
    assert (Order.objects.count(), stock_of(lamp)) == (10, 0)
    assertContains(client.get("/p/lamp/"), "Sold out")


def test_an_admin_edit_shows_at_once_on_every_warm_page(client, admin_client, lamp):
    urls = [url.format(pk=lamp.pk) for url in PAGES]
    for url in urls:
        assertContains(client.get(url), "$19.99")
    open_admin_form(admin_client, lamp)(price="24.50")
    for url in urls:
        assertContains(client.get(url), "$24.50")


def test_a_product_that_is_switched_off_leaves_the_shop_at_once(client, admin_client, lamp):
    assertContains(client.get("/"), "Lamp")
    assertContains(client.get("/p/lamp/"), "Lamp")
    open_admin_form(admin_client, lamp)(active=False)
    assertNotContains(client.get("/"), "Lamp")
    assertContains(client.get("/p/lamp/"), "See all products", status_code=404)
    assert client.post(f"/products/{lamp.pk}/buy/").status_code == 404


@pytest.mark.parametrize(("changes", "stock"), [({}, 9), ({"price": "5.00"}, 9), ({"stock": 50}, 50)])
def test_the_admin_writes_the_stock_only_when_it_was_edited(admin_client, lamp, changes, stock):
    submit = open_admin_form(admin_client, lamp)
    lamp.sell()
    submit(**changes)
    assert stock_of(lamp) == stock


def test_an_open_admin_form_does_not_undo_a_newer_price(admin_client, lamp):
    submit = open_admin_form(admin_client, lamp)
    Product.objects.update(price=25, active=False)
    submit(name="Lantern")
    assert Product.objects.values_list("name", "price", "active").get() == ("Lantern", 25, False)


def test_a_product_added_in_the_admin_ends_a_cached_miss(client, admin_client, lighting):
    assert client.get("/p/lantern/").status_code == 404
    fields = {"category": lighting.pk, "name": "Lantern", "slug": "lantern", "price": 8, "stock": 3}
    admin_client.post("/admin/shop/product/add/", fields | {"active": True})
    assertContains(client.get("/p/lantern/"), "3 in stock")


@pytest.mark.parametrize(
    ("model", "text"),
    [("category", "Lighting"), *((model, "Lamp") for model in ("product", "order", "offer", "review"))],
)
def test_the_admin_lists_each_model(admin_client, lamp, model, text):
    lamp.sell()
    lamp.reviews.create(rating=4)
    lamp.offers.create(percent_off=5, ends_at=timezone.now())
    assertContains(admin_client.get(f"/admin/shop/{model}/"), text)


def test_seeding_twice_adds_nothing():
    call_command("seed", products=50)
    call_command("seed", products=70)
    assert Product.objects.count() == 50


@pytest.mark.once
@pytest.mark.django_db(databases="__all__")
def test_the_migrations_match_the_models(capsys):
    call_command("makemigrations", "shop", dry_run=True)
    assert "No changes detected" in capsys.readouterr().out
