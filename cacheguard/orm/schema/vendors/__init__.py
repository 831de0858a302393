"""What differs between PostgreSQL, MySQL and SQLite. Their triggers are in `writes.triggers`."""

from cacheguard.orm.schema.vendors.base import Vendor
from cacheguard.orm.schema.vendors.mysql import MySQL
from cacheguard.orm.schema.vendors.postgresql import PostgreSQL
from cacheguard.orm.schema.vendors.sqlite import SQLite
from cacheguard.orm.types import Connection

__all__ = ["Vendor", "vendor_of"]

_VENDORS = {"postgresql": PostgreSQL, "mysql": MySQL, "sqlite": SQLite}


def vendor_of(connection: Connection) -> Vendor:
    return _VENDORS.get(connection.vendor, Vendor)()
