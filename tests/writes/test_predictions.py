"""On PostgreSQL, the UPDATE of an instance from the cache checks that its row is as it was served."""

from contextlib import nullcontext
from unittest import mock

import pytest
from django.db import IntegrityError, connection, transaction
from django.db.models.signals import pre_save

from cacheguard import StaleInstanceError
from cacheguard.core.errors import RedisAway
from cacheguard.core.runtime.write_lock import WriteLock
from cacheguard.models import Record
from cacheguard.writes import kept_locks
from shop.models import Category, Product
from tests.app.models import Item
from tests.helpers import be_patient, cached, queries
from tests.schema.support import audit, outside
from tests.writes.support import kill_while_blocked, round_trips, run, stock

pytestmark = pytest.mark.databases("postgresql")


@pytest.fixture
def lamp(serving, settings):
    settings.CACHEGUARD = settings.CACHEGUARD | {"MODELS": {"shop.Product": {"queries": True}}}
    category = Category.objects.create(name="Lamps", slug="lamps")
    pk = Product.objects.create(category=category, name="Lamp", slug="lamp", price="9.50", stock=5).pk
    for _ in range(2):  # so that the scripts and the catalogue are loaded
        Product.objects.get(pk=pk).save()
    return cached(lambda: Product.objects.get(pk=pk))


def listed(column):
    return list(Product.objects.values_list(column, flat=True))


@pytest.mark.psycopg3
def test_it_takes_one_query_and_drops_only_what_it_changes(lamp):
    listed("name"), listed("stock")
    lamp.stock = 4
    assert round_trips(lamp.save) == (1, 2)
    assert (cached(lambda: listed("name")), listed("stock")) == (["Lamp"], [4])
    assert cached(lambda: Product.objects.get(pk=lamp.pk).stock) == 4


@pytest.mark.parametrize("mode", [nullcontext, transaction.atomic])
def test_a_row_that_has_changed_since_is_written_back_with_all_that_depends_on_it(lamp, mode):
    Product.objects.filter(pk=lamp.pk).update(name="LAMP")
    assert listed("name") == cached(lambda: listed("name")) == ["LAMP"]
    with queries() as seen, mode():
        lamp.save()
    assert ([sql.split()[0] for sql in seen], listed("name")) == (["UPDATE"], ["Lamp"])


def test_values_are_compared_exactly_where_the_database_would_find_them_equal(items):
    run("CREATE COLLATION any_case (provider = icu, locale = 'und-u-ks-level2', deterministic = false)")
    run("ALTER TABLE app_item ALTER name TYPE varchar(50) COLLATE any_case")
    try:
        audit()
        stock()
        outside("UPDATE app_item SET name = upper(name)")
        cached(lambda: Item.objects.get(pk=1)).save()
        assert outside("SELECT name FROM app_item WHERE id = 1") == [("ITEM 1",)]
    finally:
        run('ALTER TABLE app_item ALTER name TYPE varchar(50) COLLATE "default"')
        run("DROP COLLATION any_case")


def test_its_own_lock_does_not_pass_for_the_write_that_changed_the_row(items):
    """This write leaves no record, so that only the lack of a writer's lock shows it to have come unheard."""
    outside("UPDATE app_item SET stock = 97 WHERE id = 1", "DELETE FROM cacheguard_change")
    item = cached(lambda: Item.objects.get(pk=1))
    item.stock = 9
    with pytest.raises(StaleInstanceError):
        item.save()
    assert outside("SELECT stock FROM app_item WHERE id = 1") == [(97,)]


def test_a_receiver_of_pre_save_sees_the_instance_only_once_it_has_caught_up(items):
    outside("UPDATE app_item SET stock = 97 WHERE id = 1")
    seen = []

    def note(instance, **_):
        seen.append(instance.stock)

    pre_save.connect(note, Item)
    try:
        cached(lambda: Item.objects.get(pk=1)).save()
    finally:
        pre_save.disconnect(note, Item)
    assert seen == [97]


def test_its_error_is_djangos_and_leaves_the_instance_protected(items):
    Item.objects.filter(pk=2).update(slug="taken")
    item = cached(lambda: Item.objects.get(pk=1))
    item.slug = "taken"
    with pytest.raises(IntegrityError):
        item.save()
    outside("UPDATE app_item SET stock = 97 WHERE id = 1")
    item.slug = "free"
    item.save()
    assert outside("SELECT slug, stock FROM app_item WHERE id = 1") == [("free", 97)]


def test_without_redis_its_record_commits_together_with_it(items):
    item, sent = cached(lambda: Item.objects.get(pk=1)), []
    item.stock = 9

    def away(*_):
        sent.append(connection.connection.info.transaction_status)
        raise RedisAway

    with mock.patch.object(WriteLock, "acquire", away), mock.patch.object(WriteLock, "release"):
        item.save()
    assert ([bool(status) for status in sent], Record.objects.count(), stock()) == ([False, True], 1, 9)


def test_one_that_waited_too_long_is_run_again_in_the_usual_way(items, monkeypatch):
    monkeypatch.setattr(kept_locks, "STATEMENT_SECONDS", 1e-6)
    item = cached(lambda: Item.objects.get(pk=1))
    item.stock = 9
    item.save()
    assert stock() == 9


_item = []


def take_item(seconds):
    be_patient()
    kept_locks.STATEMENT_SECONDS = seconds
    _item.append(Item.objects.get(pk=1))


def sell_it():
    _item[0].stock -= 1
    _item[0].save()


@pytest.mark.parametrize(
    ("seconds", "left"), [(0.1, 10), (600, 9)], ids=["limited", "with no limit it would"]
)
def test_a_dead_writers_save_that_waited_too_long_does_not_commit(items, spawn, seconds, left):
    writer = spawn()
    writer.call(take_item, seconds)
    kill_while_blocked(writer, sell_it)
    assert stock() == left


def test_an_admin_edit_leaves_the_new_row_in_the_cache(serving, admin_client):
    category = Category.objects.create(name="Lamps", slug="lamps")
    Category.objects.get(pk=category.pk)
    response = admin_client.post(
        f"/admin/shop/category/{category.pk}/change/", {"name": "Lights", "slug": "lamps"}
    )
    assert response.status_code == 302
    assert cached(lambda: Category.objects.get(pk=category.pk)).name == "Lights"
