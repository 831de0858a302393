"""Takes one mechanism out of this process's cacheguard, to show that the checker notices."""

import hashlib
from collections.abc import Callable
from typing import NamedTuple
from unittest.mock import patch

from django.db import connection


def _accept_any_token() -> None:
    from cacheguard.core.slots.scripts import STORE

    check = b"held == token and place == identity"
    if check not in STORE.source:
        raise LookupError("store.lua no longer checks the fill token in the words that this replaces.")
    STORE.source = STORE.source.replace(check, b"true")
    STORE.sha = hashlib.sha1(STORE.source, usedforsecurity=False).hexdigest().encode()


def _wait_for_no_lease() -> None:
    patch("cacheguard.core.write_lock.WriteLock._await_holders", lambda *_: None).start()


def _ignore_the_log() -> None:
    patch("cacheguard.core.local.lease.ProcessLease._drop_logged", lambda *_: None).start()


def _let_statements_wait() -> None:
    patch("cacheguard.writes.hot_rows.STATEMENT_SECONDS", 3600).start()


def _replay_no_record() -> None:
    patch("cacheguard.databases.ledger.DatabaseLedger._replay_records", lambda *_: None).start()


def _do_without_triggers() -> None:
    from cacheguard.databases import installation as triggers

    patch("cacheguard.databases.database.wants_triggers", lambda _: False).start()
    triggers.uninstall(connection)


class Sabotage(NamedTuple):
    apply: Callable[[], None]
    # The scenario that needs the mechanism.
    scenario: str


SABOTAGES = {
    "token": Sabotage(_accept_any_token, "overtaken-fill"),
    "leases": Sabotage(_wait_for_no_lease, "lost-messages"),
    "log": Sabotage(_ignore_the_log, "slots-evicted"),
    "deadline": Sabotage(_let_statements_wait, "blocked-writer"),
    "audit": Sabotage(_replay_no_record, "cut-off"),
    "triggers": Sabotage(_do_without_triggers, "outside-writer"),
}
