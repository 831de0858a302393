"""Decides whether this caller, on this connection and at this moment, may be served from the cache.

Every read passes through here, so the usual case runs no query and creates no object. For the same
reason, `admit` is one function.
"""

from asyncio import _get_running_loop
from collections.abc import Iterable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field

from django.db import Error
from msgspec import Struct, structs

from cacheguard.core.clock import monotonic
from cacheguard.core.errors import Bypass
from cacheguard.databases.base.connections import thread_connection
from cacheguard.databases.database import Database
from cacheguard.databases.process import Process, current
from cacheguard.databases.session import Session, session_of
from cacheguard.reasons import Reason
from cacheguard.schema.tables import Table
from cacheguard.schema.types import Connection
from cacheguard.writes.staleness import CLOCK_START, Stamp
from cacheguard.writes.tracker import Tracker, tracker_of
from cacheguard.writes.write_set import WriteSet

# Outside GET and HEAD, a thread that has read nothing for this many seconds may have heard from another
# service meanwhile, as a worker does between tasks. Its next read first looks for that service's commits.
PAUSE = 0.01
# A thread that has found records waiting looks this often whether they have been replayed.
LOOK_AGAIN = 0.1


@dataclass(slots=True)
class _Look:
    """A caller's last look at one database's records."""

    # The roots of the tables with a commit that the cache had not heard of, or None for all.
    waiting: Mapping[str, Reason] | None = field(default_factory=dict)
    at: float = 0.0
    last_read: float = 0.0


@dataclass(slots=True)
class Request:
    """The HTTP request that a read is part of."""

    may_write: bool
    is_admin: bool = False
    looks: dict[Database, _Look] = field(default_factory=dict)


request: ContextVar[Request | None] = ContextVar("cacheguard_request", default=None)
# Set while Django refreshes or validates an instance.
bypassing: ContextVar[str] = ContextVar("cacheguard_bypassing", default="")


class Admission(Struct, frozen=True):
    database: Database
    # Tells this caller's rows from those of any other server, role, schema, time zone or tenant.
    viewpoint: str
    in_transaction: bool
    # What the open transaction has written, if anything.
    written: WriteSet | None
    tenant: str = ""
    # The roots of the tables with a commit that the cache had not heard of when this caller looked.
    waiting: Mapping[str, Reason] = {}

    def refuse_waiting(self, tables: Iterable[Table]) -> None:
        """Raise `Bypass` if a read of these tables could miss such a commit."""
        for table in tables:
            if reason := self.waiting.get(table.root):
                raise Bypass(reason, table.label * (reason != Reason.DORMANT))

    def stamp(self, began: float) -> Stamp:
        """Return what a served instance remembers of its read, once that has its rows."""
        paused, resumed = self.database.audit.pause
        return resumed if paused <= began < resumed else began, CLOCK_START, self.database.alias, self.tenant


@dataclass(slots=True)
class _Admitted:
    """What a session has been found to be, with its two usual answers."""

    process: Process
    tracker: Tracker
    database: Database
    outside: Admission
    inside: Admission
    # For reads outside any request.
    look: _Look = field(default_factory=_Look)


def admit(alias: str, primary: str, for_request: bool = True) -> Admission:  # noqa: C901
    """Admit a read that Django would send to `alias` and that a fill sends to `primary`, or raise `Bypass`.

    Without `for_request`, the caller wants the cache itself, so the rules for the admin and POST don't apply.
    """
    process = current()
    if reason := process.refusal or bypassing.get():
        raise Bypass(reason)
    if _get_running_loop():  # bypass, so that Django raises SynchronousOnlyOperation
        raise Bypass(Reason.ASYNC)
    asking = request.get() if for_request else None
    if asking is not None and asking.is_admin:  # whose forms save every value that they showed
        raise Bypass(Reason.ADMIN)
    connection = thread_connection(primary)
    session = session_of(connection)
    if connection.connection is None:
        session.follow_settings()
    known, now = session.admitted, monotonic()
    if type(known) is not _Admitted or known.process is not process or now > known.database.confirmed_until:
        known = _get_to_know(process, session)
    admission, tracker = known.outside, known.tracker
    if tracker.is_open:
        if (written := tracker.admit()) is not None:
            admission = Admission(known.database, admission.viewpoint, tracker.in_transaction, written)
        elif tracker.in_transaction:
            admission = known.inside
    if alias != primary:
        admission = _through_replica(admission, session, thread_connection(alias))
    if process.has_tenants:
        tenant = process.tenants.current()
        admission = structs.replace(admission, viewpoint=admission.viewpoint + tenant, tenant=tenant)
    if not for_request or (asking is not None and not asking.may_write):
        return admission
    look = known.look if asking is None else asking.looks.get(known.database)
    if look is None or now - look.last_read > PAUSE or (look.waiting != {} and now - look.at > LOOK_AGAIN):
        look = _Look(_find_waiting(known.database, session), now := monotonic())
        if asking is None:
            known.look = look
        else:
            asking.looks[known.database] = look
    look.last_read = now
    if look.waiting is None:
        raise Bypass(Reason.PENDING_RECORDS)
    return structs.replace(admission, waiting=look.waiting) if look.waiting else admission


def _get_to_know(process: Process, session: Session) -> _Admitted:
    connection = session.connection
    if connection.needs_rollback or session.vendor.has_failed(connection):  # so that Django raises its error
        raise Bypass(Reason.BROKEN_TRANSACTION)
    if session.is_unsettled and session.vendor.reports_transactions and not session.in_transaction():
        session.transaction_ended()
    if session.is_unsettled:
        raise Bypass(Reason.SESSION_CHANGED)
    if session.hides_table:
        raise Bypass(Reason.TABLE, "a temporary table")
    session.follows_search_path = not process.has_tenants
    database = process.database(connection)
    if database.refusal:
        database.runtime.warn(f"The database {database.alias!r} is not cached: {database.refusal}.")
        raise Bypass(Reason.DATABASE)
    state = session.state()
    if state.database != database.real_name:
        raise Bypass(Reason.DATABASE_CHANGED)
    if state.isolation == "read uncommitted":
        raise Bypass(Reason.UNCOMMITTED_READS)
    viewpoint = database.viewpoint(state, "")
    outside, inside = (
        Admission(database, viewpoint, in_transaction, None) for in_transaction in (False, True)
    )
    session.admitted = known = _Admitted(process, tracker_of(connection), database, outside, inside)
    return known


def _through_replica(admission: Admission, primary: Session, replica: Connection) -> Admission:
    """The read would have run on the replica's connection, so its session and its transaction count too."""
    session = session_of(replica)
    if session.is_changed and (session.is_unsettled or session.state().view != primary.state().view):
        raise Bypass(Reason.SESSION_CHANGED)
    tracker = tracker_of(replica)
    if not tracker.is_open:
        return admission
    written = tracker.admit()
    return structs.replace(
        admission,
        in_transaction=admission.in_transaction or tracker.in_transaction,
        written=written if admission.written is None else admission.written,
    )


def _find_waiting(database: Database, session: Session) -> Mapping[str, Reason] | None:
    """Return the tables with a commit that the cache won't have heard of when it answers, or None for all."""
    audit = database.audit
    waiting: Mapping[str, Reason] | None = None
    # Another role may not be allowed to read the records.
    may_ask = not audit.failure and database.audit_role in ("", session.state().role)
    try:
        waiting = database.records.waiting(session.connection) if may_ask else None
    except Error:
        may_ask = False
    if waiting is None or waiting:
        # So that the records are replayed, though these reads pass the cache by.
        audit.used = now = monotonic()
        # The read will wait for an audit that begins after now. Doubt upon doubt might let none count.
        if not may_ask or (now > audit.trusted_until and not audit.awaits_another):
            audit.doubt(own=not may_ask)
            waiting = {}
    # A writer can't wait for this process if Redis has lost its slot. The invalidation log tells of those.
    database.runtime.lease.lapse()
    return waiting
