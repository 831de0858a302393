"""Chooses the classes for a connection's database vendor."""

from cacheguard.databases.base.catalogue import Vendor
from cacheguard.databases.base.triggers import Triggers
from cacheguard.databases.base.writes import Execution
from cacheguard.databases.mysql.catalogue import MySQL
from cacheguard.databases.mysql.triggers import MySQLTriggers
from cacheguard.databases.mysql.writes import MySQLExecution
from cacheguard.databases.postgresql.catalogue import PostgreSQL
from cacheguard.databases.postgresql.triggers import PostgreSQLTriggers
from cacheguard.databases.postgresql.writes import PostgreSQLExecution
from cacheguard.databases.sqlite.catalogue import SQLite
from cacheguard.databases.sqlite.triggers import SQLiteTriggers
from cacheguard.databases.sqlite.writes import SQLiteExecution
from cacheguard.schema.types import Connection

_VENDORS = {"postgresql": PostgreSQL, "mysql": MySQL, "sqlite": SQLite}
_TRIGGERS = {"postgresql": PostgreSQLTriggers, "mysql": MySQLTriggers, "sqlite": SQLiteTriggers}
_MYSQL_DRIVERS = ("MySQLdb", "pymysql")
EXECUTIONS: dict[str, type[Execution]] = {
    "postgresql": PostgreSQLExecution,
    "mysql": MySQLExecution,
    "sqlite": SQLiteExecution,
}


def _name(connection: Connection) -> str:
    """Another driver may not show us its statements and transactions, so its database counts as unknown."""
    driver = getattr(getattr(connection, "Database", None), "__name__", "")
    return connection.vendor if connection.vendor != "mysql" or driver in _MYSQL_DRIVERS else ""


def vendor_of(connection: Connection) -> Vendor:
    return _VENDORS.get(_name(connection), Vendor)()


def triggers_of(connection: Connection) -> Triggers:
    return _TRIGGERS.get(_name(connection), Triggers)(vendor_of(connection))
