"""The truth of a run. PostgreSQL itself journals each commit, so even a killed writer's is known."""

from itertools import groupby
from typing import Any

import psycopg
from django.core.management import call_command
from django.db import connection, transaction

from chaos import catalogue, project
from chaos.history import Commit, ItemRow, Row, ShelfRow
from tools.servers import PostgreSQL

TEMPLATE = "chaos"

# The triggers run inside COMMIT, and their lock is let go only once the transaction is visible. So the
# journal's order is the order of visibility, and a frozen client can't be holding that lock.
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
"""


def make_template(server: PostgreSQL) -> None:
    project.configure(server.create(TEMPLATE))
    from chaos.models import Item, Shelf

    call_command("migrate", run_syncdb=True, verbosity=0)
    connection.connection.execute(_JOURNAL)
    with transaction.atomic():
        Shelf.objects.bulk_create(Shelf(pk=pk) for pk in catalogue.SHELVES)
        Item.objects.bulk_create(
            Item(
                pk=pk,
                slug=catalogue.first_slug(pk),
                shelf_id=pk % len(catalogue.SHELVES),
                price=pk,
                stock=catalogue.STOCK,
            )
            for pk in catalogue.ITEMS
        )
    connection.close()


def announce(write: int) -> None:
    """Number this thread's next transaction, behind Django's back so that the cache sees nothing of it."""
    connection.ensure_connection()
    connection.connection.execute("SELECT set_config('chaos.write', %s, false)", [str(write)])


def _row(table: str, content: dict[str, Any]) -> Row:
    return ItemRow(**content) if table == "chaos_item" else ShelfRow(**content)


class Database:
    """A new copy of the template."""

    def __init__(self, server: PostgreSQL, name: str) -> None:
        self._server = server
        self._name = name
        self.settings = server.database(name)
        with self._connect("postgres") as admin:
            admin.execute(f'CREATE DATABASE "{name}" TEMPLATE {TEMPLATE}')

    def _connect(self, name: str) -> psycopg.Connection[Any]:
        server = self._server
        return psycopg.connect(
            host=server.host, port=server.port, user="postgres", dbname=name, autocommit=True
        )

    def _select(self, sql: str) -> list[Any]:
        with self._connect(self._name) as reader:
            return reader.execute(sql).fetchall()

    def commits(self) -> list[Commit]:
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
