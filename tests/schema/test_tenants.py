"""What happens in one tenant's schema drops nothing of another's, and all that it should of its own."""

from contextlib import contextmanager
from unittest import mock

import pytest
from django.db import connection, transaction
from django.db.models import Sum
from django.test import override_settings

from cacheguard import StaleInstanceError
from cacheguard.databases import installation as triggers
from cacheguard.databases import ledger
from cacheguard.dependencies import Change
from cacheguard.schema.tables import registry
from cacheguard.writes.tracker import tracker_of
from tests.app.models import Item, Shelf
from tests.helpers import PATIENT, cached, runtime
from tests.schema.support import SERVING, audit, backlog, database, insert_item, outcome, outside, stock, warm
from tests.schema.test_sessions import naming_key, schemas, tenant  # noqa: F401
from tests.writes.support import run

pytestmark = [*SERVING, pytest.mark.databases("postgresql")]


@contextmanager
def as_tenant(name, path=None):
    token = tenant.set(name)
    run(f"SET search_path = {path or name}, public")
    try:
        yield
    finally:
        tenant.reset(token)
        run("SET search_path = public")


def everything():
    """A row, a listing and an aggregate."""
    listing = [each.stock for each in Item.objects.order_by("name", "pk")]
    return stock(), listing, Item.objects.aggregate(total=Sum("stock"))["total"]


def of(name, how=lambda read: read()):
    with as_tenant(name):
        return how(everything)


@pytest.fixture(autouse=True)
def _tenants(schemas, settings):  # noqa: F811
    settings.CACHES = {"default": {**settings.CACHES["default"], "KEY_FUNCTION": naming_key}}
    settings.CACHEGUARD = PATIENT | {"MODELS": {"app.Item": {"queries": True}}}
    database().needs_triggers = True
    audit()
    assert [of(name, warm)[0] for name in ("north", "south", "public")] == [1, 2, 10]


def assert_only_north_has(count):
    assert of("north") == (count, [count], count)
    assert (of("south", cached), of("public", cached)) == ((2, [2], 2), (10, [10, 10], 20))


@pytest.mark.parametrize(
    "write",
    [
        lambda: Item(pk=1, stock=5).save(),
        lambda: Item.objects.update(stock=5),
        lambda: (Item.objects.all().delete(), Item.objects.create(pk=1, stock=5)),
        lambda: run("UPDATE app_item SET stock = 5"),
    ],
    ids=["save", "update", "delete and create", "raw"],
)
def test_a_write_shows_at_once_and_drops_nothing_of_other_tenants(write):
    with as_tenant("north"):
        write()
    assert_only_north_has(5)


def test_an_outside_write_drops_nothing_of_other_tenants():
    outside("UPDATE north.app_item SET stock = 5")
    audit()
    assert_only_north_has(5)


def test_a_write_counts_for_the_schema_that_it_reached_whatever_the_key_says():
    with as_tenant("south", path="north"):
        Item(pk=1, stock=5).save()
    assert_only_north_has(5)


def test_one_statement_that_writes_many_rows_of_two_tenants_reaches_both():
    outside(
        "INSERT INTO north.app_item (id, name, stock, active, notes) "
        "SELECT generate_series(2, 300), '', 0, true, ''"
    )
    audit()
    of("north"), of("south")
    outside(
        "WITH other AS (UPDATE south.app_item SET stock = 7) UPDATE north.app_item SET stock = 7",
    )
    audit()
    assert (of("north")[0], of("south")[0]) == (7, 7)


@pytest.mark.parametrize("columns", [["stock"], None])
def test_a_writer_that_knows_of_no_schema_reaches_every_tenant(columns):
    """As one of an earlier release does."""
    outside("UPDATE north.app_item SET stock = 5; DELETE FROM cacheguard_change")
    tracker_of(connection).invalidate([Change(registry().tables["app_item"], ["1"], columns, False)])
    assert of("north") == (5, [5], 5)


def test_a_shared_table_is_joined_and_written_as_ever():
    Shelf.objects.create(pk=1, name="old")
    outside("UPDATE north.app_item SET shelf_id = 1; UPDATE south.app_item SET shelf_id = 1")
    audit()

    def shelves():
        return [each.shelf.name for each in Item.objects.select_related("shelf").order_by("name")]

    with as_tenant("south"):
        assert warm(shelves) == ["old"]
    with as_tenant("north"):
        Shelf(pk=1, name="new").save()
    with as_tenant("south"):
        assert shelves() == ["new"]


def test_a_new_tenant_is_served_and_drops_nothing_of_the_others(ddl):
    ddl(undo="DROP SCHEMA east CASCADE")
    run('CREATE SCHEMA "east"')
    with as_tenant("east"):
        with transaction.atomic():
            run('CREATE TABLE "app_item" (LIKE "app_item" INCLUDING ALL)')
            run('ALTER TABLE "app_item" ADD CONSTRAINT "few" CHECK (stock < 99)')
        audit()
        Item.objects.create(pk=1, stock=3)
        assert outcome() == (3, "no triggers")
        assert of("north", cached)[0] == 1
    with as_tenant("east"):
        assert triggers.install(connection) == {}
    audit()
    of("east")
    assert of("east", warm) == (3, [3], 3)
    assert_only_north_has(1)


@pytest.mark.parametrize("is_outside", [False, True])
def test_ddl_in_one_schema_drops_only_that_tenants_rows(is_outside):
    sql = "ALTER TABLE app_item ALTER stock TYPE bigint USING stock + 4"
    if is_outside:
        outside("SET search_path = north", sql)
        audit()
    else:
        with as_tenant("north"):
            run(sql)
    assert_only_north_has(5)


def test_a_tenant_whose_table_is_dropped_gets_the_shared_one():
    outside("DROP TABLE north.app_item")
    audit()
    assert of("north") == of("north") == (10, [10, 10], 20)


def test_a_schema_that_a_new_table_could_hide_is_not_served(ddl):
    ddl("CREATE SCHEMA first", undo="DROP SCHEMA first CASCADE")
    with as_tenant("north", path="first, north"):
        assert outcome(Item.objects.count) == (1, "schemas without KEY_FUNCTION")


def test_a_save_undoes_no_write_that_the_tenants_cache_had_not_heard_of():
    outside("UPDATE north.app_item SET stock = 5")
    with as_tenant("north"):
        item = Item.objects.get(pk=1)
        audit()
        assert item.stock == 1
        item.stock -= 1
        with pytest.raises(StaleInstanceError):
            item.save()


def test_an_ordinary_race_between_a_tenants_writers_raises_nothing():
    with as_tenant("north"):
        item = Item.objects.get(pk=1)
        Item.objects.update(stock=5)
        item.stock = 9
        item.save()
    assert_only_north_has(9)


@pytest.mark.usefixtures("lone_table")
def test_a_lone_table_in_another_schema_is_served_without_a_key_function():
    audit()
    everything()
    assert warm(everything) == (1, [1], 1)
    outside(insert_item(2, 3, "north.app_item"))
    audit()
    Item.objects.filter(pk=1).update(stock=5)
    assert everything() == (5, [5, 3], 8)


def test_neither_an_audit_nor_a_writer_reads_the_catalogue_until_it_has_changed(statements, monkeypatch):
    monkeypatch.setattr(ledger, "CATALOGUE_INTERVAL", 0)
    auditor = database().audit.ledger

    def catalogue_reads():
        database()._catalogue_until = 0
        with runtime().heartbeat._beating, mock.patch.object(auditor, "inline", False), statements() as sent:
            audit()
            Shelf.objects.update(name="")
        return sum("relrowsecurity" in sql for sql in sent)

    catalogue_reads()
    outside("CREATE TEMPORARY TABLE scratch (id int PRIMARY KEY)")
    assert catalogue_reads() == 0
    outside("ALTER TABLE north.app_item RENAME notes TO remarks")
    assert catalogue_reads() == 2


@pytest.fixture
def lone_table(ddl, settings):
    """A site without tenants, which finds its items in the schema "north"."""
    settings.CACHES = {"default": {**settings.CACHES["default"], "KEY_FUNCTION": None}}
    ddl(
        "DROP TABLE south.app_item; ALTER TABLE app_item RENAME TO aside",
        "ALTER TABLE aside SET SCHEMA south",
        undo="ALTER TABLE south.aside SET SCHEMA public; ALTER TABLE public.aside RENAME TO app_item",
    )
    run("SET search_path = public, north")


@pytest.mark.usefixtures("lone_table")
def test_a_lone_table_in_another_schema_is_saved_in_one_query(statements):
    assert triggers.install(connection) == {}
    assert triggers.Installation(connection).plan() == []
    audit()
    stock()
    Item.objects.get(pk=1).save()
    item = warm(lambda: Item.objects.get(pk=1))
    item.stock = 5
    with statements() as sent:
        item.save()
    assert (len(sent), backlog(), stock()) == (1, 0, 5)
    outside("UPDATE north.app_item SET stock = 6")
    audit()
    assert stock() == 6


@pytest.mark.usefixtures("lone_table")
def test_a_write_to_a_lone_table_without_triggers_drops_only_its_row():
    with override_settings(CACHEGUARD=PATIENT | {"MODELS": {"app.Item": {"triggers": False}}}):
        assert triggers.install(connection) == {}
        Item.objects.create(pk=2, stock=2)
        audit()
        stock()
        warm()
        Item.objects.filter(pk=2).update(stock=5)
        assert cached(stock) == 1


def test_a_tenant_with_an_earlier_releases_triggers_is_invalidated_under_the_common_names():
    """That release's processes still serve it, and know no others."""
    outside(
        "DROP TABLE north.app_item; CREATE TABLE north.app_item (LIKE app_item INCLUDING ALL)",
        "CREATE FUNCTION north.earlier() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END'",
        "CREATE TRIGGER cacheguard_0123456789ab_update AFTER UPDATE ON north.app_item "
        "EXECUTE FUNCTION north.earlier('app_item')",
    )
    audit()
    dropped = set()
    outside("ALTER TABLE north.app_item ALTER stock TYPE bigint USING stock + 4")
    database().audit.ledger.replay(dropped.update)
    common = database().slots.generation(registry().tables["app_item"])
    assert common in dropped
    for sql in ("UPDATE app_item SET stock = 1", "ALTER TABLE app_item ALTER stock TYPE int"):
        with as_tenant("north"), transaction.atomic():
            run(sql)
            assert common in tracker_of(connection).write_set


def test_the_first_tenants_writes_drop_nothing_of_a_later_one(ddl):
    ddl(
        "DROP TABLE south.app_item; ALTER TABLE app_item RENAME TO aside; ALTER TABLE aside SET SCHEMA south",
        undo="ALTER TABLE south.aside SET SCHEMA public; ALTER TABLE public.aside RENAME TO app_item",
    )
    with as_tenant("north"):
        assert triggers.install(connection) == {}
    outside(
        "CREATE TABLE south.app_item (LIKE north.app_item INCLUDING ALL)", insert_item(1, 2, "south.app_item")
    )
    with as_tenant("south"):
        assert triggers.install(connection) == {}
    audit()
    of("south"), of("south", warm)
    with as_tenant("north"):
        Item(pk=1, stock=5).save()
    assert of("south", cached) == (2, [2], 2)


def test_a_tenant_that_is_not_served_pays_one_query_for_a_read_and_leaves_the_others_served(
    statements, monkeypatch
):
    """As one does that was cloned with its triggers."""
    monkeypatch.setattr("cacheguard.databases.vetting.REFUSAL_LIFE", 600)
    outside("ALTER TABLE north.app_item ENABLE TRIGGER USER")
    audit()
    with as_tenant("north"):
        assert outcome() == (1, "no triggers")
        with statements() as sent:
            stock()
    assert len(sent) == 1
    assert of("south", cached) == (2, [2], 2)


def test_ddl_on_a_tenants_table_that_wants_no_triggers_is_invalidated_under_the_common_names():
    """An earlier release goes on serving such a table after the migration."""
    with override_settings(CACHEGUARD=PATIENT | {"MODELS": {"app.Item": {"triggers": False}}}):
        audit()
        common, dropped = database().slots.generation(registry().tables["app_item"]), set()
        outside("ALTER TABLE north.app_item ALTER stock TYPE bigint USING stock + 4")
        database().audit.ledger.replay(dropped.update)
        assert common in dropped
        with as_tenant("north"), transaction.atomic():
            run("ALTER TABLE app_item ALTER stock TYPE int")
            assert common in tracker_of(connection).write_set
