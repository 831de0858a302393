"""Writes that no Django process knows of, as those of psql or another service."""

import itertools
import random
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from time import monotonic

from chaos.catalogue import ITEMS, POPULAR, SEASONAL, SHELVES, first_slug
from chaos.history import Began, Ended, Event, Log
from chaos.journal import Database
from tools.servers import wait_until

_UPDATE = "UPDATE chaos_item SET mark = %(mark)s, {} WHERE id = %(item)s"
_STATEMENTS = [
    _UPDATE.format("active = NOT active"),
    _UPDATE.format("price = %(price)s"),
    _UPDATE.format("shelf_id = %(shelf)s"),
    "UPDATE chaos_shelf SET mark = %(mark)s, open = NOT open WHERE id = %(shelf)s",
    "INSERT INTO chaos_delivery (item_number, mark) VALUES (%(item)s, %(mark)s)",
    "DELETE FROM chaos_item WHERE id = %(seasonal)s",
    """INSERT INTO chaos_item (id, slug, shelf_id, price, stock, active, mark)
    VALUES (%(seasonal)s, %(slug)s, %(shelf)s, 0, 0, true, %(mark)s) ON CONFLICT DO NOTHING""",
]


class Outsider:
    def __init__(self, database: Database, folder: Path) -> None:
        self._database = database
        self._events: Log[Event] = Log(folder / "outsider.events")
        self._marks = itertools.count(1)

    def close(self) -> None:
        self._events.close()

    def write(self, pk: int | None = None) -> None:
        """Change this item, or else some row in some way."""
        mark, seasonal = next(self._marks), random.choice(SEASONAL)
        values = {
            "mark": mark,
            "item": pk or random.choice(POPULAR),
            "shelf": random.choice(SHELVES),
            "price": random.choice(ITEMS),
            "seasonal": seasonal,
            "slug": first_slug(seasonal),
        }
        with self._database.connect() as connection:
            connection.execute("SELECT set_config('chaos.write', %s, false)", [str(mark)])
            self._events.add([Began(mark, monotonic(), is_outside=True)])
            changed = connection.execute(
                _STATEMENTS[0] if pk else random.choice(_STATEMENTS), values
            ).rowcount
            self._events.add([Ended(mark, monotonic(), "committed" if changed else "no change")])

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
        with self._database.connect() as connection, connection.transaction():
            connection.execute("SELECT 1 FROM chaos_item WHERE id = %s FOR NO KEY UPDATE", [pk])
            wait_until(lambda: connection.execute(waiting).fetchone(), "a statement to wait for the row lock")
            yield
