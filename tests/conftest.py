import math
from contextlib import ExitStack

import pytest

from cacheguard import testing
from cacheguard.core import audit
from cacheguard.core.local import lease
from cacheguard.core.read import validation
from cacheguard.databases import process
from tests import plugin
from tests.processes import Child


@pytest.hookimpl(trylast=True)
def pytest_sessionfinish():
    process.reset()  # while the servers still run


@pytest.fixture(scope="session")
def django_db_modify_db_settings_xdist_suffix():
    """Rename nothing: a worker has its own servers, and its children look for the names in the settings."""


@pytest.fixture(scope="session")
def redis_server(pytestconfig):
    """The Redis behind the default cache. A test that breaks it has to mend it."""
    return pytestconfig.stash[plugin.REDIS]


@pytest.fixture(scope="session")
def database_server(pytestconfig):
    return pytestconfig.stash[plugin.DATABASE_SERVER]


@pytest.fixture
def spawn(transactional_db):
    """Starts child processes; keyword arguments are their environment variables.

    Children see only what is committed, and have to be gone before the tables are emptied.
    """
    with ExitStack() as children:
        yield lambda **environment: children.enter_context(Child(**environment))


@pytest.fixture(autouse=True)
def _no_pauses(monkeypatch):
    """A busy machine must not pass for a thread that has been idle, whose next read costs round trips."""
    monkeypatch.setattr("cacheguard.reads.admission.PAUSE", math.inf, raising=False)


@pytest.fixture
def long_trust(monkeypatch):
    """Where audits are not the subject: one that took a second would send its read to the database."""
    monkeypatch.setattr(audit, "TRUST", 600)


@pytest.fixture
def instant_reads(monkeypatch):
    """A process lease that runs out in mid-read costs a round trip. Here none is taken to.

    Not for a test in which another process writes during a read.
    """
    monkeypatch.setattr(validation, "monotonic", lambda: 0.0)


@pytest.fixture
def long_lease(monkeypatch):
    """The process lease needs no renewal, so round trips can be counted. Only we can let a writer go on."""
    monkeypatch.setattr(lease, "LENGTH", 600)


@pytest.fixture
def serving(transactional_db, redis_server):
    """The cache at work in this process, with an empty Redis."""
    redis_server.client().flushall()
    with testing.serving():
        yield
