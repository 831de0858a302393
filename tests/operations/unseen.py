from django.db import connection

from cacheguard.databases.base.connections import execute_untracked
from cacheguard.databases.process import current
from cacheguard.schema.tables import registry


def from_outside(sql, *params):
    """Run SQL as psql would: no cursor of Django's shows it, and only the triggers do."""
    execute_untracked(connection, sql, params)


def behind_djangos_back(sql, *params):
    """Write to a guarded table as if its triggers were switched off, so that the cache never hears of it."""
    (table,) = (each for each in registry().tables.values() if each.db_table in sql.split())
    with current().database(connection).marked(connection, table, sql) as marked:
        execute_untracked(connection, marked, params)
