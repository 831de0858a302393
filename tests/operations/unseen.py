from django.db import connection

from cacheguard.orm.schema.vendors import execute_untracked


def behind_djangos_back(sql, *params):
    """Write as psql would: no cursor of Django's shows it."""
    execute_untracked(connection, sql, params)
