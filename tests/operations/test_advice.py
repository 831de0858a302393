"""Advice from real queries: measured by the profiler, carried through Redis, and printed by the command."""

import inspect
from collections import Counter

import pytest
from django.contrib.sessions.models import Session
from django.db.models import Value
from django.db.models.functions import Now
from django.template import Context, Engine
from pytest_django.asserts import assertContains, assertNotContains

from cacheguard.profiling import profiler as profiling
from cacheguard.profiling import samples
from cacheguard.profiling.samples import Select
from shop.models import Category, Offer, Order, Product
from tests.app.models import Item
from tests.helpers import PATIENT, keep_in_memory, queries, runtime
from tools.servers import wait_until

once = pytest.mark.once

ADVICE = "/admin/cacheguard/dashboard/advice/"


@pytest.fixture
def advise(cacheguard):
    def run():
        profiling.profiler().report()
        return cacheguard("advise", "--json", "--limit=100").json

    return run


@pytest.fixture
def lamp(serving):
    category = Category.objects.create(name="Lighting", slug="lighting")
    return Product.objects.create(pk=7, category=category, name="Lamp", slug="lamp", price=1, stock=500)


def here():
    return f"tests/operations/test_advice.py:{inspect.currentframe().f_back.f_lineno}"


def only(entries, **wanted):
    (found,) = (entry for entry in entries if wanted.items() <= entry.items())
    return found


def settle():
    """Let the profiler look at its samples before the next write, as it does in the time between requests."""
    profiling.profiler().report()


def test_each_costly_query_has_its_count_its_caller_and_its_fix(advise):
    for number in range(1, 21):
        line = list(Order.objects.filter(pk__in=range(number))[number : number + 5]) or here()
        list(Item.objects.filter(name="s3cret"))
    list(Offer.objects.filter(ends_at__gt=Now()))
    Session.objects.exists()
    found = advise()["queries"]
    assert "cached_db" in only(found, model="sessions.Session")["fix"]
    orders = only(found, model="shop.Order")
    assert (orders["calls"], orders["callers"], orders["seconds"] > 0) == (20, [line], True)
    assert "Guard shop.Order" in orders["fix"]
    assert "Turn on `queries` for app.Item" in only(found, model="app.Item")["fix"]
    assert "Now() is not deterministic" in only(found, model="shop.Offer")["fix"]
    assert found == sorted(found, key=lambda each: -each["seconds"])


@once
def test_a_listing_that_is_too_long_is_told_of_its_limit_after_the_first_read_too(advise, lamp, settings):
    Category.objects.create(name="Chairs", slug="chairs")
    settings.CACHEGUARD = {**settings.CACHEGUARD, "MAX_ROWS": 1}
    for _ in range(3):
        list(Category.objects.all())
    found = [each for each in advise()["queries"] if each["model"] == "shop.Category"]
    fixes = {each["reason"]: each["fix"] for each in found}
    assert "`max_rows`" in fixes["uncacheable value"]


def test_no_value_reaches_redis_the_command_or_the_dashboard(advise, cacheguard, staff, redis_server):
    list(Order.objects.annotate(note=Value("s3cret")).extra(where=["'s3cret''s' <> 'x' AND id <> 987654"]))
    assert "<> ?" in only(advise()["queries"], model="shop.Order")["sql"]
    redis = redis_server.client()
    stored = "".join(str(redis.hgetall(key)) for key in redis.scan_iter("*:profile:*"))
    page = staff("view_dashboard").get(ADVICE)
    assertContains(page, "Guard shop.Order")
    for text in (stored, page.text, cacheguard("advise")):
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
def test_a_query_that_a_template_runs_is_traced_to_its_line(advise):
    engine = Engine(
        loaders=[("django.template.loaders.locmem.Loader", {"page.html": "\n{{ orders.count }}"})]
    )
    engine.get_template("page.html").render(Context({"orders": Order.objects.all()}))
    assert only(advise()["queries"], model="shop.Order")["callers"] == ["page.html:2"]


def test_a_model_that_is_only_written_stands_out_beside_one_that_is_read(advise, lamp):
    for _ in range(50):
        Category.objects.get(pk=lamp.category_id)
    for pk in range(1, 6):
        Item.objects.create(pk=pk)
    wait_until(lambda: only(advise()["models"], model="shop.Category")["saved_queries"] == 49, "the counts")
    models = advise()["models"]
    item = only(models, model="app.Item")
    assert (item["commits"], item["saved_seconds"], item["costs_more"]) == (5, 0, True)
    assert only(models, model="shop.Category")["saved_seconds"] > 0


def test_the_write_that_drops_results_is_named_with_its_caller(advise, lamp):
    for price in range(2, 6):
        Product.objects.filter(price__gt=3).count()
        settle()
        line = Product.objects.filter(pk=7).update(price=price) and here()
        Product.objects.filter(pk=7).update(stock=price)
    (write,) = advise()["writes"]
    assert (write["write"], write["results"], write["callers"]) == (
        "Updates of shop_product.price",
        3,
        [line],
    )


def test_the_forecast_counts_the_hits_that_serving_then_gives(advise, lamp, settings, redis_server):
    def traffic():
        with queries() as seen:
            for turn in range(12):
                Product.objects.filter(price__gt=3).count()
                Category.objects.get(pk=lamp.category_id)
                list(Offer.objects.filter(ends_at__gt=Now()))
                settle()
                if turn % 4 == 0:
                    Product.objects.filter(pk=7).update(price=Product.objects.count() + turn + 1)
        return sum(sql.startswith("SELECT") and "FOR UPDATE" not in sql for sql in seen)

    settings.CACHEGUARD = PATIENT | {"SERVE": False}
    redis_server.client().flushall()
    unserved, found = traffic(), advise()
    assert only(found["queries"], model="shop.Category")["forecast"] == 11 / 12
    assert "Now() is not deterministic" in only(found["queries"], model="shop.Offer")["fix"]
    assert only(found["models"], model="shop.Category")["is_forecast"]
    settings.CACHEGUARD = PATIENT
    assert found["forecast_queries"] == unserved - traffic() == 8 + 11 + 2


@once
def test_a_fault_in_the_forecast_fails_no_query(serving, caplog):
    profiling.note_select("app.Item", "SELECT", (), 0, "not serving", footprint=lambda: 1 / 0)
    assert "left out of the forecast: ZeroDivisionError" in caplog.text


@once
def test_a_busy_shape_is_counted_exactly_and_sampled_rarely(advise, monkeypatch):
    sampled = []
    monkeypatch.setattr(profiling, "REPORT_EVERY", 600)
    monkeypatch.setattr(profiling, "caller", lambda: sampled.append(1) or "")
    for pk in range(1000):
        Order.objects.filter(pk=pk).exists()
    assert only(advise()["queries"], model="shop.Order")["calls"] == 1000
    assert len(sampled) < 40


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
    known = Select("app.Item", "SELECT c0_0", "uncached", "")
    samples.store(runtime(), {known: Counter(calls=2)})
    assert samples.load(runtime(), since=3000)[known]["calls"] == 3


@once
def test_the_advice_needs_the_permission_and_opens_without_redis(staff, stop_redis, cacheguard):
    nobody, viewer = staff(), staff("view_dashboard")
    assert nobody.get(ADVICE).status_code == 403
    assertNotContains(viewer.get(ADVICE), "Redis is away")
    stop_redis()
    assertContains(viewer.get(ADVICE), "Redis is away")
    assert cacheguard("advise").status == 2
