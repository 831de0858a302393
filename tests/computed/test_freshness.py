"""Output is reused only while running the code would give the same."""

import pickle
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from decimal import Decimal
from unittest import mock

import pytest
from django.contrib.auth.models import User
from django.core.cache import cache, caches
from django.db import DatabaseError, connection, transaction
from django.db.models import F
from django.http import HttpResponse, StreamingHttpResponse
from django.template.response import TemplateResponse
from django.test import Client
from django.utils import timezone
from django.views.decorators.cache import never_cache
from django_redis import get_redis_connection
from django_redis.serializers.pickle import PickleSerializer

from cacheguard import computed
from cacheguard.backend import cached
from cacheguard.computed import blocks
from shop.models import Category, Offer, Product
from tests.app.models import Book, Item, Sale, Ticket
from tests.computed.support import later, never_reused, outcome, page, reused, serve, template, warm
from tests.helpers import PATIENT, no_queries, queries, redis_trips
from tools.servers import wait_until


@pytest.fixture
def book():
    return Book.objects.create(title="old")


def titles(*_):
    return " ".join(Book.objects.order_by("pk").values_list("title", flat=True))


def rename(title):
    Book.objects.update(title=title)


def test_a_warm_page_asks_neither_server(book, long_lease):
    serve(titles)
    fetch = page()
    warm(fetch)
    with no_queries(), redis_trips() as trips:
        assert reused(fetch) == "old"
    assert trips == []


def test_a_write_shows_on_the_next_request_and_its_read_is_named(book):
    serve(titles)
    warm(page())
    reused(page())
    rename("new")
    text, block = outcome(page())
    assert (text, block.reason) == ("new", "a read changed: app.Book")
    assert block.caller.startswith("tests/computed/test_freshness.py:")


def test_a_write_that_leaves_the_answers_alone_keeps_the_page(book):
    serve(titles)
    warm(page())
    rename("new")
    rename("old")
    assert reused(page()) == "old"


def rename_in_child(title):
    rename(title)


def test_a_write_by_another_process_shows_at_once(book, spawn):
    serve(titles)
    child = spawn()
    for title in ("one", "two"):
        warm(page())
        reused(page())
        child.call(rename_in_child, title)
        assert page()() == title


def test_a_write_that_commits_between_the_last_read_and_the_store_is_not_missed(book):
    is_read, is_written, runs = threading.Event(), threading.Event(), []

    def write():
        is_read.wait(30)
        rename("new")
        connection.close()
        is_written.set()

    @serve
    def view(request):
        runs.append(text := titles())
        if len(runs) == 2:  # the run that is kept
            is_read.set()
            is_written.wait(30)
        return text

    with ThreadPoolExecutor() as pool:
        pool.submit(write)
        assert [page()(), page()()] == ["old", "old"]
    assert outcome(page())[1].reason == "a read changed: app.Book"
    assert runs[-1] == "new"


def test_a_block_depends_on_what_a_warm_block_inside_it_read(book):
    inner = computed(titles)
    fragment = template("{% computed %}{{ inner }}{% endcomputed %}")
    serve(lambda request: fragment.render({"inner": inner}))
    warm(inner)
    warm(page(path="/warms-the-fragment/"))
    assert warm(page()) == "old"
    rename("new")
    assert page()() == "new"


def test_a_template_response_is_traced_while_it_renders(book):
    listing = template("{% for book in books %}{{ book.title }}{% endfor %}")
    serve(lambda request: TemplateResponse(request, listing, {"books": Book.objects.all()}))
    assert warm(page()) == "old"
    rename("new")
    assert page()() == "new"


def test_a_table_that_is_not_guarded_is_read_again_for_each_hit():
    sale = Sale.objects.create(item=Item.objects.create())
    serve(lambda request: Sale.objects.get().quantity)
    warm(page())
    with queries() as seen:
        assert reused(page()) == "1"
    assert len(seen) == 1
    sale.quantity = 2
    sale.save()
    assert page()() == "2"


def test_a_long_result_reaches_its_reader_whole_and_is_not_kept():
    item = Item.objects.create()
    Sale.objects.bulk_create(Sale(item=item) for _ in range(1200))
    serve(lambda request: len(Sale.objects.all()))
    assert never_reused(page()).reason == "too many reads: app_sale"
    assert page()() == "1200"


def test_atomic_requests_are_reused(book, monkeypatch):
    monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", True)

    @serve
    def view(request):
        with transaction.atomic():
            return titles()

    warm(page())
    rename("new")
    assert [page()(), warm(page())] == ["new", "new"]


def test_a_page_that_opens_its_own_connection_is_reused(book):
    serve(lambda request: (titles(), Sale.objects.count()))
    warm(lambda: connection.close() or page()())


def test_a_transaction_sees_its_own_write_and_shows_it_to_nobody(book):
    function = computed(titles)
    warm(function)
    reused(function)
    with transaction.atomic():
        rename("uncommitted")
        assert [function() for _ in range(4)] == ["uncommitted"] * 4
        transaction.set_rollback(True)
    assert function() == "old"


def in_20_seconds():
    return timezone.now() + timedelta(seconds=20)


@pytest.fixture
def offer():
    category = Category.objects.create(name="c", slug="c")
    product = Product.objects.create(category=category, name="p", slug="p", price=Decimal(1))
    return Offer.objects.create(product=product, percent_off=5, ends_at=in_20_seconds())


@pytest.mark.parametrize(
    "has_ended",
    [
        lambda: Offer.objects.filter(ends_at__lte=timezone.now()).exists(),
        lambda: Offer.objects.filter(ends_at__lte=timezone.now()).uncached().exists(),
        lambda: Offer.objects.get().ends_at <= timezone.now(),
        lambda: User.objects.get().date_joined <= timezone.now(),
    ],
    ids=["served filter", "unserved filter", "served row", "unserved row"],
)
def test_a_date_that_passes_with_no_write_ends_the_page(offer, has_ended):
    User.objects.create(date_joined=in_20_seconds())
    serve(lambda request: has_ended())
    assert [warm(page()), reused(page())] == ["False"] * 2
    with later(21):
        assert page()() == "True"


def test_a_date_that_is_brought_forward_ends_the_page_sooner(offer):
    serve(lambda request: Offer.objects.filter(ends_at__lte=timezone.now()).exists())
    warm(page())
    Offer.objects.update(ends_at=F("ends_at") - timedelta(seconds=10))
    assert page()() == "False"
    with later(11):
        assert page()() == "True"


@pytest.mark.once
def test_midnight_ends_every_page():
    serve(lambda request: timezone.now().date())
    today = warm(page())
    with later(86400):
        assert page()() != today


@pytest.mark.once
def test_what_no_trace_sees_is_at_most_one_timeout_old(settings):
    unseen = ["old"]
    inner = computed(timeout=0.5)(lambda: unseen[0])
    serve(lambda request: inner())
    assert warm(page()) == "old"
    unseen[0] = "new"
    wait_until(lambda: page()() == "new", "the inner block's timeout")


READS = {
    "get": lambda cache: cache.get("banner", "none"),
    "get_many": lambda cache: cache.get_many(["banner", "other"]),
    "has_key": lambda cache: "banner" in cache,
    "version": lambda cache: cache.get("banner", None, 1),
    "get_or_set": lambda cache: cache.get_or_set("banner", "none"),
}


@pytest.mark.once
@pytest.mark.parametrize("alias", ["default", "memory"])
@pytest.mark.parametrize("read", READS)
def test_a_setting_that_changes_through_the_cache_api_shows_at_once(read, alias, settings):
    memory = {"BACKEND": "django.core.cache.backends.locmem.LocMemCache", "LOCATION": uuid.uuid4().hex}
    settings.CACHES = {**settings.CACHES, "memory": memory}
    serve(lambda request: READS[read](caches[alias]))
    before = warm(page())
    caches[alias].set("banner", ["sale"])
    assert page()() == warm(page()) == str(READS[read](caches[alias])) != before


@pytest.mark.once
def test_a_value_in_the_cache_is_not_decoded_while_its_bytes_are_the_same():
    cache.set("banner", ["sale"])
    serve(lambda request: cache.get("banner"))
    warm(page())
    with mock.patch("pickle.loads", side_effect=AssertionError):
        assert reused(page()) == "['sale']"
    get_redis_connection().set(cache.make_key("banner"), pickle.dumps(["sale"], protocol=2))
    assert reused(page()) == "['sale']"
    cache.delete("banner")
    assert [page()(), page()()] == ["None"] * 2


class Shouting(PickleSerializer):
    is_loud = False

    def loads(self, value):
        return super().loads(value) + "!" * self.is_loud


@pytest.mark.once
def test_a_projects_own_serializer_reads_the_bytes_for_every_hit(settings, monkeypatch):
    options = {"OPTIONS": {"SERIALIZER": f"{__name__}.Shouting"}}
    settings.CACHES = {**settings.CACHES, "own": settings.CACHES["default"] | options}
    caches["own"].set("banner", "sale")
    serve(lambda request: caches["own"].get("banner"))
    assert warm(page()) == "sale"
    monkeypatch.setattr(Shouting, "is_loud", True)
    assert page()() == "sale!"


def test_a_recursive_query_is_run_again_for_a_hit(book):
    @serve
    def view(request):
        with connection.cursor() as cursor:
            cursor.execute("WITH RECURSIVE tree (name) AS (SELECT title FROM app_book) SELECT name FROM tree")
            return cursor.fetchone()[0]

    assert warm(page()) == "old"
    rename("new")
    assert page()() == "new"


@pytest.mark.once
def test_a_cached_function_is_a_read_of_the_cache():
    source = ["old"]
    function = cached(name="banner")(lambda: source[0])
    serve(lambda request: function())
    assert warm(page()) == "old"
    source[0] = "new"
    function.invalidate()
    assert page()() == "new"


def test_a_get_that_counts_a_view_counts_every_one(book):
    serve(lambda request: Book.objects.update(stock=F("stock") + 1))
    block = never_reused(page())
    assert (block.reason, block.caller.partition(":")[0]) == (
        "write: app_book",
        "tests/computed/test_freshness.py",
    )
    assert Book.objects.get().stock == 5


def in_a_thread():
    thread = threading.Thread(target=int)
    thread.start()
    thread.join()


def failing_sql():
    with pytest.raises(DatabaseError), connection.cursor() as cursor:
        cursor.execute("SELECT * FROM nowhere")


def with_cookie():
    response = HttpResponse()
    response.set_cookie("seen", "1")
    return response


pool = ThreadPoolExecutor(1)
REFUSED = {
    "cache call that can't be repeated: set()": lambda: cache.set("a", 1),
    "cache call that can't be repeated: Redis": lambda: bool(get_redis_connection().incr("views")),
    "another thread": in_a_thread,
    "another thread ": lambda: pool.submit(int).result(),
    "a read failed": failing_sql,
    "SQL that can't be repeated": lambda: connection.cursor().execute("SELECT sign(1)") and None,
    "sets a cookie: seen": with_cookie,
    "streams": lambda: StreamingHttpResponse(iter("ab")),
    "status: 404": lambda: HttpResponse(status=404),
}


@pytest.mark.once
@pytest.mark.parametrize("reason", REFUSED)
def test_a_page_says_why_it_is_not_kept(reason, transactional_db):
    serve(lambda request: REFUSED[reason]())
    assert never_reused(lambda: Client().get("/")).reason == reason.strip()


@pytest.mark.once
def test_no_store_is_obeyed():
    serve(never_cache(lambda request: HttpResponse()))
    assert never_reused(page()).reason == "no-store"


@pytest.mark.databases("postgresql", "mariadb")
def test_a_block_that_takes_a_lock_is_not_kept(book):
    assert (
        never_reused(computed(transaction.atomic(lambda: Book.objects.select_for_update().get().pk))).reason
        == "lock: app_book"
    )


def test_a_write_inside_a_fragment_keeps_the_page_from_being_kept_too(book):
    fragment = template("{% computed %}{{ count }}{% endcomputed %}")
    serve(lambda request: fragment.render({"count": lambda: Book.objects.update(stock=1)}))
    assert never_reused(page()).reason == "write: app_book"


@pytest.mark.once
def test_output_that_differs_between_runs_is_never_reused():
    serve(lambda request: uuid.uuid4())
    assert never_reused(page()).reason == "output differs between runs"


def test_a_url_that_fails_its_proof_leaves_the_views_others_in_use():
    serve(lambda request: uuid.uuid4() if request.path == "/new/" else "old")
    with later(-timezone.now().second):
        warm(page(path="/old/"))
        assert never_reused(page(path="/new/")).reason == "output differs between runs"
        assert reused(page(path="/old/")) == warm(page(path="/other/")) == "old"


@pytest.mark.parametrize("is_served", [True, False])
def test_a_filter_by_the_requests_own_uuid_does_not_keep_a_page_from_reuse(book, is_served):
    books = Book.objects.all() if is_served else Book.objects.uncached()
    serve(lambda request: (titles(), list(books.filter(title=str(uuid.uuid4())))))
    before = warm(page())
    rename("new")
    assert page()() == before.replace("old", "new") != before


def test_a_filter_by_a_uuid_column_may_have_the_requests_own_too():
    serve(lambda request: Ticket.objects.filter(pk=uuid.uuid4()).exists())
    assert warm(page()) == "False"


@pytest.mark.parametrize("is_served", [True, False])
def test_a_row_that_is_picked_by_a_random_uuid_is_picked_each_time(book, is_served):
    books = Book.objects.all() if is_served else Book.objects.uncached()
    rename("0")  # before every UUID
    serve(lambda request: books.filter(title__gte=str(uuid.uuid4())).first() or books.first())
    assert never_reused(page()).reason == "reads differ between runs"


@pytest.mark.parametrize("draw", [uuid.uuid1, time.time_ns])
def test_a_filter_by_any_other_new_value_may_follow_the_clock(draw):
    serve(lambda request: list(Book.objects.filter(title=str(draw()))))
    assert never_reused(page()).reason == "reads differ between runs"


@pytest.mark.once
def test_headers_that_count_down_do_not_turn_a_page_off():
    left = iter(range(60, 0, -1))
    serve(lambda request: HttpResponse(headers={"Cache-Control": f"max-age={next(left)}"}))
    assert warm(lambda: Client().get("/"))["Cache-Control"] == "max-age=59"


def test_a_proof_covers_other_values_but_not_other_reads(book):
    serve(lambda request: (Sale.objects.count(), uuid.uuid4()) if titles() == "random" else titles())
    warm(page())
    rename("new")
    assert [page()(), reused(page())] == ["new", "new"]
    rename("random")
    never_reused(page())


def test_a_proof_covers_a_list_of_any_length(book):
    serve(lambda request: Book.objects.filter(stock__in=request.headers["X-Stock"].split()).count())
    warm(page(headers={"X-Stock": "1"}))
    longer = page(headers={"X-Stock": "0 1 2"})
    assert [longer(), reused(longer)] == ["1", "1"]


def test_a_proof_of_a_read_covers_the_views_other_proven_urls(book):
    serve(lambda request: titles() if request.headers["X-Show"] == "yes" else "")
    warm(page(path="/a/", headers={"X-Show": "yes"}))
    warm(page(path="/b/", headers={"X-Show": "no"}))
    proven, new = (page(path=path, headers={"X-Show": "yes"}) for path in ("/b/", "/c/"))
    assert [proven(), reused(proven)] == ["old", "old"]
    assert [outcome(new)[1].reason for _ in range(2)] == ["first run", "second run"]


@pytest.mark.once
def test_a_sample_of_hits_runs_and_a_difference_turns_the_block_off(monkeypatch):
    monkeypatch.setattr(blocks, "FEWEST_HITS", 3)
    monkeypatch.setattr(blocks, "MOST_HITS", 3)
    unseen = ["old"]
    serve(lambda request: unseen[0])
    with later(-timezone.now().second):
        warm(page(path="/a/"))
        warm(page(path="/b/"))
        unseen[0] = "new"
        assert page(path="/a/")() == "new"
        assert never_reused(page(path="/b/")).reason == "output differs between runs"


def test_pages_stay_right_while_redis_is_away(book, redis_server, settings):
    settings.CACHEGUARD = {**PATIENT, "TIMEOUT": 0.1}
    serve(titles)
    warm(page())
    redis_server.freeze()
    try:
        for title in ("one", "two"):
            rename(title)
            assert [page()() for _ in range(4)] == [title] * 4
    finally:
        redis_server.thaw()
