"""What this process has worked out from the settings, until they change or it forks."""

import logging
import os
import secrets
import sys
from dataclasses import dataclass, field
from time import monotonic
from typing import TYPE_CHECKING, Any

from django.conf import settings
from django.core.cache.backends.base import get_key_func
from django.db.backends.base.base import NO_DB_ALIAS
from django.utils.module_loading import import_string

from cacheguard import conf
from cacheguard.core.audit import Audit
from cacheguard.core.errors import Bypass, RedisAway
from cacheguard.core.runtime import Runtime, close_runtimes, runtime_for
from cacheguard.orm.ledger import DatabaseLedger
from cacheguard.orm.memo import Memo
from cacheguard.orm.names import SlotNames
from cacheguard.orm.tables import Table, registry
from cacheguard.orm.vendors import vendor_of

if TYPE_CHECKING:
    from cacheguard.orm.rows import CachedModel

logger = logging.getLogger("cacheguard")

BACKEND = "cacheguard.backend.GuardedCache"
# How long what the catalogue said of a table holds, when no generation tells of a change.
CATALOGUE_LIFE = 1.0
REFUSAL_LIFE = 60.0
# Options that decide which tables a name refers to.
_SCHEMA_OPTIONS = ("service", "options", "assume_role", "read_default_file", "unix_socket", "init_command")


@dataclass
class Tests:
    """What is known of a test runner in this process."""

    serving: bool = False
    # Each alias's database when the apps were loaded.
    real_names: dict[str, object] = field(default_factory=dict)

    @property
    def running(self) -> bool:
        utils = sys.modules.get("django.test.utils")
        return hasattr(getattr(utils, "_TestState", None), "saved_data")

    def own(self, connection: Any) -> bool:
        """Whether nothing outside the tests can have cached this database."""
        return self.running and connection.settings_dict["NAME"] != self.real_names.get(connection.alias)


tests = Tests()


def is_guarded_backend(path: object) -> bool:
    """By name, since the backend is no part of this layer."""
    try:
        bases = import_string(str(path)).__mro__
    except (ImportError, AttributeError):
        return False
    return any(f"{base.__module__}.{base.__name__}".startswith("cacheguard.backend.") for base in bases)


class Database:
    def __init__(self, runtime: Runtime, connection: Any) -> None:
        self.alias: str = connection.alias
        self.vendor = vendor_of(connection)
        name, self.refusal = self.vendor.describe(connection)
        in_memory = not name
        self.name = name or f"memory-{secrets.token_hex(6)}"
        self.slots = SlotNames(self.name)
        self.configured_name = connection.settings_dict["NAME"]
        # Databases that share a name share their invalidations, but never their values.
        given = connection.settings_dict
        self.place = repr(
            [given["HOST"], str(given["PORT"]), given["USER"], *map(given["OPTIONS"].get, _SCHEMA_OPTIONS)]
        )
        # No thread of ours may hold a test database open, or meet a test runner's blocker.
        self.inline = in_memory or tests.running
        audit = Audit(
            f"{self.name} at {given['HOST'] or 'localhost'}:{given['PORT']}",
            DatabaseLedger(self.alias, self.inline),
        )
        self.audit = runtime.audits.setdefault(audit.name, audit)
        self._vetted: dict[str, tuple[str | None, float]] = {}
        self._refused: dict[str, tuple[str, float]] = {}

    def refuse_known(self, tables: list[Table]) -> None:
        for table in tables:
            if (refused := self._refused.get(table.name)) and monotonic() < refused[1]:
                raise Bypass(refused[0])

    def vet(self, connection: Any, table: Table, generation: str | None) -> None:
        """Refuse a table whose rows depend on more than its writes. DDL changes the generation."""
        seen, at = self._vetted.get(table.name, (None, -CATALOGUE_LIFE))
        if generation == seen if generation else monotonic() - at < CATALOGUE_LIFE:
            return
        connection.cursor().close()  # a tenant's backend chooses the schema here
        if cause := self.vendor.table_refusal(connection, table.db_table):
            if table.name not in self._refused:
                logger.warning("%s is not cached: %s is %s.", table.label, table.db_table, cause)
            self._refused[table.name] = ("uncacheable table", monotonic() + REFUSAL_LIFE)
            raise Bypass("uncacheable table")
        self._vetted[table.name] = (generation, monotonic())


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
        self.policies: dict[type, conf.Policy] = {}
        self.models: dict[tuple[type, str], CachedModel] = {}
        self.tenant_models: Memo[CachedModel] = Memo(4096)
        self.plans: Memo[Any] = Memo(8 * 1024 * 1024)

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
            self.databases.setdefault(connection.alias, Database(self.runtime, connection))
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


def notice_model() -> None:
    """A model was defined after start-up."""
    registry.cache_clear()
    if _current is not None:
        _current.models.clear()
        _current.tenant_models.clear()
