"""What Django looks up as it builds or compiles a query is not frozen at its first value."""

from datetime import UTC, datetime

import pytest
from django.contrib.contenttypes.models import ContentType
from django.db.models import CharField, F, ForeignKey, Transform
from django.db.models.lookups import GreaterThan, In
from django.test.utils import register_lookup
from django.utils import timezone, translation
from django.utils.functional import lazy

from tests.app.models import Book, Shelf
from tests.reads.oracle import assert_right, assert_served, needs_recipes, nothing_built
from tests.reads.zoo.models import Poster, Specimen

pytestmark = pytest.mark.once

NEW_YEAR_IN_TOKYO = datetime(2019, 12, 31, 23, tzinfo=UTC)


@pytest.fixture(autouse=True)
def books(serving):
    Shelf.objects.bulk_create([Shelf(pk=1, name="z"), Shelf(pk=2, name="a")])
    Book.objects.bulk_create(
        [Book(pk=1, title="a", slug="z", shelf_id=1), Book(pk=2, title="z", slug="a", shelf_id=2)]
    )


def assert_right_in(languages, read):
    for language in languages.split():
        with translation.override(language):
            assert_right(read)


@pytest.mark.parametrize("method", ["filter", "exclude"])
def test_a_generic_relation_follows_its_content_type_to_another_id(method):
    """As it has in another tenant's schema."""
    read = lambda text="a": list(getattr(Poster.objects, method)(labels__text=text).order_by("pk"))
    for pk in (1, 2):
        ContentType.objects.filter(model="poster").delete()
        ContentType.objects.clear_cache()
        Poster.objects.create(pk=pk).labels.create(text="a")
        for text in "aaba":
            assert_right(lambda: read(text))


@pytest.mark.parametrize(
    "read",
    [
        lambda pk: list(Poster.objects.filter(labels__text="a", pk__gt=pk)),
        lambda pk: list(Specimen.objects.filter(datetime__year=2020, pk__gt=pk).values("pk")),
        lambda pk: Specimen.objects.filter(datetime__day=1, pk__gt=pk).count(),
    ],
)
@needs_recipes
def test_a_query_is_compiled_again_only_in_another_time_zone(read):
    Specimen.objects.create(pk=9, datetime=NEW_YEAR_IN_TOKYO)
    for _ in range(5):
        expected = read(1)
    with nothing_built():
        assert read(1) == expected
    with timezone.override("Asia/Tokyo"):
        assert_right(lambda: read(1))
        assert_right(lambda: read(2))
    assert read(1) == read(2) == expected


@pytest.mark.parametrize("rows", [Shelf.objects.all, lambda: Book.objects.order_by("shelf", "pk")])
@pytest.mark.parametrize("languages", ["de de en", "en en de"])
def test_a_models_ordering_may_follow_the_language(languages, rows, monkeypatch):
    name = lazy(lambda: "name" if translation.get_language() == "de" else "id", str)()
    monkeypatch.setattr(Shelf._meta, "ordering", [name])
    assert_right_in(languages, lambda: list(rows()))


def test_a_lookup_in_a_models_ordering_can_still_be_written_to_a_migration(monkeypatch):
    monkeypatch.setattr(Book._meta, "ordering", [term := GreaterThan(F("stock"), 1), "pk"])
    assert_served(lambda: list(Book.objects.all()))
    assert term.deconstruct()[1] == (F("stock"), 1)


def test_a_content_type_that_django_replaces_in_its_cache_is_followed():
    read = lambda: list(Poster.objects.filter(labels__text="a"))
    Poster.objects.create(pk=1).labels.create(text="a")
    assert_served(read)
    ContentType.objects.filter(model="poster").delete()
    ContentType.objects.get_for_id(ContentType.objects.create(app_label="zoo", model="poster").pk)
    Poster(pk=1).labels.create(text="a")
    assert_served(read)


def test_a_year_follows_the_time_zone_although_a_range_has_the_same_sql():
    Specimen.objects.create(datetime=NEW_YEAR_IN_TOKYO)
    assert_right(lambda: Specimen.objects.filter(datetime__range=[NEW_YEAR_IN_TOKYO] * 2).count())
    for zone in ("UTC", "UTC", "Asia/Tokyo"):
        with timezone.override(zone):
            assert_right(lambda: Specimen.objects.filter(datetime__year=2020).count())


def test_a_transform_follows_the_language_although_a_plain_ordering_has_the_same_sql():
    class Translated(Transform):
        lookup_name = "translated"

        def as_sql(self, compiler, connection):
            name = "slug" if translation.get_language() == "de" else "title"
            return compiler.compile(Book._meta.get_field(name).get_col(self.lhs.alias))

    list(Book.objects.order_by("title"))
    with register_lookup(CharField, Translated):
        assert_right_in("en en de", lambda: list(Book.objects.order_by("title__translated")))


def test_a_query_that_a_joins_condition_made_empty_is_not_empty_for_the_next_caller(monkeypatch):
    class Restricted(ForeignKey):
        def get_extra_restriction(self, alias, related_alias):
            names = ["a"] if translation.get_language() == "de" else []
            return In(Shelf._meta.get_field("name").get_col(alias), names)

    monkeypatch.setattr(Book._meta.get_field("shelf"), "__class__", Restricted)
    assert_right_in("en en de", lambda: list(Book.objects.filter(shelf__name__gte="a")))
