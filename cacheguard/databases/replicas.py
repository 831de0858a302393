"""Tells whether an alias that the routers read from is a copy of the one that they write to."""

from cacheguard.databases.session import session_of
from cacheguard.memo import Memo
from cacheguard.schema.types import Connection

MAX_PAIRS = 1000

_verdicts: Memo[bool] = Memo(MAX_PAIRS)


def is_replica(reader: Connection, primary: Connection) -> bool:
    """Return whether a setting or the servers say so. Otherwise it may be an archive, with other rows."""
    if reader.settings_dict["TEST"].get("MIRROR") == primary.alias:
        return True
    addresses = session_of(reader).address, session_of(primary).address
    verdict = _verdicts.get(addresses)
    return _verdicts.put(addresses, _ask(reader, primary)) if verdict is None else verdict


def _ask(reader: Connection, primary: Connection) -> bool:
    vendor = session_of(primary).vendor
    if reader.vendor != primary.vendor or not vendor.supported:
        return False
    copy, original = session_of(reader).state(), session_of(primary).state()
    if not copy.database or (copy.database, copy.search_path) != (original.database, original.search_path):
        return False
    if copy.server == original.server:
        return copy.role == original.role
    # What keeps a server from being cached itself is that it is a standby, or read-only.
    return bool(copy.problem) and vendor.lineage(reader) == vendor.lineage(primary)
