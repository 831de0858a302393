"""Rows that are named by key, where only the database can order them or compare their text."""

import pytest

from tests.app.models import Book, Item, Shelf
from tests.reads.oracle import assert_cached, assert_not_served, assert_right, assert_served


@pytest.fixture(autouse=True)
def rows(serving):
    Shelf.objects.bulk_create([Shelf(pk=1, name="top"), Shelf(pk=2, name="low")])
    for pk, name in enumerate(["b", "C", "a"], 1):
        Item.objects.create(pk=pk, name=name, slug=f"s{pk}", shelf_id=min(pk, 2))
        Book.objects.create(pk=pk, title=name, slug=f"s{pk}")


def test_keys_are_served_for_any_model_that_is_ordered_by_text(monkeypatch):
    monkeypatch.setattr(Item._meta, "ordering", ["name"])
    reads = [
        lambda: list(Item.objects.in_bulk([1, 2, 3, 4]).items()),
        lambda: list(Item.objects.in_bulk(["s1", "s3", "s4"], field_name="slug").items()),
        lambda: list(Item.objects.filter(pk__in=[1, 2, 3], active=True)[:2]),
        lambda: list(Item.objects.filter(pk__in=[1, 2, 3]).order_by("shelf__name", "pk")),
    ]
    for write in [
        lambda: Item.objects.filter(pk=3).update(name="z"),
        lambda: Item.objects.create(pk=4, name="0", slug="s4"),
        lambda: Item.objects.filter(pk=1).update(active=False, slug="other"),
        lambda: Shelf.objects.filter(pk=1).update(name="bottom"),
    ]:
        write()
        for read in reads:
            assert_cached(read)
    assert_not_served(lambda: list(Item.objects.filter(active=True)))


def test_with_queries_a_row_whose_text_differs_is_served():
    reads = [
        lambda: Book.objects.exclude(title="draft").get(slug="s1"),
        lambda: Book.objects.filter(title="draft").get(pk=1),
        lambda: Book.objects.filter(title="c").in_bulk([1, 2, 3]),
    ]
    for title in ("b", "DRAFT", "draft"):
        Book.objects.filter(pk=1).update(title=title)
        for read in reads:
            assert_cached(read)


def test_without_queries_a_row_whose_text_differs_is_a_result():
    assert_served(lambda: Item.objects.exclude(name="draft").get(slug="s1"))


def test_a_slice_is_counted_from_the_cache():
    Book.objects.get(pk=1).tags.create(name="x")
    by_title, by_tag = Book.objects.order_by("title"), Book.objects.order_by("tags__name")
    slices = [by_title[:2], by_title[1:], by_title[3:9], by_tag[3:9]]
    for write in [lambda: Book.objects.get(pk=1).tags.create(name="y"), lambda: Book.objects.create(pk=4)]:
        write()
        for rows in slices:
            assert_cached(lambda: (rows.count(), rows.exists()))
    assert_right(lambda: (by_tag.distinct()[1:9].count(), by_title[2:2].count()))
