"""Every field comes back as the database gives it."""

import uuid
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from zoneinfo import ZoneInfo

import pytest
from django.contrib.postgres.search import SearchVector
from django.db import connection, connections, models
from django.db.models import Value
from psycopg.types.range import Range

from cacheguard.reads.routing import locate
from tests.helpers import keep_in_memory, runtime, slot_key
from tests.reads.oracle import (
    assert_cached,
    assert_hit,
    assert_not_served,
    assert_right,
    assert_served,
    picture,
    sql,
    truth,
)
from tests.reads.zoo.fields import Basket, currency
from tests.reads.zoo.models import PostgresSpecimen, Slogan, Specimen

MOMENT = datetime(2024, 10, 27, 0, 30, 1, 999_999, UTC)
USUAL = {
    "big": 2**40,
    "binary": b"\x00\xff<>",
    "boolean": True,
    "char": "Grüße 🙂",
    "date": date(2024, 2, 29),
    "datetime": MOMENT,
    "decimal": Decimal("12.50"),
    "duration": timedelta(days=3, microseconds=1),
    "email": "a@example.com",
    "file": "folder/a.txt",
    "path": "/a",
    "float": 0.1,
    "address": "::ffff:10.0.0.1",
    "integer": 1,
    "json": {"a": [1, 1.0, None, {"b": "c"}], "big": 2**70},
    "positive_big": 2**63 - 1,
    "positive": 5,
    "positive_small": 5,
    "slug": "a-b",
    "small": -5,
    "text": "<>",
    "time": time(23, 59, 59, 5),
    "url": "https://example.com/",
    "uuid": uuid.UUID(int=5),
    "basket": Basket(["apple", "pear"]),
}
EXTREME = {
    "big": -(2**63),
    "binary": b"",
    "boolean": False,
    "char": "",
    "date": date.max,
    "datetime": datetime.max.replace(tzinfo=UTC),
    "decimal": Decimal("-0.0001"),
    "duration": timedelta(microseconds=-1),
    "float": 1e300,
    "json": Value(None, models.JSONField()),
    "time": time(0),
}
POSTGRES = {
    "grid": [[1, None], [3, 4]],
    "documents": [{"a": [1]}, "b"],
    "moments": [MOMENT],
    "addresses": ["10.0.0.1"],
    "pairs": {"a": "b", "c": None},
    "integers": Range(1, 5),
    "big_integers": Range(empty=True),
    "decimals": Range(Decimal("1.50"), None, "()"),
    "dates": Range(None, date(2024, 1, 1)),
    "times": Range(MOMENT, MOMENT, "[]"),
    "words": SearchVector(Value("fat cats")),
}


def test_every_built_in_field_has_a_specimen():
    abstract_or_alike = "Field AutoField SmallAutoField CommaSeparatedIntegerField IPAddressField"
    abstract_or_alike += " NullBooleanField ImageField ManyToManyField OneToOneField"
    built_in = {name for name in models.__all__ if name.endswith("Field")} - set(abstract_or_alike.split())
    assert built_in <= {type(field).__name__ for field in Specimen._meta.fields}


def test_every_field_has_its_value_and_type_in_both_tiers():
    for values in (USUAL, EXTREME, {"datetime": datetime(1000, 1, 2, tzinfo=UTC), "json": "text"}, {}):
        pk = Specimen.objects.create(**values).pk
        assert_served(lambda: Specimen.objects.get(pk=pk))
        assert_served(lambda: list(Specimen.objects.filter(pk=pk)))


@pytest.mark.databases("postgresql")
def test_postgres_fields_have_their_value_and_type_in_both_tiers():
    PostgresSpecimen.objects.create(pk=1, **POSTGRES)
    Specimen.objects.create(pk=1, float=float("nan"))
    sql("UPDATE zoo_specimen SET decimal = 'NaN'")
    assert_served(lambda: PostgresSpecimen.objects.get(pk=1))
    assert_served(lambda: Specimen.objects.get(pk=1))


@pytest.fixture
def berlin_database(monkeypatch):
    def forget():
        connection.close()
        for name in ("timezone", "timezone_name"):
            vars(connections["default"]).pop(name, None)

    with monkeypatch.context() as patch:
        patch.setitem(connection.settings_dict, "TIME_ZONE", "Europe/Berlin")
        forget()
        yield
    forget()


def test_a_database_in_another_time_zone_keeps_the_hour_that_comes_twice(berlin_database):
    Specimen.objects.create(pk=1, datetime=MOMENT + timedelta(minutes=40))
    Specimen.objects.create(pk=2, datetime=MOMENT)
    assert Specimen.objects.get(pk=1).datetime.tzinfo == ZoneInfo("Europe/Berlin")
    assert_served(lambda: list(Specimen.objects.filter(pk__in=[1, 2]).order_by("datetime")))


def test_without_time_zones_a_datetime_stays_naive(settings):
    settings.USE_TZ = False
    Specimen.objects.create(pk=1, datetime=MOMENT.replace(tzinfo=None))
    assert_served(lambda: Specimen.objects.get(pk=1))


def spoil(row):
    if isinstance(row, Specimen):
        row.json["a"][3]["b"] = row.char = row.file.name = "spoilt"
        row.basket.fruits.clear()
    else:
        row.grid[0].clear()
        row.pairs.clear()
        row.documents[0]["a"].clear()


def test_changing_a_result_changes_no_other():
    rows = [Specimen.objects.create(**USUAL)]
    if connection.vendor == "postgresql":
        rows.append(PostgresSpecimen.objects.create(**POSTGRES))
    for row in rows:
        for read in (
            lambda row=row: type(row).objects.get(pk=row.pk),
            lambda row=row: type(row).objects.in_bulk([row.pk])[row.pk],
        ):
            expected = truth(read)

            def read_and_spoil(read=read, expected=expected):
                result = read()
                assert picture(result) == expected
                spoil(result)

            runtime().local.clear()
            keep_in_memory(read_and_spoil)
            assert_hit(read, expected)


def test_what_the_database_computes_is_what_is_cached():
    specimen = Specimen.objects.create()
    doubles = lambda: list(Specimen.objects.filter(doubled=14))
    assert_served(doubles)
    Specimen.objects.filter(pk=specimen.pk).update(seven=8)
    assert doubles() == []
    assert Specimen.objects.get(pk=specimen.pk).doubled == 16
    specimen.seven, specimen.decimal = models.F("seven") + 1, Decimal("1.23456")
    specimen.save()
    assert_hit(lambda: Specimen.objects.get(pk=specimen.pk))
    assert Specimen.objects.get(pk=specimen.pk, doubled=18).decimal == Decimal("1.2346")


@pytest.mark.once
def test_redis_holds_a_converted_field_as_the_database_does(redis_server):
    Specimen.objects.create(pk=1, basket=Basket(["apple"]))
    Specimen.objects.get(pk=1)
    rows = locate(Specimen, None, {})[0].rows
    sealed = redis_server.client().hget(slot_key(Specimen, 1), f"v{rows.variant}")
    stored = rows.seal.decrypt(sealed, rows.variant + rows.slot("1"))
    assert b"nccyr" in stored
    assert b"apple" not in stored


def test_a_filter_on_any_field_finds_what_the_database_finds():
    for values in (USUAL, EXTREME, {}):
        Specimen.objects.create(**values)
    for name, value in [*USUAL.items(), *EXTREME.items()]:
        for rows in (Specimen.objects.order_by("pk"), Specimen.objects.filter(pk__in=range(100))):
            assert_right(lambda: [each.pk for each in rows.filter(**{name: value})])


def test_rows_named_by_key_are_sorted_as_the_database_sorts():
    keys = [Specimen.objects.create(**values).pk for values in (USUAL, {}, EXTREME)]
    for name in ("big", "boolean", "char", "date", "datetime", "decimal", "duration", "float", "time"):
        for term in (name, f"-{name}"):
            assert_cached(lambda: list(Specimen.objects.filter(pk__in=keys).order_by(term)))


def test_a_listing_can_be_ordered_by_any_field():
    for values in (USUAL, EXTREME, {}):
        Specimen.objects.create(**values)
    assert_served(lambda: list(Specimen.objects.order_by(*USUAL, "doubled")))
    assert_served(lambda: list(Specimen.objects.distinct().order_by(*USUAL, "doubled")))


def test_long_parameters_that_begin_alike_are_told_apart():
    for pk in range(1, 6):
        Specimen.objects.create(pk=pk, binary=b"x" * 100 + b"%d" % pk)
    for pk in range(1, 6):
        assert Specimen.objects.get(binary=b"x" * 100 + b"%d" % pk).pk == pk


@pytest.mark.once
def test_equal_moments_and_like_named_choices_are_not_confused():
    first, second = (models.TextChoices("Kind", {"ONLY": value}) for value in "ab")
    for value in "ab":
        Specimen.objects.create(char=value, datetime=MOMENT)
    assert [Specimen.objects.get(char=kind.ONLY).char for kind in (first, second)] == ["a", "b"]
    elsewhere = MOMENT.replace(tzinfo=timezone(timedelta(hours=1)))
    assert [Specimen.objects.filter(datetime=each).count() for each in (MOMENT, elsewhere)] == [2, 0]


@pytest.mark.once
def test_a_field_may_prepare_a_filter_differently_for_each_caller():
    Specimen.objects.create(price="5")
    assert Specimen.objects.filter(price="5").exists()
    token = currency.set("USD")
    assert not Specimen.objects.filter(price="5").exists()
    currency.reset(token)


@pytest.mark.once
def test_a_field_that_selects_its_own_sql_is_not_cached(caplog):
    Slogan.objects.create(pk=1, text="hush")
    assert_not_served(lambda: Slogan.objects.get(pk=1))
    assert caplog.text.count("the field text overrides select_format()") == 1


@pytest.mark.databases("postgresql")
def test_a_value_that_the_codec_does_not_know_is_not_cached(caplog):
    PostgresSpecimen.objects.create(pk=1, points="{[1,3)}")
    assert_not_served(lambda: PostgresSpecimen.objects.get(pk=1))
    assert caplog.text.count("the codec doesn't know psycopg.types.multirange.Multirange") == 1
