"""The database connection on which audits run."""

from collections.abc import Mapping
from contextlib import suppress

from django.db import Error, connections

from cacheguard.core.clock import monotonic
from cacheguard.databases.base.catalogue import Vendor
from cacheguard.databases.base.connections import execute_untracked, separate_connection
from cacheguard.databases.session import Address, address_of
from cacheguard.schema.types import Connection

# After a failover by DNS, only a new connection leads to the new server.
MAX_AGE = 30.0
_BEGIN = "BEGIN ISOLATION LEVEL READ COMMITTED"


class AuditConnection:
    """An autocommit connection of its own or, if it is `inline`, that of the calling thread."""

    def __init__(self, connection: Connection, address: Address, vendor: Vendor, inline: bool) -> None:
        self.inline = inline
        self._alias = connection.alias
        self._settings: Mapping[str, object] = dict(connection.settings_dict)
        self._address = address
        self._vendor = vendor
        self._own: Connection | None = None
        self._opened_at = 0.0
        # Whether an empty transaction keeps a pooler from giving our server connection to another client.
        self._is_holding = False

    def get(self) -> Connection:
        if self.inline:
            return connections[self._alias]
        if not self._is_holding and monotonic() - self._opened_at > MAX_AGE:
            self.close()
        if self._own is None:
            # A password may have been rotated since, but the alias may also lead elsewhere by now.
            latest = connections[self._alias].settings_dict
            settings = latest if address_of(latest) == self._address else self._settings
            self._own = separate_connection(self._alias, settings, self._vendor.audit_options)
            self._opened_at = monotonic()
        return self._own

    def commit(self) -> None:
        """Make what the audit has written visible."""
        if self._is_holding:
            execute_untracked(self.get(), f"COMMIT; {_BEGIN}")

    def keep_place(self, pooled: int, idle: int) -> None:
        """End an audit. Behind a pooler, keep a server connection, so that the next one does not queue.

        The numbers are the pool's other connections. While one is idle, ours is handed back for a moment,
        which lets the pooler pause or change servers. A pool of one or two has none to spare.
        """
        if self.inline:
            return
        if self._is_holding and pooled >= 2 and not idle:
            self.commit()
            return
        if self._is_holding:
            execute_untracked(self.get(), "COMMIT")
        self._is_holding = False
        if pooled >= 2:
            execute_untracked(self.get(), _BEGIN)
            self._is_holding = True

    def close(self) -> None:
        own, self._own, self._is_holding = self._own, None, False
        if own is not None:
            with suppress(Error):
                own.close()
