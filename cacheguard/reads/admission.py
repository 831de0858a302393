"""Decides whether this caller, on this connection and at this moment, may be served from the cache.

Every read passes through here, so the usual case runs no query and creates no object. For the same
reason, `admit` is one function.
"""

from asyncio import _get_running_loop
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
from cacheguard.schema.types import Connection
from cacheguard.writes.tracker import Tracker, tracker_of
from cacheguard.writes.write_set import WriteSet


@dataclass(slots=True)
class Request:
    """The HTTP request that a read is part of."""

    may_write: bool
    is_admin: bool = False
    # For each database that has been looked at: whether the cache has heard of every commit before the look.
    looked_at: dict[Database, bool] = field(default_factory=dict)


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


@dataclass(slots=True)
class _Admitted:
    """What a session has been found to be, with its two usual answers."""

    process: Process
    tracker: Tracker
    database: Database
    outside: Admission
    inside: Admission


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
    known = session.admitted
    if (
        type(known) is not _Admitted
        or known.process is not process
        or monotonic() > known.database.confirmed_until
    ):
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
        admission = structs.replace(admission, viewpoint=admission.viewpoint + process.tenants.current())
    if asking is not None and asking.may_write:
        if known.database not in asking.looked_at:
            asking.looked_at[known.database] = _is_up_to_date(known.database, session)
        if not asking.looked_at[known.database]:
            raise Bypass(Reason.PENDING_RECORDS)
    return admission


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
    answers = (Admission(database, viewpoint, in_transaction, None) for in_transaction in (False, True))
    session.admitted = known = _Admitted(process, tracker_of(connection), database, *answers)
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


def _is_up_to_date(database: Database, session: Session) -> bool:
    """Whether the cache has heard of every commit so far, or will have before it answers."""
    if session.state().role != database.audit_role or monotonic() > database.audit.trusted_until:
        # Another role may not be allowed to read the records, and an audit is due anyway.
        database.audit.doubt()
        database.runtime.lease.lapse()
        return True
    try:
        are_replayed = database.records.are_replayed(session.connection)
    except Error:
        database.audit.doubt()
        if session.vendor.has_failed(session.connection):
            raise
        return False
    # A writer can't wait for this process if Redis has lost its slot. The invalidation log tells of those.
    database.runtime.lease.lapse()
    return are_replayed
