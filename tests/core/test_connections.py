"""Passwords, ACLs, TLS, unix sockets and idle connections."""

import subprocess
import traceback

import pytest

from cacheguard import signals
from cacheguard.core.client.node import MAX_IDLE, Node
from tests.app.models import Book, Item
from tests.core.support import (
    assert_heals,
    audit,
    cache_at,
    hold,
    outcome,
    received,
    set_stock,
    stock,
    warm,
)
from tests.helpers import PATIENT, runtime
from tools.servers import Redis, wait_until

pytestmark = [pytest.mark.once, pytest.mark.usefixtures("long_trust")]

SECRET = "open-sesame"
# The least that the manager needs, with the default KEY_PREFIX and database number.
COMMANDS = """
    eval evalsha info time subscribe publish scan get set del unlink exists expire pexpire
    hget hmget hset hdel hkeys hlen hstrlen hincrby
    zadd zrem zcard zscore zincrby zrange zremrangebyrank zremrangebyscore zunionstore
""".split()


@pytest.fixture(autouse=True)
def _patience(configure):
    """These tests ask that the breaker never opens, which it rightly would on a stalling machine."""
    configure(PATIENT)


def assert_works(pk):
    hold(pk)
    set_stock(pk, 2)
    assert_heals(pk, 2)
    assert (runtime().stats.counts["app.Item", "recorded"], runtime().breaker.changed) == (0, 0)


def cause():
    """Another thread may be in the middle of opening the breaker."""
    wait_until(lambda: runtime().breaker.cause, "the breaker's cause")
    return runtime().breaker.cause


@pytest.fixture
def limited(settings, redis, client, pk):
    """Connects as a user with the least rights, less or more those given."""

    def limited(*rules):
        rights = ["on", f">{SECRET}", "~:cg:*", "&:cg:*", *(f"+{command}" for command in COMMANDS), *rules]
        client.execute_command("ACL", "SETUSER", "shop", *rights)
        settings.CACHES = cache_at(f"redis://shop:{SECRET}@{redis.host}:{redis.port}/0")

    return limited


@pytest.mark.parametrize("place", ["url", "options", "pool"])
def test_a_password_is_taken_from_wherever_django_redis_takes_it(settings, redis, client, pk, place):
    client.config_set("requirepass", SECRET)
    settings.CACHES = {
        "url": cache_at(f"redis://:{SECRET}@{redis.host}:{redis.port}/1"),
        "options": cache_at(redis.url, PASSWORD=SECRET),
        "pool": cache_at(redis.url, CONNECTION_POOL_KWARGS={"password": SECRET}),
    }[place]
    assert_works(pk)


def test_the_least_rights_are_enough(configure, limited, client, pk):
    configure(PATIENT | {"MAX_MISSING": 1})
    limited()
    assert_works(pk)
    assert Item.objects.in_bulk([pk + 1, pk + 2]) == {}
    assert Book.objects.count() == 0
    assert Item.objects.filter(pk=pk).pin() == Item.objects.unpin() == 1
    wait_until(lambda: stock(pk) and runtime().heat.hot_rows, "the fleet's ranking")
    runtime().clear()
    assert not runtime().breaker.changed
    # redis-py introduces itself with CLIENT, and goes on if it may not.
    assert [each for each in client.acl_log() if not each["object"].startswith("client")] == []


def test_without_info_nothing_is_served_writes_still_invalidate_and_one_line_says_why(
    peer, limited, pk, caplog
):
    other = peer()
    other.call(hold, pk)
    limited("-info")
    for _ in range(3):
        audit().failed = 0
        assert outcome(pk) == (1, "database", "not audited")
    set_stock(pk, 2)
    assert other.call(stock, pk) == 2
    (message,) = caplog.messages
    assert "the Redis ACL forbids INFO" in message


def test_without_channels_rows_are_served_from_redis_only(limited, pk, caplog):
    limited("resetchannels")
    warm(pk)
    wait_until(lambda: "forbids the channels :cg:to:*" in caplog.text, "the warning")
    runtime().local.clear()  # of what was kept before that was known
    assert {outcome(pk)[1] for _ in range(30)} == {"redis"}


def test_without_scripts_the_breaker_stays_open_and_names_the_cause(limited, pk):
    limited("-evalsha")
    wait_until(lambda: outcome(pk) == (1, "database", "redis away"), "a script's second run")
    assert "evalsha" in cause()
    assert not runtime().link.is_fit()


@pytest.mark.parametrize("arguments", [("--requirepass", "other"), (), ("--rename-command", "AUTH", "")])
def test_a_refused_password_reaches_no_log_and_no_signal(settings, servers, pk, caplog, arguments):
    server = servers(Redis(*arguments))
    settings.CACHES = cache_at(f"redis://:{SECRET}@{server.host}:{server.port}/0")
    with received(signals.breaker_opened) as opened:
        assert outcome(pk) == (1, "database", "redis away")
        set_stock(pk, 2)
        wait_until(lambda: opened, "the signal")
    assert "opened" in caplog.text
    assert SECRET not in caplog.text + repr(opened)


def test_a_url_that_does_not_parse_is_not_quoted(configure, settings, redis):
    settings.CACHES = cache_at(f"redis://:{SECRET}/x@{redis.host}:{redis.port}/0")
    with pytest.raises(ValueError, match="percent-encoded") as raised:
        stock(1)
    assert SECRET not in "".join(traceback.format_exception(raised.value))
    settings.CACHES = cache_at(redis.url)


def test_a_unix_socket(settings, servers, pk):
    server = servers(Redis("--unixsocket", "socket"))
    settings.CACHES = cache_at(f"unix://{server.directory}/socket?db=2")
    assert_works(pk)
    assert "db2" in server.info()


class SecureRedis(Redis):
    def _configuration(self):
        self.tls_port = self._claim_port()
        subprocess.run(
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -keyout key -out cert "
            "-subj /CN=test -addext subjectAltName=IP:127.0.0.1".split(),
            cwd=self.directory,
            check=True,
            capture_output=True,
        )
        files = "tls-cert-file cert\ntls-key-file key\ntls-auth-clients no\n"
        return f"{super()._configuration()}tls-port {self.tls_port}\n{files}"


def test_tls_is_used_and_its_certificate_checked(settings, servers, pk):
    server = servers(SecureRedis())
    url = f"rediss://{server.host}:{server.tls_port}/0"
    settings.CACHES = cache_at(url, CONNECTION_POOL_KWARGS={"ssl_ca_certs": str(server.directory / "cert")})
    assert_works(pk)
    settings.CACHES = cache_at(url)
    assert outcome(pk) == (2, "database", "redis away")
    assert "CERTIFICATE_VERIFY_FAILED" in cause()


def test_connections_past_the_limit_are_closed_after_a_burst(redis, client):
    node = Node({"host": redis.host, "port": redis.port, "client_name": "burst"})
    wires = [node.acquire() for _ in range(MAX_IDLE + 5)]
    for wire in wires:
        wire.release()
    wait_until(
        lambda: [each["name"] for each in client.client_list()].count("burst") == MAX_IDLE, "five to close"
    )
