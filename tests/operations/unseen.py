from django.db import connection

from cacheguard.orm.vendors import quietly


def behind_djangos_back(sql, *params):
    """Write as psql would: no cursor of Django's shows it."""
    quietly(connection, sql, params)
