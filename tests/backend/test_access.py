"""Passwords, ACLs, TLS and unix sockets."""

import subprocess
import traceback

import pytest
import redis
from django.core.exceptions import ImproperlyConfigured
from redis.exceptions import RedisClusterException

from cacheguard.backend import RedisUnavailable
from tests.backend.conftest import entry
from tests.backend.support import make, never, raw
from tools.servers import Redis
from tools.servers.process import find_program

pytestmark = pytest.mark.once

SECRET = "hunter2" + "secret"  # in two parts, so that no traceback can quote it from this file


class Doors(Redis):
    """Listens on a TLS port and a unix socket too, and wants a password."""

    def _prepare(self):
        self.tls_port, self.socket = self._claim_port(), self.directory / "socket"
        self.certificate, key = self.directory / "certificate", self.directory / "key"
        request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2 -subj /CN=test"
        files = ["-keyout", key, "-out", self.certificate, "-addext", f"subjectAltName=IP:{self.host}"]
        subprocess.run([find_program("openssl"), *request.split(), *files], check=True, capture_output=True)
        super()._prepare()

    def _configuration(self):
        return (
            f"{super()._configuration()}requirepass {SECRET}\nunixsocket socket\n"
            f"tls-port {self.tls_port}\ntls-cert-file certificate\ntls-key-file key\ntls-auth-clients no\n"
            f"user shop on >{SECRET} ~shop:* &shop:* +@all -@dangerous\n"
        )


@pytest.fixture(scope="module")
def doors():
    with Doors() as server:
        yield server


def exercise(cache):
    assert cache.set("count", 1)
    assert cache.incr("count") == 2
    assert cache.get_or_set("key", lambda: "value") == cache.get_or_set("key", never)
    with cache.lock("lock"):
        assert sorted(cache.keys("*")) == ["count", "key", "lock"]
    assert raw(cache).get(cache.make_key("count")) == b"2"
    cache.clear()
    assert cache.keys("*") == []


def test_a_password_in_the_url_or_the_options(doors):
    exercise(make(entry(f"redis://:{SECRET}@{doors.host}:{doors.port}/2")))
    exercise(make(entry(doors.url, PASSWORD=SECRET)))


def test_a_user_who_may_touch_only_the_prefix(doors):
    exercise(make(entry(doors.url, USERNAME="shop", PASSWORD=SECRET), KEY_PREFIX="shop"))
    with pytest.raises(redis.exceptions.NoPermissionError):
        make(entry(doors.url, USERNAME="shop", PASSWORD=SECRET)).get("key")


def test_a_unix_socket(doors):
    exercise(make(entry(f"unix://:{SECRET}@{doors.socket}?db=1")))


def test_tls_checks_the_certificate(doors):
    url = f"rediss://:{SECRET}@{doors.host}:{doors.tls_port}/0"
    exercise(make(entry(url, CONNECTION_POOL_KWARGS={"ssl_ca_certs": str(doors.certificate)})))
    with pytest.raises(RedisUnavailable, match="certificate verify failed"):
        make(entry(url)).set("key", 1)


def test_a_user_on_redis_sentinel_and_on_a_cluster(on_group, on_cluster, group, cluster):
    for params, nodes in [(on_group, group.nodes), (on_cluster, cluster.nodes)]:
        for node in nodes:
            node.client().execute_command("ACL SETUSER", "shop", "on", f">{SECRET}", "~*", "&*", "+@all")
        exercise(make(params, {"USERNAME": "shop", "PASSWORD": SECRET}))
        with pytest.raises(RedisUnavailable, match="invalid username-password"):
            make(params, {"USERNAME": "shop", "PASSWORD": "wrong"}).set("key", 1)


@pytest.mark.parametrize("use", [lambda cache: cache.set("key", 1), lambda cache: raw(cache).get("key")])
def test_no_secret_reaches_an_error_or_a_log(doors, on_group, on_cluster, use, caplog):
    caplog.set_level("DEBUG")
    wrong, place = f"{SECRET}x", f"{doors.host}:{doors.port}"
    for cache in [
        make(entry(f"redis://:{wrong}@{place}")),
        make(entry(f"redis://:{wrong}/@{place}")),
        make(entry(f"redis://:{SECRET},x@{place}")),
        make(entry(f"http://:{wrong}@{place}")),
        make(on_group, {"USERNAME": "nobody", "PASSWORD": wrong}),
        make(on_group, {"PASSWORD": wrong, "SENTINEL_KWARGS": {"username": "nobody", "password": wrong}}),
        make(on_cluster, {"USERNAME": "nobody", "PASSWORD": wrong}),
    ]:
        with pytest.raises((redis.RedisError, RedisClusterException, ImproperlyConfigured)) as raised:
            use(cache)
        assert SECRET not in "".join(traceback.format_exception(raised.value)) + caplog.text
