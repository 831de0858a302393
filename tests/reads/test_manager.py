"""Which calls are served, and at what cost."""

import asyncio
from unittest import mock

import django
import pytest
from asgiref.sync import async_to_sync
from django.core.exceptions import SynchronousOnlyOperation
from django.db import router, transaction
from django.db.models import Q, QuerySet, Sum
from django.http import Http404
from django.shortcuts import get_object_or_404
from django.views.generic import DetailView

from cacheguard import explain
from tests.app.models import Book, Item, Shelf, Stocking, Tag, Ticket
from tests.helpers import cached, keep_in_memory, queries, redis_trips, runtime, slot_key, tier_of
from tests.reads.oracle import (
    assert_cached,
    assert_not_served,
    assert_right,
    assert_served,
    needs_recipes,
    nothing_built,
)
from tests.reads.zoo.models import Day

HOUR = 3600


@pytest.fixture
def item():
    return Item.objects.create(pk=7, slug="lamp", shelf=Shelf.objects.create(pk=1))


def detail_view():
    return DetailView(model=Item, kwargs={"pk": "7"}).get_object()


def in_bulk():
    return Item.objects.in_bulk([7])


SERVED = [
    lambda: Item.objects.get(pk=7),
    lambda: Item.objects.get(id=7),
    lambda: Item.objects.get(pk="7"),
    lambda: Item.objects.get(id__exact=7),
    lambda: Item.objects.get(Q(pk=7)),
    lambda: Item.objects.all().get(pk=7),
    lambda: Item.objects.using("default").get(pk=7),
    lambda: Item.objects.filter(pk=7).get(),
    lambda: Item.objects.filter(pk=7).first(),
    lambda: Item.objects.only("name").get(pk=7),
    lambda: Item.objects.defer("name").get(pk=7),
    in_bulk,
    lambda: get_object_or_404(Item, pk=7),
    detail_view,
]


def test_a_lookup_by_primary_key_is_served_however_it_is_spelled(item):
    for read in SERVED:
        assert_served(read)


@pytest.mark.once
@needs_recipes
def test_a_hit_compiles_no_sql(item, configure):
    configure(LOCAL=False)
    Book.objects.create(shelf_id=1)
    reads = [
        *SERVED,
        lambda: Item.objects.select_related("shelf").get(slug="lamp", active=True),
        lambda: list(Book.objects.filter(active=True).order_by("rank")[:5]),
        lambda: Book.objects.filter(active=True).count(),
    ]
    if django.VERSION >= (6, 1):
        reads.remove(in_bulk)  # which asks for the annotations, so its query is built
    for read in reads:
        read(), read()  # a call is remembered once it has come twice
        with nothing_built():
            read()


def test_everything_else_goes_to_the_database(item):
    for read in [
        lambda: Item.objects.uncached().get(pk=7),
        lambda: Item.objects.filter(pk=7).uncached().filter(active=True).get(),
        lambda: Item.objects.get(name="item"),
        lambda: Item.objects.get(~Q(pk=8)),
        lambda: Item.objects.get(Q(pk=7) | Q(stock=1)),
        lambda: Item.objects.values("name").get(pk=7),
        lambda: Item.objects.extra(select={"one": "1"}).get(pk=7),
        lambda: Item.objects.none().get(pk=7),
        Item.objects.count,
        lambda: list(Item.objects.all()),
        lambda: list(Item.objects.filter(pk=7).iterator()),
        lambda: Item.objects.get_or_create(pk=7),
        lambda: Item.objects.update_or_create(pk=7),
        transaction.atomic(lambda: Item.objects.select_for_update().get(pk=7)),
    ]:
        Item.objects.get(pk=7)
        assert_not_served(read)


def test_a_bad_key_raises_what_django_raises(item):
    keys = ["abc", "", " 7", "7.0", None, True, 7.0, 7.5, float("nan"), -1, 2**31, 2**63, 2**64]
    keys += [b"7", [7], (1, 2), (1, "x"), (1, None), {}, item, "a\0b", "\ud800", "x" * 300, "2024-02-30"]
    for model in (Item, Ticket, Tag, Day, Stocking):
        for key in keys:
            assert_right(lambda: model.objects.get(pk=key))
            assert_right(lambda: list(model.objects.filter(pk__in=[key])))
    assert_right(lambda: Item.objects.get(nothing=7))
    assert_right(lambda: Item.objects.get(pk=10**5000))
    assert_right(lambda: Book.objects.filter(stock__lt=10**5000).count())
    assert_right(lambda: list(Item.objects.filter(pk=8, name="a\0b")))


@pytest.mark.once
def test_an_error_does_not_show_why_the_cache_stood_aside(configure):
    configure(SERVE=False)
    assert_not_served(lambda: Item.objects.get(pk=8))
    assert_not_served(lambda: Item.objects.all().get(pk=8))


def test_a_missing_row_is_cached_until_it_is_created(redis_server):
    assert_cached(lambda: Item.objects.get(pk=7))
    assert b"<>" in redis_server.client().hvals(slot_key(Item, 7))
    with pytest.raises(Http404):
        cached(lambda: get_object_or_404(Item, pk=7))
    assert [Item.objects.get_or_create(pk=7)[1] for _ in range(2)] == [True, False]
    assert Item.objects.get(pk=7).pk == 7


@pytest.mark.once
@pytest.mark.parametrize(("exists", "least", "most"), [(True, 24 * HOUR, 28 * HOUR), (False, 60, 89)])
def test_expiry_is_random_and_slid_by_reads(redis_server, configure, exists, least, most):
    configure(LOCAL=False)
    redis, keys = redis_server.client(), range(1, 101)
    Item.objects.bulk_create(Item(pk=pk) for pk in keys if exists)
    Item.objects.in_bulk(keys)
    lives = [redis.ttl(slot_key(Item, pk)) for pk in keys]
    assert least - 10 <= min(lives) < max(lives) <= most
    assert max(lives) - min(lives) > (most - least) / 2

    redis.expire(slot_key(Item, 1), 30)
    cached(lambda: Item.objects.in_bulk([1]))
    assert least - 10 <= redis.ttl(slot_key(Item, 1)) <= most


@pytest.mark.once
def test_a_models_policy_overrides_the_projects(redis_server, configure, item):
    configure(EXPIRY=500, EXPIRY_JITTER=0, MODELS={"app.Item": {"expiry": 100}})
    assert Item.objects.get(pk=7).shelf
    assert 90 <= redis_server.client().ttl(slot_key(Item, 7)) <= 100
    assert 490 <= redis_server.client().ttl(slot_key(Shelf, 1)) <= 500


@pytest.mark.once
def test_the_kill_switch_beats_a_models_own_word(configure, item):
    configure(SERVE=False, MODELS={"app.Item": {"serve": True}})
    assert_not_served(lambda: Item.objects.get(pk=7))


def test_in_bulk_takes_one_round_trip_and_one_query_for_the_misses(configure):
    configure(LOCAL=False)
    Item.objects.bulk_create(Item(pk=pk) for pk in range(1, 41))
    Item.objects.in_bulk(range(1, 21))
    with queries() as seen:
        assert list(Item.objects.in_bulk(range(1, 46))) == list(range(1, 41))
    assert [statement.count("%s") for statement in seen] == [25]

    with mock.patch.object(runtime().slots, "read", wraps=runtime().slots.read) as read:
        assert len(cached(lambda: Item.objects.in_bulk(range(1, 46)))) == 40
    assert read.call_count == 1


def test_a_row_over_the_size_limit_is_served_but_not_cached(redis_server, caplog):
    Item.objects.create(pk=1, notes="x" * 1_000_000)
    Item.objects.create(pk=2, notes="x" * 1_100_000)
    assert_cached(lambda: Item.objects.get(pk=1))
    assert_not_served(lambda: Item.objects.get(pk=2))
    assert_not_served(lambda: Item.objects.in_bulk([1, 2]))
    assert redis_server.client().memory_usage(slot_key(Item, 2)) < 1000
    assert caplog.text.count("over 1048576 bytes") == 1

    Item.objects.filter(pk=2).update(notes="")
    assert_cached(lambda: Item.objects.get(pk=2))


@pytest.mark.parametrize(
    "read",
    [
        lambda: list(Book.objects.only("title").order_by("pk")),
        lambda: list(Book.objects.defer("extra").filter(pk__in=[1, 2, 3]).order_by("pk")),
    ],
)
def test_a_large_column_that_is_deferred_is_neither_selected_nor_stored(read):
    Book.objects.bulk_create(Book(pk=pk, extra={"text": "x" * 100_000}) for pk in (1, 2, 3))
    with queries() as selected, redis_trips() as sent:
        assert len(read()) == 3
    assert selected
    assert [sql for sql in selected if "extra" in sql] == []
    assert 0 < sum(map(len, sent)) < 100_000
    assert len(cached(read)) == 3


async def listed(rows):
    return [row.pk async for row in rows]


@pytest.mark.once
@pytest.mark.parametrize(
    ("read", "expected"),
    [
        (lambda rows: rows.acount(), 1),
        (lambda rows: rows.aexists(), True),
        (lambda rows: rows.aaggregate(total=Sum("stock")), {"total": 3}),
        (lambda rows: rows.values_list("stock").afirst(), (3,)),
        (lambda rows: rows.afirst(), Book(pk=1)),
        (lambda rows: rows.aget(), Book(pk=1)),
        (listed, [1]),
    ],
)
def test_an_async_read_is_served(serving, read, expected):
    Book.objects.create(pk=1, stock=3)

    async def of_a_filter():
        return await read(Book.objects.filter(stock=3))

    assert async_to_sync(of_a_filter)() == expected
    with queries() as selected:
        assert async_to_sync(of_a_filter)() == expected
    assert selected == []


def test_aget_sees_the_write_of_its_own_transaction(item):
    async def read():
        return await Item.objects.aget(pk=7)

    keep_in_memory(lambda: Item.objects.get(pk=7))
    with transaction.atomic():
        Item.objects.filter(pk=7).update(stock=5)
        assert async_to_sync(read)().stock == 5


@pytest.mark.once
def test_a_blocking_read_in_async_code_is_refused_cold_or_hot(item, monkeypatch, configure):
    async def read():
        return Item.objects.get(pk=7)

    monkeypatch.delenv("DJANGO_ALLOW_ASYNC_UNSAFE", raising=False)
    configure()
    with explain() as reads, pytest.raises(SynchronousOnlyOperation):
        asyncio.run(read())
    assert reads[0].reason == "async context"
    keep_in_memory(lambda: Item.objects.get(pk=7))
    with pytest.raises(SynchronousOnlyOperation):
        asyncio.run(read())


def test_the_first_read_in_a_broken_transaction_raises_what_django_raises():
    with transaction.atomic():
        with pytest.raises(Exception, match="nothing"), transaction.atomic(savepoint=False):
            list(Item.objects.raw("SELECT nothing"))
        assert_not_served(lambda: Item.objects.get(pk=7))


@pytest.mark.once
def test_a_router_that_forbids_writes_does_not_fail_a_read(item):
    forbidding = mock.Mock(spec=["db_for_write"], **{"db_for_write.side_effect": RuntimeError("read-only")})
    with mock.patch.object(router, "routers", [forbidding]):
        assert_not_served(lambda: Item.objects.get(pk=7))


@pytest.mark.once
def test_explain_names_the_tier_and_the_reason(item):
    with explain() as reads:
        Item.objects.get(pk=7)
        Item.objects.get(pk=7)
        Item.objects.get(name="item")
    assert list(map(str, reads)) == [
        "app.Item pk=7: database (miss)",
        "app.Item pk=7: memory",
        "app.Item query: database (not a key lookup)",
    ]


@pytest.mark.once
def test_a_queryset_prints_like_a_plain_one(item):
    assert repr(Item.objects.all()) == repr(QuerySet(Item))


@pytest.mark.once
def test_a_value_that_does_not_decode_is_a_miss_and_is_rebuilt(item, redis_server, configure):
    configure(LOCAL=False)
    redis = redis_server.client()
    Item.objects.get(pk=7)
    (field,) = (name for name in redis.hkeys(slot_key(Item, 7)) if name.startswith(b"v"))
    for garbage in (b"\xc1", b"\x91\x07", b"\x91\xd4\x63\x00", b"\x80\x04K\x01."):
        redis.hset(slot_key(Item, 7), field, garbage)
        assert tier_of(lambda: Item.objects.get(pk=7)) == "database"
        assert_cached(lambda: Item.objects.get(pk=7))
