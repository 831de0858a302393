"""Takes one mechanism out of this process's cacheguard, to show that the checker notices."""

import hashlib
from collections.abc import Callable
from time import monotonic
from typing import Any, NamedTuple
from unittest.mock import patch

from django.db import connection


def _rewrite_scripts(old: bytes, new: bytes) -> None:
    from cacheguard.core.client.script import Script
    from cacheguard.core.slots import scripts

    found = [each for each in vars(scripts).values() if isinstance(each, Script) and old in each.source]
    if not found:
        raise LookupError(f"No script has the words that this replaces: {old!r}.")
    for script in found:
        script.source = script.source.replace(old, new)
        script.sha = hashlib.sha1(script.source, usedforsecurity=False).hexdigest().encode()


def _accept_any_token() -> None:
    _rewrite_scripts(b"held == token and place == identity", b"true")


def _let_every_lock_run_out() -> None:
    _rewrite_scripts(b"and is_connected(token)", b"and false")


def _save_unchecked() -> None:
    patch("cacheguard.patches.writes.protect", lambda *_: None).start()


def _keep_every_page() -> None:
    from cacheguard.core.local.tier import LocalEntry

    def without_slots(value: object, size: int, _: object, *rest: Any) -> LocalEntry:
        return LocalEntry(value, size, frozenset(), *rest)

    patch("cacheguard.computed.reads.LocalEntry", without_slots).start()


def _tell_no_holder_of_a_value() -> None:
    patch("cacheguard.backend.memory.HeldValues.revoke", lambda *_: None).start()


def _wait_for_no_lease() -> None:
    patch("cacheguard.core.runtime.write_lock.WriteLock._await_holders", lambda *_: None).start()


def _ignore_the_log() -> None:
    patch("cacheguard.core.local.lease.ProcessLease._drop_logged", lambda *_: None).start()


def _let_statements_wait() -> None:
    patch("cacheguard.writes.kept_locks.STATEMENT_SECONDS", 3600).start()


def _keep_no_lock() -> None:
    from cacheguard.writes.kept_locks import KeptLock

    def only_pretend(_: object, kept: KeptLock) -> bool:
        return kept.until > monotonic()

    patch("cacheguard.writes.kept_locks.Keeper._tend", only_pretend).start()
    patch.object(KeptLock, "join", lambda _: True).start()
    patch.object(KeptLock, "leave", lambda *_: None).start()


def _let_no_record_stand() -> None:
    patch("cacheguard.writes.kept_locks.KeptLock.record", lambda *_: None).start()


def _replay_no_record() -> None:
    patch("cacheguard.databases.ledger.DatabaseLedger._replay_records", lambda *_: None).start()


def _do_without_triggers() -> None:
    from cacheguard.databases import installation as triggers

    patch("cacheguard.databases.vetting.wants_triggers", lambda _: False).start()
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
    "dormancy": Sabotage(_keep_no_lock, "dormant"),
    "standing": Sabotage(_let_no_record_stand, "flash-sale"),
    "connection": Sabotage(_let_every_lock_run_out, "frozen"),
    "recheck": Sabotage(_save_unchecked, "relay"),
    "revocation": Sabotage(_tell_no_holder_of_a_value, "plain-values"),
    "pages": Sabotage(_keep_every_page, "calm"),
    "audit": Sabotage(_replay_no_record, "cut-off"),
    "triggers": Sabotage(_do_without_triggers, "outside-writer"),
}
