"""On PostgreSQL, the UPDATE of an instance from the cache checks that its row is as it was served."""

import datetime as dt
import uuid
import warnings
from contextlib import nullcontext, suppress
from decimal import Decimal
from functools import partial
from unittest import mock

import pytest
from django.core.files.base import ContentFile
from django.core.files.uploadedfile import TemporaryUploadedFile
from django.db import IntegrityError, connection, transaction
from django.db.backends.signals import connection_created
from django.db.models.signals import pre_save

from cacheguard import StaleInstanceError
from cacheguard.core.errors import RedisAway
from cacheguard.core.runtime.write_lock import WriteLock
from cacheguard.models import Record
from cacheguard.writes import kept_locks, predictions
from shop.models import Category, Product
from tests.app.models import Item
from tests.helpers import be_patient, cached
from tests.schema.support import audit, outside
from tests.writes import models
from tests.writes.models import Everything, Lot, Upload
from tests.writes.support import is_cached, kill_while_blocked, round_trips, run, stock

pytestmark = pytest.mark.databases("postgresql")


@pytest.fixture
def lamp(serving, settings):
    settings.CACHEGUARD = settings.CACHEGUARD | {"MODELS": {"shop.Product": {"queries": True}}}
    category = Category.objects.create(name="Lamps", slug="lamps")
    pk = Product.objects.create(category=category, name="Lamp", slug="lamp", price="9.50", stock=5).pk
    for _ in range(2):  # so that the scripts and the catalogue are loaded
        Product.objects.get(pk=pk).save()
    return cached(lambda: Product.objects.get(pk=pk))


def listed(column, model=Product):
    return list(model.objects.values_list(column, flat=True))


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
    with mode():
        lamp.save()
    assert listed("name") == ["Lamp"]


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


def served(model, pk=1):
    model.objects.get(pk=pk)
    return cached(lambda: model.objects.get(pk=pk))


@pytest.fixture
def stale_upload(settings, tmp_path, items):
    settings.MEDIA_ROOT = tmp_path
    Upload.objects.create(pk=1)
    served(Upload)
    outside("UPDATE writes_upload SET paid = true")
    return cached(lambda: Upload.objects.get(pk=1))


def test_a_file_is_stored_once(stale_upload, tmp_path):
    stale_upload.file = ContentFile(b"x", name="a.txt")
    stale_upload.save()
    assert [each.name for each in tmp_path.rglob("*.txt")] == ["a.txt"]


def test_a_large_upload_is_saved(stale_upload):
    upload = TemporaryUploadedFile("a.txt", "text/plain", 1, None)
    upload.write(b"x")
    upload.flush()
    stale_upload.file = upload
    try:
        stale_upload.save()
    finally:
        upload.close()
    assert outside("SELECT file, paid FROM writes_upload") == [("old/a.txt", True)]


def test_a_nested_save_leaves_the_outer_one_protected(stale_upload, monkeypatch):
    quota = served(Item)

    def count(_):
        quota.stock -= 1
        quota.save()

    monkeypatch.setattr(models, "upload_hooks", [count])
    stale_upload.file = ContentFile(b"x", name="a.txt")
    stale_upload.save()
    assert outside("SELECT paid FROM writes_upload") == [(True,)]


def test_a_wrapper_that_ignores_its_own_errors_loses_no_update(items):
    outside("UPDATE app_item SET stock = 97 WHERE id = 1")
    item = cached(lambda: Item.objects.get(pk=1))

    def label(execute, sql, params, many, context):
        if sql.startswith("UPDATE"):
            with suppress(Exception):
                run("SELECT 1")
        return execute(sql, params, many, context)

    item.name = "new"
    with connection.execute_wrapper(label):
        item.save()
    assert outside("SELECT stock FROM app_item WHERE id = 1") == [(97,)]


def test_a_wrapper_sees_one_update_and_no_error(items):
    outside("UPDATE app_item SET stock = 97 WHERE id = 1")
    item, seen = cached(lambda: Item.objects.get(pk=1)), []

    def note(execute, sql, *args):
        try:
            result = execute(sql, *args)
        except Exception as error:
            seen.append(repr(error))
            raise
        seen.append(sql.split()[0])
        return result

    with connection.execute_wrapper(note):
        item.save()
    assert seen == ["UPDATE"]


def test_a_reconnection_is_set_up_in_full(items):
    outside("UPDATE app_item SET stock = 97 WHERE id = 1")
    item = cached(lambda: Item.objects.get(pk=1))

    def set_up(connection, **_):
        with connection.cursor() as cursor:
            cursor.execute("SET statement_timeout = 12345")

    outside(f"SELECT pg_terminate_backend({connection.connection.info.backend_pid}, 2000)")
    connection.health_check_enabled, connection.health_check_done = True, False
    connection_created.connect(set_up)
    try:
        item.save()
        assert run("SHOW statement_timeout") == [("12345ms",)]
    finally:
        connection_created.disconnect(set_up)
        connection.close()


def test_a_rule_that_another_process_has_just_made_fails_no_save(items):
    item = cached(lambda: Item.objects.get(pk=1))
    Item.objects.filter(pk=2).update(stock=1)
    outside("CREATE RULE frozen AS ON UPDATE TO app_item WHERE old.stock < 0 DO INSTEAD NOTHING")
    try:
        item.stock = 9
        item.save()
    finally:
        outside("DROP RULE frozen ON app_item")
    assert stock() == 9


def test_a_value_that_its_field_alters_drops_its_results(serving, settings):
    settings.TIME_ZONE = "Europe/Paris"
    run("ALTER TABLE writes_everything ALTER moment TYPE timestamp")
    try:
        audit()
        Everything.objects.create(pk=1, moment=dt.datetime(2026, 1, 1, 12, tzinfo=dt.UTC))
        moments = partial(listed, "moment", Everything)
        row = served(Everything)
        assert moments() == cached(moments)
        with warnings.catch_warnings(action="ignore"):
            row.save()
        assert moments() == [outside("SELECT moment FROM writes_everything")[0][0]]
    finally:
        run("ALTER TABLE writes_everything ALTER moment TYPE timestamptz")


def test_without_time_zones_a_saved_row_stays_cached(serving, settings):
    settings.USE_TZ = False
    connection.close()
    Lot.objects.create(pk=1, price=1, weight=1, packed=dt.date(2026, 1, 1), sold="2026-01-01 12:00")
    served(Lot).save()
    lot = served(Lot)
    lot.weight = 2
    lot.save()
    assert is_cached(Lot, 1)


EDGES = {
    "flag": [True],
    "text": ["", " "],
    "day": [dt.date.min, dt.date.max],
    "moment": [dt.datetime(1800, 1, 1, 1, 1, 1, 10, dt.UTC)],
    "time": [dt.time(1, 2, 3, 40)],
    "span": [dt.timedelta(0), dt.timedelta(days=-400, seconds=5, microseconds=1), dt.timedelta(hours=49)],
    "price": [Decimal(0), Decimal("-1e-10"), Decimal("1e19")],
    "weight": [-0.0, 1e300, float("inf"), float("nan"), 0.1, 5e-324],
    "uid": [uuid.uuid4()],
}


@pytest.mark.parametrize("mode", [nullcontext, transaction.atomic])
def test_the_edge_values_of_every_type_are_predicted(serving, mode):
    for name, values in EDGES.items():
        for value in values:
            row = served(Everything, Everything.objects.create(**{name: value}).pk)
            given = partial(listed, "given", Everything)
            assert 7 in given()
            row.given = 8
            with mock.patch.object(predictions, "protect") as protect, mode():
                row.save(update_fields=["given"])
            assert (protect.called, set(given())) == (False, {8})
