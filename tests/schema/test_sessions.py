"""No schema, role or time zone gets another's rows, however the switch was made."""

from contextlib import contextmanager
from contextvars import ContextVar
from hashlib import sha256

import pytest
from django.db import DatabaseError, connection, transaction
from django.db.backends.signals import connection_created
from django.db.models import Count

from cacheguard.core.audit import LedgerError
from cacheguard.databases import installation as triggers
from cacheguard.databases import vetting
from cacheguard.databases.base.connections import execute_untracked
from cacheguard.reads.admission import admit
from cacheguard.reads.routing import locate
from cacheguard.schema.tables import registry
from tests.app.models import Item
from tests.helpers import cached
from tests.schema.support import (
    SERVING,
    audit,
    database,
    insert_item,
    is_mysql,
    outcome,
    outside,
    stock,
    warm,
)
from tests.writes.support import elsewhere, run

pytestmark = SERVING
postgresql = pytest.mark.databases("postgresql")
servers = pytest.mark.databases("postgresql", "mariadb")

tenant = ContextVar("tenant", default="public")


def on_driver(sql):
    connection.ensure_connection()
    connection.connection.cursor().execute(sql)


def naming_key(key, prefix, version):
    """As django-tenants has it."""
    return f"{tenant.get()}:{prefix}:{version}:{key}"


def hashing_key(key, prefix, version):
    return sha256(f"{prefix}:{version}:{key}".encode()).hexdigest()


@pytest.fixture
def schemas(ddl):
    """North has an item 1 with 1 in stock, and south one with 2. Each has a role of its own name."""
    for name, count in [("north", 1), ("south", 2)]:
        ddl(
            f"CREATE ROLE {name} SUPERUSER; CREATE SCHEMA {name}",
            f"CREATE TABLE {name}.app_item (LIKE app_item INCLUDING ALL)",
            insert_item(1, count, f"{name}.app_item"),
            undo=f"DROP SCHEMA {name} CASCADE; DROP ROLE {name}",
        )
        run(f"SET search_path = {name}, public")
        assert triggers.install(connection) == {}
    connection.close()
    audit()


@contextmanager
def by_wrapper(name):
    def switch(execute, sql, params, many, context):
        context["cursor"].cursor.execute(f"SET search_path = {name}, public")
        return execute(sql, params, many, context)

    with connection.execute_wrapper(switch):
        yield


@contextmanager
def by_driver(name):
    on_driver(f"SET search_path = {name}, public")
    yield


@contextmanager
def by_role(name):
    run(f"SET ROLE {name}")  # the default search path begins with "$user"
    yield


@postgresql
@pytest.mark.parametrize("key_function", [None, hashing_key])
def test_tenants_that_the_key_does_not_name_are_not_served(schemas, settings, key_function, caplog):
    settings.CACHES = {"default": {**settings.CACHES["default"], "KEY_FUNCTION": key_function}}
    for switch in (by_driver, by_wrapper, by_role):
        connection.close()
        for name, count in [("north", 1), ("south", 2)] * 2:
            with switch(name):
                assert stock() == count
                assert outcome() == (count, "schemas without KEY_FUNCTION")
    assert caplog.text.count("Several schemas have its table") == 1


@postgresql
def test_a_backend_that_sets_the_path_before_each_query_is_served_by_its_key_function(schemas, settings):
    settings.CACHES = {"default": {**settings.CACHES["default"], "KEY_FUNCTION": naming_key}}
    database().needs_triggers = True

    def as_each_tenant(read):
        for name in ("north", "south"):
            token = tenant.set(name)
            with by_wrapper(name):
                yield read()
            tenant.reset(token)

    assert list(as_each_tenant(warm)) == list(as_each_tenant(lambda: cached(stock))) == [1, 2]
    outside("UPDATE south.app_item SET stock = 5")
    audit()
    assert list(as_each_tenant(stock)) == [1, 5]


@postgresql
def test_a_key_that_names_another_schema_than_the_sessions_stores_nothing(schemas, settings):
    settings.CACHES = {"default": {**settings.CACHES["default"], "KEY_FUNCTION": naming_key}}
    token = tenant.set("south")
    with by_wrapper("north"):
        assert outcome() == (1, "schemas without KEY_FUNCTION")
    with by_wrapper("south"):
        assert warm() == 2
    tenant.reset(token)


@pytest.fixture
def second_database(items, database_server, ddl):
    """Return the settings of a database in which item 1 has 2 in stock."""
    made = database_server.create("second")
    ddl(undo=[] if connection.vendor == "sqlite" else "DROP DATABASE second")
    return made


def test_a_switched_name_in_the_settings_leads_to_the_other_database(second_database, reconnect):
    reconnect(NAME=second_database["NAME"])
    with connection.schema_editor() as editor:
        editor.create_model(Item._meta.get_field("shelf").related_model)
        editor.create_model(Item)
    connection.close()
    outside(insert_item(1, 2))
    assert stock() == 2


@pytest.mark.databases("mariadb")
@pytest.mark.parametrize(
    "switch", [lambda: on_driver("USE second"), lambda: connection.connection.select_db("second")]
)
def test_use_on_the_driver_leads_to_the_other_database(second_database, switch):
    outside("CREATE TABLE second.app_item LIKE app_item", insert_item(1, 2, "second.app_item"))
    switch()
    assert outcome() == (2, "database changed")
    connection.close()
    assert cached(stock) == 10


@postgresql
def test_a_role_without_select_gets_the_databases_error(ddl):
    ddl("CREATE ROLE guest", undo="DROP ROLE guest")
    for switch in (run, on_driver, lambda _: run("SELECT set_config(%s, 'guest', false)", ["role"])):
        connection.close()
        switch("SET ROLE guest")
        with pytest.raises(DatabaseError, match="permission denied"):
            stock()
    run("RESET ROLE")
    assert warm() == 10


@postgresql
def test_a_role_that_is_set_for_each_new_connection_is_noticed(ddl):
    ddl("CREATE ROLE guest", undo="DROP ROLE guest")

    def set_role(connection, **_):
        connection.cursor().execute("SET ROLE guest")

    connection.close()
    connection_created.connect(set_role)
    try:
        connection.ensure_connection()
    finally:
        connection_created.disconnect(set_role)
    with pytest.raises(DatabaseError, match="permission denied"):
        stock()


@postgresql
def test_a_revoked_right_is_noticed(ddl):
    ddl("CREATE ROLE guest", "GRANT SELECT ON app_item TO guest", undo="DROP OWNED BY guest; DROP ROLE guest")
    audit()
    run("SET ROLE guest")
    assert warm() == 10
    outside("REVOKE SELECT ON app_item FROM guest")
    run("RESET ROLE")
    audit()
    run("SET ROLE guest")
    with pytest.raises(DatabaseError, match="permission denied"):
        stock()


@postgresql
def test_a_new_membership_drops_nothing_and_a_revoked_one_is_noticed(ddl):
    ddl(
        "CREATE ROLE readers; GRANT SELECT ON app_item TO readers",
        undo="DROP OWNED BY readers; DROP ROLE readers, guest",
    )
    audit()
    warm()
    outside("CREATE ROLE guest IN ROLE readers")
    audit()
    assert cached(stock) == 10
    run("SET ROLE guest")
    assert warm() == 10
    outside("REVOKE readers FROM guest")
    elsewhere(audit)
    with pytest.raises(DatabaseError, match="permission denied"):
        stock()


@postgresql
def test_row_security_that_is_switched_on_from_outside_is_noticed(ddl, caplog):
    ddl(
        "ALTER TABLE app_item ENABLE ROW LEVEL SECURITY",
        undo="ALTER TABLE app_item DISABLE ROW LEVEL SECURITY",
    )
    audit()
    assert outcome() == (10, "uncacheable table")
    assert "Its table is under row-level security" in caplog.text


def test_a_temporary_table_hides_the_real_one():
    run("CREATE TEMPORARY TABLE app_item AS SELECT * FROM app_item")
    execute_untracked(connection, "DELETE FROM app_item")
    execute_untracked(connection, insert_item(1, 2))
    try:
        assert (stock(), elsewhere(stock), stock()) == (2, 10, 2)
    finally:
        connection.close()


@pytest.mark.databases("mariadb")
def test_a_saved_text_is_not_taken_for_a_statement():
    """The driver writes values into the SQL."""
    with transaction.atomic():
        Item.objects.create(pk=9, notes="It's in C:\\; use it; create temporary table app_item (")
        assert admit("default", "default").in_transaction
        run("/* don't */ SET time_zone = '+09:00'")
        assert outcome() == (10, "session changed")
    connection.close()


@postgresql
def test_a_local_time_zone_holds_for_its_transaction_alone():
    before = admit("default", "default").viewpoint
    with transaction.atomic():
        run("SET LOCAL TIME ZONE 'Asia/Tokyo'")
        assert outcome() == (10, "session changed")
    assert (admit("default", "default").viewpoint, cached(stock)) == (before, 10)
    run("SET TIME ZONE 'Asia/Tokyo'")
    assert admit("default", "default").viewpoint != before
    connection.close()


@postgresql
def test_a_fill_notices_a_setting_that_a_function_changed(ddl):
    ddl(
        "CREATE FUNCTION travel() RETURNS text STABLE LANGUAGE sql "
        "AS $$ SELECT set_config('TimeZone', 'Japan', false) $$",
        insert_item(3, 5),
        undo="DROP FUNCTION travel",
    )
    audit()
    run("SELECT travel()")
    assert outcome(lambda: stock(3)) == (5, "session changed")
    assert elsewhere(lambda: outcome(lambda: stock(3))) == (5, "miss")


@postgresql
@pytest.mark.psycopg3
def test_repeatable_read_set_on_the_driver_keeps_its_snapshot():
    with transaction.atomic():
        cached(stock)
    connection.connection.isolation_level = 3
    try:
        with transaction.atomic():
            assert stock() == Item.objects.uncached().get(pk=1).stock == 10
            elsewhere(lambda: Item.objects.update(stock=3))
            assert (stock(), elsewhere(stock), stock()) == (10, 3, 10)
    finally:
        connection.close()


@servers
def test_a_write_that_django_did_not_see_is_not_stored_before_its_rollback():
    Item.objects.all().invalidate()
    with transaction.atomic():
        on_driver("UPDATE app_item SET stock = 3 WHERE id = 1")
        assert outcome() == (3, "transaction has unseen writes")
        transaction.set_rollback(True)
    assert elsewhere(stock) == 10
    with transaction.atomic():
        assert warm(lambda: stock(2)) == 10


@pytest.mark.parametrize(
    "queryset",
    [
        Item.objects.order_by("-pk").values_list("pk", "shelf__id", "shelf__name", "name"),
        Item.objects.filter(name__contains="%").values_list("pk"),
        Item.objects.values_list("stock").annotate(Count("pk")),
        Item.objects.values_list("pk").union(Item.objects.values_list("stock")).order_by("-pk")[:2],
    ],
    ids=["repeated names", "no rows", "groups", "union"],
)
def test_a_fill_returns_the_rows_of_any_select_in_one_statement(queryset, statements):
    sql, params = queryset.query.sql_with_params()
    expected, admission = run(sql, params), admit("default", "default")
    with statements() as sent:
        rows = database().vetting.select(
            connection,
            sql,
            params,
            [registry().tables["app_item"]],
            {},
            admission.viewpoint,
            database().slots,
        )
    assert [tuple(row) for row in rows] == expected
    assert len(sent) == 1 + is_mysql() or connection.vendor == "sqlite"  # which has no round trips


@postgresql
@pytest.mark.psycopg3
@pytest.mark.parametrize("comment", [" /* a */", " -- a", " /* a; b */"])
def test_a_fills_check_is_a_second_statement_after_the_querys_comment(items, statements, comment):
    def add_comment(execute, sql, *args):
        return execute(sql + comment, *args)

    Item.objects.filter(pk=1).invalidate()
    with connection.execute_wrapper(add_comment), statements() as sent:
        assert stock() == 10
    (fill,) = [sql for sql in sent if "app_item" in sql]
    assert fill.partition("\n; SELECT ")[0].endswith(comment)
    assert ("LEFT JOIN (SELECT *" in fill) == (";" in comment)
    assert cached(stock) == 10


def test_a_wrappers_own_statements_around_a_fill_are_run(items):
    answers = []

    def ask_first(execute, sql, params, many, context):
        if "app_item" in sql:
            execute("SELECT 7", None, False, context)
            answers.append(context["cursor"].fetchone()[0])
        return execute(sql, params, many, context)

    Item.objects.filter(pk=1).invalidate()
    with connection.execute_wrapper(ask_first):
        assert stock() == 10
    assert answers == [7]
    assert cached(stock) == 10


def test_a_wrapper_may_run_a_fills_query_twice(items):
    def run_twice(execute, *args):
        execute(*args)
        return execute(*args)

    Item.objects.filter(pk=1).invalidate()
    with connection.execute_wrapper(run_twice):
        assert stock() == 10
        assert list(Item.objects.filter(stock=-1).values_list("stock")) == []
    assert cached(stock) == 10


@pytest.mark.databases("mariadb")
def test_a_server_that_turns_read_only_is_taken_for_a_replica(ddl):
    ddl("SET GLOBAL read_only = 1", undo="SET GLOBAL read_only = 0")
    with pytest.raises(LedgerError, match="read-only"):
        audit()
    assert outcome() == (10, "uncacheable database")


@postgresql
def test_queries_that_are_only_shared_read_the_catalogue_once_in_each_period(items, statements, monkeypatch):
    rows = locate(Item, None, {})[0].primary
    with statements() as sent:
        for now in (0.1, 0.2, 0.1 + vetting.VETTING_LIFE):
            monkeypatch.setattr(vetting, "monotonic", lambda now=now: now)
            assert len(rows.select(["1"], {})) == 1
    assert ["relrowsecurity" in sql for sql in sent] == [True, False, True]
