"""The core's reads and writes on a table that is only a dict, with their round trips counted."""

from dataclasses import replace
from unittest import mock

import pytest
from msgspec import DecodeError, msgpack

from cacheguard.conf import Policy
from cacheguard.core import audit as auditing
from cacheguard.core.audit import Audit
from cacheguard.core.clock import monotonic
from cacheguard.core.errors import Bypass, Contended
from cacheguard.core.read.read_slots import Kept
from cacheguard.core.read.read_through import ReadThrough
from cacheguard.core.slots import inspection, scripts
from cacheguard.core.slots.commands import BATCH_BYTES
from cacheguard.core.slots.exercise import exercise
from cacheguard.core.slots.log import LOG
from cacheguard.core.slots.source import CodecError, Source
from tests.core.support import get_acquainted, holders
from tests.helpers import redis_trips, runtime
from tools.servers import wait_until

pytestmark = [pytest.mark.once, pytest.mark.usefixtures("long_trust", "long_lease")]


def decode(payload):
    try:
        return msgpack.decode(payload, type=tuple)
    except DecodeError as error:
        raise CodecError from error


class Shop:
    """Products with their makers, and one listing of all products."""

    def __init__(self, **policy):
        self.rows = {"product": {"1": (1, "a"), "2": (2, "b")}, "maker": {"a": ("Ann",), "b": ("Bo",)}}
        self.products, self.makers = (
            Source(
                f"{name}:",
                "v",
                Policy(**policy),
                msgpack.encode,
                decode,
                (f"{name}s",),
                fleet_name=f"db\n{name}",
            )
            for name in self.rows
        )
        generations = ("products", "makers", *(f"column:{number}" for number in range(20)))
        self.listings = replace(
            self.products, prefix="list:", generations=generations, fleet_name="", is_result=True
        )
        self.audit = runtime().audits.setdefault("shop", Audit("shop", mock.Mock(inline=True)))
        self.selects = 0
        self.after_select = lambda: None
        runtime().heartbeat.require(self.audit, monotonic())
        get_acquainted()

    def reading(self, **options):
        return ReadThrough(runtime(), self.audit, **options)

    def select(self, table, keys):
        self.selects += 1
        found = {key: self.rows[table][key] for key in keys if key in self.rows[table]}
        self.after_select()
        return found

    def product(self, key):
        return self.reading().get(self.products, [key], lambda keys, _: self.select("product", keys)).get(key)

    def page(self, name="all", between=lambda: None):
        if entry := runtime().lease.recall(name):
            return entry.value.values
        reading = self.reading()

        def load_listing(keys, stamp):
            reading.prefill(self.makers, self.rows["maker"])
            products = self.select("product", self.rows["product"])
            reading.prefill(self.products, products)
            return {name: tuple(products)}

        keys = reading.get(self.listings, [name], load_listing)[name]
        between()
        products, makers = reading.get_many(
            [
                (self.products, keys, lambda keys, _: self.select("product", keys)),
                (self.makers, ["a", "b"], lambda keys, _: self.select("maker", keys)),
            ]
        )
        reading.confirm()
        page = [(products[key][0], *makers[products[key][1]]) for key in keys]
        reading.remember(name, Kept(page))
        return page

    def write(self, key, row, *names):
        lock = runtime().write_lock([f"product:{key}", *names])
        lock.acquire()
        self.rows["product"][key] = row
        lock.release()

    def cost(self, read, *args):
        """Returns the round trips to Redis, and the SELECTs."""
        before = self.selects
        with redis_trips() as trips:
            read(*args)
        return len(trips), self.selects - before


PAGE = [(1, "Ann"), (2, "Bo")]


@pytest.fixture
def shop(configure):
    return Shop()


def test_a_row_is_in_memory_from_its_fill(shop):
    assert [shop.cost(shop.product, "1") for _ in range(2)] == [(2, 1), (0, 0)]


def test_a_young_process_does_not_lose_all_its_rows_when_its_first_hold_ends(shop):
    shop.product("1")
    generation = runtime().local.entries[None, "products"]
    generation.created -= 5
    generation.expires -= 5
    first_hold_ends = generation.expires
    runtime().lease._born -= 5
    assert shop.cost(shop.product, "2") == (2, 1)
    assert runtime().local.entries[shop.products, "2"].expires > first_hold_ends + 20


def test_a_generation_is_not_held_anew_by_each_read_without_a_lease(shop, client):
    shop.product("1")
    generation, name = runtime().local.entries[None, "products"], runtime().link.key("products")
    generation.created += 60  # however slow the machine is
    runtime().lease.lapse()
    before = client.hgetall(name)
    assert shop.cost(shop.product, "2") == (2, 1)
    assert (runtime().local.entries[None, "products"], client.hgetall(name)) == (generation, before)
    assert runtime().local.entries[shop.products, "2"].expires <= generation.expires


@pytest.mark.parametrize("generation", ["replaced", "missing", "locked"])
def test_a_held_generation_stamps_nothing_without_a_lease_unless_redis_still_has_it(shop, client, generation):
    shop.product("1")
    runtime().local.entries[None, "products"].created += 60
    runtime().local.drop((shop.products, "1"))
    runtime().lease.lapse()
    shop.rows["product"]["1"], name = (7, "a"), runtime().link.key("products")
    if generation == "replaced":
        client.hset(name, "v", "another")
    else:
        client.delete(name)
    if generation == "locked":
        runtime().log.lock(["products"], "another")
        with pytest.raises(Contended, match="write lock"):
            shop.product("1")
    else:
        assert shop.product("1") == (7, "a")
        assert runtime().local.entries[None, "products"].value == client.hget(name, "v").decode()
        assert len(holders(client, name)) == 1


def test_a_missing_row_costs_two_trips_and_is_in_memory_from_its_second_read(shop):
    shop.products = replace(shop.products, absence=("rows",))
    assert [shop.cost(shop.product, "3") for _ in range(3)] == [(2, 1), (1, 0), (0, 0)]
    shop.write("4", (4, "a"), "rows")
    assert shop.cost(shop.product, "3") == (2, 1)


def test_a_listing_misses_in_one_select_and_is_in_memory_from_its_fill(shop):
    assert [shop.cost(shop.page) for _ in range(2)] == [(2, 1), (0, 0)]
    assert runtime().local.recall("all").value.values == PAGE
    runtime().invalidate(["column:0"])
    assert [shop.cost(shop.page) for _ in range(2)] == [(2, 1), (0, 0)]


@pytest.mark.parametrize("memory", ["cleared", "lapsed", "off"])
def test_a_listing_with_the_rows_of_two_tables_takes_two_trips_from_redis(configure, memory):
    shop = Shop(local=memory != "off")
    shop.page()
    runtime().local.clear()
    if memory == "lapsed":
        runtime().lease.lapse()
    assert shop.cost(shop.page) == (2, 0)


def test_thirty_reads_after_the_lease_has_lapsed_take_one_trip(shop):
    def pages():
        return [shop.page(str(number)) for number in range(30)]

    pages(), pages()
    runtime().lease.lapse()
    assert shop.cost(pages) == (1, 0)


def test_thirty_reads_after_a_long_pause_take_two_trips_and_an_audit(shop, client, monkeypatch):
    def pages():
        return [shop.page(str(number)) for number in range(30)]

    pages(), pages()
    monkeypatch.setattr(auditing, "TRUST", 10)
    with runtime().heartbeat._beating:
        shop.audit.began -= 11
        shop.audit.trusted_until = 0.0
        client.delete(runtime().link.key(runtime().fleet))
        runtime().lease.lapse()
        shop.audit.ledger.replay.reset_mock()
        assert (shop.cost(pages), shop.audit.ledger.replay.call_count) == ((2, 0), 1)


@pytest.mark.parametrize("slot", ["product:1", "maker:b", "column:7", "makers"])
def test_a_remembered_answer_ends_with_any_slot_that_it_was_made_of(shop, slot):
    shop.page(), shop.page()
    runtime().invalidate(["product:9"])
    assert slot in runtime().local.recall("all").slots
    runtime().invalidate([slot])
    assert runtime().local.recall("all") is None


def test_the_hits_of_a_remembered_answer_count_for_its_rows(shop):
    shop.page(), shop.page()
    with runtime().heartbeat._beating:
        runtime().local.sweep()
        shop.page(), shop.page()
        assert runtime().local.sweep()[shop.makers, "b"] == 2


@pytest.mark.parametrize("local", [True, False])
def test_a_write_between_two_steps_is_never_mixed_with_what_came_before(configure, local):
    shop = Shop(local=local)
    shop.page()
    runtime().local.drop("all")
    with pytest.raises(Contended, match="concurrent write"):
        shop.page(between=lambda: shop.write("1", (7, "a"), "column:0"))
    assert runtime().local.recall("all") is None


@pytest.mark.parametrize("trace", ["kept", "slot evicted", "log lost"])
@pytest.mark.parametrize("locked", ["before the read", "after the select"])
def test_a_prefilled_row_is_not_stored_over_a_write(shop, client, locked, trace):
    lock = runtime().write_lock(["product:1"])

    def commit():
        shop.after_select = lambda: None
        if locked == "after the select":
            lock.acquire()
        shop.rows["product"]["1"] = (7, "a")
        lock.release()
        if trace != "kept":
            client.delete(runtime().link.key("product:1" if trace == "slot evicted" else LOG))

    if locked == "before the read":
        lock.acquire()
    shop.after_select = commit
    assert shop.page() == PAGE
    assert shop.cost(shop.product, "2")[1] == (trace == "log lost")
    assert shop.product("1") == (7, "a")


def test_a_prefilled_row_is_not_stored_under_a_lock(shop):
    runtime().write_lock(["product:1"]).acquire()
    assert shop.page() == PAGE
    assert list(inspection.served(runtime().slots, shop.products, ["1", "2"])) == ["2"]


def test_a_rejected_value_is_loaded_again_under_the_fill_token(shop):
    shop.product("1")
    shop.rows["product"]["1"], reading = (7, "a"), shop.reading()

    def read():
        return reading.get(shop.products, ["1"], lambda keys, _: shop.select("product", keys))["1"]

    assert read() == (1, "a")
    reading.reject(shop.products, ["1"])
    assert (read(), shop.product("1"), shop.selects) == ((7, "a"), (7, "a"), 2)


def save(shop, meanwhile=lambda: None):
    lock = runtime().write_lock(["product:1"])
    lock.acquire()
    meanwhile()
    lock.release({"product:1": (shop.products, shop.products.pack("1", (7, "a")))})
    return lock.stored


def test_a_write_locks_in_one_trip_and_unlocks_and_stores_in_another(shop):
    shop.product("1")
    assert shop.cost(save, shop) == (2, 0)
    assert (shop.product("1"), shop.selects) == ((7, "a"), 1)


@pytest.mark.parametrize("meanwhile", ["write", "lock", "invalidation", "eviction", "table"])
def test_a_writer_stores_no_row_if_another_may_have_followed_it(shop, client, meanwhile):
    shop.product("1")
    actions = {
        "write": lambda: shop.write("1", (8, "a")),
        "lock": runtime().write_lock(["product:1"]).acquire,
        "invalidation": lambda: runtime().invalidate(["product:1"]),
        "eviction": lambda: client.delete(runtime().link.key("product:1")),
        "table": lambda: runtime().invalidate(["products"]),
    }
    save(shop, actions[meanwhile])
    assert inspection.served(runtime().slots, shop.products, ["1"]) == {}


def test_large_rows_are_stored_in_small_scripts_and_not_fetched_past_the_limit(shop, client):
    shop.rows["product"] = {str(number): ("x" * 100_000,) for number in range(100)}

    def read(count):
        keys = list(shop.rows["product"])[:count]
        return shop.reading().get(shop.products, keys, lambda keys, _: shop.select("product", keys))

    with mock.patch.object(runtime().link, "run_all", wraps=runtime().link.run_all) as run_all:
        assert len(read(100)) == 100
    stores = [
        args for call in run_all.call_args_list for script, _, args in call.args[0] if script is scripts.STORE
    ]
    assert max(sum(map(len, args[1:])) for args in stores) <= BATCH_BYTES
    runtime().local.clear()
    sent = client.info("stats")["total_net_output_bytes"]
    with pytest.raises(Bypass, match="too many bytes"):
        read(100)
    assert client.info("stats")["total_net_output_bytes"] - sent < 100_000
    assert shop.cost(read, 30) == (1, 0)


def test_one_large_row_among_small_ones_is_still_served(shop):
    shop.rows["product"] = {str(number): (number,) for number in range(450)} | {"7": ("x" * 100_000,)}

    def read():
        found = shop.reading().get(
            shop.products, list(shop.rows["product"]), lambda keys, _: shop.select("product", keys)
        )
        assert found == shop.rows["product"]

    read()
    runtime().local.clear()
    assert shop.cost(read)[1] == 0


def test_results_that_are_read_once_displace_none_that_was_read_again(configure, client):
    configure({"MAX_RESULTS": 5})
    shop, quota = Shop(), runtime().link.key("quota:{all}:results")
    shop.page("useful")
    enrolled = client.zscore(quota, "v list:useful")
    shop.page("useful")
    wait_until(lambda: client.zscore(quota, "v list:useful") > enrolled, "the report")
    version = runtime().local.version
    for number in range(30):
        shop.page(str(number))
    wait_until(lambda: len(client.keys("*:list:*")) == 5, "the evictions")
    assert client.exists(runtime().link.key("list:useful"))
    assert runtime().local.version == version  # they had no holders, so evicting them took no write


@pytest.mark.parametrize("key", ["1", "3"], ids=["row", "sentinel"])
def test_without_triggers_nothing_is_served_long_past_its_logical_expiry(configure, client, key):
    shop = Shop(triggers=False)
    shop.product(key), shop.product(key)
    name, expiry = runtime().link.key(f"product:{key}"), 3600 if key == "1" else 60
    fill, due, rest = client.hget(name, "mv").split(b" ", 2)
    assert int(due) / 1000 <= client.time()[0] + 1 + expiry
    assert runtime().local.entries[shop.products, key].expires <= monotonic() + expiry
    client.hset(name, "mv", b"%s %d %s" % (fill, (client.time()[0] - 6) * 1000, rest))
    runtime().local.clear()
    shop.rows["product"][key] = (7, "a")
    assert shop.product(key) == (7, "a")


def test_looking_at_slots_changes_nothing(shop, client):
    def dump():
        return {key: (client.dump(key), client.pexpiretime(key)) for key in client.keys("*:product*")}

    assert (inspection.served(runtime().slots, shop.products, ["1"]), dump()) == ({}, {})
    shop.product("1")
    client.expire(runtime().link.key("product:1"), 100)
    before = dump()
    assert inspection.served(runtime().slots, shop.products, ["1", "2"])["1"].payload == shop.products.pack(
        "1", (1, "a")
    )
    assert len(inspection.describe(runtime().link, "product:1", "v").holders) == 1
    assert dump() == before


def test_trying_the_scripts_out_leaves_nothing_for_long(configure, client):
    exercise(runtime().link)
    assert all(client.ttl(key) <= 3 for key in client.keys("*probe*"))
