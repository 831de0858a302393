"""The truth of a run. PostgreSQL itself journals each commit, so even a killed writer's is known."""

from collections.abc import Sequence
from contextlib import ExitStack
from itertools import groupby
from typing import Any

import psycopg
from django.core.management import call_command
from django.db import connection, transaction

from chaos import catalogue, project
from chaos.history import Commit, ItemRow, Row, ShelfRow
from tools.servers import PostgreSQL, PostgreSQLStandby, Proxy

TEMPLATE = "chaos"

# The triggers run inside COMMIT, and their lock is let go only once the transaction is visible. So the
# journal's order is the order of visibility, and a frozen client can't be holding that lock. They
# pass for PostgreSQL's own, or cacheguard would never take its paths for tables without a user's trigger.
_JOURNAL = """
CREATE TABLE journal (id bigserial PRIMARY KEY, write bigint, source text, deleted boolean, content jsonb);
CREATE FUNCTION journal() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    PERFORM pg_advisory_xact_lock(1);
    INSERT INTO journal (write, source, deleted, content) VALUES (
        coalesce(current_setting('chaos.write', true)::bigint, 0),
        TG_TABLE_NAME, TG_OP = 'DELETE', coalesce(to_jsonb(NEW), to_jsonb(OLD))
    );
    RETURN NULL;
END $$;
CREATE CONSTRAINT TRIGGER journal AFTER INSERT OR UPDATE OR DELETE ON chaos_item
    INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION journal();
CREATE CONSTRAINT TRIGGER journal AFTER INSERT OR UPDATE OR DELETE ON chaos_shelf
    INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION journal();
UPDATE pg_trigger SET tgisinternal = true WHERE tgname = 'journal';
"""

# A user's triggers, on a guarded table and on one that is not. Each marks an item.
_USERS_TRIGGERS = f"""
CREATE FUNCTION mark_item() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    UPDATE chaos_item SET mark = NEW.mark WHERE id = (to_jsonb(NEW) ->> TG_ARGV[0])::int + TG_ARGV[1]::int;
    RETURN NULL;
END $$;
CREATE TRIGGER mark_item AFTER UPDATE ON chaos_shelf
    FOR EACH ROW EXECUTE FUNCTION mark_item('id', {catalogue.POPULAR.start});
CREATE TRIGGER mark_item AFTER INSERT ON chaos_delivery
    FOR EACH ROW EXECUTE FUNCTION mark_item('item_number', 0);
"""


def make_template(server: PostgreSQL) -> None:
    project.configure(server.create(TEMPLATE))
    from chaos.models import Item, Shelf

    call_command("migrate", run_syncdb=True, verbosity=0)
    connection.connection.execute(_JOURNAL + _USERS_TRIGGERS)
    with transaction.atomic():
        Shelf.objects.bulk_create(Shelf(pk=pk) for pk in (*catalogue.SHELVES, catalogue.VAULT))
        Item.objects.bulk_create(
            Item(
                pk=pk,
                slug=catalogue.first_slug(pk),
                shelf_id=catalogue.VAULT if pk in catalogue.ACCOUNTS else pk % len(catalogue.SHELVES),
                price=pk,
                stock=catalogue.STOCK,
            )
            for pk in (*catalogue.ITEMS, *catalogue.SPECIAL)
        )
    connection.close()


def announce(write: int) -> None:
    """Number this thread's next transaction, behind Django's back so that the cache sees nothing of it."""
    connection.ensure_connection()
    with connection.wrap_database_errors:
        connection.connection.execute("SELECT set_config('chaos.write', %s, false)", [str(write)])


def _row(table: str, content: dict[str, Any]) -> Row:
    return ItemRow(**content) if table == "chaos_item" else ShelfRow(**content)


def splice(history: Sequence[Commit], survivor: Sequence[Commit], failover: int) -> list[Commit]:
    """Continue a history with a promoted standby's journal. The failover undoes the lost commits."""
    known = {commit.write for commit in history}
    kept = [commit for commit in survivor if commit.write in known]
    undoing = Commit(failover, {pk: None for commit in history for pk in commit.items})
    for commit in kept:
        undoing.items |= commit.items
        undoing.shelves |= commit.shelves
    return [*history, undoing, *survivor[len(kept) :]]


class Database:
    """A new copy of the template."""

    def __init__(self, server: PostgreSQL, name: str) -> None:
        self._server = server
        self._name = name
        self.settings = server.database(name)
        # The history up to the last failover, and that failover's number.
        self._earlier: tuple[list[Commit], int] | None = None
        server.execute("postgres", f'CREATE DATABASE "{name}" TEMPLATE {TEMPLATE}')

    def connect(self) -> psycopg.Connection[Any]:
        server = self._server
        return psycopg.connect(
            host=server.host, port=server.port, user="postgres", dbname=self._name, autocommit=True
        )

    def put_behind_a_proxy(self, servers: ExitStack) -> None:
        """Give the processes an address that a failover moves."""
        self._address = servers.enter_context(Proxy(self._server.port))
        self.settings["PORT"] = self._address.port

    def standby(self) -> PostgreSQLStandby:
        return PostgreSQLStandby(self._server)

    def fail_over(self, standby: PostgreSQLStandby, number: int) -> None:
        """The address leads to the standby for a while before that is promoted."""
        self._server.kill()
        self._address.target_port = standby.port
        self._server.start()  # for its journal, and for other scenarios
        self._earlier = self.commits(), number
        self._server = standby
        standby.promote()

    def _select(self, sql: str) -> list[Any]:
        with self.connect() as reader:
            return reader.execute(sql).fetchall()

    def commits(self) -> list[Commit]:
        if self._earlier:
            history, failover = self._earlier
            return splice(history, self._journal(), failover)
        return self._journal()

    def _journal(self) -> list[Commit]:
        entries = self._select("SELECT write, source, deleted, content FROM journal ORDER BY id")
        commits = []
        for write, changes in groupby(entries, key=lambda entry: entry[0]):
            commit = Commit(write)
            for _, table, deleted, content in changes:
                row = _row(table, content)
                if isinstance(row, ItemRow):
                    commit.items[row.id] = None if deleted else row
                else:
                    commit.shelves[row.id] = row
            commits.append(commit)
        return commits

    def rows(self) -> list[Row]:
        return [
            _row(table, content)
            for table in ("chaos_item", "chaos_shelf")
            for (content,) in self._select(f"SELECT to_jsonb(each) FROM {table} each")
        ]
