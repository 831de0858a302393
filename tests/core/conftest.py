from contextlib import ExitStack

import pytest

from cacheguard import testing
from cacheguard.core import audit as auditing
from cacheguard.databases import process
from cacheguard.models import Record
from tests.app.models import Item
from tests.core.support import adopt, audit, cache_at, settle
from tools.servers import Redis


@pytest.fixture
def servers():
    """Enters a server, to be stopped after the test."""
    with ExitStack() as stack:
        yield stack.enter_context
        process.reset()


@pytest.fixture
def redis(servers):
    """This test's own Redis, to break as it likes."""
    return servers(Redis())


@pytest.fixture
def client(redis):
    with redis.client() as client:
        yield client


@pytest.fixture
def configure(transactional_db, redis, settings, monkeypatch):
    """The cache at work in this process. Call it with options for the project, and a policy for `Item`."""

    def configure(project=None, **policy):
        settings.CACHEGUARD = (project or {}) | {"MODELS": {"app.Item": policy}}

    # There were no earlier tests on this Redis, and it may be broken before its first use.
    monkeypatch.setattr(process.Process, "forget_test_rows", lambda *_: None)
    Record.objects.all().delete()  # the flush after the last test leaves one if Redis was slow
    settings.CACHES = cache_at(redis.url)
    configure()
    with testing.serving():
        yield configure


@pytest.fixture
def pk(configure):
    """A row with a stock of 1, which is not cached yet."""
    created = Item.objects.create(stock=1)
    settle()
    audit().doubt()  # so that the first read begins with an audit, as in a new process
    return created.pk


@pytest.fixture
def peer(configure, spawn, settings):
    """Starts a process with this one's settings, or with some of its own."""

    started = []

    def start(count=None, **own):
        children = [spawn() for _ in range(count or 1)]
        started.extend(children)
        ours = {"CACHES": settings.CACHES, "CACHEGUARD": settings.CACHEGUARD}
        for child in children:
            child.call(adopt, auditing.TRUST, **ours | own)
        return children if count else children[0]

    yield start
    for child in started:
        child.kill()
