"""Settings that were written for Django's own RedisCache, and settings that can't be read."""

import json

import pytest
import redis
from django.core import checks
from django.core.exceptions import ImproperlyConfigured

from cacheguard.core.runtime import runtime_for
from tests.backend.conftest import entry
from tests.backend.support import DJANGO, make, raw

pytestmark = pytest.mark.once

URL = "redis://127.0.0.1:1/0"


class Json:
    def dumps(self, value):
        return json.dumps([value]).encode()

    def loads(self, payload):
        return json.loads(payload)[0]


class OwnSerializer(Json):
    def __init__(self, options):
        assert options["INDENT"]


@pytest.fixture
def errors(settings):
    def errors(params):
        settings.CACHES = {**settings.CACHES, "checked": params}
        found = checks.run_checks(tags=[checks.Tags.caches])
        return [(each.id, each.msg) for each in found if each.is_serious() and "'checked'" in each.msg]

    return errors


@pytest.mark.parametrize(
    "options",
    [
        {"db": "10"},
        {"db": 10, "pool_class": "redis.BlockingConnectionPool", "timeout": 5, "max_connections": 9},
        {"db": 10, "pool_class": redis.BlockingConnectionPool, "socket_timeout": 7, "retry_on_timeout": True},
        {"db": 10, "serializer": f"{__name__}.Json"},
        {"db": 10, "serializer": Json()},
    ],
    ids=" ".join,
)
def test_djangos_backend_and_ours_read_each_other(single, errors, options):
    params = entry(single.url.removesuffix("/0"), **options)
    new, old, elsewhere = make(params), make(params, BACKEND=DJANGO), make({**params, "OPTIONS": {}})
    values = {"number": 5, "flag": True, "none": None, "list": ["é"]}
    elsewhere.set("key", 1)
    old.set_many(values)
    assert repr(new.get_many(values)) == repr(values)
    new.set_many(values, version=2)
    assert repr(old.get_many(values, version=2)) == repr(values)
    assert raw(new).exists(new.make_key("none"))
    new.clear()
    assert (old.get_many(values), elsewhere.get("key"), errors(params)) == ({}, 1, [])


def test_rows_follow_djangos_options_too(server):
    server.client().config_set("requirepass", "sesame")
    params = [entry(server.url.removesuffix("/0"), db=number, password="sesame") for number in ("3", "4")]
    for each in params:
        each["KEY_PREFIX"] = ""
        assert make(each).add("key", 1)
        assert runtime_for(each).link.pipeline("any", [("SET", "row", 1, "NX")]) == [b"OK"]
    assert {name: each["keys"] for name, each in server.client("sesame").info("keyspace").items()} == {
        "db3": 2,
        "db4": 2,
    }


def test_a_semicolon_parts_urls_but_not_a_password(server):
    server.client().config_set("requirepass", "a;b")
    url = f"redis://:a;b@{server.host}:{server.port}"
    assert make(entry(f"{url}/1;{url}/2")).set("key", 1)
    assert list(server.client("a;b").info("keyspace")) == ["db1"]


def test_a_boolean_may_be_text(server):
    assert make(entry(server.url, CLUSTER="False")).set("key", 1)
    server.kill()
    assert not make(entry(server.url, IGNORE_EXCEPTIONS="true")).set("key", 1)
    with pytest.raises(redis.ConnectionError):
        make(entry(server.url, IGNORE_EXCEPTIONS="False")).set("key", 1)


def test_a_cluster_without_its_option_is_named(cluster):
    with pytest.raises(redis.ConnectionError, match='"CLUSTER": True'):
        make(entry(cluster.url)).set_many(dict.fromkeys("abcdefghijklmnopqrstuvwxyz", 1))


@pytest.mark.parametrize(
    ("params", "code", "cause"),
    [
        (entry(URL, LOCAL="maybe"), "E004", "LOCAL must be True or False"),
        (entry(URL, pasword="secret"), "E020", "Did you mean 'password'"),
        (entry(URL, CONNECTION_POOL_KWARGS={"ssl": True}), "E020", "rediss://"),
        (entry(f"{URL}?databse=3"), "E020", "'databse' is unknown"),
        (entry(URL, SENTINELS=[("127.0.0.1", 1)], SENTINEL_KWARGS={"pass": "secret"}), "E020", "'pass'"),
        (entry(URL, CLUSTER="maybe"), "E004", "CLUSTER must be True or False"),
        (entry(URL, db="ten"), "E004", "db must be"),
        (entry(URL, socket_timeout="5"), "E004", "SOCKET_TIMEOUT must be"),
        (entry(URL, SENTINELS="127.0.0.1:1"), "E004", "SENTINELS must be"),
        (entry(URL, CONNECTION_POOL_KWARGS="secret"), "E004", "must be a dict"),
        (entry("redis://:secret@127.0.0.1:1/ten"), "E004", "LOCATION must be"),
        (entry(None), "E004", "LOCATION must be"),
    ],
)
def test_what_would_be_ignored_or_misread_is_a_check_error_and_raises(errors, params, code, cause):
    ((found, message),) = errors(params)
    assert (found, cause in message, "secret" in message) == (f"cacheguard.{code}", True, False)
    with pytest.raises(ImproperlyConfigured, match=cause):
        make(params).get("key")


def test_a_class_of_the_projects_may_have_options_of_its_own(single, errors):
    params = entry(single.url, SERIALIZER=f"{__name__}.OwnSerializer", INDENT=2)
    assert make(params).get_or_set("key", "value") == "value"
    assert errors(params) == []


@pytest.mark.parametrize(
    ("name", "code", "words"),
    [
        ("HEALTH_CHECK_CLASS", "W020", "ignores the option 'HEALTH_CHECK_CLASS'"),
        ("IGNORE_EXCEPTION", "E020", "Did you mean 'IGNORE_EXCEPTIONS'"),
        ("DB", "E020", "Did you mean 'db'"),
    ],
)
def test_a_key_of_the_sites_own_is_reported_and_the_cache_works(single, settings, name, code, words):
    params = entry(single.url, **{name: 3})
    settings.CACHES = {**settings.CACHES, "checked": params}
    (found,) = [each for each in checks.run_checks(tags=[checks.Tags.caches]) if "'checked'" in each.msg]
    assert (found.id, words in found.msg) == (f"cacheguard.{code}", True)
    assert make(params).get_or_set("key", "value") == "value"
