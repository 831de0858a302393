"""What this process has worked out from the settings, until they change or it forks."""

import math
import os
import threading

from django.conf import settings
from django.utils.module_loading import import_string

from cacheguard import conf
from cacheguard.core.clock import monotonic
from cacheguard.core.errors import RedisAway
from cacheguard.core.runtime import close_runtimes, runtime_for
from cacheguard.databases.base.connections import has_no_database
from cacheguard.databases.base.tenants import Tenants
from cacheguard.databases.database import Database
from cacheguard.databases.session import Address, Session, forget_defaults, session_of
from cacheguard.databases.test_runner import tests
from cacheguard.databases.vetting import REFUSAL_LIFE
from cacheguard.reasons import Reason
from cacheguard.schema.tables import registry
from cacheguard.schema.types import Connection

BACKEND = "cacheguard.backend.GuardedCache"
# A process that has seen more databases forgets the earliest.
MAX_DATABASES = 1000


def is_guarded_backend(path: object) -> bool:
    """By name, since the backend is no part of this layer."""
    try:
        bases = import_string(str(path)).__mro__
    except (ImportError, AttributeError):
        return False
    return any(f"{base.__module__}.{base.__name__}".startswith("cacheguard.backend.") for base in bases)


class Process:
    def __init__(self) -> None:
        self.pid = os.getpid()
        self.project = conf.project()
        self.under_tests = tests.running
        params = settings.CACHES.get(self.project.cache, {})
        self.runtime = runtime_for(params) if is_guarded_backend(params.get("BACKEND")) else None
        self.version = params.get("VERSION", 1)
        self.tenants = Tenants(params)
        self.has_tenants = self.tenants.exist
        # Why no read is served.
        self.refusal = ""
        if self.runtime is None:
            self.refusal = Reason.NO_CACHE
        elif self.under_tests and not tests.serving:
            self.refusal = Reason.UNDER_TESTS
        # Where each alias and address was last seen to lead, and every database that they have led to.
        self._current: dict[tuple[str, Address], Database] = {}
        self._seen: dict[tuple[object, ...], Database] = {}
        self._lock = threading.Lock()

    def tracks(self, connection: Connection) -> bool:
        # Such a connection only creates and drops databases. The tables of a new one are created in view.
        if self.runtime is None or has_no_database(connection):
            return False
        return not self.under_tests or tests.serving or not tests.own(connection)

    def database(self, connection: Connection) -> Database:
        """Return the database that the connection leads to. The server is asked only if that is in doubt."""
        session = session_of(connection)
        if connection.connection is None:
            session.follow_settings()
        database = self._current.get((connection.alias, session.address))
        if database is None or monotonic() > database.confirmed_until:
            database = self._identify(session)
            if tests.serving and database.is_new:
                database.is_new = False
                self.forget_test_rows(connection)
        return database

    def _identify(self, session: Session) -> Database:
        assert self.runtime is not None
        connection, state, audits = session.connection, session.ask(), self.runtime.audits
        place = connection.alias, session.address
        key = *place, session.vendor.database_name(session.address[0], state), state.server, state.problem
        with self._lock:
            database = self._seen.pop(key, None) or Database(
                self.runtime, connection, state, self.tenants, tests.running
            )
            self._seen[key] = self._current[place] = database
            if not state.problem:
                database.audit = audits.setdefault(database.audit.name, database.audit)
            database.confirmed_until = monotonic() + REFUSAL_LIFE if state.problem else math.inf
            if len(self._seen) > MAX_DATABASES:
                oldest = self._seen.pop(next(iter(self._seen)))
                oldest.confirmed_until = 0.0
                self._current = {place: each for place, each in self._current.items() if each is not oldest}
                if audits.get(oldest.audit.name) is oldest.audit:
                    del audits[oldest.audit.name]
        return database

    def forget_test_rows(self, connection: Connection) -> None:
        """Tests' rows come and go unseen: before serving() begins, and by a TestCase's rollback."""
        database = self._current.get((connection.alias, session_of(connection).address))
        if self.runtime is None or database is None:
            return
        # A rollback also undoes the audit's notes, so the next audit drops every table: have it come first.
        database.audit.doubt()
        try:
            self.runtime.invalidate(
                {database.slots.generation(table) for table in registry().tables.values()}
            )
        except RedisAway:
            self.refusal = Reason.TEST_WITHOUT_REDIS


_current: Process | None = None


def current() -> Process:
    global _current  # noqa: PLW0603
    if _current is None or _current.pid != os.getpid():
        _current = Process()
    return _current


def reset() -> None:
    global _current  # noqa: PLW0603
    _current = None
    registry.cache_clear()
    forget_defaults()
    close_runtimes()


def notice_connection(connection: Connection) -> None:
    """Follow a new connection's session. A test runner announces itself only by opening one."""
    session = session_of(connection)
    session.connected()
    if _current is not None:
        session.follows_search_path = not _current.has_tenants
        if connection.alias in settings.DATABASES and _current.under_tests != tests.running:
            reset()
