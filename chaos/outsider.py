"""Writes that no Django process knows of, as those of psql or another service."""

import itertools
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from time import monotonic, monotonic_ns

from chaos.catalogue import ITEMS, ORDER, PAGES, POPULAR, SEASONAL, SHELVES, first_slug
from chaos.history import Began, Ended, Event, Log, ValueSet
from chaos.journal import NUMBERING, TAKE_TURN, Database
from tools.servers import Redis, wait_until

_UPDATE = "UPDATE chaos_item SET mark = %(mark)s, {} WHERE id = %(item)s"
_STATEMENTS = [
    _UPDATE.format("active = NOT active"),
    _UPDATE.format("price = %(price)s"),
    _UPDATE.format("shelf_id = %(shelf)s"),
    "UPDATE chaos_shelf SET mark = %(mark)s, open = NOT open WHERE id = %(shelf)s",
    "INSERT INTO chaos_delivery (item_number, mark) VALUES (%(item)s, %(mark)s)",
    "DELETE FROM chaos_item WHERE id = %(seasonal)s",
    """INSERT INTO chaos_item (id, slug, shelf_id, price, stock, active, mark)
    VALUES (%(seasonal)s, %(slug)s, %(shelf)s, 0, 0, true, %(mark)s) {or_nothing}""",
]
_OR_NOTHING = {"postgresql": "ON CONFLICT DO NOTHING", "mysql": "ON DUPLICATE KEY UPDATE id = id"}
# As Django's connections are. Under MariaDB's default, an update of a row that has just changed fails.
_READ_COMMITTED = {
    "postgresql": "CHARACTERISTICS AS TRANSACTION ISOLATION LEVEL READ COMMITTED",
    "mysql": "TRANSACTION ISOLATION LEVEL READ COMMITTED",
}


class Outsider:
    def __init__(self, database: Database, folder: Path) -> None:
        self._database = database
        self._events: Log[Event] = Log(folder / "outsider.events")
        self._marks = itertools.count(1)

    def close(self) -> None:
        self._events.close()

    def write(self, pk: int | None = None) -> None:
        """Change this item, or else some row in some way."""
        seasonal = random.choice(SEASONAL)
        values = {
            "item": pk or random.choice(POPULAR),
            "shelf": random.choice(SHELVES),
            "price": random.choice(ITEMS),
            "seasonal": seasonal,
            "slug": first_slug(seasonal),
        }
        statement = _STATEMENTS[0] if pk else random.choice(_STATEMENTS)
        self._run(statement.format(or_nothing=_OR_NOTHING[self._database.vendor]), values)

    def pay(self) -> None:
        self._run("UPDATE chaos_item SET stock = stock + 1 WHERE id = %(item)s", {"item": ORDER})

    def _run(self, statement: str, values: Mapping[str, object]) -> None:
        mark, vendor = next(self._marks), self._database.vendor
        with self._database.cursor() as cursor:
            if vendor == "mysql" and "%(seasonal)s" in statement:
                cursor.execute(TAKE_TURN)
            cursor.execute(NUMBERING[vendor].format(mark))
            self._events.add([Began(mark, monotonic(), is_outside=True)])
            cursor.execute(statement, {"mark": mark, **values})
            self._events.add([Ended(mark, monotonic(), "committed" if cursor.rowcount else "no change")])

    def count_hits(self) -> None:
        """Write one of the unrelated tables."""
        table = random.choice(["chaos_click", "chaos_visit"])
        with self._database.cursor() as cursor:
            cursor.execute("SET SESSION " + _READ_COMMITTED[self._database.vendor])
            cursor.execute(f"UPDATE {table} SET hits = hits + 1 WHERE page = %s", [random.choice(PAGES)])

    @contextmanager
    def in_mid_transaction(self) -> Iterator[None]:
        """Hold uncommitted rows in a table that nobody else writes."""
        with self._database.cursor() as cursor:
            cursor.execute("BEGIN")
            cursor.execute("INSERT INTO chaos_download (page, hits) VALUES (0, 0), (1, 0)")
            yield
            cursor.execute("COMMIT")

    def store_value(self, redis: Redis) -> None:
        with redis.client() as client:
            client.set(":1:outside", number := monotonic_ns())
        self._events.add([ValueSet("outside", number, monotonic(), is_outside=True)])

    @contextmanager
    def recording(self) -> Iterator[int]:
        """Record what happens meanwhile as one outside write, and yield its number."""
        mark = next(self._marks)
        self._events.add([Began(mark, monotonic(), is_outside=True)])
        yield mark
        self._events.add([Ended(mark, monotonic(), "committed")])

    @contextmanager
    def blocking(self, pk: int) -> Iterator[None]:
        """Hold an item's row lock. The block begins once another statement waits for it."""
        waiting = "SELECT 1 FROM pg_locks WHERE NOT granted AND pg_backend_pid() = ANY(pg_blocking_pids(pid))"
        with self._database.cursor() as cursor:
            cursor.execute("BEGIN")
            cursor.execute("SELECT 1 FROM chaos_item WHERE id = %s FOR NO KEY UPDATE", [pk])
            wait_until(lambda: cursor.execute(waiting).fetchone(), "a statement to wait for the row lock")
            yield
