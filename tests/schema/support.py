"""Writing from outside Django, and looking at what the cache makes of it."""

from contextlib import closing, contextmanager

import pytest
from django.db import connection, connections

from cacheguard import explain
from cacheguard.databases import installation as triggers
from cacheguard.databases import process
from tests.app.models import Item
from tests.helpers import cached

# Emptying only these apps' tables saves most of a test's time.
SERVING = [
    pytest.mark.django_db(transaction=True, available_apps=["cacheguard", "tests.app"]),
    pytest.mark.usefixtures("items"),
]


@contextmanager
def outsider(**settings):
    """Yield a function that runs SQL on a driver's connection of which Django knows nothing."""
    wrapper = type(connections["default"])({**connection.settings_dict, **settings})
    with closing(wrapper.get_new_connection(wrapper.get_connection_params())) as driver:
        if connection.vendor == "postgresql":
            driver.autocommit = True
        elif connection.vendor == "mysql":
            driver.autocommit(True)
        else:
            driver.isolation_level = None

        def run(sql):
            with closing(driver.cursor()) as cursor:
                cursor.execute(sql)
                return [tuple(row) for row in cursor.fetchall()] if cursor.description else None

        run.driver = driver
        yield run


def outside(*statements):
    with outsider() as run:
        return [run(sql) for sql in statements][-1]


def insert_item(pk, stock=1, table="app_item", shelf="NULL"):
    return (
        f"INSERT INTO {table} (id, name, stock, active, notes, shelf_id) "
        f"VALUES ({pk}, '', {stock}, true, '', {shelf})"
    )


def is_mysql():
    """MySQL, unlike MariaDB, needs a second statement for a fill's check and for its count of TRUNCATEs."""
    return connection.vendor == "mysql" and not connection.mysql_is_mariadb


def database():
    return process.current().database(connection)


def audit():
    """Audit now, as the heartbeat does within a second."""
    database().audit.ledger.replay(process.current().runtime.invalidate)


def backlog():
    return outside("SELECT COUNT(*) FROM cacheguard_change")[0][0]


def stock(pk=1):
    return Item.objects.get(pk=pk).stock


def stock_or_none(pk=1):
    try:
        return stock(pk)
    except Item.DoesNotExist:
        return None


def warm(read=stock):
    read()
    return cached(read)


def outcome(read=stock):
    """Return what `read` gives, and why it bypassed the cache, without the culprit."""
    with explain() as reads:
        value = read()
    return value, reads[-1].reason.partition(":")[0]


def drop_a_trigger(table="app_item"):
    own = triggers.triggers_of(connection)
    outside(own.drop_sql(next(each for each in own.installed(connection) if each.table.strip('"`') == table)))
