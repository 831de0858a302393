from dataclasses import replace

import pytest
from django.core.management import CommandError, call_command

from cacheguard import shortcuts
from cacheguard.core import audit as audit_module
from cacheguard.operations import fleet, health
from cacheguard.operations.command import console
from cacheguard.operations.targets import find_model
from cacheguard.reads.routing import locate
from tests.app.models import Item, Stocking, Tag, Ticket
from tests.helpers import cached, keep_in_memory, queries, runtime
from tests.operations.unseen import behind_djangos_back, from_outside
from tools.servers import RedisCluster, wait_until

once = pytest.mark.once


def trust_audits_for_long():
    """On a loaded machine an audit can come late, and reads then go to the database."""
    audit_module.TRUST = 600


def read_item(pk, times):
    for _ in range(times):
        Item.objects.get(pk=pk)


def everything_in(redis):
    return {key: (redis.dump(key), redis.pexpiretime(key)) for key in redis.scan_iter(":cg:[^{]*app_*")}


@once
@pytest.mark.parametrize("name", ["app.Item", "APP.ITEM", "app.item", "iTem"])
def test_a_model_is_found_in_any_letter_case(cacheguard, name):
    assert cacheguard("warm", name, "--skip-checks") == "Warmed 0 rows of app.Item.\n"


@once
@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        (["warm", "app.Itme"], "There is no model 'app.Itme'. Did you mean app.Item?"),
        (["hot", "zzz"], "The guarded models are: app.Book, "),
        (["verify", "app.sale"], "app.Sale is not guarded"),
        (["inspect", "app.item", "seven"], "'seven' is not a primary key of app.Item."),
        (["invalidate", "app.item", 10**30], "is not a primary key of app.Item."),
        (["inspect", "app.ticket", "7"], "'7' is not a primary key of app.Ticket."),
        (["inspect", "app.stocking", "7"], "Write it as [store, sku]."),
        (["inspect", "app.stocking", "[1, 2, 3]"], "Write it as [store, sku]."),
        (["warm", "app.item", "--database=nowhere"], "There is no database 'nowhere'."),
        (["warm", "app.item", "--database=other"], "database not listed"),
    ],
)
@pytest.mark.django_db(databases="__all__", transaction=True)
def test_a_wrong_argument_is_named(cacheguard, arguments, error):
    output = cacheguard(*arguments)
    assert output.status == 2
    assert error in output.error


@once
def test_another_backend_is_named(cacheguard, settings):
    settings.CACHES = {"default": {"BACKEND": "django.core.cache.backends.locmem.LocMemCache"}}
    assert "is not cacheguard.backend.GuardedCache" in cacheguard("status").error


@once
@pytest.mark.django_db(databases="__all__", transaction=True)
def test_a_failed_system_check_is_not_taken_for_a_difference(serving, settings):
    settings.MIDDLEWARE = []  # the admin needs some
    with pytest.raises(CommandError, match="System check") as failure:
        call_command("cacheguard", "verify", skip_checks=False)
    assert failure.value.returncode == 2


@once
def test_warming_is_not_counted_as_a_read(cacheguard):
    Item.objects.get(pk=Item.objects.create(pk=1).pk)
    before = dict(runtime().stats.counts)
    assert cacheguard("warm", "app.item", "--json").json["rows"] == 1
    assert runtime().stats.counts == before


def test_a_table_is_warmed_and_verified_in_batches_and_without_keys(cacheguard, redis_server):
    Item.objects.bulk_create(Item(pk=pk) for pk in range(1, 1202))
    redis_server.client().config_resetstat()
    with queries() as seen:
        assert cacheguard("warm", "app.item", "--json").json["rows"] == 1201
        assert cacheguard("verify", "app.item", "--json").json["compared"] == {"rows": 1201}
        cacheguard("status")
    selects = [sql for sql in seen if "app_item" in sql and "COUNT(" not in sql]
    assert len(selects) >= 6
    assert all("LIMIT" in sql or 0 < sql.count("%s") <= 500 for sql in selects)
    assert "cmdstat_keys" not in redis_server.client().info("commandstats")
    cached(lambda: Item.objects.get(pk=1201))


@pytest.mark.parametrize(("pks", "stocks"), [([1], [5, 0]), ([], [5, 5])])
def test_invalidate_drops_the_named_rows_or_all(cacheguard, pks, stocks):
    Item.objects.bulk_create([Item(pk=1), Item(pk=2)])
    cacheguard("warm", "app.item")
    behind_djangos_back("UPDATE app_item SET stock = 5")
    assert cacheguard("invalidate", "app.item", *pks).status == 0
    assert [Item.objects.get(pk=pk).stock for pk in (1, 2)] == stocks


@once
@pytest.mark.parametrize(("model", "dropped"), [("app.Item", "the chosen rows"), ("app.Tag", "every row")])
def test_invalidate_says_when_a_key_drops_the_whole_table(cacheguard, model, dropped):
    assert cacheguard("invalidate", model, 1) == (
        f"Invalidated {dropped} of {model}. The database has no row for 1 of the keys.\n"
    )


def test_every_kind_of_key_can_be_typed(cacheguard):
    ticket = Ticket.objects.create()
    Tag.objects.create(name="a b")
    Stocking.objects.create(store=1, sku=2)
    for model, pk in [("app.ticket", str(ticket.pk).upper()), ("app.tag", "a b"), ("app.stocking", "[1, 2]")]:
        assert cacheguard("warm", model, pk, "--json").json["rows"] == 1
        assert cacheguard("inspect", model, pk, "--json").json["holds"] == "row"
        cacheguard("invalidate", model, pk)
        assert cacheguard("inspect", model, pk, "--json").json["tier"] == "database"


@once
def test_inspect_follows_a_row_through_its_life(cacheguard):
    def inspected(*names, pk=7):
        found = cacheguard("inspect", "app.item", pk, "--json").json
        return [found[name] for name in names]

    Item.objects.create(pk=7, name="s3cret")
    assert inspected("tier", "holds", "expires_in") == ["database", "nothing", None]
    keep_in_memory(lambda: Item.objects.get(pk=7))
    tier, holds, refresh_in, expires_in = inspected("tier", "holds", "refresh_in", "expires_in")
    assert (tier, holds) == ("memory", "row")
    assert 3000 < refresh_in <= 3600
    assert 23 * 3600 < expires_in <= 28 * 3600
    assert "s3cret" not in cacheguard("inspect", "app.item", 7)
    assert len(inspected("holders")[0]) == 1
    lock = runtime().write_lock([locate(Item, None, {})[0].rows.prefix + "7"])
    lock.acquire()
    assert "Write locks  1, for up to" in cacheguard("inspect", "app.item", 7)
    assert inspected("tier") == ["database"]
    lock.release()

    cacheguard("pin", "app.item", 7)
    assert inspected("pinned_by", "write_locks", "holds", "tier") == [["hand"], [], "row", "redis"]
    cacheguard("unpin", "app.item", 7)
    cacheguard("invalidate", "app.item")
    assert inspected("pinned_by", "tier", "holds") == [[], "database", "outdated"]
    assert not Item.objects.filter(pk=8)
    assert inspected("holds", pk=8) == ["sentinel"]


@once
def test_looking_changes_no_slot(cacheguard, redis_server):
    Item.objects.create(pk=7)
    Item.objects.get(pk=7)
    redis = redis_server.client()
    for key in redis.scan_iter(":cg:*app_*"):
        redis.expire(key, 500)  # a read would slide this
    before = everything_in(redis)
    for arguments in [
        ["inspect", "app.item", 7],
        ["inspect", "app.book", 1],
        ["verify"],
        ["status"],
        ["hot"],
    ]:
        assert cacheguard(*arguments).status == 0
    assert everything_in(redis) == before


def test_status_and_hot_add_up_every_process(cacheguard, spawn):
    Item.objects.create(pk=7)
    for child in [spawn(), spawn()]:
        child.call(trust_audits_for_long)
        child.call(read_item, 7, 500)
        child.exit()
    status = cacheguard("status", "--json").json
    item = status["models"]["app.Item"]
    assert item["reads"] == 1000
    assert item["queries_saved"] == 1000 - item["misses"] - item["bypasses"] >= 900
    assert item["memory_share"] == item["memory"] / (item["memory"] + item["redis"]) > 0.5
    assert (status["breaker_open"], status["databases"][0]["backlog"]) == (False, 0)
    assert status["databases"][0]["audit_age"] < 60
    assert "1,000" in cacheguard("status")

    def is_ranked():
        read_item(7, 1)  # only traffic renews the ranking
        return [(row["pk"], row["hot"]) for row in cacheguard("hot", "app.item", "--json").json] == [
            ("7", True)
        ]

    wait_until(is_ranked, "the row to be hot")
    assert cacheguard("hot", "app.book", "--json").json == []


@once
def test_a_ranking_that_nobody_renews_cools_and_goes(cacheguard, spawn, redis_server):
    Item.objects.create(pk=7)
    child = spawn()
    wait_until(lambda: child.call(read_item, 7, 1) or cacheguard("hot", "--json").json, "a ranking")
    child.exit()
    runtime().heartbeat.loop.stop()
    redis, key = redis_server.client(), runtime().link.key(runtime().fleet)

    def rates_after(seconds):
        redis.hset(key, "ranked", (redis.time()[0] - seconds) * 1000)
        return [row["rate"] for row in cacheguard("hot", "--json").json]

    wait_until(lambda: rates_after(40) < rates_after(0), "the rate to fall")
    wait_until(lambda: rates_after(fleet.RANKING_LIFE + 1) == [], "the ranking to go")


@once
def test_the_limit_leaves_out_no_pinned_row(cacheguard):
    Item.objects.bulk_create(Item(pk=pk) for pk in range(1, 31))
    Item.objects.pin()
    assert len(cacheguard("hot", "--json").json) == 30


@once
@pytest.mark.parametrize("action", ["warm", "pin"])
def test_keys_that_name_no_row_are_reported(cacheguard, action):
    Item.objects.create(pk=1)
    nothing = cacheguard(action, "app.item", 2)
    assert (nothing.status, nothing.error) == (2, "app.Item has no row that can be cached with that key.")
    assert "There is no row that can be cached for 2 of the keys." in cacheguard(action, "app.item", 1, 2, 3)


@once
def test_a_key_from_a_visitor_cannot_steer_the_terminal(cacheguard):
    Tag.objects.create(name="\x1b[2J\nx")
    Tag.objects.pin()
    assert r"\x1b[2J\nx" in cacheguard("hot")


@once
def test_status_names_large_values_and_slow_commands_but_shows_no_value(cacheguard, redis_server):
    redis = redis_server.client()
    Item.objects.create(pk=1, slug="s3cret")
    Item.objects.create(pk=2, notes="s3cret" * 5000)
    Item.objects.get(slug="s3cret")
    Item.objects.warm()
    with redis.pipeline(transaction=True) as alone:  # no heartbeat's commands get into the slow log
        alone.config_set("slowlog-log-slower-than", 0)
        alone.set("theirs", "s3cret" * 50_000)
        alone.config_set("slowlog-log-slower-than", 10_000)
        alone.execute()
    assert b"s3cret" in b"".join(entry["command"] for entry in redis.slowlog_get(128))
    status = cacheguard("status", "--json")
    assert status.json["largest"]["values"][0]["name"] == "app.Item 2"
    assert status.json["largest"]["values"][0]["size"] >= 30_000
    assert status.json["servers"][0]["eviction_policy"] == "noeviction"
    assert status.json["slow_log"]
    assert "s3cret" not in (status + cacheguard("status", "--all")).lower()


@once
def test_forbidden_commands_leave_gaps_and_the_breaker_closed(cacheguard, redis_server):
    Item.objects.create(pk=1)
    Item.objects.warm()
    redis = redis_server.client()
    redis.execute_command("ACL SETUSER default -slowlog -memory -dbsize")
    try:
        status = cacheguard("status", "--json")
    finally:
        redis.execute_command("ACL SETUSER default +@all")
    assert (status.status, status.json["slow_log"], status.json["largest"]["values"]) == (0, None, [])


@once
@pytest.mark.parametrize(("command", "cause"), [("info", "forbids INFO"), ("hkeys", "refuses a script")])
def test_status_fails_and_says_why_when_redis_cannot_serve_rows(cacheguard, redis_server, command, cause):
    redis = redis_server.client()
    redis.execute_command(f"ACL SETUSER default -{command}")
    try:
        status = cacheguard("status")
    finally:
        redis.execute_command("ACL SETUSER default +@all")
    assert (status.status, cause in status.error, cause in status) == (1, True, True)


@once
def test_an_audits_failure_is_a_problem_only_while_it_goes_on(cacheguard, monkeypatch):
    audit = locate(Item, None, {})[0].database.audit
    audit.fail("too many connections")
    monkeypatch.setattr(health, "monotonic", lambda: audit.failed + 1)
    assert cacheguard("status").error == "Database default: too many connections"
    monkeypatch.setattr(health, "monotonic", lambda: audit.failed + 60)
    assert cacheguard("status").status == 0


def test_without_redis_status_reports_and_an_invalidation_is_kept(cacheguard, stop_redis):
    Item.objects.create(pk=1)
    stop_redis()
    assert "recorded in the database" in cacheguard("invalidate", "app.item", 1)
    status = cacheguard("status", "--json")
    assert (status.status, status.json["breaker_open"]) == (1, True)
    assert status.json["databases"][0]["backlog"] > 0
    assert "open: ConnectionError" in cacheguard("status")
    for arguments in [["hot"], ["warm", "app.item"], ["inspect", "app.item", 1], ["verify"]]:
        output = cacheguard(*arguments)
        assert (output.status, "redis away" in output.error) == (2, True)


@once
@pytest.mark.parametrize(("shortcut", "code"), [(shortcuts.RECIPES, 0), (shortcuts.SERVING, 1)])
def test_status_names_the_shortcuts_that_are_off(cacheguard, monkeypatch, shortcut, code):
    with monkeypatch.context() as patch:
        patch.setattr(shortcut, "faults", ["a package has patched it"])
        status, data = cacheguard("status"), cacheguard("status", "--json").json
    shortcuts.review()
    assert (status.status, f"Off: {shortcut.name}: a package has patched it" in status) == (code, True)
    assert data["switched_off"] == {shortcut.name: "a package has patched it"}


@once
def test_a_model_is_found_although_its_app_label_has_capitals(serving, monkeypatch):
    monkeypatch.setattr(Item._meta, "app_label", "APP")
    assert find_model("APP.Item") is find_model("app.item") is Item


@once
def test_status_fits_on_a_screen_for_300_models_with_the_busiest_first():
    idle = fleet.figures(fleet.total([]))
    models = {f"app.M{n}": replace(idle, reads=n, bypasses_by_reason={"admin": n}) for n in range(300)}
    given = (
        health.Health(False, "", [], [], [], []),
        {},
        models,
        dict.fromkeys(models, "no triggers"),
        [],
        None,
        None,
    )
    short, everything = console.status(*given, False), console.status(*given, True)
    assert len(short.splitlines()) <= 24
    assert short.index("and 298 more") < short.index("app.M299") < short.index("app.M298")
    assert everything.count("app.M150 ") == 3


def test_status_counts_outside_writes(cacheguard):
    Item.objects.create(pk=1)
    Item.objects.get(pk=1)
    from_outside("UPDATE app_item SET stock = 5")
    wait_until(lambda: Item.objects.get(pk=1).stock == 5, "the audit")
    wait_until(lambda: cacheguard("status", "--json").json["models"]["app.Item"]["outside_writes"] == 1, "it")


def test_status_says_when_migrate_has_not_run(cacheguard):
    from_outside("ALTER TABLE cacheguard_change RENAME TO elsewhere")
    try:
        status = cacheguard("status")
    finally:
        from_outside("ALTER TABLE elsewhere RENAME TO cacheguard_change")
    assert (status.status, "Has `migrate` run?" in status.error) == (1, True)
    assert "cacheguard_change" in status.error.partition("(")[2]  # in the database's own words


@once
def test_the_commands_reach_every_shard_of_a_cluster(cacheguard, settings):
    with RedisCluster() as cluster:
        default = settings.CACHES
        settings.CACHES = {
            "default": default["default"] | {"LOCATION": cluster.url, "OPTIONS": {"CLUSTER": True}}
        }
        Item.objects.bulk_create(Item(pk=pk) for pk in range(1, 51))
        cacheguard("warm", "app.item")
        behind_djangos_back("UPDATE app_item SET stock = 5")
        assert cacheguard("inspect", "app.item", 7, "--json").json["holds"] == "row"
        status = cacheguard("status", "--json").json
        assert [server["keys"] > 0 for server in status["servers"]] == [True] * 3
        assert cacheguard("verify", "--repair", "--json").json["differing"] == 50
        assert Item.objects.get(pk=7).stock == 5
        settings.CACHES = default
