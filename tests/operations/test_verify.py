from itertools import count

import pytest
from django.db import connection
from django.db.models import Sum

from cacheguard.core.slots.quotas import Quota
from cacheguard.operations.command import verification
from cacheguard.reads.results import StoredQuery
from cacheguard.reads.routing import locate
from tests.app.models import Book, Item, Place, Restaurant, Stocking, Tag, Ticket
from tests.helpers import cached, keep_in_memory, runtime, slot_key
from tests.operations.unseen import behind_djangos_back, from_outside

INSERT_ITEM = "INSERT INTO app_item (id, name, slug, stock, active, notes) VALUES (%s, '', %s, 0, true, '')"


def found(output):
    return sorted((each["model"], each["key"], each["what"]) for each in output.json["differences"])


def restock(pk, stock):
    item = Item.objects.get(pk=pk)
    item.stock = stock
    item.save()
    Item.objects.get(pk=pk)


def test_a_true_cache_of_every_kind_of_slot_has_no_difference(cacheguard):
    Item.objects.create(pk=1, slug="old")
    Book.objects.create(pk=1, extra={"b": 1.0, "a": [None]})
    Restaurant.objects.create(stars=3)
    Ticket.objects.create()
    Tag.objects.bulk_create([Tag(name="a"), Tag(name="b")])
    Stocking.objects.bulk_create(Stocking(store=1, sku=sku) for sku in range(3))
    Item.objects.get(slug="old")
    Item.objects.update(slug="new")  # leaves a pointer that its row no longer bears out
    assert not Item.objects.filter(pk=2)
    assert not Item.objects.filter(slug="two")
    Item.objects.create(pk=3, slug="three")  # outdates that miss
    assert not Item.objects.filter(slug="four")
    assert not Tag.objects.filter(pk="c")
    assert (len(Book.objects.all()), Book.objects.count()) == (1, 1)
    for model in (Item, Book, Place, Restaurant, Ticket, Tag, Stocking):
        model.objects.warm()
    output = cacheguard("verify", "--json")
    assert (output.status, found(output)) == (0, [])
    assert output.json["compared"] == {"rows": 11, "sentinels": 2, "unique misses": 1, "results": 2}


def test_each_kind_of_difference_is_found_and_mended(cacheguard):
    Item.objects.bulk_create([Item(pk=1, name="s3cret"), Item(pk=2), Item(pk=3)])
    Book.objects.bulk_create([Book(pk=1), Book(pk=2)])
    Tag.objects.bulk_create([Tag(name="a"), Tag(name="b")])

    def seen():
        return [
            sorted((item.pk, item.name) for item in Item.objects.filter(pk__in=[1, 2, 3, 4])),
            [item.pk for item in Item.objects.filter(slug="five")],
            sorted(book.pk for book in Book.objects.all()),
            Book.objects.filter(stock=0).count(),
            [len(Tag.objects.filter(pk=name)) for name in "abc"],
        ]

    before = seen()
    behind_djangos_back("UPDATE app_item SET name = 'n3w', stock = 1 WHERE id = 1")
    behind_djangos_back("DELETE FROM app_item WHERE id = 2")
    behind_djangos_back(INSERT_ITEM, 4, "four")
    behind_djangos_back(INSERT_ITEM, 5, "five")
    behind_djangos_back("DELETE FROM app_book WHERE id = 2")
    behind_djangos_back("UPDATE app_tag SET name = 'c' WHERE name = 'b'")

    output = cacheguard("verify", "--json")
    assert output.status == 1
    differences = [(model, key.split()[0], what) for model, key, what in found(output)]
    assert [model for model, key, _ in differences if key == "result"] == ["app.Book"] * 2
    assert [each for each in differences if each[1] != "result"] == [
        ("app.Book", "pk=2", "cached, but it no longer exists"),
        ("app.Item", "by", "cached as missing, but it exists"),
        ("app.Item", "pk=1", "differs in name, stock"),
        ("app.Item", "pk=2", "cached, but it no longer exists"),
        ("app.Item", "pk=4", "cached as missing, but it exists"),
        ("app.Tag", "pk=b", "cached, but it no longer exists"),
        ("app.Tag", "pk=c", "cached as missing, but it exists"),
    ]
    assert not any(value in cacheguard("verify") for value in ("s3cret", "n3w", "five"))
    assert seen() == before

    repair = cacheguard("verify", "--repair")
    assert (repair.status, "Repaired: 9." in repair) == (0, True)
    cached(lambda: Item.objects.get(pk=3))
    assert seen() == [[(1, "n3w"), (3, "item"), (4, "")], [5], [1], 1, [1, 0, 1]]
    assert cacheguard("verify").status == 0


def test_results_are_compared_and_a_repair_drops_only_those_that_differ(cacheguard):
    Book.objects.bulk_create([Book(pk=1, stock=1), Book(pk=2, active=False)])

    def results():
        return (
            sorted(book.pk for book in Book.objects.filter(active=True)),
            Book.objects.filter(active=True).count(),
        )

    def total():
        return Book.objects.aggregate(total=Sum("stock"))["total"]

    assert (results(), total()) == (([1], 1), 1)
    assert cacheguard("verify", "app.book", "--json").json["compared"] == {"rows": 1, "results": 3}
    behind_djangos_back("UPDATE app_book SET active = true")
    assert results() == ([1], 1)
    output = cacheguard("verify", "app.book", "--json")
    assert output.status == 1
    assert [(model, key.split()[0]) for model, key, _ in found(output)] == [("app.Book", "result")] * 2
    cacheguard("verify", "app.book", "--repair")
    assert (results(), cached(total)) == (([1, 2], 2), 1)


@pytest.mark.once
def test_results_whose_query_was_not_kept_are_named_and_a_repair_drops_them(cacheguard, monkeypatch):
    monkeypatch.setattr(StoredQuery, "pack", lambda query: b"")
    Book.objects.create()
    assert Book.objects.filter(active=True).count() == 1
    behind_djangos_back("UPDATE app_book SET active = false")
    report = cacheguard("verify", "app.book", "app.item", "--json").json
    assert (report["compared"], report["results_not_compared"]) == ({}, ["app.Book"])
    assert "Not compared: results of app.Book" in cacheguard("verify", "book", "--repair")
    assert Book.objects.filter(active=True).count() == 0


def remember_item(pk):
    keep_in_memory(lambda: Item.objects.get(pk=pk))


def stock_of(pk):
    return Item.objects.get(pk=pk).stock


@pytest.mark.once
def test_a_repair_reaches_the_memory_of_other_processes(cacheguard, spawn):
    Item.objects.create(pk=1)
    child = spawn()
    child.call(remember_item, 1)
    behind_djangos_back("UPDATE app_item SET stock = 5")
    cacheguard("verify", "app.item", "--repair")
    assert child.call(stock_of, 1) == 5


def test_a_writer_that_commits_before_every_select_raises_no_alarm(cacheguard, spawn):
    Item.objects.create(pk=1)
    Item.objects.warm()
    writer, stocks = spawn(), count(1)

    def overtake(execute, sql, *rest):
        if "app_item" in sql:
            writer.call(restock, 1, next(stocks))
        return execute(sql, *rest)

    with connection.execute_wrapper(overtake):
        output = cacheguard("verify", "app.item", "--json")
    assert next(stocks) > 1
    assert (output.status, output.json["compared"], found(output)) == (0, {"rows": 1}, [])


@pytest.mark.once
def test_a_write_from_outside_that_awaits_its_audit_raises_no_alarm(cacheguard, monkeypatch):
    monkeypatch.setattr(verification, "HEALED_WITHIN", 1.1)  # just past the audit's trust
    Item.objects.create(pk=1)
    Item.objects.warm()
    from_outside("UPDATE app_item SET stock = 5")
    output = cacheguard("verify", "app.item", "--json")
    assert (output.status, output.json["compared"]) == (0, {"rows": 1})


@pytest.mark.once
def test_what_would_not_be_served_is_no_difference(cacheguard, redis_server):
    Item.objects.bulk_create(Item(pk=pk) for pk in (1, 2, 3))
    Item.objects.warm()
    behind_djangos_back("UPDATE app_item SET stock = 5")
    redis, variant = redis_server.client(), locate(Item, None, {})[0].rows.variant
    redis.hset(slot_key(Item, 1), f"v{variant}", b"\xc1 garbage")
    redis.set(slot_key(Item, 2), "another type")
    assert [key for _, key, _ in found(cacheguard("verify", "--json"))] == ["pk=3"]
    Item.objects.invalidate()
    assert cacheguard("verify").status == 0


@pytest.mark.once
def test_all_differences_are_counted_and_a_hundred_listed(cacheguard):
    Item.objects.bulk_create(Item(pk=pk) for pk in range(1, 1301))
    Item.objects.warm()
    behind_djangos_back("UPDATE app_item SET stock = 5")
    report = cacheguard("verify", "--repair", "--json").json
    assert (report["differing"], len(report["differences"])) == (1300, 100)
    assert {item.stock for item in Item.objects.filter(pk__in=range(1, 1000))} == {5}


def count_stocked():
    return Book.objects.filter(stock__gt=1).count()


def renew_lease():
    runtime().lease.catch_up()


def remember_count():
    keep_in_memory(count_stocked)


def test_a_repair_also_ends_a_wrong_result_that_is_only_in_a_processs_memory(cacheguard, spawn):
    Book.objects.create(pk=1, stock=0)
    child = spawn()
    child.call(remember_count)
    behind_djangos_back("UPDATE app_book SET stock = 5")
    assert child.call(count_stocked) == 0
    results = locate(Book, None, {})[0].results
    names = [name for batch in runtime().link.scan(results.prefix) for name in batch]
    runtime().quotas._evict([(Quota.RESULTS, f"{results.variant} {name}".encode()) for name in names])
    cacheguard("verify", "app.book", "--repair")
    child.call(renew_lease)
    assert child.call(count_stocked) == 1
