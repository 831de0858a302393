"""The servers are shared by all of these tests. None of the tests needs a database."""

import secrets
from contextlib import ExitStack

import pytest

from cacheguard.backend import computing
from cacheguard.backend.store import close_stores
from cacheguard.core.runtime import close_runtimes
from tests.backend.support import BACKEND, be_patient, make
from tests.helpers import PATIENT
from tests.processes import Child
from tools.servers import Redis, RedisCluster, RedisSentinelGroup


@pytest.fixture(scope="package")
def single():
    with Redis() as server:
        yield server


@pytest.fixture(scope="package")
def group():
    with RedisSentinelGroup() as servers:
        servers.fail_nodes_after(600)
        yield servers


@pytest.fixture(scope="package")
def cluster():
    with RedisCluster() as servers:
        servers.fail_nodes_after(600)
        yield servers


@pytest.fixture
def server():
    """This test's own Redis, to break as it likes."""
    with Redis() as server:
        yield server


@pytest.fixture(autouse=True)
def _patience(settings, monkeypatch):
    settings.CACHEGUARD = PATIENT
    monkeypatch.setattr(computing, "SILENCE", 60)
    yield
    close_stores()
    close_runtimes()


def entry(location, **options):
    return {"BACKEND": BACKEND, "LOCATION": location, "KEY_PREFIX": secrets.token_hex(4), "OPTIONS": options}


@pytest.fixture
def on_single(single):
    """An entry of CACHES, with a prefix of its own."""
    return entry(single.url)


@pytest.fixture
def on_group(group):
    return entry(
        f"redis://{group.service_name}/0",
        SENTINELS=group.addresses,
        CLIENT_CLASS="django_redis.client.SentinelClient",
        CONNECTION_FACTORY="django_redis.pool.SentinelConnectionFactory",
    )


@pytest.fixture
def on_cluster(cluster):
    return entry(cluster.url, CLUSTER=True)


@pytest.fixture(params=["on_single", "on_group", "on_cluster"])
def params(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def cache(params):
    return make(params)


@pytest.fixture(scope="package")
def children():
    with ExitStack() as stack:
        children = [stack.enter_context(Child()) for _ in range(3)]
        for child in children:
            child.call(be_patient)
        yield children
