"""Three times a second while there is traffic: audit, report to the fleet, and hear from it."""

import math
import threading
from contextlib import suppress
from time import monotonic
from typing import TYPE_CHECKING, Any

from msgspec.msgpack import encode
from redis.exceptions import NoPermissionError

from cacheguard.core.audit import Audit
from cacheguard.core.client.node import identity_in
from cacheguard.core.errors import Contended, RedisAway
from cacheguard.core.hotkeys.heat import parse_ranking
from cacheguard.core.slots import scripts
from cacheguard.core.threads import Loop

if TYPE_CHECKING:
    from cacheguard.core.runtime import Runtime

INTERVAL = 0.3
REPORT_INTERVAL = 0.55
IDLE_AFTER = 5.0
# How long callers wait for a beat, counted from its start, and how long a failed audit is left alone.
PATIENCE = 1.0
RETRY_AFTER = 0.5


class Heartbeat:
    def __init__(self, runtime: "Runtime") -> None:
        self._runtime = runtime
        self.loop = Loop("heartbeat", self._step, INTERVAL)
        self._beating = threading.RLock()
        self._beaten = threading.Condition()
        self._started = self._ended = self._reported = 0.0
        # Redis's clock minus ours, in milliseconds. Never too high, so an audit is never dated too late.
        self._offset: float | None = None
        # The same, but never too low.
        self._high_offset = math.inf
        self._ranked = 0
        self._reads: list[tuple[str, float]] = []

    def require(self, audit: Audit, now: float) -> None:
        """Return once the database's slots can be trusted, or raise."""
        self._runtime.start()
        self._runtime.listener.loop.start()
        if self._runtime.breaker.is_open:
            raise RedisAway
        if now - audit.failed > RETRY_AFTER:
            if audit.ledger.inline:
                with self._beating:
                    self._beat([audit], inline=True)
            elif not self.loop.stopped:
                self._await_beat(audit, now)
        if monotonic() >= audit.trusted_until:
            raise RedisAway if self._runtime.breaker.is_open else Contended("not audited")

    def no_later_than(self, clock: int) -> float:
        """A time on Redis's clock as one on ours, erring towards the past."""
        return (clock - self._high_offset) / 1000

    def _await_beat(self, audit: Audit, now: float) -> None:
        with self._beaten:
            deadline = PATIENCE + (self._started if self._started > self._ended else now)
            self.loop.wake()
            self._beaten.wait_for(
                lambda: (
                    monotonic() < audit.trusted_until
                    or self._runtime.breaker.is_open
                    or now < self._started < self._ended
                ),
                deadline - now,
            )

    def _step(self) -> None:
        runtime = self._runtime
        self._started = now = monotonic()
        try:
            with self._beating:
                if now - self._reported >= REPORT_INTERVAL:
                    self._collect()
                audits = [audit for audit in list(runtime.audits.values()) if now - audit.used < IDLE_AFTER]
                if audits or runtime.stats.has_unsent or runtime.pins.exist:
                    with suppress(RedisAway):
                        self._beat(audits, inline=False)
                for audit in list(runtime.audits.values()):
                    if not (audit.is_auditor and audit in audits):
                        audit.is_auditor = False
                        audit.ledger.close()
        finally:
            with self._beaten:
                self._ended = monotonic()
                self._beaten.notify_all()

    def _collect(self) -> None:
        runtime = self._runtime
        self._reported = monotonic()
        self._reads = runtime.heat.turn(runtime.local.sweep())
        runtime.stats.collect()

    def finish(self) -> None:
        """Report the last counts, and let go of the databases."""
        if not self._beating.acquire(timeout=PATIENCE):
            return
        try:
            while self._runtime.audits:
                self._runtime.audits.popitem()[1].ledger.close()
            self._collect()
            if self._runtime.stats.has_unsent:
                with suppress(RedisAway):
                    self._pulse([])
        finally:
            self._beating.release()

    def _beat(self, audits: list[Audit], inline: bool) -> None:
        runtime = self._runtime
        with runtime.link.guarded():
            runtime.link.topology.keep_up()
        ours = [
            each
            for each in audits
            if each.ledger.inline == inline and monotonic() - each.failed > RETRY_AFTER
        ]
        for audit in audits:
            if audit.began < runtime.breaker.changed:
                audit.doubt()
        first = [audit for audit in ours if audit.is_auditor or audit.began <= audit.doubted]
        for audit in first:
            audit.run(runtime.invalidate)
        self._pulse(audits)
        late = [
            each
            for each in ours
            if each not in first and (each.is_auditor or each.trusted_until < monotonic())
        ]
        for audit in late:
            audit.run(runtime.invalidate)
        if late:
            self._pulse(audits)

    def _pulse(self, audits: list[Audit]) -> None:
        runtime = self._runtime
        if runtime.breaker.is_open:
            raise RedisAway
        dated = [
            (
                audit.name,
                0 if self._offset is None or not audit.began else int(audit.began * 1000 + self._offset),
                not (audit.failure or audit.ledger.inline),
            )
            for audit in audits
        ]
        reads, self._reads = self._reads, []
        report = (
            runtime.slots.channel,
            dated,
            reads,
            runtime.stats.take_unsent(),
            self._ranked,
            runtime.pins.due,
        )
        runtime.listener.expect_message()
        with runtime.link.guarded():
            node = runtime.link.topology.node_for(runtime.link.key(runtime.fleet))
        asked = monotonic()
        reply = runtime.link.run(scripts.PULSE, [runtime.fleet], [encode(report)])
        clock, info, replaced, audited, self._ranked, ranking, pins, tends = reply
        self._offset, self._high_offset = clock - monotonic() * 1000, clock - asked * 1000
        runtime.link.topology.settle(node, replaced=monotonic() - (clock - replaced) / 1000)
        identified = self._identify(info)
        for audit, (latest, is_auditor) in zip(audits, audited, strict=True):
            audit.is_auditor = bool(is_auditor)
            if identified:
                audit.trust_from(self.no_later_than(latest))
            else:
                audit.trusted_until, audit.failed = 0.0, monotonic()
                runtime.warn(
                    "Nothing is served from the cache: the Redis ACL forbids INFO, "
                    "which tells a restarted server from the old one."
                )
        if ranking:
            runtime.heat.hear(parse_ranking(ranking))
        runtime.pins.hear(exist=bool(pins), our_turn=bool(tends))

    def _identify(self, info: Any) -> bool:
        """Connections can outlive a failover and a fail-back, so each server is asked again who it is."""
        link = self._runtime.link
        with link.guarded():
            for node in link.topology.primaries():
                with suppress(NoPermissionError):
                    told = node.call("INFO", "replication") if link.topology.sharded else info
                    node.recognise(identity_in(told) if told else "")
            return all(node.identity for node in link.topology.primaries())
