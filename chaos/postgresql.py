"""A run on PostgreSQL, whose journal is a table that a trigger fills."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import psycopg

from chaos import catalogue
from chaos.history import Commit
from chaos.journal import TEMPLATE, Database, Entry, commits_of, row_of, splice
from tools.servers import PostgreSQL, PostgreSQLStandby, Proxy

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
STATEMENTS = [_JOURNAL, _USERS_TRIGGERS]


class PostgreSQLDatabase(Database):
    vendor = "postgresql"

    def __init__(self, server: PostgreSQL, name: str) -> None:
        self._server = server
        self._name = name
        self.settings = server.database(name)
        # The history up to the last failover, and that failover's number.
        self._earlier: tuple[list[Commit], int] | None = None
        server.execute("postgres", f'CREATE DATABASE "{name}" TEMPLATE {TEMPLATE}')

    @contextmanager
    def cursor(self) -> Iterator[Any]:
        host, port = self._server.host, self._server.port
        with psycopg.connect(
            host=host, port=port, user="postgres", dbname=self._name, autocommit=True
        ) as client:
            yield client.cursor()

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

    def commits(self) -> list[Commit]:
        if self._earlier:
            history, failover = self._earlier
            return splice(history, self._journal(), failover)
        return self._journal()

    def _journal(self) -> list[Commit]:
        with self.cursor() as cursor:
            cursor.execute("SELECT write, source, deleted, content FROM journal ORDER BY id")
            return commits_of(
                Entry(write, row_of(table, row), deleted) for write, table, deleted, row in cursor
            )
