from django.db import connection, transaction

from cacheguard.databases.base.connections import execute_untracked
from cacheguard.databases.base.metadata import RECORDS
from tests.core.support import stock
from tests.helpers import runtime
from tools.servers import wait_until


def write_unseen(pk, value):
    """As another service would, if the table had no triggers."""
    with transaction.atomic():
        execute_untracked(connection, "UPDATE app_item SET stock = %s WHERE id = %s", [value, pk])
        execute_untracked(connection, f"DELETE FROM {RECORDS}")


def hot_pks():
    return {int(row.pk) for row in runtime().heat.hot_rows}


def make_hot(pk):
    wait_until(lambda: [stock(pk) for _ in range(50)] and pk in hot_pks(), "the row to turn hot")


def age(client, key):
    """Put the slot's values past their logical expiry."""
    for field, meta in client.hgetall(key).items():
        if field.startswith(b"m"):
            fill, _, rest = meta.split(b" ", 2)
            client.hset(key, field, b" ".join([fill, b"1", rest]))


def forget_reads(client):
    """Let the last minute's reads run out."""
    for key in client.keys("*:reads:*"):
        client.delete(key)
