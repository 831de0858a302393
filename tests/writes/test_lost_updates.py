"""A write that committed before an instance was read survives that instance's save(), or the save raises."""

import copy
import pickle
from contextlib import nullcontext
from functools import partial
from time import sleep
from unittest import mock

import pytest
from django.db import DatabaseError, connection, transaction
from django.db.models import F

from cacheguard import StaleInstanceError
from cacheguard.core.clock import monotonic
from cacheguard.core.errors import RedisAway
from cacheguard.core.read import redis_read
from cacheguard.core.runtime.write_lock import WriteLock
from cacheguard.reads import admission
from tests.app.models import Book, Item, Restaurant, Shelf, Stocking, Tag, Ticket
from tests.helpers import be_patient, cached, keep_in_memory, runtime, slot_key, tier_of
from tests.schema.support import audit, outside
from tests.writes.support import MODES, SERVING, elsewhere, plain_django, round_trips, run, set_stock, stock

pytestmark = SERVING

RESTOCK = "UPDATE app_item SET stock = 97 WHERE id = 1"


def served(model=Item, pk=1, rows=lambda rows: rows):
    rows(model.objects).get(pk=pk)
    return cached(lambda: rows(model.objects).get(pk=pk))


def stored(*names, model=Item, pk=1):
    return model.objects.uncached().values_list(*names).get(pk=pk)


def from_outside(_):
    outside(RESTOCK)


def on_the_driver(_):
    connection.connection.cursor().execute(RESTOCK)


def with_an_open_breaker(_):
    with (
        mock.patch.object(WriteLock, "acquire", side_effect=RedisAway),
        mock.patch.object(WriteLock, "release", side_effect=RedisAway),
        mock.patch("cacheguard.core.audit.Audit.doubt"),  # which only the writer's own process would do
    ):
        elsewhere(partial(set_stock, 97))


def after_an_eviction(request):
    writer = request.getfixturevalue("spawn")()
    writer.call(be_patient)
    request.getfixturevalue("long_lease")
    request.addfinalizer(partial(runtime().log.renew, -1, None))  # or later writers would wait for that lease
    runtime().lease.lapse()
    keep_in_memory(stock)
    request.getfixturevalue("redis_server").client().delete(slot_key(Item, 1))
    writer.call(set_stock, 97)


UNHEARD = [from_outside, on_the_driver, with_an_open_breaker, after_an_eviction]


def heard():
    """Have the row written again, and let the cache catch up, so that neither shows what went before."""
    Item.objects.filter(pk=1).update(notes="later")
    audit()
    runtime().lease.lapse()
    assert stock() == 97


@pytest.mark.parametrize("meanwhile", [lambda: None, heard], ids=["at once", "later"])
@pytest.mark.parametrize("write", UNHEARD)
def test_a_save_keeps_a_write_that_its_read_missed_or_raises(items, request, write, meanwhile):
    write(request)
    renamed, sold = cached(lambda: Item.objects.get(pk=1)), cached(lambda: Item.objects.get(pk=1))
    assert renamed.stock == sold.stock == 10
    meanwhile()
    sold.stock, sold.name = sold.stock - 1, "sold"
    with pytest.raises(StaleInstanceError, match="stock"):
        sold.save()
    assert stored("stock", "name") == (97, "item 1")
    renamed.name = "renamed"
    for _ in range(2):
        renamed.save()
        assert stored("stock", "name") == (renamed.stock, renamed.name) == (97, "renamed")
    with pytest.raises(StaleInstanceError):
        sold.save()
    sold.refresh_from_db()
    sold.stock -= 1
    sold.save()
    assert stock() == 96


def test_a_missed_write_is_noticed_although_its_row_has_left_memory_since(items, request):
    after_an_eviction(request)
    item = cached(lambda: Item.objects.get(pk=1))
    assert item.stock == 10
    for key in list(runtime().local.entries):
        runtime().local.drop(key)
    heard()
    item.name = "renamed"
    item.save()
    assert stored("stock", "name") == (97, "renamed")


def forget_item():
    """Take item 1 out of memory, and read the log until nothing of its entries is remembered."""
    local = runtime().local
    for key in [key for key, entry in local.entries.items() if "1" in dict(entry.parts).values()]:
        local.drop(key)
    for _ in range(2):
        runtime().lease.catch_up()


def test_a_missed_write_is_noticed_although_the_renewal_that_shows_it_was_slow(items, request):
    forget_item()
    began, renew = monotonic(), runtime().log.renew
    after_an_eviction(request)
    item = cached(lambda: Item.objects.get(pk=1))
    longer_than_it_was_held = monotonic() - began
    with mock.patch.object(
        runtime().log, "renew", lambda *args: sleep(longer_than_it_was_held) or renew(*args)
    ):
        assert runtime().lease.catch_up()
    heard()
    item.stock -= 1
    with pytest.raises(StaleInstanceError):
        item.save()


@pytest.mark.parametrize(
    "rows", [lambda rows: rows, lambda rows: rows.order_by("name")], ids=["row", "result"]
)
def test_a_write_is_missed_if_it_comes_before_a_reply_is_kept(
    items, spawn, long_lease, redis_server, request, rows
):
    writer = spawn()
    writer.call(be_patient)
    request.addfinalizer(partial(runtime().log.renew, -1, None))
    served(rows=rows)
    forget_item()
    keep = redis_read.keep

    def keep_late(*args, **kwargs):
        if args[3] == "1":
            redis_server.client().delete(slot_key(Item, 1))
            writer.call(set_stock, 97)
        keep(*args, **kwargs)

    with mock.patch.object(redis_read, "keep", keep_late):
        rows(Item.objects).get(pk=1)
    item = cached(lambda: rows(Item.objects).get(pk=1))
    assert item.stock == 10
    heard()
    item.stock -= 1
    with pytest.raises(StaleInstanceError):
        item.save()


@pytest.fixture
def outdated(items):
    outside(RESTOCK)
    return cached(lambda: Item.objects.get(pk=1))


@pytest.mark.parametrize("mode", MODES)
def test_a_refusal_leaves_the_transaction_usable(outdated, mode):
    outdated.stock = 9
    with mode():
        with pytest.raises(StaleInstanceError):
            outdated.save()
        outdated.stock = 10
        outdated.name = "renamed"
        outdated.save()
    assert stored("stock", "name") == (97, "renamed")


@pytest.mark.parametrize(
    "statement",
    ["DELETE FROM app_item WHERE id = 1", pytest.param("TRUNCATE", marks=pytest.mark.databases("mariadb"))],
)
def test_a_row_that_was_gone_is_not_inserted_again(items, statement):
    outside(
        *(["SET foreign_key_checks = 0", "TRUNCATE app_item"] if statement == "TRUNCATE" else [statement])
    )
    item = cached(lambda: Item.objects.get(pk=1))
    with pytest.raises(StaleInstanceError, match="deleted"):
        item.save()
    with pytest.raises(DatabaseError, match="did not affect any rows"):
        item.save(update_fields=["name"])
    assert Item.objects.bulk_update([item], ["name"]) == 0
    assert outside("SELECT id FROM app_item WHERE id = 1") == []


def test_a_bulk_update_keeps_what_it_missed_or_writes_nothing(outdated):
    other = cached(lambda: Item.objects.get(pk=2))
    outdated.stock, other.stock = 9, 5
    with pytest.raises(StaleInstanceError):
        Item.objects.bulk_update([other, outdated], ["stock"])
    assert stored("stock", pk=2) == (10,)
    outdated.stock, outdated.name = 10, "renamed"
    assert Item.objects.bulk_update(objs=iter([other, outdated]), fields=iter(["stock", "name"])) == 2
    assert (stored("stock", "name"), stored("stock", pk=2)) == ((97, "renamed"), (5,))


def test_an_expression_starts_from_the_databases_value(outdated):
    outdated.stock = F("stock") - 1
    outdated.save()
    assert stock() == 96


def test_a_save_of_other_fields_does_not_vouch_for_an_old_value(outdated):
    outdated.stock, outdated.name = 9, "renamed"
    outdated.save(update_fields=["name"])
    audit()
    with pytest.raises(StaleInstanceError):
        outdated.save()
    assert stored("stock", "name") == (97, "renamed")


def test_a_save_of_just_the_value_that_was_served_is_not_dropped_in_silence(outdated):
    outdated.stock = 10
    with pytest.raises(StaleInstanceError):
        outdated.save(update_fields=["stock"])


@pytest.mark.once
@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda item: pickle.loads(pickle.dumps(item))])
def test_a_copy_is_protected_too(outdated, clone):
    assert b"cacheguard." not in pickle.dumps(outdated)
    for item in (clone(outdated), outdated):
        item.save()
        assert stock() == 97


def sell(item):
    item.stock -= 1
    item.save()


def test_another_process_tells_an_outdated_instance_from_one_that_lost_a_race(items, spawn):
    child, raced = spawn(), served(pk=2)
    child.call(be_patient)
    set_stock(3, pk=2)
    child.call(sell, raced)
    outside(RESTOCK)
    with pytest.raises(StaleInstanceError):
        child.call(sell, cached(lambda: Item.objects.get(pk=1)))
    assert stored("stock") + stored("stock", pk=2) == (97, 9)


def test_refreshing_some_fields_vouches_only_for_those(items):
    outside("UPDATE app_item SET stock = 97, notes = 'paid' WHERE id = 1")
    item = cached(lambda: Item.objects.get(pk=1))
    item.refresh_from_db(fields=iter(["stock"]))
    sell(item)
    assert stored("stock", "notes") == (96, "paid")


def test_deferred_fields_are_protected_whenever_they_are_loaded(items):
    only = partial(served, rows=lambda rows: rows.only("stock"))
    assert only().notes == ""
    outside("UPDATE app_item SET stock = 97, notes = 'paid' WHERE id = 1")
    item = only()
    item.name = cached(lambda: f"{item.stock} {item.notes}")
    assert item.name == "10 "
    item.save()
    assert stored("stock", "notes") == (97, "paid")


def test_a_related_instance_and_a_value_that_was_changed_in_place_are_protected():
    book = Book.objects.create(shelf=Shelf.objects.create(name="old"), extra={"tags": []})
    joined = partial(served, Book, book.pk, lambda rows: rows.select_related("shelf"))
    joined()
    outside("UPDATE app_shelf SET name = 'new'", """UPDATE app_book SET extra = '{"tags": [1]}'""")
    book = joined()
    book.shelf.save()
    book.extra["tags"].append(2)
    with pytest.raises(StaleInstanceError, match="extra"):
        book.save()
    joined().save()
    assert stored("shelf__name", "extra", model=Book, pk=book.pk) == ("new", {"tags": [1]})


def test_each_table_of_a_child_is_protected():
    pk = Restaurant.objects.create(name="old").pk
    served(Restaurant, pk)
    outside("UPDATE app_place SET name = 'new'", "UPDATE app_restaurant SET stars = 3")
    served(Restaurant, pk).save()
    assert stored("name", "stars", model=Restaurant, pk=pk) == ("new", 3)


def test_every_kind_of_key_is_protected():
    rows = {Ticket.objects.create(): "seat", Stocking.objects.create(store=1, sku=2): "count"}
    for row, column in rows.items():
        model = type(row)
        served(model, row.pk)
        outside(f"UPDATE {model._meta.db_table} SET {column} = 5")
        served(model, row.pk).save()
        model.objects.bulk_update([served(model, row.pk), served(model, row.pk)], [column])
        assert stored(column, model=model, pk=row.pk) == (5,)
    served(Tag, Tag.objects.create(name="new").pk)
    outside("DELETE FROM app_tag")
    with pytest.raises(StaleInstanceError):
        served(Tag, "new").save()


RIVALS = {
    "update": lambda: set_stock(3),
    "save": lambda: sell(Item.objects.get(pk=1)),
    "table": lambda: Item.objects.update(stock=3),
    "raw": lambda: run(RESTOCK),
    "delete": lambda: Item.objects.filter(pk=1).delete(),
}


@pytest.mark.parametrize("mode", [nullcontext, transaction.atomic, "elsewhere"])
def test_an_ordinary_race_ends_as_in_plain_django(items, mode):
    def race(rival, change):
        Item(pk=1, stock=10).save()
        stock()
        item = Item.objects.get(pk=1)
        with nullcontext() if mode == "elsewhere" else mode():
            elsewhere(rival) if mode == "elsewhere" else rival()
            item.stock += change
            item.save()
        return outside("SELECT stock FROM app_item WHERE id = 1")

    races = [partial(race, rival, change) for rival in RIVALS.values() for change in (0, 5)]
    found = [each() for each in races]
    with plain_django():
        assert found == [each() for each in races]


def sell_many(count):
    be_patient()
    for _ in range(count):
        sell(Item.objects.get(pk=1))


def test_processes_that_race_for_one_column_get_no_error(items, spawn):
    children = [spawn() for _ in range(2)]
    for child in children:
        child.call(sell_many, 1)
    for child in children:
        child.start(sell_many, 60)
    for child in children:
        child.result()
    assert -112 <= stored("stock")[0] < 10


def test_an_instance_that_is_copied_to_another_key_is_left_alone(outdated):
    for pk in (2, None):
        item = copy.copy(outdated)
        item.pk = pk
        if pk is None:
            Item.objects.filter(pk=2).delete()
            item.pk = 3
        item.save()
        assert stored("stock", pk=item.pk) == (10,)


@pytest.mark.databases("mariadb")
def test_only_the_first_save_of_a_served_instance_reads_its_row_again(items):
    served().save()
    item = served()
    (first, to_redis), again = round_trips(item.save), round_trips(item.save)
    assert (first - 1, to_redis) == again


@pytest.fixture
def pausing(monkeypatch):
    monkeypatch.setattr(admission, "PAUSE", 0.0)


@pytest.mark.parametrize("write", UNHEARD)
def test_a_read_after_a_pause_is_fresh_outside_a_get(items, request, write):
    write(request)
    request.getfixturevalue("pausing")
    token = admission.request.set(admission.Request(may_write=False))
    assert cached(stock) == 10
    admission.request.reset(token)
    assert stock() == 97


def test_a_post_looks_again_after_it_has_waited_for_another_service(items, request):
    token = admission.request.set(admission.Request(may_write=True))
    try:
        assert cached(stock) == 10
        outside(RESTOCK)
        request.getfixturevalue("pausing")
        assert stock() == 97
    finally:
        admission.request.reset(token)


def test_waiting_records_cost_only_their_own_tables_hits(items, pausing):
    read = partial(Shelf.objects.get, pk=Shelf.objects.create().pk)
    read()
    outside(RESTOCK)
    assert (tier_of(stock), tier_of(read) == "database") == ("database", False)
    audit()
    stock()
    assert cached(stock) == 97
