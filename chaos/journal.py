"""The truth of a run. The database itself journals each commit, so even a killed writer's is known."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, closing
from itertools import groupby
from typing import Any, NamedTuple

from django.core.management import call_command
from django.db import connection, transaction

from chaos import catalogue, project
from chaos.history import Commit, ItemRow, Row, ShelfRow

TEMPLATE = "chaos"
# What numbers a session's next transactions, on each database.
NUMBERING = {
    "postgresql": "SELECT set_config('chaos.write', '{}', false)",
    "mysql": "SET SESSION gtid_domain_id = {}",
}
# On MariaDB, writers of the unique index would deadlock each other without any cache. So they take turns.
TAKE_TURN, END_TURN = "SELECT GET_LOCK('slugs', 60)", "SELECT RELEASE_LOCK('slugs')"


class Entry(NamedTuple):
    """One row that a write has left, or deleted."""

    write: int
    row: Row
    is_deleted: bool


def migrate_and_seed(settings: dict[str, Any], redis_url: str, statements: Sequence[str]) -> None:
    """Make the template, with these statements run on its tables. A process can do this only once."""
    project.configure(settings, {"LOCATION": redis_url})  # without a cache, it would get no triggers
    from chaos.models import Click, Item, Shelf, Visit

    call_command("migrate", run_syncdb=True, verbosity=0)
    for statement in statements:
        run_unseen(statement)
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
        Click.objects.bulk_create(Click(page=page) for page in [*catalogue.PAGES] * 10)
        Visit.objects.bulk_create(Visit(page=page) for page in [*catalogue.PAGES] * 10)
    connection.close()


def run_unseen(sql: str) -> None:
    """Run a statement behind Django's back, so that the cache sees nothing of it."""
    connection.ensure_connection()
    with connection.wrap_database_errors, closing(connection.connection.cursor()) as cursor:
        cursor.execute(sql)


def announce(write: int) -> None:
    """Number this thread's next transaction."""
    run_unseen(NUMBERING[connection.vendor].format(write))


def row_of(table: str, content: Mapping[str, Any]) -> Row:
    return ItemRow(**content) if table == "chaos_item" else ShelfRow(**content)


def commits_of(entries: Iterable[Entry]) -> list[Commit]:
    commits = []
    for write, changes in groupby(entries, key=lambda entry: entry.write):
        commits.append(commit := Commit(write))
        for _, row, is_deleted in changes:
            if isinstance(row, ItemRow):
                commit.items[row.id] = None if is_deleted else row
            else:
                commit.shelves[row.id] = row
    return commits


def splice(history: Sequence[Commit], survivor: Sequence[Commit], failover: int) -> list[Commit]:
    """Continue a history with a promoted standby's journal. The failover undoes the lost commits."""
    known = {commit.write for commit in history}
    kept = [commit for commit in survivor if commit.write in known]
    undoing = Commit(failover, {pk: None for commit in history for pk in commit.items})
    for commit in kept:
        undoing.items |= commit.items
        undoing.shelves |= commit.shelves
    return [*history, undoing, *survivor[len(kept) :]]


class Database(ABC):
    """A new copy of the template."""

    vendor: str
    settings: dict[str, Any]

    @abstractmethod
    def cursor(self) -> AbstractContextManager[Any]:
        """Return the cursor of a new connection under autocommit, of which Django knows nothing."""

    @abstractmethod
    def commits(self) -> list[Commit]:
        """Return them in the order in which they became visible. The first one made the rows."""

    def rows(self) -> list[Row]:
        rows = []
        with self.cursor() as cursor:
            for table, kind in (("chaos_item", ItemRow), ("chaos_shelf", ShelfRow)):
                names = kind.__struct_fields__
                cursor.execute(f"SELECT {', '.join(names)} FROM {table}")
                rows += [row_of(table, dict(zip(names, row, strict=True))) for row in cursor.fetchall()]
        return rows
