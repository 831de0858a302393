"""An audit that stalls, as behind a saturated pooler, holds up nothing else."""

import threading
from unittest import mock

import pytest

from cacheguard.core import heartbeat
from cacheguard.core.audit import Audit
from cacheguard.core.clock import monotonic
from cacheguard.core.errors import Contended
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
    assert not stalled.is_auditor
