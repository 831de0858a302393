"""Three times a second while there is traffic: audit, report to the fleet, and hear from it."""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from django.core.exceptions import SynchronousOnlyOperation

from cacheguard.core.audit import Audit
from cacheguard.core.client.link import Link
from cacheguard.core.clock import monotonic
from cacheguard.core.errors import Contended, RedisAway
from cacheguard.core.local.listener import Listener
from cacheguard.core.runtime.auditor import Auditor
from cacheguard.core.runtime.pulse import Pulse
from cacheguard.core.threads import Loop
from cacheguard.reasons import Reason

INTERVAL = 0.3
REPORT_INTERVAL = 0.55
IDLE_AFTER = 5.0
# How long callers wait for a beat, counted from its start, and how long a failed audit is left alone.
PATIENCE = 1.0
RETRY_AFTER = 0.5
# After this share of that wait a beat goes on without its audit, to hear whether another process has run one.
STALLED_SHARE = 0.6


class Heartbeat:
    def __init__(
        self,
        link: Link,
        audits: dict[str, Audit],
        pulse: Pulse,
        listener: Listener,
        invalidate: Callable[[set[str]], object],
    ) -> None:
        self._link = link
        self._audits = audits
        self._pulse = pulse
        self._listener = listener
        self._invalidate = invalidate
        self._auditors: dict[Audit, Auditor] = {}
        self.loop = Loop("heartbeat", self._step, INTERVAL)
        self._beating = threading.RLock()
        self._beaten = threading.Condition()
        self._started = self._ended = self._reported = 0.0

    def require(self, audit: Audit, now: float) -> None:
        """Return once the database's slots can be trusted, or raise."""
        self.loop.start()
        self._listener.loop.start()
        if self._link.breaker.is_open:
            raise RedisAway
        if now - audit.failed > RETRY_AFTER:
            if audit.ledger.inline:
                with self._beating:
                    self._beat([audit], inline=True)
            elif not (self.loop.stopped or audit.is_stalled):
                self._await_beat(audit, now)
        if monotonic() >= audit.trusted_until:
            raise RedisAway if self._link.breaker.is_open else Contended(Reason.NOT_AUDITED)

    def _await_beat(self, audit: Audit, now: float) -> None:
        with self._beaten:
            deadline = PATIENCE + (self._started if self._started > self._ended else now)
            self.loop.wake()
            self._beaten.wait_for(
                lambda: (
                    monotonic() < audit.trusted_until
                    or self._link.breaker.is_open
                    or now < self._started < self._ended
                ),
                deadline - now,
            )

    def _step(self) -> None:
        self._started = now = monotonic()
        try:
            with self._beating:
                if now - self._reported >= REPORT_INTERVAL:
                    self._reported = now
                    self._pulse.collect()
                audits = [audit for audit in list(self._audits.values()) if now - audit.used < IDLE_AFTER]
                if audits or self._pulse.is_due:
                    with suppress(RedisAway):
                        self._beat(audits, inline=False)
                for audit in list(self._auditors):
                    if not (audit.is_auditor and audit in audits):
                        self._rest(audit)
        except Exception:
            self._end_step()
            raise
        self._end_step()
        with suppress(RedisAway):
            self._pulse.protect_results()

    def _end_step(self) -> None:
        with self._beaten:
            self._ended = monotonic()
            self._beaten.notify_all()

    def finish(self) -> None:
        """Report the last counts, and let go of the databases."""
        if not self._beating.acquire(timeout=PATIENCE):
            return
        try:
            self._audits.clear()
            for audit, auditor in list(self._auditors.items()):
                auditor.stop()
                self._rest(audit)
            self._pulse.collect()
            with suppress(RedisAway):
                while self._pulse.has_news:
                    self._pulse.send([])
        finally:
            self._beating.release()

    def _beat(self, audits: list[Audit], inline: bool) -> None:
        link = self._link
        with link.guarded():
            link.topology.keep_up()
        for audit, auditor in self._auditors.items():
            audit.is_stalled = auditor.is_busy
        ours = [
            each
            for each in audits
            if each.ledger.inline == inline
            and not each.is_stalled
            and monotonic() - each.failed > RETRY_AFTER
        ]
        for audit in audits:
            if audit.doubted < link.breaker.changed:
                audit.doubt()
        first = [audit for audit in ours if audit.is_auditor or audit.needs_own]
        for audit in first:
            self._run(audit)
        if not self._hear(audits):
            return
        # The next pulse tells the fleet of these, so that a caller who waits for one is not kept longer.
        for audit in ours:
            is_needed = (audit.is_standby or inline) and audit.trusted_until < monotonic()
            if audit not in first and (audit.is_auditor or is_needed):
                self._run(audit)
                if audit.is_stalled:
                    self.loop.wake()  # to keep its seat
                else:
                    audit.trust_from(audit.began)

    def _run(self, audit: Audit) -> None:
        if audit.ledger.inline:
            self._audit(audit)
            return
        if audit not in self._auditors:
            self._auditors[audit] = Auditor(partial(self._audit, audit), self.loop.wake)
        # A long wait would cost an auditor its seat, and is worth it only if callers are waiting too.
        wait = INTERVAL if monotonic() < audit.trusted_until else PATIENCE * STALLED_SHARE
        # A slow database's audits follow each other at once, and the fleet hears of each as it ends.
        self._auditors[audit].run(0 if audit.took > INTERVAL and audit.is_auditor else wait)
        audit.is_stalled = self._auditors[audit].is_busy

    def _audit(self, audit: Audit) -> None:
        began = monotonic()
        try:
            audit.run(self._invalidate)
        except RedisAway as away:
            if not self._link.breaker.is_open and away.reason != Reason.NEW_PRIMARY:
                audit.fail("a write is recorded for a Redis shard that does not answer")
        except SynchronousOnlyOperation:
            # Under gevent, one greenlet's asyncio loop keeps the whole process from its databases.
            # gunicorn's master has such a loop, and serves no request.
            audit.failed, audit.is_auditor = monotonic(), False
        else:
            self._link.latency.note_database(monotonic() - began)

    def _rest(self, audit: Audit) -> None:
        """End the thread and the database connection of an audit that this process is not to run."""
        audit.is_auditor = False
        if not self._auditors[audit].is_busy:
            self._auditors.pop(audit).stop()
            audit.is_stalled = False
            with suppress(SynchronousOnlyOperation):
                audit.ledger.close()

    def _hear(self, audits: list[Audit]) -> bool:
        """Send a pulse. Returns False if a server has no identity, in which case nothing is trusted."""
        self._listener.expect_message()
        try:
            heard = self._pulse.send(audits)
        except RedisAway:
            if self._link.breaker.is_open:
                raise
            # Only the shard with the fleet's state is away, so each process audits for itself.
            heard = [(0.0, "auditor")] * len(audits)
            self._link.identify()
        is_identified = self._link.is_identified
        for audit, (latest, role) in zip(audits, heard, strict=True):
            audit.is_auditor, audit.is_standby = role == "auditor", role == "standby"
            if is_identified:
                audit.trust_from(latest)
            else:
                audit.trusted_until, audit.failed = 0.0, monotonic()
        return is_identified
