"""The private servers that the demo and the failure tests stand on."""

import socket
import subprocess
import sys
import time

import pytest
import redis

from tests.processes import ROOT
from tools.servers import (
    Delay,
    PostgreSQL,
    PostgreSQLStandby,
    Proxy,
    Redis,
    RedisCluster,
    RedisSentinelGroup,
    ServerError,
    wait_until,
)

pytestmark = pytest.mark.once

OWNER = """
from tools.servers import Redis
with Redis() as server:
    server.freeze()
    print(server.port, flush=True)
    input()
"""


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def ask(connection, request):
    connection.sendall(request)
    return connection.recv(100)


def test_redis_comes_back_from_its_snapshot_and_leaves_nothing_behind():
    with Redis() as server, server.client() as client:
        client.set("price", 1)
        client.save()
        client.set("price", 2)
        server.kill()
        with pytest.raises(redis.ConnectionError):
            client.get("price")
        server.start()
        assert client.get("price") == b"1"
    assert not is_listening(server.port)
    assert not server.directory.exists()


def test_a_server_that_does_not_start_says_why():
    with pytest.raises(ServerError, match="no-such-option"), Redis("--no-such-option", "1"):
        pass


def test_even_a_frozen_server_ends_when_its_owner_is_killed():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", OWNER], cwd=ROOT, **pipes) as owner:
        port = int(owner.stdout.readline())
        assert is_listening(port)
        owner.kill()
    wait_until(lambda: not is_listening(port), "the server to end", timeout=5)


def test_a_cut_proxy_is_silent_until_it_is_mended():
    with (
        Redis() as server,
        Proxy(server.port) as proxy,
        socket.create_connection((proxy.host, proxy.port), timeout=5) as connection,
    ):
        assert ask(connection, b"PING\r\n") == b"+PONG\r\n"
        proxy.cut()
        connection.settimeout(0.1)
        with pytest.raises(TimeoutError):
            ask(connection, b"INCR visits\r\n")
        assert server.client().get("visits") is None
        proxy.mend()
        connection.settimeout(5)
        assert connection.recv(100) == b":1\r\n"


def test_a_delay_is_never_early_and_passes_a_hang_up_on():
    with (
        Redis() as server,
        Delay(server.port, 0.02) as delay,
        socket.create_connection((delay.host, delay.port), timeout=5) as connection,
    ):
        began = time.monotonic()
        assert ask(connection, b"QUIT\r\n") == b"+OK\r\n"
        assert time.monotonic() - began >= 0.04
        assert connection.recv(100) == b""


def test_a_promoted_standby_lacks_what_was_written_after_it_fell_behind():
    with PostgreSQL() as primary:
        primary.execute("postgres", "CREATE TABLE price AS SELECT 1 AS cents")
        with PostgreSQLStandby(primary) as standby:
            standby.fall_behind()
            primary.execute("postgres", "UPDATE price SET cents = 10")
            standby.promote()
            assert standby.execute("postgres", "UPDATE price SET cents = cents + 1 RETURNING cents") == "2"


def test_a_redis_sentinel_group_fails_over():
    with RedisSentinelGroup() as group:
        replica = group.replica
        group.primary.kill()
        wait_until(lambda: group.primary is replica, "the failover")
        assert replica.info()["role"] == "master"


def test_a_cluster_spreads_keys_and_fails_over():
    with RedisCluster(replicas=True) as cluster, cluster.client() as client:
        cluster.fail_nodes_after(60)
        client.mset_nonatomic({f"key{n}": n for n in range(30)})
        assert all(node.client().dbsize() for node in cluster.primaries)
        cluster.fail_nodes_after(1)
        cluster.primaries[0].kill()
        wait_until(lambda: cluster.replicas[0].info()["role"] == "master", "the failover")
