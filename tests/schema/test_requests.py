"""The reads that decide a write are never stale, and admitting the others costs no query."""

import pytest
from asgiref.sync import async_to_sync
from django.db import connection, transaction

from cacheguard.core.clock import monotonic
from tests.app.models import Item
from tests.helpers import cached, runtime
from tests.schema.support import audit, database, is_mysql, outside, stock, warm

pytestmark = [
    pytest.mark.django_db(transaction=True),
    pytest.mark.usefixtures("items"),
    pytest.mark.urls("tests.schema.urls"),
]


def real_stocks():
    return outside("SELECT stock FROM app_item ORDER BY id")


def test_a_patch_neither_undoes_an_outside_write_nor_brings_back_a_deleted_row(client):
    outside("UPDATE app_item SET stock = 97 WHERE id = 1", "DELETE FROM app_item WHERE id = 2")
    assert client.get("/items/1/").text == "10"  # no audit has run yet
    assert (client.patch("/items/1/").text, client.patch("/items/2/").text) == ("97", "missing")
    assert real_stocks() == [(97,)]


def test_an_asynchronous_post_sees_an_outside_write(async_client):
    outside("UPDATE app_item SET stock = 97 WHERE id = 1")
    assert async_to_sync(async_client.get)("/async/").text == "10"
    assert async_to_sync(async_client.post)("/async/").text == "97"


def test_the_streamed_body_of_a_post_sees_an_outside_write(client):
    outside("UPDATE app_item SET stock = 97 WHERE id = 1")
    assert list(client.get("/stream/")) == [b"10", b"10"]
    assert list(client.post("/stream/")) == [b"10", b"97"]
    assert cached(stock) == 10  # the request's rules end with its body


def test_the_asynchronous_body_of_a_post_sees_an_outside_write(async_client):
    @async_to_sync
    async def body(send):
        return [part async for part in await send("/async-stream/")]

    outside("UPDATE app_item SET stock = 97 WHERE id = 1")
    assert body(async_client.get) == [b"10", b"10"]
    assert body(async_client.post) == [b"10", b"97"]


def test_a_post_pays_one_query_and_a_get_none(client, statements):
    with statements() as sent:
        assert client.get("/twice/").text == "20"
        assert sent == []
        assert client.post("/twice/").text == "20"
    assert len(sent) == 1


@pytest.mark.once
def test_a_post_audits_for_itself_where_nobody_else_has(client):
    outside("UPDATE app_item SET stock = 97 WHERE id = 1")
    database().audit.trusted_until = monotonic()
    assert client.post("/twice/").text == "107"
    assert cached(stock) == 97


@pytest.mark.once
def test_a_post_does_not_trust_memory_of_which_redis_has_lost_track(client, redis_server, long_lease, spawn):
    runtime().lease.lapse()
    assert (warm(), warm(lambda: stock(2))) == (10, 10)
    writer = spawn()
    with redis_server.client() as redis:
        redis.delete(*redis.keys("*:row:*"))
    writer.call(sell)
    assert client.post("/twice/").text == "13"


def sell():
    Item.objects.filter(pk=1).update(stock=3)


@pytest.mark.once
def test_the_admin_reads_the_database_under_any_name(admin_client):
    outside("UPDATE app_item SET stock = 97, name = 'new' WHERE id = 1")
    assert 'value="new"' in admin_client.get("/office/app/item/1/change/").text
    assert admin_client.post("/office/app/item/1/change/", {"name": "renamed"}).status_code == 302
    assert real_stocks()[0] == (97,)


@pytest.mark.databases("postgresql", "mariadb")
def test_a_warm_read_in_a_new_connections_transaction_runs_no_query(statements):
    connection.close()
    with transaction.atomic(), statements() as sent:
        assert stock() == 10
        assert sent == []


def test_an_audit_with_nothing_to_do_is_one_statement(statements):
    audit()
    with statements() as sent:
        audit()
    assert len(sent) == 1 + is_mysql()
