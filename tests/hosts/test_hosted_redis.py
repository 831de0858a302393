"""The restrictions of hosted services, each on a real Redis with an ACL or behind a proxy."""

import io
from contextlib import suppress

import pytest
from django.core.cache import cache
from django.core.management import CommandError, call_command

from cacheguard import signals
from cacheguard.core.client.diagnosis import diagnose
from tests.app.models import Book, Item
from tests.backend.support import never
from tests.core.support import assert_heals, cache_at, outcome, received, set_stock, stock
from tests.helpers import PATIENT, keep_in_memory, runtime, tier_of
from tests.hosts.service import REDIS_6, STRICT, Service
from tools.servers import wait_until

pytestmark = pytest.mark.once


@pytest.fixture(autouse=True)
def _patience(configure):
    configure(PATIENT)


@pytest.fixture
def behind(settings, servers, redis):
    def behind(**restrictions):
        settings.CACHES = cache_at(servers(Service(redis.port, **restrictions)).url, LOCAL=True)

    return behind


@pytest.fixture
def without(settings, redis, client):
    def without(rule):
        client.execute_command("ACL", "SETUSER", "shop", "on", ">secret", "~*", "&*", "+@all", rule)
        settings.CACHES = cache_at(redis.url, USERNAME="shop", PASSWORD="secret")

    return without


def use_the_whole_cache_api():
    data = {f"key{number}": number for number in range(20)}
    assert (cache.set_many(data), cache.get_many(data), cache.incr("key1")) == ([], data, 2)
    assert cache.get_or_set("computed", lambda: "value") == cache.get_or_set("computed", never)
    cache.get_or_set("overtaken", lambda: cache.delete("overtaken"))
    with cache.lock("lock") as lock:
        assert lock.extend(5)
    assert cache.delete_pattern("key*") == 20
    assert cache.keys("*") == ["computed"]
    cache.clear()
    assert cache.get("computed") is None


def status():
    """Whether the command succeeded, and what it said."""
    said = io.StringIO()
    with suppress(SystemExit):
        try:
            call_command("cacheguard", "status", stdout=said, stderr=said)
        except CommandError as error:
            return False, f"{said.getvalue()} {error}"
        return True, said.getvalue()
    return False, said.getvalue()


@pytest.mark.parametrize("sharded", [False, True])
def test_rows_are_served_where_scripts_may_use_only_their_own_keys_and_no_info(behind, peer, sharded, caplog):
    behind(scripts=STRICT, sharded=sharded)
    pks = [item.pk for item in Item.objects.bulk_create(Item(stock=1) for _ in range(10))]
    writer = peer()
    for read in (lambda: Item.objects.in_bulk(pks), Book.objects.count):
        wait_until(lambda read=read: tier_of(read) in ("redis", "memory"), "a cached read")
    keep_in_memory(lambda: stock(pks[0]))
    writer.call(set_stock, pks[0], 2)
    Book.objects.create()
    assert (stock(pks[0]), Book.objects.count()) == (2, 1)
    assert Item.objects.filter(pk__in=pks).pin() == 10
    use_the_whole_cache_api()
    assert (runtime().link.sharded, diagnose(runtime().link), status()[0]) == (sharded, [], True)
    assert caplog.messages == []


RESTRICTIONS = {
    "Redis 6.2.14 is too old": lambda behind, _: behind(
        scripts=REDIS_6, info={"server": "redis_version:6.2.14\r\n"}
    ),
    "Redis gives no master_replid": lambda behind, _: behind(info={"replication": ""}),
    "the Redis ACL forbids INFO": lambda _, without: without("-info"),
    "Redis refuses a script": lambda _, without: without("-time"),
}


@pytest.mark.parametrize("cause", RESTRICTIONS)
def test_where_rows_cannot_be_served_the_rest_works_and_the_cause_is_named(
    behind, without, pk, cause, caplog
):
    RESTRICTIONS[cause](behind, without)
    with received(signals.breaker_closed) as closed:
        assert outcome(pk)[:2] == (1, "database")
        set_stock(pk, 2)
        assert outcome(pk)[:2] == (2, "database")
        assert not (runtime().breaker.is_open and runtime().link.is_fit())
    (message,) = caplog.messages
    assert (cause in message, closed) == (True, [])
    use_the_whole_cache_api()
    succeeded, said = status()
    assert (succeeded, cause in said) == (False, True)


def test_rows_come_back_once_the_scripts_are_allowed(without, client, pk):
    without("-time")
    assert outcome(pk) == (1, "database", "redis away")
    client.execute_command("ACL", "SETUSER", "shop", "+time")
    assert_heals(pk, 1)
