"""An audit that stalls, as behind a saturated pooler, holds up nothing else."""

import threading
from unittest import mock

import pytest

from cacheguard.core.audit import Audit, LedgerError
from cacheguard.core.clock import monotonic
from cacheguard.core.errors import Contended
from cacheguard.core.runtime import heartbeat
from tests.helpers import runtime
from tools.servers import wait_until

pytestmark = pytest.mark.once


def audit_of(name, replay=lambda invalidate: None):
    audit = runtime().audits[name] = Audit(name, mock.Mock(inline=False, replay=replay))
    return audit


def is_trusted(audit):
    audit.used = now = monotonic()
    try:
        runtime().heartbeat.require(audit, now)
    except Contended:
        return False
    return True


@pytest.fixture
def stalled(configure, monkeypatch):
    """A database whose first audit ran, and whose second never ends."""
    monkeypatch.setattr(heartbeat, "STALLED_SHARE", 0.1)
    pool, released = threading.Semaphore(1), threading.Event()
    audit = audit_of("stalled", lambda invalidate: pool.acquire(blocking=False) or released.wait(60))
    wait_until(lambda: not is_trusted(audit) and audit.is_stalled and audit.began, "the trust to end")
    yield audit
    released.set()


def test_a_stalled_audit_makes_no_reader_wait_and_leaves_other_databases_alone(stalled):
    with mock.patch.object(runtime().heartbeat, "_await_beat") as wait:
        assert not is_trusted(stalled)
    wait.assert_not_called()
    other = audit_of("other")
    wait_until(lambda: is_trusted(other), "an audit of the other database")


def test_a_process_whose_audit_stalls_goes_by_the_audits_of_others(stalled, client):
    def another_audits():
        seconds, microseconds = client.time()
        client.hset(
            runtime().link.key(runtime().fleet), "audit:stalled", seconds * 1000 + microseconds // 1000
        )
        return is_trusted(stalled)

    wait_until(another_audits, "news of the other audit")
    wait_until(lambda: another_audits() and not stalled.is_auditor, "the role to be given up")


def test_an_audit_that_is_heard_of_late_is_trusted_longer_but_not_for_two_seconds():
    audit, now = Audit("slow", mock.Mock(inline=False)), monotonic()
    audit.began = now - 10
    audit.trust_from(now - 0.9)
    assert now + 0.5 < audit.trusted_until < now - 0.9 + 2
    audit.trust_from(now)
    assert audit.trusted_until == now + 1


def test_a_slow_databases_auditor_keeps_its_role_and_does_not_wait_to_report(configure):
    audit = audit_of("slow", lambda invalidate: threading.Event().wait(0.7))
    roles, audits = set(), set()

    def has_run_three():
        is_trusted(audit)
        if audit.began:
            roles.add(audit.is_auditor), audits.add(audit.began)
        return len(audits) > 2

    wait_until(has_run_three, "three audits")
    assert (roles, audit.is_late) == ({True}, True)


def fleet_state(client, **fields):
    """Set fields that other processes would, each by its age in milliseconds, and return them all."""
    key, (seconds, microseconds) = runtime().link.key(runtime().fleet), client.time()
    now = seconds * 1000 + microseconds // 1000
    for name, age in fields.items():
        value = now - age if name.startswith("audit_") else f"{now + 700 - age} another"
        client.hset(key, name.replace("_", ":"), value)
    return {name.decode(): value for name, value in client.hgetall(key).items()}


def beat(audit):
    runtime().heartbeat._beat([audit], inline=False)


@pytest.fixture
def beating(configure, monkeypatch):
    """Only the test beats. Redis takes a seat for vacant once it is 0.7 s old, so the test renews them."""
    monkeypatch.setattr(heartbeat, "STALLED_SHARE", 30)
    with runtime().heartbeat._beating:
        yield


@pytest.mark.parametrize("cause", ["a stall of Redis", "a recorded write", "an overdue auditor"])
def test_only_the_standby_audits_beside_the_auditor(beating, client, cause):
    runs = []
    audit = audit_of("db", runs.append)
    fleet_state(client, auditor_db=0)
    beat(audit)
    assert len(runs) == 1  # a process's first audit is its own
    if cause == "a stall of Redis":
        runtime().breaker.open(TimeoutError()), runtime().breaker.close()
    elif cause == "a recorded write":
        audit.doubt()
    else:
        audit.began -= 5

    def is_trusted_after_a_beat(age):
        fleet_state(client, auditor_db=0, standby_db=0, audit_db=age)
        beat(audit)
        return audit.trusted_until > monotonic()

    assert not is_trusted_after_a_beat(5000)
    wait_until(lambda: is_trusted_after_a_beat(0), "another's audit to count")
    assert len(runs) == 1

    fleet_state(client, auditor_db=0, standby_db=700, audit_db=0)
    audit.doubt()
    wait_until(lambda: fleet_state(client, auditor_db=0) and (beat(audit) or runs[1:]), "the standby's audit")
    assert not audit.is_auditor


def test_a_stuck_auditor_makes_way_for_one_other_process_only(beating, client):
    audit, me = audit_of("db"), runtime().tokens.channel.encode()
    runtime().pulse.send([audit])
    audit.is_stalled, audit.tried = True, monotonic() - 5

    def seats_kept(**others):
        key = runtime().link.key(runtime().fleet)
        client.hset(key, "auditor:db", b"1 " + me)
        fleet_state(client, **others)
        runtime().pulse.send([audit])
        state = fleet_state(client)
        seats = {name: state[name].split(b" ") for name in ("auditor:db", "standby:db")}
        return [name for name, (ends, holder) in seats.items() if holder == me and ends != b"1"]

    assert seats_kept(standby_db=0) == ["auditor:db"]
    assert seats_kept(standby_db=700) == ["standby:db"]


def test_a_process_whose_audit_has_failed_tries_again(configure):
    audit = audit_of("db")
    wait_until(lambda: is_trusted(audit), "the first audit")
    replay = audit.ledger.replay = mock.Mock(side_effect=LedgerError("down"))
    wait_until(lambda: not is_trusted(audit) and replay.call_count > 1, "a second attempt")
    replay.side_effect = None
    wait_until(lambda: is_trusted(audit) and audit.is_auditor, "the role to be taken again")


@pytest.mark.parametrize("cause", ["its own audit has failed", "the auditor hangs"])
def test_audits_resume_though_the_last_one_came_late(beating, client, cause):
    runs = []
    audit = audit_of("db", runs.append)
    fleet_state(client, auditor_db=0)
    beat(audit)
    audit.began, audit.is_late = audit.began - 5, True
    if cause == "its own audit has failed":
        audit.failed = audit.began + 1

    def has_audited():
        fleet_state(client, auditor_db=0 if cause == "the auditor hangs" else 700, audit_db=5000)
        beat(audit)
        return runs[1:]

    wait_until(has_audited, "another audit")
