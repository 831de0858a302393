import json
from contextlib import ExitStack, contextmanager

import pytest
from django.db import connection

from cacheguard.databases import installation as triggers
from cacheguard.databases import process
from cacheguard.databases.base import connections as internals
from tests.app.models import Item
from tests.helpers import PATIENT
from tests.processes import Child
from tests.schema.support import database, outside, stock, warm
from tests.writes.conftest import project, reconnect, start  # noqa: F401


@pytest.fixture(scope="module", autouse=True)
def _every_apps_triggers(request, django_db_setup, django_db_blocker):
    """A test that sees only some of the apps, or has SQLite remake a table, may take triggers off."""

    def install():
        if hasattr(request.module, "pytestmark"):  # or its tests have databases of their own
            process.reset()
            with django_db_blocker.unblock():
                assert triggers.install(connection) == {}

    install()
    yield
    install()


@pytest.fixture
def patient(settings, long_trust):
    """Audits happen when a test asks for one."""
    settings.CACHEGUARD = PATIENT


@pytest.fixture
def items(patient, serving):
    """Items 1 and 2, cached, with 10 in stock. Triggers are required, as they are outside tests."""
    database().needs_triggers = True
    Item.objects.bulk_create(Item(pk=pk, name=f"item {pk}", stock=10) for pk in (1, 2))
    assert warm(lambda: stock(1)) == warm(lambda: stock(2)) == 10


@pytest.fixture
def ddl(items):
    """Runs DDL from outside. `undo` is run after the test, and then the triggers are mended."""
    undoing = []

    def run(*statements, undo=()):
        undoing[:0] = [undo] if isinstance(undo, str) else undo
        if statements:
            outside(*statements)

    yield run
    connection.close()
    if undoing:
        outside(*undoing)
    assert triggers.install(connection) == {}
    process.reset()


@pytest.fixture
def statements(monkeypatch):
    """Returns a context manager that lists what this thread's driver sends, our own statements included."""

    @contextmanager
    def listing():
        sent = []
        with monkeypatch.context() as patch:
            if connection.vendor == "sqlite":
                connection.connection.set_trace_callback(lambda sql: sql.startswith("--") or sent.append(sql))
            else:
                patch.setattr(internals, "_show", lambda driver, sql, params: sent.append(sql))
            yield sent
        if connection.vendor == "sqlite":
            connection.connection.set_trace_callback(None)

    return listing


@pytest.fixture
def enter():
    with ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture
def site(project, enter):  # noqa: F811
    """Starts a process of tests/schema/site, with other entries in the database's settings."""
    given = json.loads(project["STORE_DATABASE"])

    def start_site(environment=(), **database):
        own = {
            "DJANGO_SETTINGS_MODULE": "tests.schema.site.settings",
            "STORE_DATABASE": json.dumps(given | database),
        }
        return enter(Child(**project | own | dict(environment)))

    start_site.name = given["NAME"]
    return start_site
