"""What the server knows one connection as: its database, role, schemas, time zone and isolation level.

A hit can't ask the server. So a new connection is taken to be like the last new one with the same settings,
and is asked only after a statement that may have changed that. Every fill checks the belief.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple
from weakref import WeakSet

from cacheguard.databases.base.connections import driver_of, observe_driver
from cacheguard.databases.base.metadata import SessionState
from cacheguard.databases.vendors import triggers_of, vendor_of
from cacheguard.memo import Memo
from cacheguard.schema.tables import registry
from cacheguard.schema.types import Connection

MAX_ADDRESSES = 1000
# Options that decide where a connection leads, or how its session begins.
_OPTIONS = "service options assume_role read_default_file unix_socket init_command isolation_level".split()

_DML = ("SELECT", "UPDATE", "INSERT", "DELETE", "BEGIN;")
_ANOTHER_KIND = re.compile(r";(?! (?:SELECT|UPDATE|INSERT|DELETE|SET CONSTRAINTS) )")
_START = r"(?:^|;)(?:\s|--[^\n]*\n|/\*.*?\*/)*+"
_SETTING = re.compile(
    _START + r"(?:use\b|discard\b|(?:begin|start)\b(?! not atomic)[^;]*isolation"
    r"|(?:re)?set\s+(?!statement\b|constraints\b)[^;]*)",
    re.DOTALL,
)
_PATH = re.compile(r"\b(?:search_path|schema)\b")
_OTHERS = re.compile(
    r"\b(?:use|discard|all|(?<!\.)role|(?:session_)?authorization|time[ _]?zone|datestyle|intervalstyle|names"
    r"|collation_connection|character_set_results)\b|isolation"
)
_TEMPORARY = re.compile(
    _START + r"create\s+(?:\w+\s+)?temp(?:orary)?\s+(?:table|view)\s+([^(]*?)(?:\(|\sas\s|\slike\s|$)",
    re.DOTALL,
)
# A string in MySQL's SQL or, as group 1, a name or a comment, in which an apostrophe begins none.
_STRING = re.compile(r"""'(?:[^'\\]++|\\.)*+'|(`[^`]*`|"[^"]*"|/\*.*?\*/|(?:--\s|#)[^\n]*)""", re.DOTALL)

Address = tuple[str, ...]

# The state of a new connection, by its address.
_defaults: Memo[SessionState | None] = Memo(MAX_ADDRESSES)
# Drivers' connections whose sessions were changed. A pool hands them out again as they are.
_changed_drivers: WeakSet[object] = WeakSet()


def address_of(settings: Mapping[str, object]) -> Address:
    options = settings["OPTIONS"]
    assert isinstance(options, Mapping)
    given = [settings[name] for name in ("NAME", "HOST", "PORT", "USER", "TIME_ZONE")]
    return (*(str(value or "") for value in given), *(repr(options.get(name, "")) for name in _OPTIONS))


class Settings(NamedTuple):
    """A copy of an alias's settings, which a project may change while it runs."""

    given: Mapping[str, object]
    address: Address


class Session:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.vendor = vendor_of(connection)
        # Whatever `admission` has worked out from the state. It is dropped when the state may have changed.
        self.admitted: object = None
        # False where the key function names the tenant, whose backend sets the path before each query.
        self.follows_search_path = True
        # Whether it may differ from a new connection's.
        self.is_changed = False
        # Whether it was changed in a way that the end of the transaction may undo.
        self.is_unsettled = False
        # Whether it has a temporary table with a guarded table's name.
        self.hides_table = False
        self._state: SessionState | None = None
        self._driver: object = None
        self.settings = Settings({}, ())
        self.follow_settings()

    @property
    def address(self) -> Address:
        return self.settings.address

    def follow_settings(self) -> None:
        """Take the connection to be the new one that the settings would open now."""
        settings = self.connection.settings_dict
        if self.is_changed or settings != self.settings.given:
            self.settings = Settings({**settings, "OPTIONS": dict(settings["OPTIONS"])}, address_of(settings))
            self.is_changed = self.is_unsettled = self.hides_table = False
            self.forget()

    def connected(self) -> None:
        self.follow_settings()
        self.vendor.connected(self.connection)
        triggers_of(self.connection).connected(self.connection)
        if self.vendor.has_sessions:
            self._driver = driver_of(self.connection)
            observe_driver(self.connection, self._driver, self._observe)
            if self._driver in _changed_drivers:
                self.is_changed = True
                self.forget()

    def state(self) -> SessionState:
        if self._state is None:
            self._state = (not self.is_changed and _defaults.get(self.address)) or self.ask()
        return self._state

    def ask(self) -> SessionState:
        state = self.vendor.ask_session(self.connection)
        if not self.is_changed:
            _defaults.put(self.address, state)
        self._state, self.admitted = state, None
        return state

    def forget(self) -> None:
        self._state = self.admitted = None

    def doubt(self) -> None:
        """The server has contradicted what was believed, and may do so for other connections too."""
        if not self.is_changed:
            _defaults.put(self.address, None)
        self._changed(until_end=self.in_transaction())

    def reads_committed(self) -> bool:
        """Whether each statement of the open transaction sees the latest commits."""
        if self.is_unsettled:
            return False
        level = self.vendor.driver_isolation(self.connection) or self.state().default_isolation
        return level == "read committed"

    def transaction_ended(self) -> None:
        if self.is_unsettled:
            self.is_unsettled = False
            self.forget()

    def _changed(self, until_end: bool) -> None:
        self.is_changed = True
        self.is_unsettled |= until_end
        self.forget()
        if self._driver is not None:
            _changed_drivers.add(self._driver)

    def _observe(self, sql: object, params: object) -> None:
        """See a statement that is about to run."""
        driver = self.connection.connection
        if isinstance(sql, bytes | bytearray):
            sql = sql.decode(errors="replace")
        elif not isinstance(sql, str):
            sql = sql.as_string(self._driver) if hasattr(sql, "as_string") else str(sql)
        is_plain = sql.startswith(_DML) and not (";" in sql and _ANOTHER_KIND.search(sql))
        if driver is None or (is_plain and "set_config" not in sql and "SET_CONFIG" not in sql):
            return
        text = sql.lower()
        if self.connection.vendor == "mysql":  # whose drivers have put the users' values into the statement
            text = _STRING.sub(r"\1", text)
        if "temp" in text and any(map(registry().mentions.search, _TEMPORARY.findall(text))):
            self.hides_table = True
            self._changed(until_end=False)
        settings = " ".join(_SETTING.findall(text)) + "".join(re.findall(r"set_config\s*\([^,]*", text))
        if "%" in settings:
            settings += str(params).lower()
        if _OTHERS.search(settings) or (self.follows_search_path and _PATH.search(settings)):
            # Both BEGIN and MySQL's SET TRANSACTION come before the transaction that they are for.
            is_for_next = (
                "isolation" in settings and "session" not in settings and "_isolation" not in settings
            )
            self._changed(is_for_next or self.in_transaction())

    def in_transaction(self) -> bool:
        """Whether the next statement would be part of one."""
        vendor, connection = self.vendor, self.connection
        if connection.connection is None:
            return False
        return vendor.in_transaction(connection, False) or vendor.begins_transaction(connection, "set")


def session_of(connection: Connection) -> Session:
    try:
        return connection.cacheguard_session  # type: ignore[attr-defined,no-any-return]
    except AttributeError:
        session = connection.cacheguard_session = Session(connection)  # type: ignore[attr-defined]
        return session


def forget_defaults() -> None:
    _defaults.clear()
