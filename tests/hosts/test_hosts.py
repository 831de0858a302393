"""The programs that run Django, with real workers: fresh reads, clean exits and nothing in the log."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from django.db import connection

from tests.app.models import Item
from tests.hosts.programs import CeleryWorker, Gunicorn, PgBouncer, RQWorker, Uvicorn
from tools.servers import wait_until

pytestmark = pytest.mark.databases("postgresql")

HOSTS = {
    "gunicorn": Gunicorn,
    "gevent": partial(Gunicorn, "--worker-class=gevent", GEVENT="yes"),
    "uvicorn": partial(Uvicorn, ASYNC_VIEWS="yes"),
    "celery": CeleryWorker,
    "rq": RQWorker,
}


@pytest.fixture
def pks(serving):
    return [Item.objects.create(stock=stock).pk for stock in (1, 1000)]


def assert_stays_fresh(host, pks):
    pk, other = pks

    def visit_at_once():
        """Callers that overlap reach several workers, and must not get each other's rows."""
        with ThreadPoolExecutor(4) as pool:
            *visits, bystander = pool.map(host.visit, [pk, pk, pk, other])
        assert bystander["stocks"] == [1000]
        return visits

    def is_cached(stock):
        visits = visit_at_once()
        assert [each["stocks"] for each in visits] == [[stock]] * len(visits)
        pids.update(each["pid"] for each in visits if each["tier"] in ("memory", "redis"))
        return len(pids) >= 2 and all(each["tier"] in ("memory", "redis") for each in visits)

    pids = set()
    wait_until(partial(is_cached, 1), "two workers to cache the row")
    Item.objects.filter(pk=pk).update(stock=2)
    wait_until(partial(is_cached, 2), "our write to be cached")
    assert host.visit(pk, 3)["stocks"] == [3]
    assert Item.objects.get(pk=pk).stock == 3
    wait_until(partial(is_cached, 3), "a worker's write to be cached")
    connection.connection.execute(f"UPDATE {Item._meta.db_table} SET stock = 4 WHERE id = {pk}")
    wait_until(lambda: all(each["stocks"] == [4] for each in visit_at_once()), "a write from outside to show")


@pytest.mark.parametrize("name", HOSTS)
def test_a_host_reads_fresh_rows_and_ends_cleanly(pks, name):
    with HOSTS[name]() as host:
        assert_stays_fresh(host, pks)
        assert host.stop() == (0, "")


def test_pgbouncer_in_transaction_mode(pks, database_server):
    with (
        PgBouncer(database_server, pool_size=2) as pooler,
        Gunicorn(TEST_DATABASES=pooler.databases()) as host,
    ):
        assert_stays_fresh(host, pks)
        assert host.stop() == (0, "")
