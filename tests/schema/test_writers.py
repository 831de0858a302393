"""Eight writers of unrelated tables, half of them outside Django, meet no error.

WRITERS_SECONDS=60 gives the long form.
"""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from itertools import count
from time import monotonic

import pytest
from django.db import connection, transaction
from django.db.models import F

from tests.schema.steps import deploy, manage, sql
from tools.servers import wait_until

SECONDS = float(os.environ.get("WRITERS_SECONDS", "2"))
ROWS = 10


def counters():
    from tests.schema.site.models import COUNTERS

    return COUNTERS


def write_in_django(model, turn):
    with transaction.atomic() if turn % 2 else nullcontext():
        if turn % 3:
            model.objects.filter(count__gte=0).update(count=F("count") + 1)
        else:
            sql(f"UPDATE {model._meta.db_table} SET count = count + 1")
    model.objects.get(pk=1)


def write_outside(model, turn):
    """On the driver's own connection, under the server's default isolation."""
    cursor = connection.connection.cursor()
    if connection.vendor == "mysql" and not turn:
        cursor.execute("SET SESSION TRANSACTION ISOLATION LEVEL REPEATABLE READ")
    table = model._meta.db_table
    cursor.execute("BEGIN IMMEDIATE" if connection.vendor == "sqlite" else "BEGIN")
    cursor.execute(f"SELECT count FROM {table}")
    cursor.fetchall()
    cursor.execute(f"UPDATE {table} SET count = count + 1")
    cursor.execute("COMMIT")


def write(numbers, until):
    """Write each of these tables from a thread of its own, and return how often."""

    def keep_writing(number):
        connection.ensure_connection()
        try:
            for turn in count():
                if monotonic() > until:
                    return turn
                (write_outside if number % 2 else write_in_django)(counters()[number], turn)
                if connection.vendor == "sqlite":  # whose lock is not fair, with or without us
                    threading.Event().wait(0.005)
        finally:
            connection.close()

    with ThreadPoolExecutor(len(numbers)) as pool:
        return list(pool.map(keep_writing, numbers))


def fill():
    for model in counters():
        model.objects.bulk_create(model(pk=pk + 1) for pk in range(ROWS))


def counts():
    return [model.objects.get(pk=1).count for model in counters()]


def test_eight_writers_of_unrelated_tables(site, redis_server):
    children = [deploy(site()), site()]
    children[0].call(fill)
    children[1].call(counts)
    until = monotonic() + SECONDS
    for at, child in enumerate(children):
        child.start(write, range(4 * at, 4 * at + 4), until)
    wait_until(lambda: monotonic() > until - SECONDS / 2, "half of the time", SECONDS)
    redis_server.client().flushall()  # the audit then has to claim every table again, beside the writers
    turns = [each for child in children for each in child.result(SECONDS + 30)]
    print(f"transactions of each writer: {turns}")
    assert all(turns)
    wait_until(lambda: children[0].call(counts) == turns, "every write to show", timeout=2)


def write_until_told(stop):
    cursor = connection.cursor().cursor.connection.cursor()
    while not os.path.exists(stop):  # noqa: PTH110
        cursor.execute("BEGIN IMMEDIATE")
        cursor.execute("UPDATE store_lamp SET name = 'floor'")
        threading.Event().wait(0.02)
        cursor.execute("COMMIT")
        threading.Event().wait(0.002)


@pytest.mark.databases("sqlite")
def test_migrating_to_zero_beside_a_writer(site, tmp_path):
    child, writer = deploy(site()), site()
    writer.start(write_until_told, tmp_path / "stop")
    try:
        wait_until(lambda: child.call(sql, "SELECT name FROM store_lamp") == [("floor",)], "the writer")
        assert child.call(manage, "migrate", "cacheguard", "zero")[0] == 0
    finally:
        (tmp_path / "stop").touch()
    writer.result()
    assert child.call(sql, "SELECT name FROM sqlite_master WHERE name LIKE '%cacheguard%'") == []
