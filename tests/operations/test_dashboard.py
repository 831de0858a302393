import re
from html import unescape
from time import time

import pytest
from django.contrib import admin
from django.core.management import call_command
from django.db import connection
from django.test import Client
from pytest_django.asserts import assertContains, assertNotContains

from cacheguard.operations import fleet
from cacheguard.operations.dashboard import admin_actions, charts, overview
from cacheguard.orm import maintenance
from shop.admin import ProductAdmin
from shop.models import Category, Product
from tests.app.models import Book, Tag, Ticket
from tests.helpers import cached, runtime, tier_of
from tests.operations.unseen import behind_djangos_back, from_outside
from tools.servers import wait_until

once = pytest.mark.once

PAGE = "/admin/cacheguard/dashboard/"
LIVE, ACT, PRODUCTS = f"{PAGE}live/", f"{PAGE}act/", "/admin/shop/product/"


@pytest.fixture
def lamp(serving):
    category = Category.objects.create(name="Lighting", slug="lighting")
    return Product.objects.create(pk=7, category=category, name="S3cret", slug="s3cret", price=1, stock=3)


def read_lamp():
    return Product.objects.get(pk=7)


def said(response):
    return " ".join(str(message) for message in response.context["messages"])


def run_action(client, action, **extra):
    return client.post(
        PRODUCTS, {"action": f"cacheguard_{action}", "_selected_action": 7, **extra}, follow=True
    )


@once
def test_viewing_and_acting_are_separate_permissions(staff, lamp):
    nobody, viewer, operator = staff(), staff("view_dashboard"), staff("operate_cache")
    warm = {"action": "warm", "model": "shop.Product"}
    for url in (PAGE, LIVE):
        assert [c.get(url).status_code for c in (Client(), nobody, operator, viewer)] == [302, 403, 403, 200]
    assertContains(viewer.get("/admin/"), PAGE)
    assertNotContains(nobody.get("/admin/"), PAGE)
    assertNotContains(viewer.get(PAGE), 'name="action"')
    assert [c.post(ACT, warm).status_code for c in (nobody, viewer)] == [403, 403]
    assert tier_of(read_lamp) == "database"
    assert operator.post(ACT, warm).status_code == 302


@once
def test_an_action_needs_a_post_with_its_csrf_token(staff):
    client = staff("operate_cache")
    assert client.get(f"{ACT}?action=invalidate&model=shop.Product").status_code == 405
    client.handler.enforce_csrf_checks = True
    assert client.post(ACT, {"action": "invalidate", "model": "shop.Product"}).status_code == 403


@once
@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"action": "delete", "model": "shop.Product"}, "There is no action 'delete'."),
        ({"action": "warm", "model": "auth.User"}, "auth.User is not guarded."),
        ({"action": "invalidate", "model": "shop.Product", "pk": "<b>"}, "'<b>' is not a primary key"),
        ({"action": "invalidate", "model": "shop.Product", "pk": ""}, "'' is not a primary key"),
    ],
)
def test_a_wrong_action_is_explained(staff, fields, message):
    response = staff("view_dashboard", "operate_cache").post(ACT, fields, follow=True)
    assert message in said(response)
    assertNotContains(response, "<b>")


def test_counts_are_summed_and_charted_for_the_chosen_period(staff, redis_server, monkeypatch):
    redis_server.client().flushall()  # of the last test's final counts
    now = int(time()) // 10 * 10
    monkeypatch.setattr(fleet, "time", lambda: now)  # or a new minute would shift the bars
    reported = {
        now - 3000: {"outside": 6},
        now - 4000: {"memory": 5000},
        now - 1800: {"memory": 600, "redis": 300, "miss": 40, "shared": 10, "sentinel": 7, "fill_wait": 2},
        now - 60: {"bypass:write lock": 50, "lease_wait": 1, "invalidated:row": 4, "invalidated:table": 1},
    }
    for start, counts in reported.items():
        key = runtime().link.key(f"{runtime().fleet}:counts:{start}")
        redis_server.client().hset(key, mapping={f"shop.Product {e}": count for e, count in counts.items()})
    client = staff("view_dashboard")
    response = client.get(PAGE)
    (model,) = response.context["busy"]
    assert {title: count for title, count, _ in model.measures} == {
        "Saved": 910,
        "Misses": 40,
        "Sentinel hits": 7,
        "Bypasses": 50,
        "Lock waits": 3,
        "Invalidations": 5,
        "From outside": 6,
    }
    assertContains(response, "<strong>90%</strong> hits in 1,000 reads")
    assert re.search(r"Hits from memory</dt>\s*<dd>66.6%", response.text)
    assertContains(response, "write lock <strong>50</strong>")
    assert 48 < float(re.search(r'class="cg-memory" d="M([\d.]+)', response.text)[1]) < 51
    assertContains(client.get(f"{LIVE}?minutes=5"), "<strong>0%</strong> hits in 50 reads")


@once
def test_only_the_busiest_models_are_charted_and_the_others_are_listed(staff, redis_server):
    key = runtime().link.key(f"{runtime().fleet}:counts:{int(time()) // 10 * 10}")
    counts = {f"big.Model{number} memory": 1000 + number for number in range(overview.MAX_CHARTED_MODELS + 1)}
    redis_server.client().hset(key, mapping=counts)
    response = staff("view_dashboard").get(LIVE)
    assertContains(response, "cg-model", count=overview.MAX_CHARTED_MODELS)
    assert re.search(r"big.Model0\s*</td>\s*<td[^>]*>100% of 1,000<", response.text)


@once
def test_bars_are_stacked_to_scale():
    assert charts.bars({"a": [0, 5], "b": [0, 2.5]}) == (
        8,
        {"a": "M55.00 100.00v-62.50h40.00v62.50z", "b": "M55.00 37.50v-31.25h40.00v31.25z"},
    )


def test_a_hot_row_is_linked_only_for_those_who_may_open_it(staff, lamp, monkeypatch):
    viewer, clerk, link = (
        staff("view_dashboard"),
        staff("view_dashboard", "view_product"),
        f"{PRODUCTS}7/change/",
    )
    wait_until(lambda: [read_lamp() for _ in range(300)] and "cg-hot" in clerk.get(LIVE).text, "a hot row")
    assertContains(clerk.get(LIVE), f'<a href="{link}">shop.Product 7</a>')
    assertContains(viewer.get(LIVE), "shop.Product 7")
    assertNotContains(viewer.get(LIVE), link)
    assert "s3cret" not in clerk.get(PAGE).text.lower()
    monkeypatch.setattr(ProductAdmin, "get_queryset", lambda self, request: Product.objects.exclude(pk=7))
    assertNotContains(clerk.get(LIVE), link)


@once
def test_a_rows_name_stays_text_and_its_buttons_find_it(staff):
    name = '"><script>&pk=1 #?'
    Tag.objects.create(name=name)
    Tag.objects.pin()
    client = staff("view_dashboard", "operate_cache", "view_tag")
    response = client.get(LIVE)
    assertNotContains(response, "<script>")
    assert f"app.Tag {name}" in unescape(response.text)
    button = re.search(r'formaction="([^"]*)" name="action" value="unpin"', response.text)[1]
    assert (
        said(client.post(unescape(button), {"action": "unpin"}, follow=True)) == "Unpinned 1 row of app.Tag."
    )


@once
def test_looking_at_the_figures_does_not_change_them(staff, lamp):
    Product.objects.pin()
    client = staff("view_dashboard", "view_product")
    before = dict(runtime().stats.counts)
    assertContains(client.get(PAGE), f"{PRODUCTS}7/change/")
    assert runtime().stats.counts == before


def test_the_dashboard_opens_without_redis(staff, lamp, stop_redis):
    client = staff("view_dashboard", "operate_cache")
    read_lamp()  # which replays the records so far
    stop_redis()
    lamp.stock = 2
    lamp.save()
    for text in ["Redis is away", "Open", "backlog: 1 write"]:
        assertContains(client.get(PAGE), text)
    assert "redis away" in said(client.post(ACT, {"action": "warm", "model": "shop.Product"}, follow=True))


@once
def test_the_dashboard_opens_when_a_listed_rows_table_cannot_be_read(staff, lamp):
    Product.objects.pin()
    client = staff("view_dashboard", "view_product")
    from_outside("ALTER TABLE shop_product RENAME TO elsewhere")
    try:
        assertContains(client.get(PAGE), "shop.Product 7")
    finally:
        from_outside("ALTER TABLE elsewhere RENAME TO shop_product")


@once
def test_a_table_that_is_only_tracked_raises_no_alarm(staff):
    Book.objects.create().tags.add(Tag.objects.create(name="a"))
    client = staff("view_dashboard")
    wait_until(lambda: "app.Book_tags" in client.get(LIVE).text, "the invalidation's count")
    assertNotContains(client.get(LIVE), "not served")


@once
def test_the_dashboard_says_why_nothing_is_served(staff, settings):
    client = staff("view_dashboard")
    settings.CACHEGUARD = {"SERVE": False}
    assertContains(client.get(PAGE), "not served: not serving")
    settings.CACHES = {"default": {"BACKEND": "django.core.cache.backends.locmem.LocMemCache"}}
    assertContains(client.get(PAGE), "is not cacheguard.backend.GuardedCache")


@once
def test_actions_are_offered_on_guarded_models_to_operators_only(staff, lamp):
    lamp.sell()
    operator, clerk = staff("operate_cache", "view_product", "view_order"), staff("view_product")
    assertContains(operator.get(PRODUCTS), "Cache: warm selected products")
    assertNotContains(operator.get("/admin/shop/order/"), "cacheguard_warm")
    assertNotContains(clerk.get(PRODUCTS), "cacheguard_warm")
    run_action(clerk, "pin")
    assert not runtime().pins.all()


@pytest.mark.parametrize("atomic_requests", [False, True])
def test_the_admins_actions_warm_pin_and_invalidate(staff, lamp, monkeypatch, atomic_requests):
    monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", atomic_requests)
    client = staff("operate_cache", "view_product")
    assert said(run_action(client, "warm")) == "Warmed 1 row of shop.Product."
    behind_djangos_back("UPDATE shop_product SET stock = 9")
    assert cached(read_lamp).stock == 3
    run_action(client, "invalidate")
    assert read_lamp().stock == 9
    run_action(client, "pin")
    assert [pin.pk for pin in runtime().pins.all()] == ["7"]
    run_action(client, "unpin")
    assert not runtime().pins.all()


@once
def test_the_admin_warms_any_number_of_rows_until_its_time_is_up(staff, lamp, monkeypatch):
    rows = maintenance.BATCH + 1
    Product.objects.bulk_create(
        Product(pk=pk, category=lamp.category, slug=pk, price=1) for pk in range(8, 7 + rows)
    )
    client, warm = staff("view_dashboard", "operate_cache"), {"action": "warm", "model": "shop.Product"}
    assert said(client.post(ACT, warm, follow=True)) == f"Warmed {rows} rows of shop.Product."
    monkeypatch.setattr(admin_actions, "MAX_WARMING_SECONDS", 0)
    assert said(client.post(ACT, warm, follow=True)) == (
        f"Warming ran out of time after {maintenance.BATCH} rows. "
        "To warm them all, run: manage.py cacheguard warm shop.Product"
    )


@pytest.mark.parametrize("action", ["warm", "pin"])
def test_a_warmed_or_pinned_row_is_a_hit_by_its_unique_key(staff, lamp, action):
    run_action(staff("operate_cache", "view_product"), action)
    assert cached(lambda: Product.objects.get(slug="s3cret")) == lamp


@once
@pytest.mark.parametrize("action", ["warm", "pin", "unpin"])
def test_a_key_that_names_no_row_is_an_error_and_the_form_keeps_its_model(staff, action):
    fields = {"action": action, "model": "shop.Product", "pk": 404}
    response = staff("view_dashboard", "operate_cache").post(ACT, fields, follow=True)
    (message,) = response.context["messages"]
    assert (message.level_tag, str(message).startswith("shop.Product has no ")) == ("error", True)
    assertContains(response, "<option selected>shop.Product</option>")


@once
def test_pins_that_are_left_out_are_counted(staff):
    Book.objects.bulk_create(Book() for _ in range(overview.MAX_READ_ROWS + overview.MAX_PINNED_ROWS + 3))
    Book.objects.pin()
    assertContains(staff("view_dashboard").get(LIVE), "3 more pinned rows are listed by")


@once
@pytest.mark.parametrize("model", [Tag, Ticket])
def test_a_key_that_may_be_a_secret_is_shown_only_to_those_who_may_view_its_model(staff, model):
    key = str(model.objects.create(**({"name": "t0ken"} if model is Tag else {})).pk)
    model.objects.pin()
    response = staff("view_dashboard", "operate_cache").get(PAGE)
    assert response.text.count("key hidden") == 2  # among the hot rows, and the largest values
    assert key[:8] not in response.text
    shown = staff("view_dashboard", f"view_{model._meta.model_name}").get(PAGE)
    assert shown.text.count(f"{model._meta.label} {key[:8]}") == 2


@once
def test_a_text_key_is_hidden_where_the_admin_hides_its_row(rf, staff, django_user_model):
    class OwnTags(admin.ModelAdmin):
        def get_queryset(self, request):
            return Tag.objects.filter(name="mine")

    site = admin.AdminSite()
    site.register(Tag, OwnTags)
    Tag.objects.bulk_create([Tag(name="mine"), Tag(name="theirs")])
    Tag.objects.pin()
    staff("view_tag")
    request = rf.get("/")
    request.user = django_user_model.objects.get()
    assert [shown.pk for _, shown in overview.overview(request, site, 5)["rows"]] == ["mine", ""]


@once
def test_rows_that_a_join_reads_are_charted_with_their_own_model(staff, lamp):
    client = staff("view_dashboard")
    for _ in range(20):
        Product.objects.select_related("category").get(pk=7)

    def category():
        cards = client.get(LIVE).context["busy"]
        return next((card.figures for card in cards if card.label == "shop.Category"), None)

    wait_until(lambda: (figures := category()) and figures.row_reads >= 19, "the rows' reads")
    assert category().reads == 0
    assertContains(client.get(LIVE), "Rows, joined ones too")


@once
@pytest.mark.django_db(databases="__all__")
def test_the_migration_matches_the_models_and_the_admin_passes_its_checks(capsys):
    call_command("makemigrations", "cacheguard", dry_run=True)
    assert "No changes detected" in capsys.readouterr().out
    assert admin.site.check(None) == []


@once
def test_warming_a_cached_row_fills_the_pointer_of_its_slug(lamp):
    read_lamp()
    maintenance.warm(Product.objects.all())
    assert cached(lambda: Product.objects.get(slug="s3cret")).pk == 7


@once
@pytest.mark.parametrize("lookup", [{"pk": 8}, {"slug": "none"}])
def test_every_hit_of_a_missing_row_is_counted(lamp, lookup):
    for _ in range(100):
        with pytest.raises(Product.DoesNotExist):
            Product.objects.get(**lookup)
    assert runtime().stats.counts["shop.Product", "sentinel"] == 99


@once
def test_invalidating_a_key_that_has_no_row_says_so(staff, lamp):
    client = staff("view_dashboard", "operate_cache")
    messages = [
        said(client.post(ACT, {"action": "invalidate", "model": "shop.Product", "pk": pk}, follow=True))
        for pk in (7, 8)
    ]
    assert ["has no row for 1 of the keys" in each for each in messages] == [False, True]
