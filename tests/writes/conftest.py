import json
import secrets
from contextlib import ExitStack, contextmanager

import pytest
from django.db import connection

from tests.app.models import Item
from tests.processes import Child
from tests.writes.support import warm_stock


@pytest.fixture(autouse=True)
def _patience(settings, long_trust, instant_reads):
    """A busy machine must not pass for a Redis that is away."""
    settings.CACHEGUARD = {"TIMEOUT": 5}


@pytest.fixture
def items(serving):
    """Items 1 and 2, cached, with 10 in stock."""
    Item.objects.bulk_create(Item(pk=pk, name=f"item {pk}", stock=10) for pk in (1, 2))
    assert warm_stock(1) == warm_stock(2) == 10


@pytest.fixture
def long_standing(monkeypatch):
    """One standing record lasts for the whole test, so round trips can be counted."""
    monkeypatch.setattr("cacheguard.databases.records.STANDING", 600_000)


@pytest.fixture
def reconnect(serving):
    """Reconnects with other entries in the database's settings, until the test ends."""

    @contextmanager
    def changed(OPTIONS=(), **entries):  # noqa: N803
        before = dict(connection.settings_dict)
        connection.close()
        connection.settings_dict.update(entries, OPTIONS=before["OPTIONS"] | dict(OPTIONS))
        try:
            yield
        finally:
            connection.close()
            if connection.vendor == "postgresql":
                connection.close_pool()
            connection.settings_dict.update(before)

    with ExitStack() as stack:
        yield lambda **entries: stack.enter_context(changed(**entries))


@pytest.fixture
def project(database_server, redis_server):
    """The environment of tests/writes/project, on an empty database of its own."""
    return {
        "DJANGO_SETTINGS_MODULE": "tests.writes.project.settings",
        "STORE_DATABASE": json.dumps(database_server.create(f"store_{secrets.token_hex(4)}")),
        "STORE_REDIS": redis_server.url,
    }


@pytest.fixture
def start(project):
    """Starts processes of that project."""
    with ExitStack() as children:
        yield lambda **environment: children.enter_context(Child(**project, **environment))
