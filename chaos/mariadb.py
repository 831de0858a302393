"""A run on MariaDB, whose journal is its binary log. Each write has a GTID domain of its own."""

import re
import subprocess
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import pymysql  # type: ignore[import-untyped]

from chaos import catalogue
from chaos.history import Commit
from chaos.journal import TEMPLATE, Database, Entry, commits_of, row_of
from tools.servers import MariaDB
from tools.servers.process import find_program

# A user's triggers, on a guarded table and on one that is not. Each marks an item.
STATEMENTS = [
    f"""CREATE TRIGGER mark_shelved AFTER UPDATE ON chaos_shelf FOR EACH ROW
    UPDATE chaos_item SET mark = NEW.mark WHERE id = NEW.id + {catalogue.POPULAR.start}""",
    """CREATE TRIGGER mark_delivered AFTER INSERT ON chaos_delivery FOR EACH ROW
    UPDATE chaos_item SET mark = NEW.mark WHERE id = NEW.item_number""",
]

_TRANSACTION = re.compile(r"^#\d+ +[\d:]+ server id .*\tGTID (\d+)-", re.MULTILINE)
_CHANGE = re.compile(r"^### (INSERT INTO|UPDATE|DELETE FROM) `[^`]*`\.`(\w+)`\n", re.MULTILINE)
# A negative number is followed by its unsigned reading.
_VALUE = re.compile(r"^###   @\d+=(?:'(.*)'|(-?\d+))", re.MULTILINE)


class LoggingMariaDB(MariaDB):
    _own_options = (*MariaDB._own_options, "--log-bin=log", "--binlog-format=ROW", "--server-id=1")


class MariaDBDatabase(Database):
    vendor = "mysql"

    def __init__(self, server: MariaDB, name: str) -> None:
        self._server = server
        self._name = name
        self.settings = server.create(name)
        server.execute(name, "FLUSH BINARY LOGS")
        self._log = server.directory / "data" / server.execute(name, "SHOW MASTER STATUS").split()[0]
        # A move to another shelf would lock that shelf, and so deadlock with the user's trigger.
        without_key = re.sub(r",\n *CONSTRAINT `chaos_item_shelf_id[^\n]*", "", server.dump(TEMPLATE))
        server.execute(name, without_key)

    @contextmanager
    def cursor(self) -> Iterator[Any]:
        place = {"host": self._server.host, "port": self._server.port, "database": self._name}
        with closing(pymysql.connect(user="root", autocommit=True, **place)) as client:
            yield client.cursor()

    def commits(self) -> list[Commit]:
        command = [str(find_program("mariadb-binlog")), "--no-defaults", "-v", "--base64-output=decode-rows"]
        logs = sorted(path for path in self._log.parent.glob("log.[0-9]*") if path >= self._log)
        text = subprocess.check_output([*command, f"--database={self._name}", *map(str, logs)], text=True)
        return commits_of(self._entries(text))

    def _entries(self, text: str) -> Iterator[Entry]:
        columns = {
            table: self._server.execute(self._name, f"SHOW COLUMNS FROM {table}").splitlines()
            for table in ("chaos_item", "chaos_shelf")
        }
        _, *events = _TRANSACTION.split(text)
        for domain, event in zip(events[::2], events[1::2], strict=True):
            _, *changes = _CHANGE.split(event)
            for verb, table, images in zip(changes[::3], changes[1::3], changes[2::3], strict=True):
                if table in columns:
                    names = [line.split()[0] for line in columns[table]]
                    values = [int(number) if number else string for string, number in _VALUE.findall(images)]
                    row = row_of(table, dict(zip(names, values[-len(names) :], strict=True)))
                    yield Entry(int(domain), row, verb == "DELETE FROM")
