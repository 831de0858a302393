"""What this process has worked out from the settings, until they change or it forks."""

import logging
import os
from typing import Any

from django.conf import settings
from django.core.cache.backends.base import get_key_func
from django.db.backends.base.base import NO_DB_ALIAS
from django.utils.module_loading import import_string

from cacheguard import conf
from cacheguard.core.errors import RedisAway
from cacheguard.core.runtime import close_runtimes, runtime_for
from cacheguard.orm.database import Database
from cacheguard.orm.internals.test_runner import tests
from cacheguard.orm.schema.tables import registry

logger = logging.getLogger("cacheguard")

BACKEND = "cacheguard.backend.GuardedCache"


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
        self._prefix = params.get("KEY_PREFIX", "")
        self._key_function = get_key_func(params["KEY_FUNCTION"]) if params.get("KEY_FUNCTION") else None
        self.has_tenants = self._key_function is not None
        # Why no read is served.
        self.refusal = ""
        if self.runtime is None:
            self.refusal = "no guarded cache"
        elif self.under_tests and not tests.serving:
            self.refusal = "under tests"
        self.databases: dict[str, Database] = {}

    def tenant(self) -> str:
        return str(self._key_function("cacheguard", self._prefix, self.version)) if self._key_function else ""

    def tracks(self, connection: Any) -> bool:
        # That connection only creates and drops databases. The tables of a new one are created in view.
        if self.runtime is None or connection.alias == NO_DB_ALIAS:
            return False
        return not self.under_tests or tests.serving or not tests.own(connection)

    def database(self, connection: Any) -> Database:
        if connection.alias not in self.databases:
            assert self.runtime is not None
            self.databases.setdefault(connection.alias, Database(self.runtime, connection, tests.running))
            if tests.serving:
                self.forget_test_rows(connection)
        return self.databases[connection.alias]

    def forget_test_rows(self, connection: Any) -> None:
        """Tests' rows come and go unseen: before serving() begins, and by a TestCase's rollback."""
        database = self.databases.get(connection.alias)
        if self.runtime is None or database is None:
            return
        try:
            self.runtime.invalidate(
                {database.slots.generation(table) for table in registry().tables.values()}
            )
        except RedisAway:
            self.refusal = "Redis was away when the test began"

    def notice_schema_switch(self) -> None:
        if not self.has_tenants:
            self.stop_serving(
                "schemas without KEY_FUNCTION",
                "a connection switched schemas, and the cache has no KEY_FUNCTION to tell tenants apart",
            )

    def stop_serving(self, refusal: str, cause: str) -> None:
        if not self.refusal:
            self.refusal = refusal
            logger.warning("Nothing is served from the cache: %s.", cause)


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
    close_runtimes()


def notice_connection(connection: Any) -> None:
    """A test runner announces itself only by pointing an alias at another database."""
    if _current is not None:
        database = _current.databases.get(connection.alias)
        renamed = database is not None and database.configured_name != connection.settings_dict["NAME"]
        if connection.alias in settings.DATABASES and (renamed or _current.under_tests != tests.running):
            reset()
